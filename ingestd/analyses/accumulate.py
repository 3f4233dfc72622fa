"""`accumulate`: the sum, mean and maximum of each pixel over a series."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.base import Analysis, Plan, Summary
from ingestd.config.fields import AnalysisSettings
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.feed import Batch, Feed

# With at most this many frames, a batch's sum of 16-bit pixels fits into 32 bits.
_MAX_BATCH_FRAMES = 32768
_WORK_ITEMS_TO_FILL_A_GPU = 1 << 18
_MAX_SLICES = 32
_FOLD_EVERY = 256
_CPU_SPAN_PIXELS = 1024


class Accumulate(Analysis[AnalysisSettings]):
    def prepare(self, feed: Feed) -> Plan:
        return _AccumulatePlan(feed)

    def merge(self, first: list[Array], second: list[Array], frames: tuple[int, int]) -> list[Array]:
        total, mean, largest, count = (array.values for array in first)
        other_total, _, other_largest, other_count = (array.values for array in second)
        # A pixel with no valid value has the maximum 0, which must not win over the other share's negative
        # maximum.
        np.copyto(
            largest, other_largest, where=(count == 0) | ((other_count > 0) & (other_largest > largest))
        )
        count += other_count
        with np.errstate(invalid="ignore"):
            total += other_total
            np.divide(total, count, out=mean)
        return first


class _AccumulatePlan(Plan):
    def __init__(self, feed: Feed) -> None:
        super().__init__(max_frames=_MAX_BATCH_FRAMES)
        self.feed = feed
        parallel = feed.device.parallel_form
        wanted = _WORK_ITEMS_TO_FILL_A_GPU // feed.pixel_count if parallel else 1
        self.slices = max(1, min(wanted, _MAX_SLICES))
        self._span = 1 if parallel else _CPU_SPAN_PIXELS
        self._kernel = feed.kernel(
            "accumulate.cl",
            "accumulate",
            arguments=[*[None] * 4, np.uint32],
            SPAN=self._span,
            SLICES=self.slices,
            FOLD_EVERY=_FOLD_EVERY,
        )

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        """Does nothing: this analysis has no per-frame result, and its summary launches the kernel."""

    def begin_series(self) -> Summary:
        return _RunningImages(self)

    def add_to(self, batch: Batch, *arguments: cl.Buffer | int) -> None:
        width, slices = -(-self.feed.pixel_count // self._span), min(self.slices, batch.count)
        if self._span == 1:
            self._kernel.over(batch, width, slices, *arguments)
        else:
            self._kernel(batch, (width, slices), (1, 1), *arguments)


class _RunningImages(Summary):
    def __init__(self, plan: _AccumulatePlan) -> None:
        feed, device = plan.feed, plan.feed.device
        self._plan = plan
        self._shape = (plan.slices, *feed.shape)
        self._max_dtype = feed.dtype if feed.exact else np.dtype(np.float32)
        size = plan.slices * feed.pixel_count
        lowest = np.iinfo(feed.dtype).min if feed.exact else -np.inf
        maxima = (
            device.allocate(self._max_dtype.itemsize * size)
            if lowest == 0
            else device.upload(np.full(size, lowest, self._max_dtype))
        )
        sums, invalid_counts = device.allocate(8 * size), device.allocate(8 * size)
        self._buffers = [sums, maxima, invalid_counts, device.allocate(8 * plan.slices)]
        self._frames_before = 0
        self._lock = threading.Lock()

    def enqueue(self, batch: Batch) -> None:
        with self._lock:
            self._plan.add_to(batch, *self._buffers, self._frames_before % (self._plan.slices * _FOLD_EVERY))
        self._frames_before += batch.count

    def finish(self) -> list[Array]:
        return self._images(*self._buffers)[0]

    def _snapshot(self) -> tuple[list[Array], int]:
        """Copies the buffers between two batches, so that sums and counts cover the same frames."""
        # This module is loaded with the configuration, which must not import PyOpenCL.
        import pyopencl as cl

        device = self._plan.feed.device
        copies = [device.allocate(buffer.size) for buffer in self._buffers]
        with self._lock:
            pairs = zip(copies, self._buffers, strict=True)
            events = [cl.enqueue_copy(device.compute_queue, copy, buffer) for copy, buffer in pairs]
        device.wait(events[-1])
        return self._images(*copies)

    def _images(
        self, sums: cl.Buffer, maxima: cl.Buffer, invalid_counts: cl.Buffer, frame_counts: cl.Buffer
    ) -> tuple[list[Array], int]:
        feed, download = self._plan.feed, self._plan.feed.device.download
        frames = int(download(frame_counts, np.int64, self._shape[:1]).sum())
        count = _merged(np.add, download(invalid_counts, np.int64, self._shape))
        np.subtract(frames, count, out=count)
        with np.errstate(invalid="ignore"):
            if feed.exact:
                total = _merged(np.add, download(sums, np.int64, self._shape))
            else:
                pairs = download(sums, np.float32, (*self._shape, 2))
                high = pairs[..., 0].astype(np.float64)
                total = _merged(np.add, np.add(high, pairs[..., 1], out=high, where=np.isfinite(high)))
            mean = total / count
        largest = _merged(np.maximum, download(maxima, self._max_dtype, self._shape)).astype(total.dtype)
        largest[count == 0] = 0
        return [
            Array("sum", total, per_frame=False, unit=feed.unit),
            Array("mean", mean, per_frame=False, unit=feed.unit),
            Array("max", largest, per_frame=False, unit=feed.unit),
            Array("count", count, per_frame=False, unit="frames"),
        ], frames


def _merged(merge: np.ufunc, slices: NDArray[Any]) -> NDArray[Any]:
    image: NDArray[Any] = slices[0] if len(slices) == 1 else merge.reduce(slices)
    return image
