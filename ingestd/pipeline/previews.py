"""The frames that the dashboard shows. They stay on the device, and only the part in view is downloaded.

A batch's decoded frames last until the next batch overwrites them. So that a page which is opened later still
finds them, a channel's last frame is copied aside when another channel's batch follows, and so is the last
hit of each batch. A page gets a further copy, which is held for as long as it looks at it.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from cachetools import LRUCache
from numpy.typing import NDArray

from ingestd.device.context import Device, device_times, kernel_source
from ingestd.device.feed import Batch, Feed
from ingestd.formats.events import MAX_CHANNELS
from ingestd.pipeline.batch import BatchWork
from ingestd.pipeline.outcomes import Outcome, Processed, Rows
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import Worker

MAX_SIDE = 1024
"""The most bins along each side of a window."""
_VECTOR_BYTES = 16

log = RateLimitedLog(logging.getLogger(__name__), interval_s=60, burst=1)


class Hold(NamedTuple):
    """Asks for a channel's last frame, or its last hit."""

    channel: str
    is_hit: bool
    still_wanted: Collection[str]
    """The tokens of earlier frames. All others of this owner are let go."""
    owner: str = "dashboard"


class Peaks(NamedTuple):
    name: str
    found: int
    is_hit: bool
    places: NDArray[np.float32]
    """The row and column of each."""


class HeldFrame(NamedTuple):
    token: str
    series_uid: str
    series_number: int | None
    frame: int
    shape: tuple[int, int]
    unit: str
    peaks: list[Peaks]
    age_s: float


class Window(NamedTuple):
    """`rows` x `columns` squares of `bin` x `bin` pixels, of which the first begins at (top, left)."""

    top: int
    left: int
    rows: int
    columns: int
    bin: int


class Binned(NamedTuple):
    image: NDArray[np.float32]
    cost_s: float
    """For how long it kept the device, or a core, busy."""


class _Finished(NamedTuple):
    """One series' frames in a finished batch."""

    work: "_Work"
    series_uid: str
    frames: NDArray[np.int64]
    corrupt: Collection[int]
    peaks: list[Rows]
    at: float


class _Work(NamedTuple):
    """What is needed of a batch after it has gone."""

    number: int
    channel: str
    feed: Feed
    series_numbers: dict[str, int | None]
    hit_finder: tuple[str, int] | None
    """The name and `min_peaks` of the channel's first `peaks` analysis."""
    validity: cl.Buffer


@dataclass
class _Aside:
    """A channel's last frame or last hit. `source` follows `pixels` once their batch has finished."""

    pixels: cl.Buffer | None = None
    since_batch: int = 0
    """Earlier batches copied into another buffer."""
    source: _Finished | None = None


class _Held(NamedTuple):
    pixels: cl.Buffer
    copied: cl.Event
    work: _Work
    owner: str


class Previews:
    """`bin` is for any thread, and all else for the Processor's."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._keep = cl.Kernel(device.build(kernel_source("keep_frame.cl"), {}), "keep_last")
        self._keep.set_scalar_arg_dtypes([None, None, None, np.int32, np.uint32, np.uint32, None])
        # Few enough work-groups that finding the frame in each of them costs little.
        self._keep_size = (device.group_size * 2 * device.cl.max_compute_units,), (device.group_size,)
        self._asides: LRUCache[tuple[str, bool], _Aside] = LRUCache(2 * MAX_CHANNELS)
        self._under_way: deque[_Work] = deque()
        self._in_place: tuple[_Work, Batch] | None = None
        self._enqueued = self._finished = 0
        self._after_batch: deque[tuple[int, Callable[[], None]]] = deque()
        self._held: dict[str, _Held] = {}
        self._is_abandoned = False
        self._binner = Worker("preview")
        self._image = device.allocate(4 * MAX_SIDE * MAX_SIDE)
        # Drivers finish compiling at the first launch, which should not be among batches.
        unread = device.allocate(0)
        device.wait(self._keep(device.side_queue, *self._keep_size, *[unread] * 3, 0, 0, 0, self._image))

    def begin(self, batch: BatchWork) -> None:
        """Call it just before a batch is submitted."""
        queue, steps = batch.parts[0].queue, batch.setup.steps
        finder = next((step.name for step in steps if step.label.type_name == "peaks"), None)
        work = _Work(
            batch.number,
            queue.source.channel,
            batch.job.feed,
            {part.queue.series.info.uid: part.queue.series.info.key.number for part in batch.parts},
            (finder, queue.chains.config.analyses[finder].settings.min_peaks) if finder else None,
            batch.job.validity,
        )
        if self._in_place and self._in_place[0].channel != work.channel:
            self._put_aside(*self._in_place)
            self._in_place = None
        self._under_way.append(work)
        batch.job.on_enqueued = partial(self._note_enqueued, work)

    def finish(self, batch: BatchWork, outcomes: list[Outcome]) -> None:
        """Note which of a finished batch's frames the device has chosen, by the same rule."""
        work, now = self._under_way.popleft(), time.monotonic()
        latest, hit = self._aside(work.channel, False), self._aside(work.channel, True)
        latest.source = None
        for one in outcomes:
            if isinstance(one, Processed) and one.sound_count:
                peaks = [rows for rows in one.results if rows.label.type_name == "peaks"]
                latest.source = _Finished(work, one.series_uid, one.frames, one.corrupt, peaks, now)
                if work.hit_finder and not (peaks and peaks[0].label.name == work.hit_finder[0]):
                    hit.source = None  # the analysis has failed, so the device may have copied any frame
                elif peaks and _values(peaks[0])["hit"].any():
                    hit.source = latest.source
        self._finished = batch.number
        while self._after_batch and self._after_batch[0][0] <= self._finished:
            self._after_batch.popleft()[1]()

    def hold(self, request: Hold) -> Future[HeldFrame | None]:
        """Copy a frame now. Which one it is becomes known when the batches under way have finished."""
        answer: Future[HeldFrame | None] = Future()
        answer.set_running_or_notify_cancel()
        owned = {token for token, held in self._held.items() if held.owner == request.owner}
        unwanted = [self._held.pop(token).pixels for token in owned.difference(request.still_wanted)]
        aside = self._aside(request.channel, request.is_hit)
        if self._in_place and self._in_place[0].channel == request.channel and not request.is_hit:
            self._put_aside(*self._in_place)
            self._in_place = None
        if self._is_abandoned or aside.pixels is None:
            answer.set_result(None)
            return answer
        size, queue, since_batch = aside.pixels.size, self._device.compute_queue, aside.since_batch
        pixels = next((one for one in unwanted if one.size == size), None) or self._new_buffer(size)
        copied = cl.enqueue_copy(queue, pixels, aside.pixels)
        queue.flush()

        def describe() -> None:
            source = aside.source
            if self._is_abandoned or source is None or source.work.number < since_batch:
                answer.set_result(None)
            else:
                self._held[token := secrets.token_hex(6)] = _Held(pixels, copied, source.work, request.owner)
                answer.set_result(_describe(token, source, request.is_hit))

        if self._enqueued <= self._finished:
            describe()
        else:
            self._after_batch.append((self._enqueued, describe))
        return answer

    def bin(self, token: str, window: Window) -> Future[Binned | None]:
        """The means of a held frame's valid pixels after corrections, or None if it is held no longer."""
        return self._binner.submit(partial(self._bin, token, window))

    def abandon(self) -> None:
        self._is_abandoned, self._in_place = True, None
        while self._after_batch:
            self._after_batch.popleft()[1]()

    def _aside(self, channel: str, is_hit: bool) -> _Aside:
        return self._asides.get((channel, is_hit)) or self._asides.setdefault((channel, is_hit), _Aside())

    def _note_enqueued(
        self, work: _Work, batch: Batch, outputs: Mapping[str, Mapping[str, cl.Buffer]]
    ) -> None:
        self._in_place, self._enqueued = (work, batch), work.number
        if work.hit_finder:
            name, min_peaks = work.hit_finder
            self._put_aside(work, batch, outputs[name]["found"], min_peaks)

    def _put_aside(self, work: _Work, batch: Batch, found: cl.Buffer | None = None, least: int = 0) -> None:
        aside, size = self._aside(work.channel, least > 0), work.feed.stride_bytes
        frames, status = batch.arguments[:2]
        try:
            if aside.pixels is None or aside.pixels.size < size:
                aside.pixels, aside.since_batch = self._new_buffer(size), work.number
            sizes = batch.count, size // _VECTOR_BYTES
            self._keep(
                batch.queue, *self._keep_size, frames, status, found or status, least, *sizes, aside.pixels
            )
        except cl.MemoryError:
            aside.pixels = None
            log.warn("memory", "http: the device has no memory left for the frames of the dashboard")

    def _new_buffer(self, size_bytes: int) -> cl.Buffer:
        """Unlike `Device.allocate`, this does not wait for the device."""
        return cl.Buffer(self._device.context, cl.mem_flags.READ_WRITE, size_bytes)

    def _bin(self, token: str, window: Window) -> Binned | None:
        if (held := self._held.get(token)) is None:
            return None
        device, work = self._device, held.work
        kernel = work.feed.kernel("image.cl", "bin_window", arguments=[None, *[np.uint32] * 4])
        device.wait(held.copied)
        # The kernel reads no status, so any buffer will do for that.
        batch = work.feed.batch(
            device.side_queue, np.zeros(1, np.int64), held.pixels, work.validity, work.validity
        )
        kernel.over(
            batch,
            window.columns,
            window.rows,
            self._image,
            window.top,
            window.left,
            window.columns,
            window.bin,
        )
        assert batch.last_event
        device.wait(batch.last_event)
        image = device.download(self._image, np.float32, (window.rows, window.columns))
        began, ended = device_times(batch.last_event, batch.last_event) or (0, 0)
        cost_s = (ended - began) / 1e9
        # If it was let go meanwhile, another frame may have been copied into its buffer.
        return Binned(image, cost_s) if token in self._held else None


def _values(rows: Rows) -> dict[str, NDArray[Any]]:
    return {array.name: array.values for array in rows.arrays}


def _describe(token: str, source: _Finished, is_hit: bool) -> HeldFrame:
    sound = np.delete(source.frames, list(source.corrupt))
    row = int(np.flatnonzero(_values(source.peaks[0])["hit"])[-1]) if is_hit else len(sound) - 1
    peaks = []
    for rows in source.peaks:
        values = _values(rows)
        first = int(values["count"][:row].sum())
        listed = slice(first, first + values["count"].item(row))
        places = np.column_stack([values["row"][listed], values["column"][listed]])
        peaks.append(Peaks(rows.label.name, values["found"].item(row), values["hit"].item(row), places))
    feed, uid = source.work.feed, source.series_uid
    number, age_s = source.work.series_numbers[uid], time.monotonic() - source.at
    return HeldFrame(token, uid, number, sound.item(row), feed.shape, feed.unit, peaks, age_s)
