"""Batches through three queues and two buffer sets, so that upload, compute and download overlap.

The device does the waiting, on events: upload n waits for the kernels of batch n - 2, whose set it takes;
kernels n wait for upload n and download n - 2; download n waits for kernels n. Three batches can thus be
under way, each with pinned memory of its own. Nothing here waits for the device: it is polled.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ingestd.device.context import Device, has_finished
from ingestd.device.decoder import STATUS_CAUSES, Decoder
from ingestd.device.feed import frame_stride
from ingestd.device.memory import PinnedBuffer, RingMemory, allocate_pinned
from ingestd.formats import host_decode
from ingestd.formats.events import Codec, FormatError, Layout
from ingestd.pipeline.chains import MAX_BATCH_FRAMES, RESULT_ALIGNMENT, Prepared, Setup, Stage
from ingestd.series.series import Run
from ingestd.util.limits import BUFFER_SETS, HOST_DECODE_BYTES, PIPELINE_DEPTH

STAGES = ("upload", "compute", "download")
MAX_WIRE_BYTES = 256 << 20
_TABLE_BYTES = 16 * MAX_BATCH_FRAMES
_STATUS_BYTES = 4 * MAX_BATCH_FRAMES


class Timing(NamedTuple):
    """A batch on the device's clock: (start, end) in nanoseconds for each of STAGES."""

    frames: int
    stages: tuple[tuple[int, int], ...]


class StageResult(NamedTuple):
    stage: Stage
    positions: NDArray[np.intp] | None
    """The frames of the batch that the rows belong to; None for all."""
    rows: dict[str, NDArray[Any]]


@dataclass(eq=False)
class Job:
    """A batch. Its runs, all of one layout, hold their slots until the device has read them."""

    setup: Setup
    runs: list[Run]
    frames: NDArray[np.int64]
    owner: Any = None
    submitted_at: float = 0.0
    corrupt: dict[int, str] = field(default_factory=dict)
    """Causes, by position in the batch."""
    results: list[StageResult] = field(default_factory=list)
    holds_slots: bool = True


@dataclass(eq=False)
class _Flight:
    job: Job
    buffers: _BufferSet
    host: _HostSide
    # Dropping the event of an unfinished copy blocks, with the GIL held, so all are kept until the end.
    uploads: list[cl.Event] = field(default_factory=list)
    kernels: list[cl.Event] = field(default_factory=list)
    downloads: list[cl.Event] = field(default_factory=list)
    slots_read: cl.Event | None = None
    status: NDArray[np.int32] | None = None
    in_use: list[Any] = field(default_factory=list)
    """Buffers that a larger frame may have replaced by the time this one is done."""


class _BufferSet:
    def __init__(self, index: int, device: Device, wire_bytes: int) -> None:
        self.index = index
        self.wire = device.allocate(wire_bytes)
        self.table = device.allocate(_TABLE_BYTES)
        self.status = device.allocate(_STATUS_BYTES)
        self.computed: list[cl.Event] = []
        self.downloaded: list[cl.Event] = []
        """Of the batch that has the set, while one does."""


class _HostSide:
    def __init__(self, device: Device) -> None:
        self.table = allocate_pinned(device.side_queue, _TABLE_BYTES)
        self.payloads = self.table.array.view(np.int64).reshape(-1, 2)
        self.landing = allocate_pinned(device.side_queue, _STATUS_BYTES)
        """Selections go up from here, and status and results come down to it."""
        self.staging: PinnedBuffer | None = None


class Pipeline:
    """`reserve` may be called from another thread; all else belongs to one."""

    def __init__(
        self, device: Device, memory: RingMemory, batch_bytes: int, *, depth: int = PIPELINE_DEPTH
    ) -> None:
        """`depth` is how many batches may be under way."""
        self.device = device
        self.decoder = Decoder(device, batch_bytes)
        self.wire_bytes = min(batch_bytes + batch_bytes // 16, MAX_WIRE_BYTES)
        self.timings: deque[Timing] = deque(maxlen=1024)
        self.busy_s = dict.fromkeys(STAGES, 0.0)
        self._memory = memory
        self._decoded = device.allocate(batch_bytes)
        self._sets = [_BufferSet(index, device, self.wire_bytes) for index in range(min(depth, BUFFER_SETS))]
        self._turns = itertools.cycle(self._sets)
        self._hosts = [_HostSide(device) for _ in range(depth)]
        self._free = self._hosts[:]
        self._flights: deque[_Flight] = deque()
        self._growing = threading.Lock()
        self._host_threads = ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0))), "decode")
        self._try_out()

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    @property
    def jobs(self) -> list[Job]:
        return [flight.job for flight in self._flights]

    def reserve(self, prepared: Prepared) -> None:
        """Make sure that the buffers can take a batch of this feed."""
        device, stride = self.device, prepared.feed.stride_bytes
        per_stage = _STATUS_BYTES + RESULT_ALIGNMENT
        landing_bytes = per_stage + sum(stage.result_bytes + per_stage for stage in prepared.stages)
        with self._growing:
            if self._decoded.size < stride:
                self._decoded = device.allocate(stride)
            for buffers in self._sets:
                if buffers.wire.size < stride + stride // 128:
                    buffers.wire = device.allocate(stride + stride // 128)
            for host in self._hosts:
                if host.landing.array.size < landing_bytes:
                    host.landing = allocate_pinned(device.side_queue, landing_bytes)

    def max_frames(self, layout: Layout) -> int:
        if self.decoder.host_decode_reason(layout):
            return max(1, min(HOST_DECODE_BYTES, self.wire_bytes) // frame_stride(layout.frame_bytes))
        return self.decoder.max_frames(layout)

    def is_read_in_place(self, run: Run) -> bool:
        return self._memory.shared is not None and run.slot.index is not None and run.frames.joined is None

    def submit(self, job: Job) -> None:
        device = self.device
        flight = _Flight(job, next(self._turns), self._free.pop())
        self._flights.append(flight)
        job.submitted_at = time.monotonic()
        buffers, layout, count = flight.buffers, job.runs[0].frames.layout, len(job.frames)
        decoded, landing = self._decoded, _Landing(flight.host.landing.array)

        in_place = False
        if self.decoder.host_decode_reason(layout):
            wire = self._upload_decoded(flight, layout)
            layout = Layout(layout.shape, layout.dtype, Codec.RAW, layout.dtype.itemsize)
        elif in_place := self.is_read_in_place(job.runs[0]):
            wire = self._point_at_ring(flight)
        else:
            wire = self._upload_payloads(flight)
        flight.in_use += (decoded, wire, flight.host.landing)
        self._upload(flight, buffers.table, flight.host.payloads[:count])
        stages = job.setup.prepared.stages
        selections = [self._upload_selection(flight, stage, landing) for stage in stages]
        device.upload_queue.flush()

        flight.kernels += self.decoder.enqueue(
            layout,
            count,
            wire,
            buffers.table,
            buffers.status,
            decoded,
            flight.uploads[-1:] + buffers.downloaded,
        )
        flight.slots_read = flight.kernels[-1] if in_place else flight.uploads[-1]
        batch = job.setup.prepared.feed.batch(
            device.compute_queue, job.frames, decoded, buffers.status, job.setup.validity
        )
        rows = [count if selection is None else len(selection) for selection in selections]
        job.setup.enqueue(batch, buffers.index, rows)
        flight.kernels += [batch.last_event] if batch.last_event else []
        buffers.computed = computed = [cl.enqueue_marker(device.compute_queue)]
        device.compute_queue.flush()

        flight.status = self._download(flight, landing.take(np.int32, (count,)), buffers.status, computed)
        for stage, selection, row_count in zip(stages, selections, rows, strict=True):
            if row_count and stage.plan.outputs:
                sources = stage.buffers[buffers.index]
                arrays = {
                    name: self._download(
                        flight, landing.take(output.dtype, (row_count, *output.shape)), sources[name]
                    )
                    for name, output in stage.plan.outputs.items()
                }
                job.results.append(StageResult(stage, selection, arrays))
        buffers.downloaded = flight.downloads[-1:]
        device.download_queue.flush()

    @property
    def is_computing(self) -> bool:
        """Whether the oldest batch is still under way."""
        return bool(self._flights) and not has_finished(self._flights[0].downloads[-1])

    def collect(self, settle: Callable[[Job], None]) -> None:
        """Free the slots that have been read, and hand over the jobs that are finished, oldest first."""
        for flight in self._flights:
            if flight.job.holds_slots and flight.slots_read and has_finished(flight.slots_read):
                _release_slots(flight.job)
        while self._flights:
            flight = self._flights[0]
            if self.is_computing:
                if time.monotonic() - flight.job.submitted_at > self.device.timeout_s:
                    raise self.device.hung()
                return
            # A driver may complete a copy behind a kernel that failed.
            has_finished(flight.kernels[-1])
            _release_slots(flight.job)
            self._take_results(flight)
            self._flights.popleft()
            settle(flight.job)
            # Only now, since the results need not wait for these calls to the driver.
            self._note_timing(flight)
            self._free.append(flight.host)
            if flight.buffers.downloaded[0] is flight.downloads[-1]:
                flight.buffers.computed, flight.buffers.downloaded = [], []

    def _upload(self, flight: _Flight, buffer: cl.Buffer, array: NDArray[Any], offset: int = 0) -> None:
        queue, after = self.device.upload_queue, None if flight.uploads else flight.buffers.computed
        flight.uploads.append(
            cl.enqueue_copy(queue, buffer, array, dst_offset=offset, wait_for=after, is_blocking=False)
        )

    def _download(
        self, flight: _Flight, array: NDArray[Any], buffer: cl.Buffer, wait_for: list[cl.Event] | None = None
    ) -> NDArray[Any]:
        queue = self.device.download_queue
        flight.downloads.append(cl.enqueue_copy(queue, array, buffer, wait_for=wait_for, is_blocking=False))
        return array

    def _wire(self, buffers: _BufferSet, size_bytes: int) -> cl.Buffer:
        """Only a payload that is much larger than its frame can outgrow what is reserved."""
        if buffers.wire.size < size_bytes:
            with self._growing:
                buffers.wire = self.device.allocate(size_bytes)
        return buffers.wire

    def _upload_payloads(self, flight: _Flight) -> cl.Buffer:
        """One copy a run, headers between its payloads included: the kernels pick the payloads out."""
        runs = flight.job.runs
        extents = [run.frames.extent for run in runs]
        wire = self._wire(flight.buffers, sum(extents))
        shifts, position = [], 0
        for run, extent in zip(runs, extents, strict=True):
            frames, first = run.frames, run.frames.offsets.item(0)
            source = run.slot.array if frames.joined is None else np.frombuffer(frames.joined, np.uint8)
            if extent:
                self._upload(flight, wire, source[first : first + extent], position)
            shifts.append(position - first)
            position += extent
        _fill_table(flight, shifts)
        return wire

    def _point_at_ring(self, flight: _Flight) -> Any:
        _fill_table(flight, [(run.slot.index or 0) * run.slot.array.size for run in flight.job.runs])
        return self._memory.shared

    def _upload_decoded(self, flight: _Flight, layout: Layout) -> cl.Buffer:
        job, host, size = flight.job, flight.host, layout.frame_bytes
        stride = frame_stride(size)
        for other in self._hosts:
            if other.staging is None or other.staging.array.size < stride:
                size_bytes = max(stride, min(HOST_DECODE_BYTES, self.wire_bytes))
                other.staging = allocate_pinned(self.device.side_queue, size_bytes)
        assert host.staging is not None
        flight.in_use.append(host.staging)
        staging = host.staging.array
        payloads = [
            memoryview(run.frames.joined or run.slot.view)[offset : offset + length]
            for run in job.runs
            for offset, length in zip(run.frames.offsets.tolist(), run.frames.sizes.tolist(), strict=True)
        ]

        def decode(position: int) -> None:
            host.payloads[position] = position * stride, size
            try:
                host_decode.decode_into(staging[position * stride :][:size], payloads[position], layout)
            except FormatError as error:
                job.corrupt[position] = str(error)
                host.payloads[position, 1] = 0

        # Threads pay only where the libraries let go of the GIL for long.
        list((self._host_threads.map if size > 256 << 10 else map)(decode, range(len(payloads))))
        _release_slots(job)
        wire = self._wire(flight.buffers, len(payloads) * stride)
        self._upload(flight, wire, staging[: len(payloads) * stride])
        return wire

    def _upload_selection(self, flight: _Flight, stage: Stage, landing: _Landing) -> NDArray[np.intp] | None:
        if not stage.plan.selects:
            return None
        selection = stage.plan.select(flight.job.frames)[: stage.max_rows]
        if len(selection):
            pinned = landing.take(np.uint32, selection.shape)
            pinned[:] = selection
            self._upload(flight, stage.buffers[flight.buffers.index]["selection"], pinned)
        return selection

    def _take_results(self, flight: _Flight) -> None:
        """Copy the sound frames' rows out of pinned memory, which a slow reader must not hold."""
        job, status = flight.job, flight.status
        assert status is not None
        for position in status.nonzero()[0].tolist():
            job.corrupt.setdefault(position, STATUS_CAUSES[int(status[position])])
        results = []
        for stage, positions, rows in job.results:
            if job.corrupt:
                positions = np.arange(len(status)) if positions is None else positions
                sound = status[positions] == 0
                if sound.any():
                    results.append(
                        StageResult(stage, positions[sound], {k: v[sound] for k, v in rows.items()})
                    )
            else:
                results.append(StageResult(stage, positions, {k: v.copy() for k, v in rows.items()}))
        job.results = results

    def _note_timing(self, flight: _Flight) -> None:
        start, end = cl.profiling_info.START, cl.profiling_info.END
        spans: Any = tuple(
            (events[0].get_profiling_info(start), events[-1].get_profiling_info(end))
            for events in (flight.uploads, flight.kernels, flight.downloads)
        )
        self.timings.append(Timing(len(flight.job.frames), spans))
        for name, (began, ended) in zip(STAGES, spans, strict=True):
            self.busy_s[name] += max(0, ended - began) / 1e9

    def _try_out(self) -> None:
        """Launch the usual decoders once, on an empty payload, since drivers finish compiling only then."""
        buffers = self._sets[0]
        for codec, name in ((Codec.BSLZ4, "uint16"), (Codec.BSLZ4, "uint32"), (Codec.RAW, "uint16")):
            layout = Layout((8, 8), np.dtype(name), codec, np.dtype(name).itemsize, block_bytes=128)
            _, last = self.decoder.enqueue(
                layout, 1, buffers.wire, buffers.table, buffers.status, self._decoded, []
            )
            self.device.wait(last)


class _Landing:
    """Hands out consecutive pieces of a set's pinned memory."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self._used = 0

    def take(self, dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        array: NDArray[Any] = np.ndarray(shape, dtype, self._memory, self._used)
        self._used += -(-array.nbytes // RESULT_ALIGNMENT) * RESULT_ALIGNMENT
        return array


def _fill_table(flight: _Flight, shifts: list[int]) -> None:
    runs, table = flight.job.runs, flight.host.payloads
    row = 0
    for run, shift in zip(runs, shifts, strict=True):
        rows = table[row : row + len(run.frames)]
        rows[:, 0], rows[:, 1] = run.frames.offsets + shift, run.frames.sizes
        row += len(rows)


def _release_slots(job: Job) -> None:
    if job.holds_slots:
        job.holds_slots = False
        for run in job.runs:
            run.slot.release()
