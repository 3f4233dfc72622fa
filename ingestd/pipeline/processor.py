"""Frames in, outcomes out. The daemon, a cluster's workers and `ingestd.process` all drive this class."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, MutableMapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl

from ingestd.device.frame_group import FrameGroup
from ingestd.device.queues import DeviceQueues
from ingestd.errors import ConfigError, DeviceError, UserError
from ingestd.formats.events import PACKED_BITS
from ingestd.pipeline.backlog import Backlog, Part
from ingestd.pipeline.batch import BatchWork
from ingestd.pipeline.chains import ChainCache, FrameSpec, Step
from ingestd.pipeline.outcomes import (
    AnalysisFailed,
    Dropped,
    Finished,
    Outcome,
    Processed,
    Retired,
    Snapshots,
    Source,
)
from ingestd.pipeline.previews import Previews
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.series_work import FrameQueue, SeriesWork, Setup
from ingestd.receive.ring import Slot
from ingestd.series.series import SeriesInfo
from ingestd.util.limits import MAX_SUMMARISING_SERIES
from ingestd.util.threads import Worker

MAX_QUEUES_PER_SERIES = 512
# A setup may hold accumulators, so only the queues whose turn is near get one.
_QUEUES_SET_UP_AHEAD = 8
_ANNOUNCED_CHANNELS = 4
_TOO_MANY_KINDS = f"It has over {MAX_QUEUES_PER_SERIES} shapes and types, so further frames are dropped."

logger = logging.getLogger(__name__)


@dataclass
class Totals:
    """What one Processor has done since it was made."""

    added: int = 0
    processed: int = 0
    corrupt: int = 0
    dropped: int = 0
    decoded_on_host: int = 0
    batches: int = 0
    batches_done: int = 0
    latency_s: float = 0.0
    """From a batch's first frame in the ring to its results, summed over the batches."""


class FramesInUse(NamedTuple):
    """A kind of frame that an open series has, or has announced."""

    series: SeriesInfo
    spec: FrameSpec
    is_suited: bool
    """Such frames have been set up for. Otherwise only the shapes of files are compared with theirs."""


class Processor:
    """`open` a series, `add` its frames, `close` it, and `poll` for the outcomes.

    It belongs to one thread, except for `prepare` and `discard`. No other method waits: compiling,
    allocating and summarising happen on a worker thread.
    """

    def __init__(
        self,
        device_queues: DeviceQueues,
        config: ProcessingConfig,
        *,
        expected: FrameSpec | None = None,
        steps: MutableMapping[tuple[Any, ...], Step] | None = None,
    ) -> None:
        """Get ready for the `expected` frames, or else the usual ones. Raises UserError if they do not suit.

        `steps` keeps the analyses' plans for a later Processor on the same queues.
        """
        self.device_queues = device_queues
        self.totals = Totals()
        self.is_abandoned = False
        self._steps: MutableMapping[tuple[Any, ...], Step] = WeakValueDictionary() if steps is None else steps
        self._chains = self._new_chains(config)
        self._prepared = {config.serial: self._chains}
        if expected:
            self._chains.get(expected)
        else:
            self._chains.warm_up()
        self.previews = Previews(device_queues.device) if config.has_previews else None
        self._worker = Worker("prepare")
        self._series: dict[str, SeriesWork] = {}
        self._order = itertools.count()
        self._backlog = Backlog(device_queues)
        self._to_set_up: deque[FrameQueue] = deque()
        self._set_up_ahead: list[FrameQueue] = []
        self._anticipating: Future[None] | None = None
        self._batches: deque[BatchWork] = deque()
        self._abandoned: list[BatchWork] = []
        self._to_review: dict[SeriesWork, None] = {}
        self._conclusions: deque[tuple[Future[list[Outcome]], SeriesWork, list[Outcome]]] = deque()
        """Work on summaries, and the outcomes that follow it."""
        self._outcomes: list[Outcome] = []
        self._host_decoding_logged: set[str] = set()

    @property
    def config(self) -> ProcessingConfig:
        """The settings that a series gets when it opens."""
        return self._chains.config

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    @property
    def is_busy(self) -> bool:
        """Whether `poll` will return more without further input."""
        return bool(self._backlog or self._batches or self._to_review or self._conclusions or self._outcomes)

    @property
    def oldest_batch_submitted_at(self) -> float | None:
        return self._batches[0].job.submitted_at if self._batches else None

    @property
    def waiting_slots(self) -> Collection[Slot]:
        """The slots in which frames wait for the device, the oldest first."""
        return self._backlog.slots.keys()

    def open(self, series: SeriesInfo, config: int | None = None) -> None:
        """`config` is the serial number of prepared settings, which the series keeps through a reload."""
        chains = self._chains if config is None else self._prepared[config]
        work = self._series[series.uid] = SeriesWork(series, chains, next(self._order))
        work.has_own_config = config is not None
        # Under load the worker is needed for frames that have arrived, so announcements are ignored.
        if not (self._backlog or self.is_abandoned) and (not self._anticipating or self._anticipating.done()):
            specs = [spec for spec in _announced(series) if not chains.cached(spec)]
            # Nobody reads its errors. They come up again if such frames do arrive.
            for spec in specs:
                self._anticipating = self._worker.submit(partial(chains.anticipate, spec))

    def add(self, series_uid: str, group: FrameGroup) -> None:
        """Queue frames of an open series. The Processor releases their lease."""
        series, frames = self._series[series_uid], group.frames
        self.totals.added += len(frames)
        source = Source.of(frames)
        bits, assembly = PACKED_BITS.get(frames.layout.codec), frames.layout.assembly
        key = series.chains.config.serial, source, frames.high_gain, bits, assembly
        if (queue := series.queues.get(key)) is None:
            spec = FrameSpec.of(series.info, frames.channel, frames.layout, frames.high_gain)
            queue = FrameQueue(series, series.chains, spec, source)
            if len(series.queues) >= MAX_QUEUES_PER_SERIES:
                self._outcomes += series.warn([_TOO_MANY_KINDS])
            elif not self.is_abandoned:
                series.queues[key] = queue
                series.specs.setdefault(source, (spec, False))
                self._set_up_at_once(queue)
        if self.is_abandoned or key not in series.queues:
            self._drop([Part(queue, [group])])
            return
        if not (queue.groups or queue.setup or queue.setting_up):
            self._to_set_up.append(queue)
        self._backlog.add(queue, group)

    def chains_of(self, series_uid: str) -> ChainCache:
        """Those that an open series' next frames get."""
        return self._series[series_uid].chains

    def close(self, series_uid: str) -> None:
        """No more frames will be added. The series' last outcome is `Finished`."""
        series = self._series[series_uid]
        series.is_closed = True
        self._to_review[series] = None

    def take_snapshots(self, series_uid: str, names: Collection[str]) -> None:
        """Have `poll` return one `Snapshots`, with what these analyses have gathered of an open series."""
        series = self._series[series_uid]
        if series.may_have_summaries and not self.is_abandoned:
            wanted = {
                name: since for name, since in series.chains.config.unchanged_since.items() if name in names
            }
            self._conclusions.append(
                (self._worker.submit(partial(series.take_snapshots, wanted)), series, [])
            )
        else:
            self._outcomes.append(Snapshots(series_uid, []))

    def poll(self, *, may_launch: bool = True) -> list[Outcome]:
        """Collect finished batches, launch new ones, and return what has happened since the last call.

        Raises DeviceError, or an error of PyOpenCL, when the device fails. Call `abandon` then.
        """
        if not self.is_abandoned:
            self.device_queues.note_timings()
        while self._batches and self.device_queues.collect():
            self._finish_batch()
        if self._to_review or self._conclusions:
            self._collect_conclusions()
        if self._to_set_up or self._set_up_ahead:
            self._set_up_next()
        while may_launch and self._may_begin_more and self._launch():
            pass
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def drop_slots(self, slots: Collection[Slot]) -> None:
        """Drop the frames that wait in these slots."""
        self._drop(
            self._backlog.take_where(lambda _, group: any(slot in slots for slot in group.lease.slots))
        )

    def drop_closed_series(self) -> bool:
        """Drop the waiting frames of the series that have closed. Returns whether there were any."""
        parts = self._backlog.take_where(lambda queue, _: queue.series.is_closed)
        self._drop(parts)
        return bool(parts)

    def abandon(self) -> None:
        """Stop using the device. All frames that have no result yet, and all later ones, are dropped."""
        self.is_abandoned = True
        if self.previews:
            self.previews.abandon()
        # The batches are kept, since deleting the events of a hung device would block.
        self._abandoned += self._batches
        for work, series, last in self._conclusions:
            is_made = work.done() and not work.exception()
            self._outcomes += [*(work.result() if is_made else _abandoned_summaries(series)), *last]
        self._conclusions.clear()
        self._set_up_ahead.clear()
        while self._batches:
            batch = self._batches.popleft()
            batch.job.release()
            for queue, groups in batch.parts:
                queue.batches_under_way -= 1
                self._report_dropped(queue, groups)
        self._drop(self._backlog.take_where(lambda *_: True))

    def shut_down(self) -> None:
        """End the worker thread. The device's queues can then serve another Processor."""
        self._worker.close()

    def prepare(self, config: ProcessingConfig, in_use: Callable[[], Iterable[FramesInUse]] = tuple) -> None:
        """Compile and allocate for new settings beside those in force. It waits, so it needs its own thread.

        Raises ConfigError if they do not fit the frames that `in_use` returns.
        """
        chains = self._new_chains(config)
        chains.warm_up()
        # Twice, for a series that opens during the first pass. The second finds the rest in the cache.
        for series, spec, is_suited in (frames for _ in range(2) for frames in in_use()):
            try:
                if is_suited:
                    chains.get(spec, strict=True)
                elif not spec.misfit_under(self.config) and (misfit := spec.misfit_under(config)):
                    raise misfit
            except DeviceError:
                raise
            except UserError as error:
                raise ConfigError(
                    f"it does not fit the running {series}, channel {spec.channel}: {error}; "
                    "if it is meant for a later series, reload once this one has closed"
                ) from error
        self._prepared[config.serial] = chains

    def discard(self, serial: int) -> None:
        """Free settings that no further series will get."""
        self._prepared.pop(serial, None)

    def reconfigure(self, serial: int) -> None:
        """Give prepared settings to the open series and all later ones. Frames that wait keep theirs."""
        self._chains = self._prepared[serial]
        for series in self._series.values():
            if not (series.is_closed or series.has_own_config):
                series.chains, series.is_reconfigured = self._chains, True
                self._to_review[series] = None

    def frames_in_use(self) -> list[FramesInUse]:
        """What new settings have to fit."""
        found = []
        for series in self._series.values():
            if not (series.is_closed or series.has_own_config):
                found += [FramesInUse(series.info, *entry) for entry in series.specs.values()]
                arrived = {source.channel for source in series.specs}
                found += [
                    FramesInUse(series.info, one, False)
                    for one in _announced(series.info)
                    if one.channel not in arrived
                ]
        return found

    @property
    def _may_begin_more(self) -> bool:
        return len(self._conclusions) < MAX_SUMMARISING_SERIES

    def _new_chains(self, config: ProcessingConfig) -> ChainCache:
        queues = self.device_queues
        return ChainCache(queues.device, config, queues.batch_bytes, self._steps, queues.reserve)

    def _set_up_at_once(self, queue: FrameQueue) -> bool:
        """Give a queue its setup if that needs no work on the device. Returns whether it did."""
        found = queue.chains.cached(queue.spec)
        if found and not any(step.plan.summarises for step in found[0].steps):
            chain, validity = found
            queue.adopt(Setup(chain, validity, chain.steps, failures=chain.failures))
        return queue.setup is not None

    def _set_up_next(self) -> None:
        """Have the worker set up the queues whose turn comes next."""
        for queue in self._set_up_ahead:
            if not queue.setup and queue.setting_up and queue.setting_up.done():
                queue.adopt(queue.setting_up.result())
        self._set_up_ahead = [
            queue for queue in self._set_up_ahead if queue.groups and not queue.has_launched
        ]
        while self._to_set_up and len(self._set_up_ahead) < _QUEUES_SET_UP_AHEAD and self._may_begin_more:
            queue = self._to_set_up.popleft()
            if queue.groups and not (queue.setting_up or queue.setup or self._set_up_at_once(queue)):
                self._set_up_on_worker(queue)

    def _set_up_on_worker(self, queue: FrameQueue) -> Future[Setup | None]:
        def work() -> Setup | None:
            try:
                chain, validity = queue.chains.get(queue.spec)
                return queue.series.begin_summaries(queue, chain, validity)
            except DeviceError:
                raise
            except (UserError, MemoryError, cl.MemoryError) as error:
                queue.misfit = f"Channel {queue.spec.channel}: frames are dropped: {error}"
                return None

        queue.series.may_have_summaries = True
        queue.setting_up = self._worker.submit(work)
        self._set_up_ahead.append(queue)
        return queue.setting_up

    def _launch(self) -> bool:
        """Start a batch of the oldest frames, if they and the device are ready. Returns whether to go on."""
        if not self._backlog or not self.device_queues.has_room:
            return False
        queue = self._backlog.oldest
        if queue.setup is None:
            if not (setting_up := queue.setting_up or self._set_up_on_worker(queue)).done():
                return False
            queue.adopt(setting_up.result())
        if queue.setup is None:
            self._outcomes += queue.series.warn(filter(None, [queue.misfit]))
            self._drop([self._backlog.take_oldest()])
            return True
        self.totals.batches += 1
        batch = BatchWork(self.totals.batches, queue.setup, self._backlog.take_batch(queue.setup))
        for part in batch.parts:
            part.queue.batches_under_way += 1
            if not part.queue.has_launched:
                self._outcomes += part.queue.series.warn(queue.setup.chain.feed.calibration.warnings)
            part.queue.has_launched = True
        self._batches.append(batch)
        if self.previews:
            self.previews.begin(batch)
        if reason := self.device_queues.host_decode_reason(batch.job.groups[0].frames.layout):
            self.totals.decoded_on_host += len(batch.job.frames)
            if reason not in self._host_decoding_logged:
                self._host_decoding_logged.add(reason)
                logger.warning("%s are decoded on the host, which is slower than the device", reason)
        self.device_queues.submit(batch.job)
        batch.gather_columns()
        return True

    def _finish_batch(self) -> None:
        batch, totals = self._batches[0], self.totals
        outcomes = batch.outcomes()
        # Only now do the frames count as processed: until their results exist, `abandon` must find them.
        self._batches.popleft()
        self._outcomes += outcomes
        if self.previews:
            self.previews.finish(batch, outcomes)
        for outcome in outcomes:
            series = self._series[outcome.series_uid]
            if isinstance(outcome, AnalysisFailed):
                series.failed_analyses.add(outcome.name)
            if not isinstance(outcome, Processed):
                continue
            series.processed[outcome.source.channel] += outcome.sound_count
            series.summarised_by.update(label.name for label in outcome.summarised_by)
            totals.processed += outcome.sound_count
            totals.corrupt += len(outcome.corrupt)
            totals.latency_s += 0 if outcome.origin.position else outcome.latency_s
        totals.batches_done += 1
        for queue, _ in batch.parts:
            queue.batches_under_way -= 1
            if queue.series.is_closed or queue.series.is_reconfigured:
                self._to_review[queue.series] = None

    def _drop(self, parts: list[Part]) -> None:
        for queue, groups in parts:
            for group in groups:
                group.lease.release()
            self._report_dropped(queue, groups)

    def _report_dropped(self, queue: FrameQueue, groups: list[FrameGroup]) -> None:
        frames = np.concatenate([group.frames.numbers for group in groups])
        self.totals.dropped += len(frames)
        self._outcomes.append(Dropped(queue.series.info.uid, queue.spec.channel, frames))
        self._to_review[queue.series] = None

    def _collect_conclusions(self) -> None:
        """Finish the series, and the old settings of series, whose frames are all done."""
        for series in sorted(self._to_review, key=lambda one: one.order):
            if series.is_closed:
                if all(queue.is_drained for queue in series.queues.values()):
                    del self._series[series.info.uid]
                    # Queues refer to their series, and that cycle would keep its accumulators on the device.
                    series.queues.clear()
                    self._conclude(series, None, Finished(series.info.uid))
            elif series.is_reconfigured:
                old = [key for key, queue in series.queues.items() if queue.chains is not series.chains]
                if all(series.queues[key].is_drained for key in old):
                    for key in old:
                        del series.queues[key]
                    series.is_reconfigured, config = False, series.chains.config
                    self._conclude(series, config.unchanged_since, Retired(series.info.uid, config.serial))
        self._to_review.clear()
        while self._conclusions and (work := self._conclusions[0][0]).done():
            self._outcomes += work.result()
            self._outcomes += self._conclusions.popleft()[2]

    def _conclude(
        self, series: SeriesWork, going_on: dict[str, int] | None, last: Retired | Finished
    ) -> None:
        # Series finish in order. One that was dropped whole need not wait for the summaries of others.
        has_to_queue = series.may_have_summaries or (series.processed and self._conclusions)
        if has_to_queue and not self.is_abandoned:
            self._conclusions.append(
                (self._worker.submit(partial(series.finish_summaries, going_on)), series, [last])
            )
        else:
            self._outcomes += [*_abandoned_summaries(series), last]


def _abandoned_summaries(series: SeriesWork) -> list[Outcome]:
    cause = "processing stopped before the summary was made"
    return [AnalysisFailed(series.info.uid, name, cause, is_abandoned=True) for name in series.summarised_by]


def _announced(series: SeriesInfo) -> list[FrameSpec]:
    if series.start is None or (layout := series.start.announced) is None:
        return []
    return [FrameSpec.of(series, channel, layout) for channel in series.start.channels[:_ANNOUNCED_CHANNELS]]
