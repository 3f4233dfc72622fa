"""A worker's `Accounting`: the ledgers and the outputs are with the coordinator."""

from collections import Counter, deque

from ingestd.cluster import protocol
from ingestd.cluster.bundle import with_original_paths
from ingestd.cluster.link import Link
from ingestd.files.keeping.outcomes import FileOutcome
from ingestd.live.accounting import InputReport
from ingestd.pipeline.accounts import Command
from ingestd.pipeline.outcomes import Outcome, Warned
from ingestd.series.decisions import Closed, Opened
from ingestd.series.series import Counters
from ingestd.util.limits import UPLINK_BYTES

_CLOCK_STEP_S = 0.04
# A connection is parsed no further while this many of its events wait in the coordinator.
_MAX_UNPLACED_EVENTS = 512


class Uplink:
    """`orders` and `is_leaving` are for other threads, and all else for the engine's."""

    def __init__(self, link: Link) -> None:
        self.counters = Counters()
        self.open_series = 0
        self.orders: deque[protocol.Orders] = deque()
        self.is_leaving = False
        """The worker stops though the cluster goes on, so it does not wait for series to close."""
        self._link = link
        self._latest = protocol.Orders([], {})
        self._reported: Counter[int] = Counter()
        self._last_state: InputReport | None = None
        self._unreported_s = 0.0
        self._outcomes: list[Outcome | FileOutcome] = []
        self._is_drained = False

    @property
    def fullness(self) -> float:
        return max(self._latest.is_full, self._link.queued_bytes / UPLINK_BYTES)

    @property
    def is_disk_behind(self) -> bool:
        return self._latest.is_disk_behind

    @property
    def has_timers(self) -> bool:
        return self.open_series > 0 or not self._is_all_placed

    @property
    def is_behind(self) -> bool:
        return bool(self.orders)

    @property
    def is_settled(self) -> bool:
        return self._is_drained and (self._latest.is_dismissed or (self.is_leaving and self._is_all_placed))

    def series_progress(self) -> tuple[()]:
        return ()

    def wants_events(self, connection: int) -> bool:
        return self._reported[connection] - self._latest.placed.get(connection, 0) < _MAX_UNPLACED_EVENTS

    def advance(self, report: InputReport) -> list[Command]:
        self._unreported_s += report.elapsed_s
        state = report._replace(elapsed_s=0, events=[])
        if report.events or state != self._last_state or self._unreported_s >= _CLOCK_STEP_S:
            self._link.send([report._replace(elapsed_s=self._unreported_s)])
            self._last_state, self._unreported_s = state, 0.0
            for connection, events in report.events:
                self._reported[connection] += len(events)
        commands = []
        while self.orders:
            self._latest = self.orders.popleft()
            commands += self._latest.commands
        self.open_series += sum(isinstance(one, Opened) - isinstance(one, Closed) for one in commands)
        return commands

    def end_input(self) -> None:
        if not self._is_drained:
            self._is_drained = True
            self._link.send([protocol.Drained()])

    def record(self, outcomes: list[Outcome]) -> None:
        self._outcomes += [
            one._replace(text=with_original_paths(one.text)) if isinstance(one, Warned) else one
            for one in outcomes
        ]

    def record_files(self, outcomes: list[FileOutcome]) -> None:
        self._outcomes += outcomes

    def flush(self) -> None:
        if self._outcomes:
            self._link.send(self._outcomes)
            self._outcomes = []

    @property
    def _is_all_placed(self) -> bool:
        return self._reported.total() == sum(self._latest.placed.values())
