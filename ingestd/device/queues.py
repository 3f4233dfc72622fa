"""Batches through three queues and two buffer sets, so that upload, compute and download overlap.

The device does the waiting, on events: upload n waits for the kernels of batch n - 2, whose set it takes;
kernels n wait for upload n and download n - 2; download n waits for kernels n. Three batches can thus be
under way, each with pinned memory of its own. Nothing here waits for the device: it is polled.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike, NDArray

from ingestd.device import payloads
from ingestd.device.context import Device, device_times, has_finished
from ingestd.device.decoder import STATUS_CAUSES, Decoder
from ingestd.device.feed import Batch, Feed, frame_stride
from ingestd.device.frame_group import FrameGroup, Location
from ingestd.device.lone_buffer import LoneBuffer, RowTypes
from ingestd.device.memory import PinnedBuffer, RingMemory, allocate_pinned
from ingestd.formats.events import Codec, Layout
from ingestd.util.clock import Stopwatch
from ingestd.util.limits import BUFFER_SETS, HOST_DECODE_BYTES, PIPELINE_DEPTH
from ingestd.util.threads import Worker

STAGES = ("upload", "compute", "download")
MAX_BATCH_FRAMES = 4096
MAX_WIRE_BYTES = 256 << 20
RESULT_ALIGNMENT = 64
_TABLE_BYTES = 16 * MAX_BATCH_FRAMES
_STATUS_BYTES = 4 * MAX_BATCH_FRAMES
# A batch that takes longer than this has its single commands checked for progress.
_SLOW_BATCH_S = 0.05


class Timing(NamedTuple):
    """A batch on the device's clock: (start, end) in nanoseconds for each of STAGES."""

    frames: int
    stages: tuple[tuple[int, int], ...]

    def seconds(self, stage: str) -> float:
        began, ended = self.stages[STAGES.index(stage)]
        return max(0, ended - began) / 1e9


class Task(NamedTuple):
    """What one analysis does with one batch."""

    name: str
    enqueue: Callable[[Batch, Mapping[str, cl.Buffer]], None]
    buffers: Sequence[Mapping[str, cl.Buffer]]
    """Its output buffers, for each buffer set."""
    downloads: RowTypes
    """Of the buffers that are to come back."""
    selection: NDArray[np.intp] | None
    """The positions of the frames that get a row; None for all."""


@dataclass(eq=False)
class Job:
    """A batch. Its groups have one layout, and their leases are released once the device has read them."""

    feed: Feed
    validity: cl.Buffer
    groups: list[FrameGroup]
    frames: NDArray[np.int64]
    tasks: list[Task]
    lone_buffer: LoneBuffer
    on_timed: Callable[[Timing], None]
    on_enqueued: Callable[[Batch, Mapping[str, Mapping[str, cl.Buffer]]], None] | None = None
    """May launch kernels that the results do not wait for. It is given each task's output buffers."""
    submitted_at: float = 0.0
    corrupt: dict[int, str] = field(default_factory=dict)
    """Causes, by position in the batch."""
    results: list[dict[str, NDArray[Any]]] = field(default_factory=list)
    """The rows that each task brought back."""
    _is_leased: bool = True

    def release(self) -> None:
        if self._is_leased:
            self._is_leased = False
            for group in self.groups:
                group.lease.release()


class _BufferSet:
    def __init__(self, index: int, device: Device, wire_bytes: int) -> None:
        self.index = index
        self.wire = device.allocate(wire_bytes)
        self.table = device.allocate(_TABLE_BYTES)
        self.status = device.allocate(_STATUS_BYTES)
        # The events that the next user of this set must wait for.
        self.computed: list[cl.Event] = []
        self.downloaded: list[cl.Event] = []


class _HostBuffers:
    """The pinned memory of one batch."""

    def __init__(self, device: Device) -> None:
        self._table_buffer = allocate_pinned(device.side_queue, _TABLE_BYTES)
        self.table = self._table_buffer.array.view(np.int64).reshape(-1, 2)
        self.result_buffer = allocate_pinned(device.side_queue, _STATUS_BYTES)
        """Selections are uploaded from here, and status and results are downloaded to it."""
        self.decoded: PinnedBuffer | None = None


class _EarlyUpload(NamedTuple):
    """A payload that went to the device before its frame had a batch."""

    location: Location | None
    """None once another payload may lie there."""
    wire: cl.Buffer
    event: cl.Event


class _Launch:
    """A job that has been submitted, with its buffers and events."""

    download_queue: cl.CommandQueue
    status: NDArray[np.int32]

    def __init__(self, job: Job, buffers: _BufferSet, host: _HostBuffers) -> None:
        self.job = job
        self.buffers = buffers
        self.host = host
        # Dropping the event of an unfinished copy blocks, with the GIL held, so all are kept until the end.
        self.uploads: list[cl.Event] = []
        self.kernels: list[cl.Event] = []
        self.downloads: list[cl.Event] = []
        self.slots_read: cl.Event | None = None
        self.finished_events = 0
        # `reserve` may replace a buffer with a larger one while this batch still uses the old one.
        self.result_buffer = host.result_buffer
        self.in_use: list[Any] = []
        self._used_bytes = 0

    def pinned_array(self, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
        array: NDArray[Any] = np.ndarray(shape, dtype, self.result_buffer.array, self._used_bytes)
        self._used_bytes += -(-array.nbytes // RESULT_ALIGNMENT) * RESULT_ALIGNMENT
        return array


class DeviceQueues:
    """`reserve` may be called from another thread; all else belongs to one."""

    def __init__(
        self, device: Device, memory: RingMemory, batch_bytes: int, *, depth: int = PIPELINE_DEPTH
    ) -> None:
        """`depth` is how many batches may be under way."""
        self.device = device
        self.batch_bytes = batch_bytes
        self.decoder = Decoder(device, batch_bytes)
        # Both are asked several times for each batch, which adds to the latency of a lone frame.
        self.host_decode_reason = lru_cache(64)(self.decoder.host_decode_reason)
        self._max_device_frames = lru_cache(64)(self.decoder.max_frames)
        self.wire_bytes = min(batch_bytes + batch_bytes // 16, MAX_WIRE_BYTES)
        self.timings: deque[Timing] = deque(maxlen=1024)
        self.busy_s = dict.fromkeys(STAGES, 0.0)
        self.uploaded_bytes = 0
        self.stalled_s = 0.0
        """For how long the oldest batch has had the device without finishing a command."""
        self._memory = memory
        self._decoded = device.allocate(batch_bytes)
        self._sets = [_BufferSet(index, device, self.wire_bytes) for index in range(min(depth, BUFFER_SETS))]
        self._turns = deque(self._sets)
        self._early: _EarlyUpload | None = None
        self._had_lone_upload = False
        self._hosts = [_HostBuffers(device) for _ in range(depth)]
        self._free = self._hosts[:]
        self._launches: deque[_Launch] = deque()
        self._untimed: list[_Launch] = []
        self._on_host: tuple[_Launch, Future[None]] | None = None
        self._since_progress = Stopwatch()
        self._growing = threading.Lock()
        self._host_worker = Worker("decode")
        self._host_threads = ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0))), "decode")
        self._try_out()

    @property
    def has_room(self) -> bool:
        return bool(self._free) and self._on_host is None

    @property
    def is_computing(self) -> bool:
        """Whether the oldest batch is still under way."""
        if self._launches:
            return not has_finished(self._launches[0].downloads[-1])
        return self._on_host is not None and not self._on_host[1].done()

    def reserve(self, frame_bytes: int, result_bytes: Sequence[int]) -> None:
        """Grow the buffers to take frames of this size, and downloads of these sizes. It waits."""
        device, stride = self.device, frame_stride(frame_bytes)
        per_task = _STATUS_BYTES + RESULT_ALIGNMENT
        needed_bytes = per_task + sum(size + per_task for size in result_bytes)
        self._grow_wire(stride + stride // 128)
        with self._growing:
            if self._decoded.size < stride:
                self._decoded = device.allocate(stride)
            for host in self._hosts:
                if host.result_buffer.array.size < needed_bytes:
                    host.result_buffer = allocate_pinned(device.side_queue, needed_bytes)

    def max_frames(self, layout: Layout) -> int:
        if self.host_decode_reason(layout):
            return max(1, self._host_decode_bytes // frame_stride(layout.frame_bytes))
        return (
            MAX_BATCH_FRAMES // _payloads_per_frame(layout)
            if layout.assembly
            else self._max_device_frames(layout)
        )

    def is_read_in_place(self, group: FrameGroup) -> bool:
        is_in_ring = all(slot.index is not None for slot in group.lease.slots) and group.frames.joined is None
        return self._memory.shared is not None and is_in_ring

    def note_arrival(self, location: Location | None) -> None:
        """Call it always or never when messages have come, with the payload's location if they are one frame.

        If the frame before was alone too, the upload begins now. Fresh from the socket, a payload takes as
        long to upload as its kernels take to run, and this hides that behind the host's work on the frame.
        """
        self._early = self._early and self._early._replace(location=None)
        wire, is_idle = self._turns[0].wire, not (self._launches or self._on_host)
        if not (location and self._had_lone_upload and is_idle and 0 < location.size <= wire.size):
            return
        self._had_lone_upload, queue = False, self.device.upload_queue
        payload = location.slot.array[location.offset : location.offset + location.size]
        self._early = _EarlyUpload(location, wire, cl.enqueue_copy(queue, wire, payload, is_blocking=False))
        queue.flush()
        self.uploaded_bytes += location.size

    def submit(self, job: Job) -> None:
        """Start a batch. What must first be decoded or allocated on the host is left to another thread."""
        launch, first = _Launch(job, self._turns[0], self._free.pop()), job.groups[0]
        self._turns.rotate()
        job.submitted_at = time.monotonic()
        if self.host_decode_reason(first.frames.layout):
            self._on_host = launch, self._host_worker.submit(partial(self._decode_on_host, launch))
        elif (extent := first.frames.extent) > launch.buffers.wire.size:
            # A payload that is much larger than its frame has a batch to itself, and may still not fit.
            self._on_host = launch, self._host_worker.submit(partial(self._grow_wire, extent))
        else:
            self._enqueue(launch)

    def collect(self) -> Job | None:
        """Release the slots that have been read, and return the oldest job if it is finished.

        Raises DeviceError if the device has failed, or has finished nothing for its timeout.
        """
        if self._on_host and self._on_host[1].done():
            (staged, work), self._on_host = self._on_host, None
            work.result()
            self._enqueue(staged)
        for launch in self._launches:
            if launch.slots_read and has_finished(launch.slots_read):
                launch.slots_read = None
                launch.job.release()
        if not self._launches:
            return None
        if self.is_computing:
            self._check_progress(self._launches[0])
            return None
        launch = self._launches.popleft()
        # A driver may complete a copy behind a kernel that failed.
        has_finished(launch.kernels[-1])
        self._note_progress()
        self._finish(launch)
        return launch.job

    def note_timings(self) -> None:
        """Read the collected batches' times, and delete their events. Results need not wait for this."""
        while self._untimed:
            launch = self._untimed.pop(0)
            spans: Any = tuple(
                device_times(events[0], events[-1])
                for events in (launch.uploads, launch.kernels, launch.downloads)
            )
            if None in spans:
                continue
            self.timings.append(timing := Timing(len(launch.job.frames), spans))
            launch.job.on_timed(timing)
            for stage in STAGES:
                self.busy_s[stage] += timing.seconds(stage)

    def close(self) -> None:
        """End the threads. No batch may be under way."""
        self._host_worker.close()
        self._host_threads.shutdown()

    @property
    def _host_decode_bytes(self) -> int:
        return min(HOST_DECODE_BYTES, self.wire_bytes)

    def _grow_wire(self, size_bytes: int) -> None:
        with self._growing:
            for buffers in self._sets:
                if buffers.wire.size < size_bytes:
                    buffers.wire = self.device.allocate(size_bytes)

    def _decode_on_host(self, launch: _Launch) -> None:
        job, host = launch.job, launch.host
        size_bytes = max(job.feed.stride_bytes, self._host_decode_bytes)
        if host.decoded is None or host.decoded.array.size < size_bytes:
            # For all batches at once: allocating later could have to wait behind a slow kernel.
            for other in self._hosts:
                other.decoded = allocate_pinned(self.device.side_queue, size_bytes)
        assert host.decoded
        launch.in_use.append(host.decoded)
        job.corrupt = payloads.decode_on_host(
            job.groups, host.decoded.array, host.table, self._host_threads.map
        )

    def _enqueue(self, launch: _Launch) -> None:
        device, job, buffers, decoded = self.device, launch.job, launch.buffers, self._decoded
        if not self._launches:
            self._since_progress.restart()
        # A lone frame's results have nothing to overlap with, and are back sooner on the kernels' queue.
        is_lone = not self._launches and len(job.frames) == 1
        launch.download_queue = device.compute_queue if is_lone else device.download_queue
        self._launches.append(launch)
        wire, layout = self._upload_frames(launch, is_lone)
        launch.in_use += (decoded, wire)
        self._upload(
            launch, buffers.table, launch.host.table[: len(job.frames) * _payloads_per_frame(layout)]
        )
        for task in job.tasks:
            if task.selection is not None and len(task.selection):
                pinned = launch.pinned_array(np.uint32, task.selection.shape)
                pinned[:] = task.selection
                self._upload(launch, task.buffers[buffers.index]["selection"], pinned)
        device.upload_queue.flush()

        lone = job.lone_buffer if is_lone else None
        status = lone.status if lone else buffers.status
        after = launch.uploads[-1:] + buffers.downloaded
        arguments = len(job.frames), wire, buffers.table, status, decoded, after
        if layout.assembly:
            assert job.feed._assembler
            launch.kernels.append(job.feed._assembler.enqueue(device.compute_queue, *arguments))
        else:
            launch.kernels += self.decoder.enqueue(layout, *arguments)
        launch.slots_read = launch.kernels[-1] if wire is self._memory.shared else launch.uploads[-1]
        batch = job.feed.batch(device.compute_queue, job.frames, decoded, status, job.validity)
        outputs = {}
        for task in job.tasks:
            batch.rows = len(job.frames if task.selection is None else task.selection)
            outputs[task.name] = (lone and lone.outputs.get(task.name)) or task.buffers[buffers.index]
            task.enqueue(batch, outputs[task.name])
            if batch.last_event and batch.last_event is not launch.kernels[-1]:
                launch.kernels.append(batch.last_event)
        buffers.computed = launch.kernels[-1:]
        self._enqueue_downloads(launch, lone)
        if job.on_enqueued:
            job.on_enqueued(batch, outputs)

    def _enqueue_downloads(self, launch: _Launch, lone: LoneBuffer | None) -> None:
        job, buffers = launch.job, launch.buffers
        if lone:
            whole = launch.pinned_array(np.uint8, (lone.size_bytes,))
            self._download(launch, whole, lone.whole)
            launch.status = lone.status_in(whole)
            job.results = [lone.rows_in(whole, task.name) for task in job.tasks]
        else:
            self.device.compute_queue.flush()
            launch.status = launch.pinned_array(np.int32, job.frames.shape)
            job.results = [{} for _ in job.tasks]
            self._download(launch, launch.status, buffers.status, buffers.computed)
        for task, rows in zip(job.tasks, job.results, strict=True):
            count = len(job.frames if task.selection is None else task.selection)
            for name, (dtype, shape) in task.downloads.items() if count and not rows else ():
                rows[name] = launch.pinned_array(dtype, (count, *shape))
                self._download(launch, rows[name], task.buffers[buffers.index][name])
        buffers.downloaded = launch.downloads[-1:]
        launch.download_queue.flush()

    def _upload_frames(self, launch: _Launch, is_lone: bool) -> tuple[Any, Layout]:
        """Returns the buffer in which the decoder finds the payloads, and their layout there."""
        job, host, wire = launch.job, launch.host, launch.buffers.wire
        layout, early = job.groups[0].frames.layout, self._early
        self._early, self._had_lone_upload = None, False
        launch.in_use.append(early)
        if self.host_decode_reason(layout):
            assert host.decoded
            job.release()
            stretches = iter([(host.decoded.array[: len(job.frames) * job.feed.stride_bytes], 0)])
            layout = Layout(layout.shape, layout.dtype, Codec.RAW, layout.dtype.itemsize)
        elif self.is_read_in_place(job.groups[0]):
            point = payloads.point_assembled_into_ring if layout.assembly else payloads.point_into_ring
            point(job.groups, host.table)
            return self._memory.shared, layout
        elif layout.assembly:
            stretches = payloads.plan_assembled_uploads(job.groups, host.table)
        else:
            stretches, self._had_lone_upload = payloads.plan_uploads(job.groups, host.table), is_lone
            location = job.groups[0].first_location if is_lone else None
            if location and early and early.wire is wire and early.location == location:
                host.table[0] = layout.header_bytes, location.size - layout.header_bytes
                launch.uploads.append(early.event)
                return wire, layout
        for stretch, offset in stretches:
            self._upload(launch, wire, stretch, offset)
            self.uploaded_bytes += stretch.size
        return wire, layout

    def _upload(self, launch: _Launch, buffer: cl.Buffer, array: NDArray[Any], offset: int = 0) -> None:
        queue, after = self.device.upload_queue, None if launch.uploads else launch.buffers.computed
        launch.uploads.append(
            cl.enqueue_copy(queue, buffer, array, dst_offset=offset, wait_for=after, is_blocking=False)
        )

    def _download(
        self, launch: _Launch, array: NDArray[Any], buffer: cl.Buffer, after: list[cl.Event] | None = None
    ) -> None:
        queue = launch.download_queue
        launch.downloads.append(cl.enqueue_copy(queue, array, buffer, wait_for=after, is_blocking=False))

    def _check_progress(self, oldest: _Launch) -> None:
        self.stalled_s = self._since_progress.read()
        if self.stalled_s < _SLOW_BATCH_S:
            return
        finished = sum(map(has_finished, [oldest.uploads[-1], *oldest.kernels, *oldest.downloads]))
        if finished > oldest.finished_events:
            oldest.finished_events = finished
            self._note_progress()
        elif self.stalled_s > self.device.timeout_s:
            raise self.device.hung()

    def _note_progress(self) -> None:
        self._since_progress.restart()
        self.stalled_s = 0.0
        self.device.progress += 1

    def _finish(self, launch: _Launch) -> None:
        job = launch.job
        job.release()
        for position in launch.status.nonzero()[0].tolist():
            job.corrupt.setdefault(position, STATUS_CAUSES[int(launch.status[position])])
        # Copied out of pinned memory, which the next batch needs and a slow reader must not hold.
        job.results = [{name: values.copy() for name, values in rows.items()} for rows in job.results]
        self._untimed.append(launch)
        self._free.append(launch.host)
        if launch.buffers.downloaded[0] is launch.downloads[-1]:
            launch.buffers.computed, launch.buffers.downloaded = [], []

    def _try_out(self) -> None:
        """Launch the usual decoders once, on an empty payload, since drivers finish compiling only then."""
        buffers = self._sets[0]
        for codec, name in ((Codec.BSLZ4, "uint16"), (Codec.BSLZ4, "uint32"), (Codec.RAW, "uint16")):
            layout = Layout((8, 8), np.dtype(name), codec, np.dtype(name).itemsize, block_bytes=128)
            _, last = self.decoder.enqueue(
                layout, 1, buffers.wire, buffers.table, buffers.status, self._decoded, []
            )
            self.device.wait(last)


def _payloads_per_frame(layout: Layout) -> int:
    return len(layout.assembly.ports) if layout.assembly else 1
