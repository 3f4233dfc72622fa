"""The thread between the ring and the outputs: parse, account, launch, collect, publish.

It never waits for the device or for a reader. Compiling and summarising happen on a worker thread.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Protocol

import numpy as np

from ingestd.analyses.base import Summary
from ingestd.config.schema import Input
from ingestd.device.queues import Job, Pipeline
from ingestd.formats.events import Frames, Messages, Start, Unreadable
from ingestd.formats.parser import Parser
from ingestd.live.pacing import MAX_POLL_S, MIN_POLL_S, Manner, Pacing
from ingestd.output.conclusions import Conclusion, publish_finished
from ingestd.pipeline.chains import Prepared, Preparer
from ingestd.pipeline.outcomes import Origin, Processed, Summarised, summarise, take_results
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.scheduler import Lane, Scheduler
from ingestd.receive.ring import Ring
from ingestd.receive.span import Connection, Span, count_senders, merge_spans
from ingestd.series.series import Counters, Run, Series
from ingestd.series.tracker import Item, Tracker
from ingestd.util.limits import MAX_CLOSING_SERIES, MAX_CONCLUDING
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import Doorbell, Worker, fulfil, spin_while

IDLE_WAIT_S = 0.05
# Bounds a round's work.
MESSAGES_A_ROUND = 16384

log = RateLimitedLog(logging.getLogger(__name__))


class Sink(Protocol):
    """Where results go: the outputs, or a cluster's coordinator."""

    recipe: ProcessingConfig

    @property
    def fullness(self) -> float: ...
    @property
    def is_full(self) -> bool: ...
    @property
    def is_overfull(self) -> bool: ...
    def start(self, series: Series) -> None: ...
    def batch(
        self, series: Series, recipe: ProcessingConfig, batch: Processed, summaries: Mapping[str, Summary]
    ) -> None: ...
    def summary(self, series: Series, recipe: ProcessingConfig, summary: Summarised) -> None: ...
    def end(self, series: Series) -> None: ...


class Tracking(Protocol):
    """A `Tracker`, or a worker's stand-in for that of its cluster."""

    now: float
    open: list[Series]

    @property
    def has_timers(self) -> bool: ...
    def start(self, start: Start, connection: Connection) -> None: ...
    def add(self, item: Item, connection: Connection) -> None: ...
    def tick(self) -> None: ...
    def close_all(self) -> None: ...


class Engine:
    def __init__(
        self,
        settings: Input,
        ring: Ring,
        connections: list[Connection],
        pipeline: Pipeline,
        preparer: Preparer,
        results: Sink,
        make_tracker: "Callable[[Engine], Tracking] | None" = None,
    ) -> None:
        self.counters = Counters()
        self.alive_at = time.monotonic()
        """When it last went round. It falls behind only if a driver call hangs."""
        self.busy_s = 0.0
        self.batches_settled = 0
        self.latency_s = 0.0
        """Summed over those batches."""
        self.last_previewed: Prepared | None = None
        self.connections = connections
        self.worker = Worker("prepare")
        self.tracker: Tracking = (
            make_tracker(self)
            if make_tracker
            else Tracker(settings, self.counters, self, lambda: count_senders(connections))
        )
        self.scheduler = Scheduler(pipeline, preparer, self.worker, self.counters)
        self._settings = settings
        self._ring = ring
        self._pipeline = pipeline
        self._results = results
        self._inbox: deque[Span] = deque()
        self._doorbell = Doorbell()
        self._parsers: dict[int, Parser] = {}
        self._closing: list[Series] = []
        self._concluding: deque[Conclusion] = deque()
        self._calls: deque[tuple[Future[None], Callable[[], None]]] = deque()
        self._pacing = Pacing(ring, may_spin=pipeline.device.is_gpu)
        self._is_behind = False
        self._finish_by = math.inf

    def deliver(self, span: Span) -> None:
        """From any thread."""
        span.slot.hold()
        self._inbox.append(span)
        if not span.more_follows:
            self._doorbell.ring()

    @property
    def has_old_summaries(self) -> bool:
        """Whether summaries of an earlier recipe may be still to come."""
        return self.scheduler.has_retired or bool(self._concluding)

    def call(self, work: Callable[[], None]) -> Future[None]:
        """From any thread: have the engine's thread do something between two batches."""
        done: Future[None] = Future()
        self._calls.append((done, work))
        self._doorbell.ring()
        return done

    def finish(self, deadline: float) -> None:
        """From any thread, once nothing more is delivered: drain, and make `run` return by the deadline."""
        self._finish_by = deadline
        self._doorbell.ring()

    def run(self) -> None:
        """Raises DeviceError, or PyOpenCL's, when the device fails. `abandon` then settles the ledgers."""
        self.alive_at = time.monotonic()
        while self._finish_by == math.inf:
            self._go_round()
        self._take_in()
        self.tracker.close_all()
        while time.monotonic() < self._finish_by and (
            self._closing or self._concluding or self.tracker.has_timers
        ):
            self._go_round()

    def abandon(self) -> None:
        """After `run`: count all that is left as dropped, and publish the ledgers."""
        self._take_in()
        self.tracker.close_all()
        self.scheduler.drop_backlog()
        for job in self._pipeline.jobs:
            if job.owner.jobs_in_flight:
                job.owner.jobs_in_flight -= 1
                job.owner.series.mark_dropped(job.owner.channel, job.frames.tolist())
        for series in [*(entry.series for entry in self._concluding if entry.ends), *self._closing]:
            self._results.end(series)
        self._concluding.clear()
        self._closing.clear()

    def discard_until_finished(self) -> None:
        """After a failure: keep the ring moving, so that forwarding can finish, and count what comes."""
        while self._finish_by == math.inf:
            self._doorbell.wait(IDLE_WAIT_S)
            self._answer_calls()
            self._take_in()
            self.scheduler.drop_backlog()

    def on_open(self, series: Series) -> None:
        self.scheduler.expect(series)
        self._results.start(series)

    def on_frames(self, series: Series, run: Run) -> None:
        self.scheduler.add(series, run)

    def on_close(self, series: Series) -> None:
        self._closing.append(series)

    def _go_round(self) -> None:
        self._pause()
        began = time.monotonic()
        held_back = self._ring.holding_back
        # Frames that wait for their start may fill the ring too. Their timer must run, or none would.
        is_our_doing = (
            self.scheduler.has_backlog or self._pipeline.jobs or self._ring.forwarding or self._inbox
        )
        if not (held_back and is_our_doing) and not self._is_behind:
            self.tracker.now += min(began - self.alive_at, 5 * IDLE_WAIT_S)
        self.alive_at = began

        self._answer_calls()
        self._pipeline.collect(self._settle)
        drops = self._settings.when_full == "drop"
        taken: list[Span] = []
        is_crowded = len(self._closing) > MAX_CLOSING_SERIES
        if not drops and (is_crowded or self._results.is_overfull):
            self._is_behind = bool(self._inbox)
        elif began >= self._pacing.next_intake_at or held_back:
            taken = self._take_in(MESSAGES_A_ROUND)
            self.tracker.tick()
        while (
            not self._results.is_full and len(self._concluding) < MAX_CONCLUDING and self.scheduler.launch()
        ):
            pass
        if drops and (is_crowded or (held_back and self._ring.holding_back)):
            self.scheduler.shed_oldest_slot()
        self._conclude()
        self.busy_s += time.monotonic() - began
        if taken:
            self._pacing.note_intake(taken, began, self.busy_s, is_behind=self._is_behind)

    def _pause(self) -> None:
        now, pacing, pipeline = time.monotonic(), self._pacing, self._pipeline
        if jobs := pipeline.jobs:
            manner, seconds = pacing.for_batch(now, jobs[0].submitted_at)
        elif self.scheduler.has_backlog or self._concluding or self._inbox:
            manner, seconds = pacing.for_at_most(now, MAX_POLL_S if self._results.is_full else MIN_POLL_S)
        else:
            manner, seconds = pacing.for_input(now, IDLE_WAIT_S * (1 if self.tracker.has_timers else 4))
        if manner is Manner.SPIN:
            spin_while(lambda: not self._inbox and (not jobs or pipeline.is_computing), seconds)
        elif manner is Manner.LISTEN:
            self._doorbell.wait(seconds)
        else:
            time.sleep(seconds)

    def _take_in(self, budget: float = math.inf) -> list[Span]:
        spans = []
        while self._inbox and budget > 0:
            spans.append(self._inbox.popleft())
            budget -= len(spans[-1].message_ends)
        self._is_behind = budget <= 0
        for span in merge_spans(spans):
            self._read(span)
        for span in spans:
            span.slot.release()
            span.connection.messages_parsed += len(span.message_ends)
        return spans

    def _read(self, span: Span) -> None:
        connection, settings = span.connection, self._settings
        if (parser := self._parsers.get(connection.number)) is None:
            parser = self._parsers[connection.number] = Parser(
                settings.format, connection.port, settings.frame_fields
            )
        bounds = np.zeros(len(span.message_ends) + 1, np.int64)
        bounds[1:] = span.message_ends
        for event in parser.parse(
            Messages(span.slot.view, np.asarray(span.starts), np.asarray(span.ends), bounds)
        ):
            if isinstance(event, Frames):
                self._count_payloads(event, span)
                span.slot.hold()
                self.tracker.add(Run(event, span.slot, span.arrived_at), connection)
            elif isinstance(event, Start):
                self.tracker.start(event, connection)
            elif isinstance(event, Unreadable):
                self.counters.unreadable += 1
                log.warn("unreadable", f"{connection.endpoint}: a message cannot be read: {event.cause}")
            else:
                self.tracker.add(event, connection)

    def _count_payloads(self, frames: Frames, span: Span) -> None:
        total = int(frames.sizes.sum())
        self.counters.payload_bytes += total
        # The driver copies what it uploads from ordinary memory.
        if frames.joined is not None or span.slot.index is None:
            self.counters.payload_bytes_copied += total
        elif frames.offsets[0] < span.copied_end:
            copied = (span.copied_end - frames.offsets).clip(0, frames.sizes)
            self.counters.payload_bytes_copied += int(copied.sum())

    def _settle(self, job: Job) -> None:
        lane, prepared = job.owner, job.setup.prepared
        lane.jobs_in_flight -= 1
        lane.processed += len(job.frames) - len(job.corrupt)
        lane.series.settle(lane.channel, job.frames, job.corrupt)
        batch = take_results(job, lane.channel, Origin(self.batches_settled + 1))
        self.last_previewed = prepared if prepared.recipe.preview else None
        self.latency_s += batch.latency_s
        self.batches_settled += 1
        self._results.batch(lane.series, prepared.recipe, batch, job.setup.summaries)

    def _answer_calls(self) -> None:
        while self._calls:
            done, work = self._calls.popleft()
            fulfil(done, work)
            done.result()

    def _conclude(self) -> None:
        """Summarise what has drained, and publish summaries and ledgers in the order that they fell due."""
        for lane in self.scheduler.take_retired():
            self._summarise(lane.series, [lane], ends=False)
        for series in self._closing[:]:
            if (lanes := self.scheduler.take_drained(series)) is not None:
                self._closing.remove(series)
                self._summarise(series, lanes, ends=True)
        publish_finished(self._concluding, self._results.summary, self._results.end)

    def _summarise(self, series: Series, lanes: list[Lane], *, ends: bool) -> None:
        gathered = [
            (lane.channel, setup, lane.processed, series.reason is None or series.lanes_of[lane.channel] > 1)
            for lane in lanes
            if lane.setup and lane.setup.done() and (setup := lane.setup.result()) and setup.summaries
        ]

        def finish() -> list[tuple[ProcessingConfig, Summarised]]:
            return [(lane[1].prepared.recipe, summary) for lane in gathered for summary in summarise(*lane)]

        work = self.worker.submit(finish) if gathered else None
        self._concluding.append(Conclusion(series, work, ends))
