"""Frames that are already in memory."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ingestd.errors import UserError
from ingestd.files.frames.source import FrameSource


class ArrayFrames(FrameSource):
    """An array of (n, rows, columns), or one frame. It is converted as it is read, and never as a whole."""

    def __init__(self, frames: ArrayLike) -> None:
        if np.ma.is_masked(frames):
            raise UserError("the mask of a masked array would be ignored: fill it, or use corrections.mask")
        try:
            array = np.asarray(frames)
        except ValueError:
            raise UserError("the frames differ in shape: give an array of (n, rows, columns)") from None
        if array.ndim not in (2, 3):
            raise UserError(f"the array has shape {array.shape}: give (n, rows, columns), or one frame")
        self._array = array[None] if array.ndim == 2 else array
        super().__init__("the array", len(self._array), array.shape[-2:], _narrowed_type(array))

    def _pixels(self, first: int, stop: int) -> NDArray[Any]:
        return self._array[first:stop]


def _narrowed_type(array: NDArray[Any]) -> np.dtype[Any]:
    """For 64-bit integers, a 32-bit type that holds every value."""
    if array.dtype.kind not in "iu" or array.itemsize <= 4 or not array.size:
        return array.dtype
    least, most = int(array.min()), int(array.max())
    for dtype in (np.dtype(f"{array.dtype.kind}4"), np.dtype("u4")):
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return dtype
    raise UserError(
        f"the array's values, from {least} to {most}, fit neither int32 nor uint32: convert it to float32"
    )
