"""Which frames of a batch a flag keeps."""

import numpy as np
from numpy.typing import NDArray

from ingestd.pipeline.outcomes import Processed


def flags_in(batch: Processed, flag: tuple[str, str]) -> NDArray[np.bool_] | None:
    """Whether to keep each frame. One without a result is kept. None if the array is no flag."""
    kept = np.ones(len(batch.frames), bool)
    for label, columns, arrays in batch.results:
        if label.name == flag[0]:
            frames = columns[0].values
            array = next((one for one in (*columns, *arrays) if one.name == flag[1]), None)
            if array is None or not array.per_frame or array.ragged or array.values.size != len(frames):
                return None
            vetoed = array.values.ravel() == 0
            return ~vetoed if len(frames) == len(kept) else np.isin(batch.frames, frames[vetoed], invert=True)
    return kept
