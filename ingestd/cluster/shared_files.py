"""Makes the workers' writers look like one to the keeper of the files."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ingestd.cluster.member import Member
from ingestd.files.keeping.keeper import Keeper
from ingestd.files.keeping.outcomes import DataClosed, FileOutcome, WriteFailed, Written
from ingestd.pipeline.accounts import Accounts, Named
from ingestd.series.decisions import Closed


@dataclass
class _Writers:
    unfinished: set[Member] = field(default_factory=set)
    with_files: set[Member] = field(default_factory=set)
    named: Named | None = None
    is_closed: bool = False


class SharedFiles:
    def __init__(self, keeper: Keeper, wake: Callable[[], None]) -> None:
        self._keeper = keeper
        self._series: dict[str, _Writers] = {}
        self._outcomes: list[FileOutcome] = []
        keeper.wake = wake

    @property
    def lacks_names(self) -> bool:
        return any(writers.named is None for writers in self._series.values())

    def give_notices(self, accounts: Accounts) -> None:
        while self._keeper.notices:
            accounts.take_notice(self._keeper.notices.popleft())

    def open(self, series_uid: str) -> None:
        self._series[series_uid] = _Writers()

    def involve(self, member: Member, series_uid: str) -> list[Named]:
        """Returns what a worker that joins in mid-series has missed."""
        writers = self._series[series_uid]
        writers.unfinished.add(member)
        return [writers.named] if writers.named else []

    def note(self, command: Closed | Named) -> None:
        if isinstance(command, Closed):
            self._series[command.series_uid].is_closed = True
            self._conclude(command.series_uid)
        elif writers := self._series.get(command.series_uid):
            writers.named = command

    def record(self, member: Member, outcome: FileOutcome) -> None:
        writers = self._series[outcome.series_uid]
        if isinstance(outcome, DataClosed):
            writers.unfinished.discard(member)
            self._conclude(outcome.series_uid)
        else:
            writers.with_files |= {member} if isinstance(outcome, Written) else set()
            self._outcomes.append(outcome)

    def lose(self, member: Member) -> None:
        for uid, writers in list(self._series.items()):
            if member in writers.unfinished & writers.with_files:
                self._outcomes.append(
                    WriteFailed(uid, f"{member} has gone, and has not closed its data files")
                )
            writers.unfinished.discard(member)
            self._conclude(uid)

    def flush(self) -> None:
        """Call it after the reports are published, from which the keeper learns of a series."""
        for outcome in self._outcomes:
            self._keeper.record(outcome)
        self._outcomes.clear()

    def _conclude(self, series_uid: str) -> None:
        if (writers := self._series[series_uid]).is_closed and not writers.unfinished:
            del self._series[series_uid]
            self._outcomes.append(DataClosed(series_uid))
