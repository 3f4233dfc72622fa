"""The cluster's one tracker, fed with the headers that workers report, and the results that follow.

To the tracker, the workers' connections are those of a single daemon, so the rules of docs/series.md hold
unchanged. The caller keeps threads apart, and calls `flush` before it lets the next one in.
"""

import dataclasses
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, cast

from ingestd.cluster import protocol
from ingestd.cluster.account import Account
from ingestd.cluster.bundle import PackedConfig
from ingestd.cluster.gathering import Gathering
from ingestd.cluster.member import Member
from ingestd.config.schema import Input
from ingestd.formats.events import Frames, Start
from ingestd.output.conclusions import Conclusion, publish_finished
from ingestd.output.publisher import Publisher
from ingestd.pipeline.outcomes import Source
from ingestd.receive.ring import Slot
from ingestd.receive.span import Connection, count_senders
from ingestd.series.series import Counters, Run, Series
from ingestd.series.tracker import Tracker
from ingestd.util.limits import MAX_CLOSING_SERIES, MAX_CONCLUDING
from ingestd.util.threads import Worker

# How far one worker's clock may be ahead of the slowest and still count.
_MAX_LEAD_S = 0.5


@dataclasses.dataclass(eq=False)
class _WorkerState:
    member: Member
    orders: list[protocol.Order] = dataclasses.field(default_factory=list)
    hold: protocol.Hold | None = None
    lead_s: float = 0.0
    is_drained: bool = False


class _Ticket:
    """Stands for a slot in a worker's ring."""

    def __init__(self, staff: _WorkerState, number: int) -> None:
        self.staff, self.number, self._holds = staff, number, 1

    def hold(self) -> None:
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.staff.orders.append(protocol.Release(self.number))


class ClusterTracker:
    def __init__(self, settings: Input, workers: int, results: Publisher, wake: Callable[[], None]) -> None:
        """`wake` asks for a `flush`, from any thread."""
        self.counters = Counters()
        self.processed_by: Counter[int] = Counter()
        self.lost_by: Counter[int] = Counter()
        self.latency_s = 0.0
        self.tracker = Tracker(
            settings, self.counters, self, lambda: count_senders(self._connections.values())
        )
        self.hold = protocol.Hold(is_full=False, is_overfull=False)
        self._results = results
        self._workers_needed = workers if settings.is_dealt_out else 0
        """For every frame to be read."""
        self._is_dismissed = False
        self._wake = wake
        self._recipe = cast(PackedConfig, results.recipe)
        self._recipes = {self._recipe.generation: self._recipe}
        self._staff: dict[Member, _WorkerState] = {}
        self._connections: dict[tuple[int, int], Connection] = {}
        self._accounts: dict[str, Account] = {}
        self._closing: list[Account] = []
        self._concluding: deque[Conclusion] = deque()
        self._merger = Worker("merge")
        self._clock_read_at = time.monotonic()

    @property
    def is_drained(self) -> bool:
        return all(staff.is_drained for staff in self._staff.values())

    @property
    def is_settled(self) -> bool:
        return not self._accounts and not self._concluding

    def admit(self, member: Member, connection_count: int) -> None:
        staff = self._staff[member] = _WorkerState(member)
        for number in range(connection_count):
            self._connection(member, number).connects = 0
        for series in self.tracker.open:
            self._involve(staff, self._accounts[series.uid])

    def lose(self, member: Member) -> int:
        """Returns how many frames it held."""
        if self._staff.pop(member, None) is None:
            return 0
        count = sum(account.write_off(member) for account in self._accounts.values())
        self.lost_by[member.index] += count
        for series in self.tracker.open:
            series.may_lack_frames = True
            self._accounts[series.uid].end_may_be_with.add(member.index)
        return count

    def switch_to(self, recipe: PackedConfig) -> None:
        self._results.recipe = self._recipe = self._recipes[recipe.generation] = recipe
        self._order_all(protocol.Switch(recipe.generation))

    def close_all(self) -> None:
        self._is_dismissed = True
        self.tracker.close_all()
        self._order_all(protocol.Dismiss())

    def hear(self, member: Member, message: Any) -> None:
        if (staff := self._staff.get(member)) is None:
            return
        match message:
            case protocol.Report():
                self._track(staff, message)
            case protocol.Batch():
                self._publish(member, message)
            case protocol.Dropped(uid, channel, frames):
                self._accounts[uid].held[member][channel].settle(frames)
                self._accounts[uid].series.mark_dropped(channel, frames.tolist())
            case protocol.Share(uid, generation, summary):
                self._gathering(self._accounts[uid], generation, summary.source).add_share(summary)
            case protocol.Done(uid):
                self.lost_by[member.index] += self._accounts[uid].write_off(member)
            case protocol.Retired(generation):
                member.generation = generation
            case protocol.Drained():
                staff.is_drained = True
                if self._is_dismissed:
                    self.close_all()

    def flush(self) -> None:
        """Publish what has fallen due, and send the workers their orders."""
        now = time.monotonic()
        if not self._staff:
            self.tracker.now += now - self._clock_read_at
            self._tick()
        self._clock_read_at = now
        self._conclude()
        results = self._results
        self.hold = protocol.Hold(
            results.is_full or len(self._concluding) >= MAX_CONCLUDING,
            results.is_overfull or len(self._closing) + len(self._concluding) > MAX_CLOSING_SERIES,
        )
        # Shares pile up while one worker lags. Those that are ahead then wait; the one that lags must not.
        is_piling_up = sum(account.holds_shares for account in self._closing) >= MAX_CONCLUDING
        for member, staff in self._staff.items():
            is_ahead = is_piling_up and member not in self._closing[0].held
            if (hold := self.hold._replace(is_full=True) if is_ahead else self.hold) != staff.hold:
                staff.hold = hold
                staff.orders.append(hold)
            if staff.orders:
                member.link.send(staff.orders)
                staff.orders = []

    def on_open(self, series: Series) -> None:
        account = self._accounts[series.uid] = Account(series)
        series.may_lack_frames = len(self._staff) < self._workers_needed
        self._results.start(series)
        for staff in self._staff.values():
            self._involve(staff, account)

    def on_frames(self, series: Series, run: Run) -> None:
        ticket, account, frames = cast(_Ticket, run.slot), self._accounts[series.uid], run.frames
        member = ticket.staff.member
        if member in self._staff:
            account.end_may_be_with.discard(member.index)
            account.held[member][frames.channel].grant(frames.numbers)
            account.lanes[frames.channel].add((self._recipe.generation, *frames.layout[:2]))
            ticket.staff.orders.append(protocol.Grant(series.uid, ticket.number, frames.rows))
        else:  # they waited for their start, and their worker has died meanwhile
            series.ledgers[frames.channel].forget(frames.numbers)
            self.lost_by[member.index] += len(frames)
        ticket.release()

    def on_close(self, series: Series) -> None:
        assert series.reason
        self._closing.append(self._accounts[series.uid])
        self._order_all(protocol.Close(series.uid, series.reason))

    def _order_all(self, order: protocol.Order) -> None:
        for staff in self._staff.values():
            staff.orders.append(order)

    def _involve(self, staff: _WorkerState, account: Account) -> None:
        account.involve(staff.member)
        staff.orders.append(protocol.Open(account.series.uid, account.series.key, account.series.start))

    def _connection(self, member: Member, number: int) -> Connection:
        """A worker that is restarted takes over those of the one before."""
        if (key := (member.index, number)) not in self._connections:
            self._connections[key] = Connection(len(self._connections), str(member), "")
        return self._connections[key]

    def _track(self, staff: _WorkerState, report: protocol.Report) -> None:
        self._advance_clock(staff, report.elapsed_s)
        connections = [self._connection(staff.member, number) for number in range(len(report.connections))]
        for connection, (peers, connects) in zip(connections, report.connections, strict=True):
            if connects != connection.connects:
                connection.connected_at = time.monotonic()
            connection.peers, connection.connects = peers, connects
        for number, event in report.events:
            if isinstance(event, protocol.Table):
                ticket = cast(Slot, _Ticket(staff, event.ticket))
                self.tracker.add(Run(Frames(event.kind, event.rows), ticket), connections[number])
            elif isinstance(event, Start):
                self.tracker.start(event, connections[number])
            else:
                self.tracker.add(event, connections[number])
        self._tick()

    def _tick(self) -> None:
        self.tracker.tick()
        for series in self.tracker.open[:]:
            if self._accounts[series.uid].end_may_be_with:
                self.tracker.stop_waiting_for_end(series)

    def _advance_clock(self, staff: _WorkerState, elapsed_s: float) -> None:
        """Time passes as far as it has for all, so that no timer runs out on frames that one holds back."""
        staff.lead_s = min(_MAX_LEAD_S, staff.lead_s + elapsed_s)
        step_s = min(other.lead_s for other in self._staff.values())
        self.tracker.now += step_s
        for other in self._staff.values():
            other.lead_s -= step_s

    def _publish(self, member: Member, message: protocol.Batch) -> None:
        account, batch = self._accounts[message.series_uid], message.batch
        batch = batch._replace(origin=batch.origin._replace(worker=member.index))
        account.held[member][batch.source.channel].settle(batch.frames)
        account.series.settle(batch.source.channel, batch.frames, batch.corrupt)
        self.processed_by[member.index] += len(batch.frames) - len(batch.corrupt)
        self.counters.batches += 1
        self.latency_s += batch.latency_s
        gathering = self._gathering(account, message.generation, batch.source)
        gathering.add_batch(batch)
        self._results.batch(account.series, gathering.recipe, batch, gathering.maps)

    def _gathering(self, account: Account, generation: int, source: Source) -> Gathering:
        if (generation, source) not in account.gatherings:
            account.gatherings[generation, source] = Gathering(
                self._recipes[generation], source, self._merger
            )
        return account.gatherings[generation, source]

    def _conclude(self) -> None:
        if len(self._recipes) > 1:
            oldest = min((member.generation for member in self._staff), default=self._recipe.generation)
            if min(self._recipes) < oldest:
                self._recipes = {key: recipe for key, recipe in self._recipes.items() if key >= oldest}
                for account in self._accounts.values():
                    self._summarise(
                        account, [key for key in account.gatherings if key[0] < oldest], ends=False
                    )
        for account in [account for account in self._closing if not account.held]:
            self._closing.remove(account)
            del self._accounts[account.series.uid]
            self._summarise(account, sorted(account.gatherings), ends=True)
        publish_finished(self._concluding, self._results.summary, self._results.end)

    def _summarise(self, account: Account, keys: list[tuple[int, Source]], *, ends: bool) -> None:
        is_open = account.series.reason is None
        due = [
            (account.gatherings.pop(key), is_open or len(account.lanes[key[1].channel]) > 1) for key in keys
        ]
        work = None
        if not all(gathering.is_empty for gathering, _ in due):
            work = self._merger.submit(
                lambda: [
                    (one.recipe, summary) for one, is_partial in due for summary in one.finish(is_partial)
                ]
            )
            work.add_done_callback(lambda _: self._wake())
        self._concluding.append(Conclusion(account.series, work, ends))
