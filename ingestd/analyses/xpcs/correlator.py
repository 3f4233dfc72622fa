"""The kernels and device buffers of `xpcs`."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ingestd.analyses.xpcs.curves import PRODUCTS
from ingestd.analyses.xpcs.order import Correlate, FrameOrder, Store, chunk_frames
from ingestd.analyses.xpcs.regions import ALIGNMENT_PIXELS, BLOCK_PIXELS, Blocks
from ingestd.analyses.xpcs.settings import XpcsSettings
from ingestd.config.quantities import format_size
from ingestd.device.context import kernel_source
from ingestd.device.feed import Batch, Feed
from ingestd.device.memory import allocate_pinned
from ingestd.errors import UserError
from ingestd.util.limits import PIPELINE_DEPTH

_USUAL_RING_BYTES = 512 << 20
_USUAL_WINDOWS = (32, 4096)
_FRAMES_PER_GPU_ITEM = 8
_PLACE_BYTES = 16
_PAIR_BYTES = 8


class State(NamedTuple):
    """What the device keeps for one series. The kernel files describe each buffer."""

    ring: cl.Buffer
    stamps: cl.Buffer
    history: cl.Buffer
    totals: cl.Buffer


class Correlator:
    """Serves all series of one feed. They launch on one queue, so they can share scratch buffers."""

    def __init__(self, feed: Feed, settings: XpcsSettings, blocks: Blocks) -> None:
        self._device = device = feed.device
        self.lock = threading.Lock()
        """Hold it to launch. The worker thread launches too, and a kernel has only one set of arguments."""
        pixels, buffers, levels = len(blocks.pixels), settings.buffers, settings.levels
        self.window = settings.window or int(np.clip(_USUAL_RING_BYTES // (4 * pixels), *_USUAL_WINDOWS))
        self._ring_frames, chunk = FrameOrder(self.window).ring_frames, chunk_frames(self.window)
        self._block_count = len(blocks.regions)
        self._ring_bytes = 4 * pixels * self._ring_frames
        self._history_bytes = _PAIR_BYTES * pixels * levels * buffers
        self._totals_bytes = _PAIR_BYTES * PRODUCTS * self._block_count * (levels + 1) * buffers // 2
        for size, keys in ((self._ring_bytes, "window"), (self._history_bytes, "levels or buffers")):
            if size > device.cl.max_mem_alloc_size:
                raise UserError(
                    f"it needs a buffer of {format_size(size)}, which is more than {device.name} allows; "
                    f"lower {keys}, or put fewer pixels in regions"
                )

        width = 1 if device.parallel_form else ALIGNMENT_PIXELS
        self._group = BLOCK_PIXELS // width
        self._frames_per_item = _FRAMES_PER_GPU_ITEM if device.parallel_form else 1
        self._store = feed.kernel("xpcs_store.cl", "store_frames", arguments=[*[None] * 5, *[np.uint32] * 3])
        defines = {
            "BUFFERS": buffers,
            "LEVELS": levels,
            "BLOCK": BLOCK_PIXELS,
            "WIDTH": width,
            "CHUNK": chunk,
        }
        self._correlate = cl.Kernel(device.build(kernel_source("xpcs_correlate.cl"), defines), "correlate")
        self._correlate.set_scalar_arg_dtypes([*[None] * 6, *[np.uint32] * 2, *[np.uint64] * 3, np.uint32])

        self._starts, self._pixels = device.upload(blocks.starts), device.upload(blocks.pixels)
        self._halved = device.allocate(_PAIR_BYTES * pixels * (chunk // 2 + 1))
        self._places = device.allocate(_PLACE_BYTES * feed.max_frames)
        # A table is used again only when its batch is over. Its copy's event is kept that long too, since
        # dropping the event of an unfinished copy blocks.
        self._host_places = itertools.cycle(
            [allocate_pinned(device.side_queue, self._places.size) for _ in range(PIPELINE_DEPTH + 1)]
        )
        self._copies: deque[cl.Event] = deque(maxlen=PIPELINE_DEPTH + 1)
        self._spare: deque[State] = deque(maxlen=2)

        # Drivers finish compiling at the first launch, which the trial with one frame would not come to.
        trial = self.new_state()
        device.wait(self.correlate(device.side_queue, trial, Correlate(0, 0, 0, 0)))
        self.recycle(trial)

    def new_state(self) -> State:
        """It waits. The large buffers need no clearing, so a step scan's series hand them on."""
        allocate = self._device.allocate
        stamps, totals = allocate(8 * self._ring_frames), allocate(self._totals_bytes)
        if self._spare:
            return self._spare.pop()._replace(stamps=stamps, totals=totals)
        return State(allocate(self._ring_bytes), stamps, allocate(self._history_bytes), totals)

    def state_beside(self, state: State) -> State:
        """A state with the same ring, for `conclude` to work in. It waits."""
        allocate = self._device.allocate
        return state._replace(history=allocate(self._history_bytes), totals=allocate(self._totals_bytes))

    def recycle(self, state: State) -> None:
        self._spare.append(state)

    def upload_places(self, batch: Batch, rows: NDArray[np.int64]) -> None:
        table = next(self._host_places).array.view(np.int64).reshape(-1, 2)[: batch.count]
        table[:, 0], table[:, 1] = batch.frames, rows
        self._copies.append(cl.enqueue_copy(batch.queue, self._places, table, is_blocking=False))

    def store(self, batch: Batch, state: State, frames: Store) -> None:
        size = self._block_count * BLOCK_PIXELS, -(-(frames.end - frames.first) // self._frames_per_item)
        tables = self._starts, self._pixels, self._places
        self._store(
            batch, size, (BLOCK_PIXELS, 1), *tables, state.ring, state.stamps, self._ring_frames, *frames
        )

    def correlate(self, queue: cl.CommandQueue, state: State, frames: Correlate) -> cl.Event:
        number = frames.origin + frames.begin
        return self._correlate(
            queue,
            (self._block_count * self._group,),
            (self._group,),
            *(self._starts, state.ring, state.stamps, state.history, self._halved, state.totals),
            *(self._ring_frames, number % self._ring_frames, number + 1),
            *(frames.begin, frames.end, frames.filled),
        )

    def conclude(self, state: State, target: State, remaining: list[Correlate]) -> cl.Event:
        """Correlate the waiting frames of `state` into `target`, which is `state` or becomes its copy."""
        queue = self._device.compute_queue
        if target is not state:
            cl.enqueue_copy(queue, target.history, state.history)
            cl.enqueue_copy(queue, target.totals, state.totals)
        for frames in remaining:
            self.correlate(queue, target, frames)
        return cl.enqueue_marker(queue)

    def download_sums(self, state: State, lag_count: int) -> NDArray[np.float64]:
        """As (lags, blocks, PRODUCTS). The launches must have finished."""
        pairs = self._device.download(state.totals, np.float32, (lag_count, self._block_count, PRODUCTS, 2))
        return np.asarray(np.add(pairs[..., 0], pairs[..., 1], dtype=np.float64))
