"""Check the saturation value that a file states against its frames, before pixels above it are left out.

Writers store placeholders there, and converters keep the value of frames that they have summed or widened.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.files.frames.hdf5_metadata import CUTOFF
from ingestd.files.frames.source import FrameSource, UnreadableFrameError
from ingestd.formats.events import FormatError
from ingestd.formats.host_decode import decode_chunk

# A detector marks overloads with a value or two. More different values above the limit look like counts.
_MOST_OVERLOAD_VALUES = 8
_NARROWER_LIMITS = {254: 8, 255: 8, 65534: 16, 65535: 16}


def check_cutoff(source: FrameSource) -> None:
    """Remove a cutoff that cannot be right from the metadata. Warn of that, and of a doubtful one."""
    if (cutoff := source.metadata.get(CUTOFF)) is None:
        return
    if source.dtype.kind in "iu" and cutoff >= np.iinfo(source.dtype).max - 1:
        return  # it excludes no count
    bits, stated_bits = 8 * source.dtype.itemsize, source.metadata.get("bit_depth_image") or 64
    if cutoff <= 0:
        del source.metadata[CUTOFF]  # as in a start message, it means that none was set
        return
    if 2 * stated_bits <= bits:
        return _leave_out(
            source, f"it is for frames of {stated_bits} bits, and these are {source.dtype.name}"
        )
    counts = _sampled_counts(source)
    above = counts[counts > cutoff]
    if 2 * len(above) > len(counts):
        return _leave_out(source, "most pixels exceed it")
    doubt = None
    if _NARROWER_LIMITS.get(cutoff, bits) < bits:
        doubt = f"it is the limit of {_NARROWER_LIMITS[cutoff]} bits, and the frames are {source.dtype.name}"
    elif len(np.unique(above)) > _MOST_OVERLOAD_VALUES:
        doubt = f"the frames have many different values above it, up to {above.max()}"
    if doubt:
        source.cutoff_warnings.append(
            f"The file's saturation value, {cutoff}, may be wrong: {doubt}. Pixels above it are invalid "
            "under `invalid_values: auto`; to keep them, set corrections.invalid_values to [max]."
        )


def _leave_out(source: FrameSource, reason: str) -> None:
    source.cutoff_warnings.append(
        f"The file's saturation value, {source.metadata.pop(CUTOFF)}, is not applied, since {reason}. "
        "To leave overloads out, set corrections.valid_range."
    )


def _sampled_counts(source: FrameSource) -> NDArray[Any]:
    """The pixels of the first and the middle image that are not masked or marked as invalid."""
    buffer = np.empty(source.layout.frame_bytes, np.uint8)
    counts = [np.empty(0, source.dtype)]
    for number in {0, source.count // 2}:
        try:
            (run,) = source.read(buffer, number, number + 1)
            pixels = decode_chunk(buffer[: run.sizes[0]].data, run.layout)
        except (UnreadableFrameError, FormatError):
            continue  # it is reported when its turn comes
        is_count = (
            np.isfinite(pixels) if pixels.dtype.kind == "f" else pixels < np.iinfo(pixels.dtype).max - 1
        )
        if (error_value := source.metadata.get("error_value")) is not None:
            is_count &= pixels != error_value
        if (mask := source.mask_of(source.place_of(number)[0])) is not None:
            is_count &= mask == 0
        counts.append(pixels[is_count])
    return np.concatenate(counts)
