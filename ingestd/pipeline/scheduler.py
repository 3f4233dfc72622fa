"""Frames that wait for the device, and the cutting of batches from them."""

from __future__ import annotations

import itertools
import logging
import math
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ingestd.calibration.corrections import Shape
from ingestd.device.queues import Job, Pipeline
from ingestd.errors import DeviceError, UserError
from ingestd.formats.events import Layout
from ingestd.pipeline.chains import Preparer, Request, Setup
from ingestd.series.series import Counters, Run, Series
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import Worker

MAX_LANES_PER_SERIES = 512
# A setup may hold accumulators, so those further back wait for their turn.
_LANES_SET_UP_AHEAD = 8

logger = logging.getLogger(__name__)
log = RateLimitedLog(logger)


@dataclass(eq=False)
class Lane:
    """The frames of one series, channel, shape and type, under one recipe."""

    series: Series
    request: Request
    preparer: Preparer
    setup: Future[Setup | None] | None = None
    """Once begun. Its result is None where the settings do not suit these frames, which are then dropped."""
    processed: int = 0
    runs: deque[Run] = field(default_factory=deque)
    jobs_in_flight: int = 0

    @property
    def channel(self) -> str:
        return self.request.channel

    @property
    def is_drained(self) -> bool:
        return not self.runs and not self.jobs_in_flight


class Scheduler:
    """Launches the oldest frames first, with all of their lane that fit into one batch."""

    def __init__(self, pipeline: Pipeline, preparer: Preparer, worker: Worker, counters: Counters) -> None:
        self._pipeline = pipeline
        self._preparer = preparer
        self._worker = worker
        self._counters = counters
        self._lanes: dict[Series, dict[tuple[str, Shape, np.dtype[Any]], Lane]] = {}
        self._retired: list[Lane] = []
        # By the lane's key, or by channel for what is only announced. They outlast a change of recipe.
        self._requests: dict[Series, dict[object, tuple[Request, Future[Any]]]] = {}
        self._backlog: set[Lane] = set()
        self._order = itertools.count()
        self._obstacles_logged: set[str] = set()

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    @property
    def has_retired(self) -> bool:
        return bool(self._retired)

    def switch_to(self, preparer: Preparer) -> None:
        """Frames that come from now on get new lanes. Those that wait keep their recipe."""
        self._preparer = preparer
        self._retired += [lane for lanes in self._lanes.values() for lane in lanes.values()]
        self._lanes.clear()

    def requests_in_use(self) -> list[tuple[Series, Request]]:
        """The open series' kinds of frame that the settings suit. From any thread; waits for the worker."""
        return [
            (series, request)
            for series, requests in self._requests.copy().items()
            for request, preparation in requests.copy().values()
            if series.reason is None and not preparation.exception() and preparation.result()
        ]

    def take_retired(self) -> list[Lane]:
        """Lanes of an earlier recipe in which nothing is left."""
        drained = [lane for lane in self._retired if lane.is_drained]
        self._retired = [lane for lane in self._retired if not lane.is_drained]
        return drained

    def expect(self, series: Series) -> None:
        """Begin to prepare for what a start message announces. A wrong guess costs only the work."""
        if series.start is None or (layout := series.start.announced) is None:
            return
        for channel in series.start.channels[:4]:
            request = _request(series, channel, layout)
            work = self._worker.submit(partial(self._prepare_ahead, self._preparer, request))
            self._requests.setdefault(series, {})[channel] = request, work

    def add(self, series: Series, run: Run) -> None:
        frames, lanes = run.frames, self._lanes.setdefault(series, {})
        key = (frames.channel, frames.layout.shape, frames.layout.dtype)
        if key not in lanes:
            if len(lanes) == MAX_LANES_PER_SERIES:
                log.warn(
                    "shapes",
                    f"{series}: frames are dropped: it has over {MAX_LANES_PER_SERIES} shapes and types",
                )
                _drop(series, run)
                return
            lanes[key] = Lane(series, _request(series, frames.channel, frames.layout), self._preparer)
            if len(self._backlog) < _LANES_SET_UP_AHEAD:
                self._begin(lanes[key])
            series.lanes_of[frames.channel] += 1
        run.order = next(self._order)
        lanes[key].runs.append(run)
        self._backlog.add(lanes[key])

    def launch(self) -> bool:
        """Start a batch if one is due and a buffer set is free. Returns whether anything happened."""
        if not self._backlog or not self._pipeline.has_room:
            return False
        lane = min(self._backlog, key=lambda lane: lane.runs[0].order)
        preparation = lane.setup or self._begin(lane)
        if not preparation.done():
            return False
        if (setup := preparation.result()) is None:
            self._drop_runs(lane, list(lane.runs))
            return True
        runs = self._cut_batch(lane, setup)
        if not lane.runs:
            self._backlog.remove(lane)
        frames = np.concatenate([run.frames.numbers for run in runs])
        if host_decode_reason := self._pipeline.decoder.host_decode_reason(runs[0].frames.layout):
            self._counters.decoded_on_host += len(frames)
            if host_decode_reason not in self._obstacles_logged:
                self._obstacles_logged.add(host_decode_reason)
                logger.warning(
                    "%s are decoded on the host, which is slower than the device", host_decode_reason
                )
        lane.jobs_in_flight += 1
        self._counters.batches += 1
        self._pipeline.submit(Job(setup, runs, frames, lane))
        return True

    def shed_oldest_slot(self) -> None:
        """Drop the waiting frames of one slot, the oldest that forwarding does not hold anyway."""
        candidates = [run for lane in self._backlog for run in lane.runs if not run.slot.forward_holds]
        if candidates:
            slot = min(candidates, key=lambda run: run.order).slot
            for lane in list(self._backlog):
                self._drop_runs(lane, [run for run in lane.runs if run.slot is slot])
            log.warn(
                "full", "the ring is full, so frames are dropped from analysis (input.when_full is drop)"
            )

    def drop_backlog(self) -> None:
        for lane in list(self._backlog):
            self._drop_runs(lane, list(lane.runs))

    def take_drained(self, series: Series) -> list[Lane] | None:
        """A closed series' lanes, once nothing is left in them; until then None."""
        if any(lane.series is series for lane in self._retired):
            return None
        if all(lane.is_drained for lane in self._lanes.get(series, {}).values()):
            self._requests.pop(series, None)
            return list(self._lanes.pop(series, {}).values())
        return None

    def _begin(self, lane: Lane) -> Future[Setup | None]:
        request = lane.request
        lane.setup = self._worker.submit(partial(self._set_up, lane.preparer, lane.series, request))
        requests = self._requests.setdefault(lane.series, {})
        requests[request.channel, request.shape, request.dtype] = request, lane.setup
        requests.pop(request.channel, None)
        return lane.setup

    def _drop_runs(self, lane: Lane, runs: list[Run]) -> None:
        dropped = set(map(id, runs))
        lane.runs = deque(run for run in lane.runs if id(run) not in dropped)
        for run in runs:
            _drop(lane.series, run)
        if not lane.runs:
            self._backlog.remove(lane)

    def _cut_batch(self, lane: Lane, setup: Setup) -> list[Run]:
        pipeline, first = self._pipeline, lane.runs[0]
        layout, in_place = first.frames.layout, pipeline.is_read_in_place(first)
        frames_left = min(setup.prepared.max_frames, pipeline.max_frames(layout))
        bytes_left = pipeline.wire_bytes
        numbers: list[NDArray[np.int64]] = []
        # Frames of a channel keep their order where its shape or type changes.
        siblings = (
            other for other in self._backlog if (other.series, other.channel) == (lane.series, lane.channel)
        )
        turn_ends = min((other.runs[0].order for other in siblings if other is not lane), default=math.inf)
        for run in itertools.takewhile(lambda run: run.order < turn_ends, lane.runs):
            frames = run.frames
            if not frames_left or frames.layout != layout or pipeline.is_read_in_place(run) != in_place:
                break
            count, extent = min(len(frames), frames_left), frames.extent
            if extent > bytes_left:
                ends = frames.offsets + frames.sizes - frames.offsets[0]
                count = min(count, int(ends.searchsorted(bytes_left, "right")))
            numbers.append(frames.numbers[: count if numbers else max(1, count)])
            if count < len(frames):
                break
            frames_left -= count
            bytes_left -= extent

        wanted = setup.prepared.frames_that_fit(np.concatenate(numbers))
        runs = []
        while wanted:
            runs.append(
                lane.runs.popleft() if len(lane.runs[0].frames) <= wanted else lane.runs[0].split(wanted)
            )
            wanted -= len(runs[-1].frames)
        return runs

    def _set_up(self, preparer: Preparer, series: Series, request: Request) -> Setup | None:
        where = f"{series}, channel {request.channel}"
        try:
            setup = preparer.setup(request)
            self._pipeline.reserve(setup.prepared)
        except DeviceError:
            raise
        except (UserError, MemoryError, cl.MemoryError) as error:
            log.warn("misfit", f"{where}: frames are dropped: {error}")
            return None
        for key in preparer.recipe.omissions(request.channel):
            log.warn(
                "omission", f"{where}: corrections.{key} has no file for this channel, and is not applied"
            )
        return setup

    def _prepare_ahead(self, preparer: Preparer, request: Request) -> bool:
        """What goes wrong here is reported when frames do come."""
        self._pipeline.reserve(preparer.prepare(request)[0])
        return True


def _request(series: Series, channel: str, layout: Layout) -> Request:
    error_value = series.start.error_value if series.start else None
    flags = series.key.family.flags_invalid_pixels
    return Request(channel, layout.shape, layout.dtype, flags, error_value, series.mask_for(channel))


def _drop(series: Series, run: Run) -> None:
    series.mark_dropped(run.frames.channel, run.frames.numbers.tolist())
    run.slot.release()
