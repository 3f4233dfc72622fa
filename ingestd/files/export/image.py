"""The mean image of `accumulate`, to calibrate with."""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from fabio.edfimage import EdfImage
from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.files.export.destination import Written, new_file
from ingestd.files.export.saved import Saved

# As in a PILATUS's gaps. With NaN, pyFAI would find no points on any ring that crosses a gap.
_INVALID = -1


def write_image(summary: Saved, path: Path) -> Written:
    """If any pixel is invalid, a mask is written beside the image."""
    mean = summary.read("mean").astype(np.float32)
    is_invalid = ~np.isfinite(mean)
    if is_invalid.all():
        raise UserError(f"no pixel has a value in {summary.origin}: check the mask and the ledger")
    mean[is_invalid] = _INVALID
    images: dict[Path, NDArray[Any]] = {path: mean}
    what, command = f"{path}: the mean of {summary.header('frames')} frames", ["pyFAI-calib2", str(path)]
    if is_invalid.any():
        mask_path = path.with_stem(f"{path.stem}_mask")
        images[mask_path] = is_invalid.astype(np.uint8)
        what += f", and {mask_path}: its {is_invalid.sum()} invalid pixels"
        command += ["--mask", str(mask_path)]
    with ExitStack() as stack:
        for own, image in images.items():
            hidden = stack.enter_context(new_file(own))
            if own.suffix.lower() == ".edf":
                EdfImage(image).write(str(hidden))
            else:
                tifffile.imwrite(hidden, image, photometric="minisblack", metadata=None)
    return Written(f"{what}. To calibrate: {shlex.join(command)}", [])
