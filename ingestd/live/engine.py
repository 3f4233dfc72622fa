"""The loop between the ring and the outputs: parse, decide, process, publish.

It never waits for the device or for a reader, and each round does a bounded amount of work.
"""

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from ingestd.device.frame_group import DEVICE
from ingestd.files.keeping.verdicts import VERDICT
from ingestd.files.keeping.writer import FILES, FrameWriter
from ingestd.live.accounting import Accounting, InputReport
from ingestd.live.inbox import PARSER, Inbox
from ingestd.live.pacing import LONG_ROUND_S, MAX_POLL_S, MIN_POLL_S, ROUND_S, Pacing, WaitMode
from ingestd.live.series_progress import SeriesProgress
from ingestd.pipeline.processor import Processor
from ingestd.pipeline.tables import TRACKER, PendingTables
from ingestd.receive.intake import RECEIVE, Intake
from ingestd.receive.span import Span
from ingestd.series.decisions import Event
from ingestd.util.clock import Stopwatch
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import fulfil, spin_while

T = TypeVar("T")

# The wait for input while timers run, or a snapshot may lag; and the wait when there is nothing to do.
TICK_S, IDLE_WAIT_S = 0.05, 0.4
# If only these hold the ring, what blocks the input is waiting for a message, and not for the daemon.
_INPUT_HOLDERS = frozenset({RECEIVE, PARSER, TRACKER})

log = RateLimitedLog(logging.getLogger(__name__))


class Statistics(NamedTuple):
    """The engine's state at the end of a step. Other threads read this, and never the engine itself."""

    counters: dict[str, int]
    """The fields of `Counters`."""
    totals: dict[str, Any]
    """The fields of the Processor's `Totals`."""
    uploaded_bytes: int
    open_series: int
    series: tuple[SeriesProgress, ...]
    has_backlog: bool
    busy_s: float
    device_busy_s: dict[str, float]
    device_stalled_s: float


class Engine:
    """`deliver`, `call`, `wake`, `finish` and `statistics` are for any thread, and `run` is the engine's."""

    def __init__(
        self, intake: Intake, processor: Processor, accounting: Accounting, writer: FrameWriter | None = None
    ) -> None:
        ring = intake.ring
        self._drops = intake.config.input.when_full == "drop"
        self._ring = ring
        self._processor = processor
        self._accounting = accounting
        self._writer = writer
        self._tables = PendingTables(processor, writer)
        self._inbox = Inbox(intake, self._tables, accounting.counters)
        self._wakeup = intake.wakeup
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        settings = intake.config.input
        round_s = LONG_ROUND_S if settings.transport == "libzmq" or settings.copy_threads == 0 else ROUND_S
        self._pacing = Pacing(ring, round_s, may_spin=processor.device_queues.device.is_gpu)
        self._clock = Stopwatch(IDLE_WAIT_S + TICK_S)
        self._busy_s = self._active_at = 0.0
        self._finish_by = math.inf
        self.wake = ring.on_full = self._wakeup.wake
        self.statistics = self._take_statistics()
        """Replaced by a new object several times a second, so an old one shows an engine that is stuck."""

    def deliver(self, span: Span) -> None:
        self._inbox.put(span)

    def call(self, work: Callable[[], T]) -> Future[T]:
        """Have the engine's thread do something between two rounds."""
        done: Future[T] = Future()
        self._calls.append((done, work))
        self.wake()
        return done

    def finish(self, deadline: float) -> None:
        """Nothing more will be delivered. Frames that are not processed by the deadline are dropped."""
        self._finish_by = deadline
        self.wake()

    def run(self) -> None:
        """Go round until `finish` has been called and every ledger is published.

        Raises when the device fails. To settle the ledgers then, abandon the Processor and call this again.
        """
        self._clock.restart()
        while True:
            self._pause()
            is_finishing = self._finish_by != math.inf
            if time.monotonic() >= self._finish_by and not self._processor.is_abandoned:
                self._processor.abandon()
            self._go_round(is_finishing)
            if is_finishing and not (self._inbox.has_arrivals or self._inbox.left_over):
                self._accounting.end_input()
                if self._accounting.is_settled and not self._processor.is_busy:
                    if self._writer:
                        self._writer.close_all()
                    if not (self._writer and self._writer.unfinished):
                        return

    def _go_round(self, is_finishing: bool) -> None:
        began, parsed = time.monotonic(), None
        while self._calls:
            fulfil(*self._calls.popleft())
        if self._processor.is_busy:
            self._poll()
        held_back = self._ring.holding_back
        if began >= self._pacing.next_intake_at or held_back:
            parsed = self._inbox.parse(self._accounting.wants_events)
        if parsed or self._accounting.is_behind:
            self._place(parsed.events if parsed else [], held_back, is_finishing)
            self._flush()
        if self._writer and self._writer.has_outcomes:
            self._accounting.record_files(self._writer.take_outcomes())
            self._flush()
        self._busy_s += time.monotonic() - began
        if parsed and parsed.messages:
            is_behind = self._accounting.is_behind or bool(self._inbox.left_over)
            self._pacing.note_intake(parsed.messages, parsed.size_bytes, began, is_behind=is_behind)

    def _place(self, events: list[tuple[int, list[Event]]], held_back: bool, is_finishing: bool) -> None:
        """Report the input, and carry out the commands that come back."""
        elapsed_s = self._clock.restart()
        # Time for which we hold the input back counts toward no timer. But if the ring is full of frames
        # that wait for a start message, `start_wait` must keep running, or the input would stay blocked.
        if held_back and self._ring.has_holders_besides(_INPUT_HOLDERS):
            elapsed_s = 0.0
        states = self._inbox.connection_states(input_has_ended=is_finishing)
        may_shed = self._drops and (held_back or self._inbox.is_filling_up) and not self._waits_for_disk
        commands = self._accounting.advance(
            InputReport(elapsed_s, states, events, may_shed, self._processor.is_abandoned)
        )
        self._tables.carry_out(commands)
        if self._drops and held_back:
            self._make_room()
        if commands or held_back:
            self._poll()

    def _poll(self) -> None:
        # Again after publishing, for the work that the Processor has put off so as not to delay results.
        for _ in range(2):
            if not (outcomes := self._processor.poll(may_launch=self._accounting.fullness < 1)):
                return
            self._active_at = time.monotonic()
            self._accounting.record(self._writer.note(outcomes) + outcomes if self._writer else outcomes)
            self._flush()

    def _flush(self) -> None:
        # In this order, so that whoever has read a result and then asks for the status finds it counted.
        self.statistics = self._take_statistics()
        self._accounting.flush()

    @property
    def _waits_for_disk(self) -> bool:
        """A slow disk holds the input back, and costs no frame its analysis."""
        return bool(self._writer and (self._accounting.is_disk_behind or self._ring.slots_held_by(FILES)))

    def _make_room(self) -> None:
        """Drop the oldest waiting frames, from slots that nobody else needs, until the input can go on."""
        ring = self._ring
        while ring.is_full and not self._waits_for_disk:
            # A quarter of the ring at once, or small slots would each hold the input back for a moment.
            wanted = max(1, ring.slots_in_use - 3 * ring.slot_count // 4)
            only_ours = (slot for slot in self._processor.waiting_slots if slot.holders <= {DEVICE, VERDICT})
            slots = set(itertools.islice(only_ours, wanted))
            if self._writer:
                # The others are in a batch that has been uploaded, and wait only for its kernels.
                uploaded = (slot for slot in ring.slots_held_by(VERDICT) if slot.holders == {VERDICT})
                self._writer.give_up_verdicts(slots or set(uploaded))
            if not slots:
                return
            self._processor.drop_slots(slots)
            log.warn(
                "full", "the ring is full, so frames are dropped from analysis (input.when_full is drop)"
            )

    def _pause(self) -> None:
        now, pacing, inbox, accounting = time.monotonic(), self._pacing, self._inbox, self._accounting
        if any(map(accounting.wants_events, inbox.left_over)):
            return
        submitted_at = self._processor.oldest_batch_submitted_at
        if submitted_at is not None:
            mode, seconds = pacing.for_batch(now, submitted_at)
        elif (
            self._processor.is_busy
            or inbox.has_arrivals
            or accounting.is_behind
            or self._finish_by != math.inf
        ):
            mode, seconds = pacing.for_at_most(now, MAX_POLL_S if accounting.fullness >= 1 else MIN_POLL_S)
        else:
            mode, seconds = pacing.for_input(
                now, TICK_S if accounting.has_timers or now - self._active_at < IDLE_WAIT_S else IDLE_WAIT_S
            )
        if mode is WaitMode.SPIN:
            queues = self._processor.device_queues
            spin_while(
                lambda: (
                    not (inbox.has_arrivals or accounting.is_behind)
                    and (submitted_at is None or queues.is_computing)
                ),
                seconds,
            )
        elif mode is WaitMode.SLEEP_UNTIL_WOKEN:
            self._wakeup.wait(seconds)
        else:
            time.sleep(seconds)

    def _take_statistics(self) -> Statistics:
        processor, queues = self._processor, self._processor.device_queues
        return Statistics(
            vars(self._accounting.counters).copy(),
            vars(processor.totals).copy(),
            queues.uploaded_bytes,
            self._accounting.open_series,
            self._accounting.series_progress(),
            processor.has_backlog,
            self._busy_s,
            queues.busy_s.copy(),
            queues.stalled_s,
        )
