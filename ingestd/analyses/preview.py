"""The frames that the dashboard shows, binned on the device. These analyses run wherever `http` is set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.base import Analysis, Output, Plan
from ingestd.config.fields import AnalysisSettings

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.feed import Batch, BatchKernel, Feed

# No configured analysis can have these names.
PREVIEW, RECALL = "<preview>", "<recall>"
MAX_SIDE = 768

_NO_FRAME = np.empty(0, np.intp)


def bin_size(shape: tuple[int, int]) -> int:
    return -(-max(shape) // MAX_SIDE)


def _binned(feed: Feed) -> Output:
    size = bin_size(feed.shape)
    return Output(np.float32, tuple(-(-length // size) for length in feed.shape))


def _binning_kernel(feed: Feed) -> BatchKernel:
    return feed.kernel("image.cl", "bin_frames", arguments=[None, None, np.uint32])


class Preview(Analysis[AnalysisSettings]):
    """Bins the last frame of each of the next `wanted` batches. `wanted` is 0 until the dashboard asks."""

    def __init__(self) -> None:
        super().__init__(AnalysisSettings(type=PREVIEW))
        self.wanted = 0

    def prepare(self, feed: Feed) -> Plan:
        return _PreviewPlan(feed, self)


class _PreviewPlan(Plan):
    selects = True

    def __init__(self, feed: Feed, preview: Preview) -> None:
        image = _binned(feed)
        super().__init__({"image": image}, max_frames=1)
        self._preview = preview
        self._size = image.shape[0] * image.shape[1]
        self._bin = bin_size(feed.shape)
        self._kernel = _binning_kernel(feed)

    def select(self, frames: NDArray[np.int64]) -> NDArray[np.intp]:
        return np.array([len(frames) - 1]) if self._preview.wanted > 0 else _NO_FRAME

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        self._preview.wanted -= 1
        self._kernel.over(batch, self._size, 1, outputs["selection"], outputs["image"], self._bin)


class Recall(Analysis[AnalysisSettings]):
    """Fetches a frame of the last batch afterwards, for a dashboard that is opened between series.

    This works because the last batch stays on the device until the next one overwrites it.
    """

    def __init__(self) -> None:
        super().__init__(AnalysisSettings(type=RECALL))

    def prepare(self, feed: Feed) -> Plan:
        return RecallPlan(feed)


class RecallPlan(Plan):
    """Launches nothing for a batch, and only remembers its buffers for `fetch`."""

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self._feed = feed
        self._kernel = _binning_kernel(feed)
        self._image = feed.device.allocate(_binned(feed).row_bytes)
        self._selection = feed.device.allocate(4)
        self._arguments: tuple[Any, ...] = ()

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        self._arguments = batch.arguments

    def fetch(self, position: int) -> NDArray[np.float32]:
        """Bin and download the frame at `position` in the last batch. Blocks until the device is done.

        If another batch starts meanwhile the image may be garbage, so the caller must check afterwards.
        """
        import pyopencl as cl

        from ingestd.device.feed import Batch

        device, shape = self._feed.device, _binned(self._feed).shape
        batch = Batch(device.side_queue, 1, np.zeros(1, np.int64), self._arguments)
        cl.enqueue_fill_buffer(batch.queue, self._selection, np.array([position], np.uint32), 0, 4)
        size = bin_size(self._feed.shape)
        self._kernel.over(batch, shape[0] * shape[1], 1, self._selection, self._image, size)
        assert batch.last_event
        device.wait(batch.last_event)
        return device.download(self._image, np.float32, shape)
