"""The engine's way to the ledgers and the outputs, which in a cluster are on another host."""

from typing import NamedTuple, Protocol

from ingestd.config.input import Input
from ingestd.files.keeping.outcomes import FileOutcome
from ingestd.live.series_progress import ProgressSnapshots, SeriesProgress
from ingestd.output.publisher import Publisher
from ingestd.pipeline.accounts import Accounts, Command
from ingestd.pipeline.outcomes import Outcome
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.series.decisions import ConnectionState, Event
from ingestd.series.series import Counters
from ingestd.series.tracker import Rules


class InputReport(NamedTuple):
    """What has happened at the input since the last report."""

    elapsed_s: float
    """Without the time for which the daemon itself held the input back."""
    connections: list[ConnectionState]
    events: list[tuple[int, list[Event]]]
    """With the number of the connection that they came on."""
    may_shed: bool = False
    """The input is being held back, although `when_full` is `drop`."""
    is_abandoned: bool = False
    """Frames are only counted now, so a full output must not keep them from their ledgers."""


class Accounting(Protocol):
    counters: Counters

    @property
    def fullness(self) -> float:
        """How full the way out for results is. From 1 on, no batch may start."""

    @property
    def is_disk_behind(self) -> bool:
        """Whether results or series have to wait for the disk."""

    @property
    def open_series(self) -> int: ...

    def series_progress(self) -> tuple[SeriesProgress, ...]:
        """Of the open series, if their ledgers are kept here."""

    @property
    def has_timers(self) -> bool:
        """Whether time must be reported often though nothing arrives."""

    @property
    def is_behind(self) -> bool:
        """Whether events wait that a further `advance` may place."""

    @property
    def is_settled(self) -> bool:
        """After `end_input`: whether nothing more is wanted of the engine."""

    def wants_events(self, connection: int) -> bool: ...

    def advance(self, report: InputReport) -> list[Command]: ...

    def end_input(self) -> None:
        """Every message has been reported, and no more will come. It may be called repeatedly."""

    def record(self, outcomes: list[Outcome]) -> None: ...

    def record_files(self, outcomes: list[FileOutcome]) -> None: ...

    def flush(self) -> None:
        """Publish what has been recorded."""


def new_accounts(settings: Input, config: ProcessingConfig) -> Accounts:
    times = settings.start_wait, settings.end_wait, settings.idle_timeout
    rules = Rules(*times, settings.every, splits_on_restart=config.keeps_series_apart)
    return Accounts(rules, config)


class LocalAccounting:
    """The `Accounting` of a daemon without a cluster."""

    def __init__(self, settings: Input, config: ProcessingConfig, publisher: Publisher) -> None:
        self.accounts = new_accounts(settings, config)
        self.accounts.progress.is_wanted = publisher.wants_progress
        self.counters = self.accounts.counters
        self._tracker = self.accounts.tracker
        self._publisher = publisher
        self._keeper = publisher.keeper
        self._progress = ProgressSnapshots(self._tracker)
        self._is_closed = False

    @property
    def fullness(self) -> float:
        return self._publisher.fullness

    @property
    def is_disk_behind(self) -> bool:
        return self._publisher.is_disk_behind

    @property
    def open_series(self) -> int:
        return len(self._tracker.open)

    def series_progress(self) -> tuple[SeriesProgress, ...]:
        return self._progress.take()

    @property
    def has_timers(self) -> bool:
        return self._tracker.has_timers or self.accounts.has_waiting_reports

    @property
    def is_behind(self) -> bool:
        return self._tracker.is_behind or bool(self._keeper and self._keeper.notices)

    @property
    def is_settled(self) -> bool:
        return (
            self._is_closed
            and not (self._tracker.series or self.accounts.has_waiting_reports)
            and not (self._keeper and not self._keeper.is_settled)
        )

    def wants_events(self, connection: int) -> bool:
        return not self._tracker.queued(connection)

    def advance(self, report: InputReport) -> list[Command]:
        for number, state in enumerate(report.connections):
            self._tracker.update(number, state)
        for number, events in report.events:
            self._tracker.put(number, events)
        while self._keeper and self._keeper.notices:
            self.accounts.take_notice(self._keeper.notices.popleft())
        may_place = report.is_abandoned or self._publisher.has_room_for_series
        self.accounts.advance(report.elapsed_s, may_place=may_place, may_shed=report.may_shed)
        return self.accounts.take_commands()

    def end_input(self) -> None:
        if not self._tracker.is_behind:
            self._is_closed = True
            self.accounts.close_all()

    def record(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes:
            self.accounts.record(outcome)

    def record_files(self, outcomes: list[FileOutcome]) -> None:
        assert self._keeper
        for outcome in outcomes:
            self._keeper.record(outcome)

    def flush(self) -> None:
        self._publisher.publish_reports(self.accounts.take_reports(outputs_have_room=self.fullness < 1))
