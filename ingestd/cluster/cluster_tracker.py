"""Joins the workers to the cluster's one set of ledgers.

To the tracker, the workers' connections are those of a single daemon, so the rules of
docs/explanation/series.md hold unchanged. The caller lets in one thread at a time, and calls `flush` before
it lets the next one in.
"""

import dataclasses
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from ingestd.cluster import protocol
from ingestd.cluster.account import Account
from ingestd.cluster.gathering import Gathering
from ingestd.cluster.member import Member
from ingestd.cluster.shared_files import SharedFiles
from ingestd.cluster.snapshots import SnapshotGathering
from ingestd.config.input import Input
from ingestd.files.keeping.outcomes import FileOutcome
from ingestd.live.accounting import InputReport, new_accounts
from ingestd.live.series_progress import ProgressSnapshots, SeriesProgress
from ingestd.output.publisher import Publisher
from ingestd.pipeline.accounts import Command, Named
from ingestd.pipeline.outcomes import (
    AnalysisFailed,
    Dropped,
    Finished,
    Label,
    Outcome,
    Processed,
    Retired,
    Snapshots,
    Source,
    Summarised,
)
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.progress import TakeSnapshots
from ingestd.pipeline.series_work import SummaryKey, is_unchanged
from ingestd.series.decisions import Assigned, Closed, ConnectionState, Opened, Released, Table
from ingestd.util.limits import MAX_SUMMARISING_SERIES
from ingestd.util.threads import Worker

# How far one worker's clock may be ahead of the slowest and still count.
_MAX_LEAD_S = 0.5


@dataclasses.dataclass(eq=False)
class _WorkerState:
    member: Member
    report: InputReport
    """Its latest."""
    events_reported: Counter[int] = dataclasses.field(default_factory=Counter)
    """By its own numbers for its connections."""
    commands: list[Command] = dataclasses.field(default_factory=list)
    last_orders: protocol.Orders | None = None
    lead_s: float = 0.0
    is_drained: bool = False


class ClusterStatistics(NamedTuple):
    """The state at the last `flush`. Other threads read this, and never the tracker's own objects."""

    counters: dict[str, int]
    open_series: int
    series: tuple[SeriesProgress, ...]
    processed_by: Counter[int]
    lost_by: Counter[int]
    """Both by worker."""
    latency_s: float
    undrained: tuple[Member, ...]
    """The workers that may still report input."""
    is_settled: bool


class ClusterTracker:
    def __init__(
        self,
        settings: Input,
        config: ProcessingConfig,
        workers: int,
        publisher: Publisher,
        wake: Callable[[], None],
    ) -> None:
        """`wake` asks for a `flush`, from any thread."""
        self.accounts = new_accounts(settings, config)
        self.accounts.progress.is_wanted = publisher.wants_progress
        self.is_holding_back = False
        """Workers are waiting for something that no message will announce, such as a reader catching up."""
        self._tracker = self.accounts.tracker
        self._progress = ProgressSnapshots(self._tracker)
        self._publisher = publisher
        self._wake = wake
        self._files = publisher.keeper and SharedFiles(publisher.keeper, wake)
        # Where each endpoint has one worker, frames go unread while any worker is down.
        self._workers_needed = workers if settings.is_dealt_out else 0
        self._workers: dict[Member, _WorkerState] = {}
        self._connection_numbers: dict[tuple[int, int], int] = {}
        self._by_uid: dict[str, Account] = {}
        self._closing: dict[Account, None] = {}
        self._closing_with_shares: set[Account] = set()
        self._to_review: dict[Account, None] = {}
        self._conclusions: deque[tuple[Future[list[Outcome]], list[Outcome]]] = deque()
        """Work on summaries, and the outcomes that follow it."""
        self._merger = Worker("merge")
        self._elapsed_s = self._latency_s = 0.0
        self._flushed_at = time.monotonic()
        self._batches = 0
        self._processed_by: Counter[int] = Counter()
        self._lost_by: Counter[int] = Counter()
        # Workers that died under the present backlog. Series still to open may have lost messages too.
        self._lost_in_backlog: set[int] = set()
        self._is_closed = False
        self.statistics = self._take_statistics()

    def admit(self, member: Member, connection_count: int) -> None:
        states = [ConnectionState(connects=0)] * connection_count
        worker = self._workers[member] = _WorkerState(member, InputReport(0, states, []))
        self._track(worker, worker.report)
        for series in self._tracker.open:
            self._involve(worker, self._by_uid[series.uid])

    def lose(self, member: Member) -> int:
        """Returns how many frames went with it."""
        if (worker := self._workers.pop(member, None)) is None:
            return 0
        for number, state in enumerate(worker.report.connections):
            self._tracker.update(self._number(member, number), state._replace(has_more=False, has_ended=True))
        count = sum(account.write_off(member) for account in self._by_uid.values())
        self._to_review |= dict.fromkeys(self._by_uid.values())
        self._lost_by[member.index] += count
        self._lost_in_backlog.add(member.index)
        if self._files:
            self._files.lose(member)
        for series in self._tracker.open:
            series.may_lack_frames = True
            self._by_uid[series.uid].end_may_be_with.add(member.index)
        return count

    def close_all(self) -> None:
        self._is_closed = True
        self.accounts.close_all()

    def handle(self, member: Member, message: Any) -> None:
        if (worker := self._workers.get(member)) is None:
            return
        if isinstance(message, InputReport):
            self._track(worker, message)
        elif isinstance(message, protocol.Drained):
            worker.is_drained = True
            if self._is_closed:
                self.accounts.close_all()
        elif isinstance(message, FileOutcome):
            assert self._files
            self._files.record(member, message)
        else:
            self._record(member, message)

    def flush(self) -> None:
        """Place what the workers have reported, send them their orders, and publish what has fallen due."""
        now, accounts, reports = (
            time.monotonic(),
            self.accounts,
            [one.report for one in self._workers.values()],
        )
        elapsed_s = self._elapsed_s if reports else now - self._flushed_at
        self._elapsed_s, self._flushed_at = 0.0, now
        # First, since each series that finishes makes room for another.
        self._conclude()
        if self._files:
            self._files.give_notices(accounts)
        may_place = self._publisher.has_room_for_series or any(report.is_abandoned for report in reports)
        accounts.advance(elapsed_s, may_place=may_place, may_shed=any(report.may_shed for report in reports))
        for series in self._tracker.open[:]:
            if (account := self._by_uid.get(series.uid)) and account.end_may_be_with:
                accounts.give_up_end(series)
        for command in accounts.take_commands():
            self._pass_on(command)
        if not self._tracker.has_backlog:
            self._lost_in_backlog.clear()
        self._conclude()
        self.statistics = self._take_statistics()
        self._publisher.publish_reports(accounts.take_reports(outputs_have_room=self._publisher.fullness < 1))
        if self._files:
            self._files.flush()
        self._send_orders()

    def _number(self, member: Member, own_number: int) -> int:
        """The tracker's number for a worker's connection. A restarted worker takes over the old numbers."""
        return self._connection_numbers.setdefault((member.index, own_number), len(self._connection_numbers))

    def _track(self, worker: _WorkerState, report: InputReport) -> None:
        worker.report = report._replace(events=[])
        # Time passes only as far as it has for all workers, so no timer runs out on frames that one holds.
        worker.lead_s = min(_MAX_LEAD_S, worker.lead_s + report.elapsed_s)
        step_s = min(other.lead_s for other in self._workers.values())
        self._elapsed_s += step_s
        for other in self._workers.values():
            other.lead_s -= step_s
        for number, state in enumerate(report.connections):
            self._tracker.update(self._number(worker.member, number), state)
        for number, events in report.events:
            worker.events_reported[number] += len(events)
            tagged = (
                one._replace(token=(worker, one.token)) if isinstance(one, Table) else one for one in events
            )
            self._tracker.put(self._number(worker.member, number), tagged)

    def _involve(self, worker: _WorkerState, account: Account) -> None:
        account.involve(worker.member, account.opened.config or self.accounts.config.serial)
        worker.commands.append(account.opened)
        if self._files:
            worker.commands += self._files.involve(worker.member, account.series.uid)

    def _pass_on(self, command: Command) -> None:
        match command:
            case Opened(info):
                account = self._by_uid[info.uid] = Account(
                    self._tracker.series[info.uid], command, command.config or self.accounts.config.serial
                )
                if self._files:
                    self._files.open(info.uid)
                account.end_may_be_with |= self._lost_in_backlog
                account.series.may_lack_frames = (
                    bool(self._lost_in_backlog) or len(self._workers) < self._workers_needed
                )
                for worker in self._workers.values():
                    self._involve(worker, account)
            case Assigned(uid, (worker, token), channel, rows):
                account, member = self._by_uid[uid], worker.member
                if member in self._workers:
                    account.end_may_be_with.discard(member.index)
                    account.outstanding[member][channel].assign(rows["number"])
                    worker.commands.append(command._replace(token=token))
                else:
                    # Their worker died while they waited to be placed.
                    account.series.ledgers[channel].forget(rows["number"])
                    self._lost_by[member.index] += len(rows)
            case Released((worker, token)):
                worker.commands.append(Released(token))
            case _:
                if isinstance(command, Closed):
                    account = self._by_uid[command.series_uid]
                    self._closing[account] = self._to_review[account] = None
                elif isinstance(command, TakeSnapshots):
                    account = self._by_uid[command.series_uid]
                    config = self.accounts.latest_config_of(command.series_uid)
                    account.snapshots = SnapshotGathering(command.series_uid, config, self._workers)
                    self._to_review[account] = None
                if self._files and isinstance(command, Closed | Named):
                    self._files.note(command)
                for worker in self._workers.values():
                    worker.commands.append(command)

    def _record(self, member: Member, outcome: Outcome) -> None:
        account = self._by_uid[outcome.series_uid]
        match outcome:
            case Processed():
                self._record_batch(member, account, outcome)
            case Summarised():
                self._gathering(account, outcome.config, outcome.source, outcome.label).add_share(outcome)
                if account in self._closing:
                    self._closing_with_shares.add(account)
            case Snapshots():
                assert account.snapshots
                account.snapshots.add(member, outcome)
                self._to_review[account] = None
            case Retired():
                account.oldest_config[member], self._to_review[account] = outcome.config, None
            case AnalysisFailed(is_abandoned=True):
                pass  # the merged summary counts this worker's frames as `lost_frames`
            case Finished():
                self._lost_by[member.index] += account.write_off(member)
                self._to_review[account] = None
            case _:
                if isinstance(outcome, Dropped):
                    account.outstanding[member][outcome.channel].settle(outcome.frames)
                self.accounts.record(outcome)

    def _record_batch(self, member: Member, account: Account, batch: Processed) -> None:
        account.outstanding[member][batch.source.channel].settle(batch.frames)
        self._processed_by[member.index] += batch.sound_count
        if not batch.origin.position:
            self._batches += 1
            self._latency_s += batch.latency_s
        for label in batch.summarised_by:
            self._gathering(account, batch.config, batch.source, label).add_batch(batch)
        self.accounts.record(batch._replace(origin=batch.origin._replace(worker=member.index)))

    def _gathering(self, account: Account, serial: int, source: Source, label: Label) -> Gathering:
        config = self.accounts.config_of(account.series.uid, serial)
        key = source, label.name, config.unchanged_since[label.name]
        if key not in account.gatherings:
            account.gatherings[key] = Gathering(
                account.series.uid, label, source, config.analyses[label.name], self._merger
            )
        return account.gatherings[key]

    def _conclude(self) -> None:
        """Merge the summaries that no worker will add to, and finish the series that all workers have."""
        for account in self._to_review:
            uid = account.series.uid
            if account.snapshots and not account.snapshots.awaited:
                self._merge(account.snapshots.merge, [])
                account.snapshots = None
            if account in self._closing and not account.outstanding:
                del self._closing[account], self._by_uid[uid]
                self._closing_with_shares.discard(account)
                self._summarise(account, list(account.gatherings), Finished(uid))
            elif (
                account.oldest_config
                and (oldest := min(account.oldest_config.values())) > account.retired_before
            ):
                account.retired_before, since = oldest, self.accounts.config_of(uid, oldest).unchanged_since
                changed = [key for key in account.gatherings if not is_unchanged(key, since)]
                self._summarise(account, changed, Retired(uid, oldest))
        self._to_review.clear()
        while self._conclusions and self._conclusions[0][0].done():
            work, last = self._conclusions.popleft()
            for outcome in work.result() + last:
                self.accounts.record(outcome)

    def _summarise(self, account: Account, keys: list[SummaryKey], last: Retired | Finished) -> None:
        series = account.series
        due = [
            partial(
                account.gatherings.pop(key).finish,
                series.ledgers[key[0].channel].processed if isinstance(last, Finished) else None,
                has_failed=key[1] in series.failed_analyses,
            )
            for key in keys
        ]
        if due or self._conclusions:
            self._merge(lambda: [outcome for finish in due for outcome in finish()], [last])
        else:
            self.accounts.record(last)

    def _merge(self, work: Callable[[], list[Outcome]], last: list[Outcome]) -> None:
        done = self._merger.submit(work)
        done.add_done_callback(lambda _: self._wake())
        self._conclusions.append((done, last))

    def _send_orders(self) -> None:
        is_full = self._publisher.fullness >= 1 or len(self._conclusions) >= MAX_SUMMARISING_SERIES
        self.is_holding_back = is_full or self._tracker.is_behind
        # Shares pile up while one worker lags. Those that are ahead then wait, but never the one that lags.
        is_piling_up = len(self._closing_with_shares) >= MAX_SUMMARISING_SERIES
        for member, worker in self._workers.items():
            is_ahead = is_piling_up and member not in next(iter(self._closing)).outstanding
            placed = {
                number: max(0, count - self._tracker.queued(self._number(member, number)))
                for number, count in worker.events_reported.items()
            }
            # A worker that is dismissed gets no more names for its files.
            is_dismissed = (
                self._is_closed and worker.is_drained and not (self._files and self._files.lacks_names)
            )
            orders = protocol.Orders(
                [], placed, is_full or is_ahead, is_dismissed, self._publisher.is_disk_behind
            )
            if worker.commands or orders != worker.last_orders:
                member.send(orders._replace(commands=worker.commands))
                worker.commands, worker.last_orders = [], orders

    def _take_statistics(self) -> ClusterStatistics:
        return ClusterStatistics(
            vars(self.accounts.counters) | {"batches": self._batches},
            len(self._tracker.open),
            self._progress.take(),
            self._processed_by.copy(),
            self._lost_by.copy(),
            self._latency_s,
            tuple(member for member, worker in self._workers.items() if not worker.is_drained),
            not (self._tracker.series or self.accounts.has_waiting_reports),
        )
