"""`image`: every n-th frame, as it came or corrected and binned."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ingestd.analyses.base import Analysis, Output, Plan
from ingestd.calibration.corrections import Shape
from ingestd.config.fields import AnalysisSettings, Count

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.feed import Batch, Feed


class ImageSettings(AnalysisSettings):
    every: Annotated[Count, Field(ge=1, lt=2**63)] = 1
    """Take only the frames whose number is a multiple of this."""
    bin: Annotated[Count, Field(ge=1, le=65536)] = 1
    """Average squares of this many pixels a side."""


class Image(Analysis[ImageSettings]):
    """Every n-th frame, as it was sent or corrected and binned."""

    Settings = ImageSettings

    def prepare(self, feed: Feed) -> Plan:
        return ImagePlan(feed, self.settings.every, self.settings.bin)


def image_layout(
    shape: Shape, dtype: np.dtype[Any], is_corrected: bool, bin_size: int
) -> tuple[np.dtype[Any], Shape]:
    """The type and shape of the images of such frames."""
    if bin_size == 1 and not is_corrected:
        return dtype, shape
    return np.dtype(np.float32), (-(-shape[0] // bin_size), -(-shape[1] // bin_size))


class ImagePlan(Plan):
    selects = True

    def __init__(self, feed: Feed, every: int, bin_size: int) -> None:
        dtype, shape = image_layout(feed.shape, feed.dtype, feed.corrected, bin_size)
        as_sent = bin_size == 1 and not feed.corrected
        super().__init__({"image": Output(dtype, shape, feed.unit)})
        self._every = every
        self._size = shape[0] * shape[1]
        self._extra = () if as_sent else (bin_size,)
        if as_sent:
            self._kernel = feed.kernel("image.cl", "copy_frames")
        else:
            self._kernel = feed.kernel("image.cl", "bin_frames", arguments=[None, None, np.uint32])

    def select(self, frames: NDArray[np.int64]) -> NDArray[np.intp]:
        return np.flatnonzero(frames % self._every == 0)

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        self._kernel.over(batch, self._size, batch.rows, outputs["selection"], outputs["image"], *self._extra)
