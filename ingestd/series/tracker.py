"""Decides which series a message belongs to, and when one opens and closes. See docs/explanation/series.md.

With several connections, `start` and `end` come on one of them, before or after images on the others.
Where a series' number can repeat, all there is to go by is that each connection keeps its own order.
"""

import itertools
import logging
import math
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from cachetools import FIFOCache

from ingestd.formats.events import UNNUMBERED, BadFrame, End, SeriesKey, Start
from ingestd.series import notices
from ingestd.series.connection import TrackedConnection, Waiting, earliest_of
from ingestd.series.decisions import (
    Assigned,
    Closed,
    ConnectionState,
    Decision,
    Event,
    Opened,
    Rejected,
    Released,
    Table,
)
from ingestd.series.endpoints import EndpointCheck
from ingestd.series.membership import Item, channel_of, count_belonging, frame_count, key_of
from ingestd.series.series import Counters, Series
from ingestd.util.limits import MAX_CLOSING_SERIES, open_series_limit
from ingestd.util.logs import RateLimitedLog

CLOSED_SERIES_REMEMBERED = 1024
# Bounds the time that one call of `advance` takes.
_TURNS_AT_ONCE = 1024

log = RateLimitedLog(logging.getLogger(__name__))


class Rules(NamedTuple):
    """The settings of `input` that have these names. Times are in seconds."""

    start_wait: float
    end_wait: float
    idle_timeout: float
    every: int = 1
    splits_on_restart: bool = False
    """In a stream with neither start nor end, frame numbers that begin again begin a new series."""


class Tracker:
    """Takes each connection's events with `put`, and returns decisions from `advance`. It calls nobody.

    Connections take turns. One that is too many series ahead of the others is held until they catch up, so
    that a backlog does not push series out before their frames have been seen.
    """

    def __init__(self, rules: Rules, counters: Counters) -> None:
        self.open: list[Series] = []
        self.series: dict[str, Series] = {}
        """By uid: the open series, and the closed ones that have not been given to `forget`."""
        self.is_behind = False
        """Events wait that could be placed. No timer runs meanwhile, since it might be waiting for them."""
        self._rules = rules
        self._counters = counters
        self._now = 0.0
        self._connections: dict[int, TrackedConnection] = {}
        self._senders = 1
        self._ports: tuple[str, ...] = ()
        self._endpoints = EndpointCheck()
        self._held: list[TrackedConnection] = []
        self._waiting: dict[SeriesKey, Waiting] = {}
        self._closed_at: FIFOCache[SeriesKey, float] = FIFOCache(CLOSED_SERIES_REMEMBERED)
        self._aborted: Series | None = None
        self._entered: dict[Series, None] = {}
        self._decisions: list[Decision] = []

    def update(self, connection: int, state: ConnectionState) -> None:
        """Must be called for a connection before its first `put`."""
        if connection not in self._connections:
            self._connections[connection] = TrackedConnection(connection)
        self._connections[connection].update(state)
        if state.port is not None and state.port not in self._ports:
            self._ports += (state.port,)

    def put(self, connection: int, events: Iterable[Event]) -> None:
        """Queue events. The tables of one message's channels must come in the same call."""
        self._connections[connection].queue.extend(events)

    def queued(self, connection: int) -> int:
        return len(self._connections[connection].queue) if connection in self._connections else 0

    def advance(self, elapsed_s: float, *, may_place: bool = True) -> list[Decision]:
        """Let time pass, place a bounded number of the queued events, and act on the timers."""
        if not self.is_behind:
            self._now += elapsed_s
            for connection in self._connections.values() if self._held else ():
                connection.silent_s += elapsed_s
        turns = 0
        while may_place and turns < _TURNS_AT_ONCE and not self.is_crowded and (taken := self._take_turns()):
            turns += taken
        self._act_on_timers()
        busy = [one for one in self._connections.values() if one.queue or one.state.has_more]
        self._held = [one for one in busy if one.queue and self._is_held(one)]
        self.is_behind = len(busy) > len(self._held)
        return self._take_decisions()

    def give_up_end(self, series: Series) -> list[Decision]:
        """Close a series whose end message may be lost, if it has fallen silent near its last frame."""
        if (
            not (series.is_ending or self._has_waiting_frames(series.key))
            and self._now - series.active_at >= self._rules.idle_timeout
            and series.ledgers
            and all(ledger.is_near_its_end(self._senders) for ledger in series.ledgers.values())
        ):
            self._close(series, "timeout")
        return self._take_decisions()

    def abort(self, series: Series) -> list[Decision]:
        """Close an open series with what has come."""
        self._close(series, "aborted")
        if not series.key.family.has_start:
            self._aborted = series
        return self._take_decisions()

    def may_have_overtaken(self, first: Series, second: Series) -> bool:
        """Whether the series that opened first was sent second."""
        is_close = second.opened_at - first.opened_at < self._rules.start_wait
        return self._can_overtake and is_close and _is_later(first, second)

    def close_all(self) -> list[Decision]:
        """Place all that is queued, whatever the limits, and close every series."""
        for connection in self._connections.values():
            connection.update(connection.state._replace(has_more=False, has_ended=True))
        while self._take_turns():
            pass
        while self._waiting:
            self._stop_waiting(next(iter(self._waiting)))
        for series in self.open[:]:
            self._close(series, "superseded" if series.superseded else "shutdown")
        return self._take_decisions()

    def forget(self, series: Series) -> None:
        """A closed series' ledger has been published."""
        del self.series[series.uid]

    @property
    def is_crowded(self) -> bool:
        """So many closed series are unfinished that nothing more is placed."""
        return len(self.series) - len(self.open) >= MAX_CLOSING_SERIES

    @property
    def has_backlog(self) -> bool:
        """Whether any message that has arrived is still to be placed."""
        return self.is_behind or bool(self._held)

    @property
    def has_timers(self) -> bool:
        """Whether `advance` may have something to do though nothing more arrives."""
        return bool(self._waiting) or any(one.is_ending or not one.key.family.has_end for one in self.open)

    def _take_decisions(self) -> list[Decision]:
        decisions, self._decisions = self._decisions, []
        return decisions

    def _take_turns(self) -> int:
        """Give each connection that is not held one turn. Returns how many steps forward that made."""
        self._senders = max(1, sum(connection.senders for connection in self._connections.values()))
        turns, held = 0, []
        for connection in self._connections.values():
            if connection.queue and self._is_held(connection):
                held.append(connection)
            elif connection.queue:
                self._take_turn(connection)
                turns += 1
        if (
            held
            and not turns
            and all(one.queue or one.is_idle(self._rules.end_wait) for one in self._connections.values())
        ):
            self._give_up_earliest(held)
            return 1
        return turns

    def _take_turn(self, connection: TrackedConnection) -> None:
        queue, event = connection.queue, connection.queue.popleft()
        key, channels = key_of(event), set()
        connection.last_key, connection.silent_s = None if isinstance(event, End) else key, 0.0
        if isinstance(event, Start):
            self._begin(event, connection)
        else:
            self._add(event, connection)
        # A series must not close between two channels of one message, so they go in one turn.
        while isinstance(event, Table | BadFrame) and queue and key_of(queue[0]) == key:
            channels.add(channel_of(event))
            if not isinstance(event := queue[0], Table | BadFrame) or channel_of(event) in channels:
                break
            self._add(queue.popleft(), connection)
        for series in self._entered:
            if series.is_ending and not series.is_closed and self._has_everything(series):
                self._close(series, "superseded")
        self._entered.clear()

    def _is_held(self, connection: TrackedConnection) -> bool:
        """Whether its next event may begin one more series, while it has its share of them unfinished.

        The earliest open series is never stuck behind a held connection, since each keeps its own order.
        """
        key = key_of(event := connection.queue[0])
        # Of the messages that wait under a key which can repeat, each may be of another series.
        may_be_new = isinstance(event, Start) or (key.unique_id is None and key in self._waiting)
        if not may_be_new and key == connection.last_key:
            return False
        unfinished = connection.unfinished()
        if sum(unfinished.values()) < open_series_limit(self._senders) // self._senders * connection.senders:
            return False
        joinable = (
            one for one in unfinished if isinstance(one, Waiting) or connection.number not in one.left_by
        )
        return may_be_new or self._full_key(key) not in {entry.key for entry in joinable}

    def _give_up_earliest(self, held: list[TrackedConnection]) -> None:
        """All connections are held or idle, so what the earliest unfinished series lacks was lost."""
        # Frames of a series that has closed can only be late, so they go first.
        stale = (one for one in self._waiting.values() if one.key.unique_id and one.key in self._closed_at)
        earliest = next(stale, None) or earliest_of(held)
        if isinstance(earliest, Series):
            self._close(earliest, "superseded")
        else:
            self._stop_waiting(earliest.key)

    def _act_on_timers(self) -> None:
        rules = self._rules
        for waiting in list(self._waiting.values()):
            if not waiting.is_closed and self._now - waiting.opened_at >= rules.start_wait:
                self._stop_waiting(waiting.key)
        for series in self.open[:]:
            idle_s = self._now - series.active_at
            if self._has_waiting_frames(series.key):
                continue
            if series.is_ending:
                if self._has_everything(series) or (idle_s >= rules.end_wait and not series.waits_for_ports):
                    self._close(series, "superseded")
            elif not series.key.family.has_end and idle_s >= rules.idle_timeout:
                self._close(series, "timeout")

    @property
    def _can_overtake(self) -> bool:
        return self._senders > 1

    def _open_with(self, key: SeriesKey) -> list[Series]:
        return [series for series in self.open if series.key == key]

    def _full_key(self, key: SeriesKey) -> SeriesKey:
        """The open series' key, for a message that leaves part of it out or was cut short before it."""
        if key.unique_id is not None or self._open_with(key):
            return key
        for series in reversed(self.open):
            if series.key.family == key.family and (
                series.key.number == key.number or (key.number is None and not self._can_overtake)
            ):
                return series.key
        return key

    def _has_waiting_frames(self, key: SeriesKey) -> bool:
        return key in self._waiting and bool(self._waiting[key].connections)

    def _waits_on(self, key: SeriesKey, connection: TrackedConnection) -> bool:
        return key in self._waiting and connection.number in self._waiting[key].connections

    def _has_everything(self, series: Series) -> bool:
        if series.key.family.ends_each_connection:
            # Senders that share one libzmq socket cannot be told apart, so their series waits out `end_wait`.
            return all(one.senders <= (one.number in series.left_by) for one in self._connections.values())
        # A newer start may have overtaken the end, and frames that wait may prove to be duplicates.
        return (
            series.has_all_expected
            and (series.ended or not self._can_overtake)
            and not self._has_waiting_frames(series.key)
        )

    def _begin(self, start: Start, connection: TrackedConnection, *, may_wait: bool = True) -> None:
        if start.key.family.names_series_in_start_only and self._can_overtake:
            # Its frames could not be matched to it by its number.
            start.key = start.key._replace(number=None)
        # Without a unique id, what came before the start on its own connection is of an earlier series.
        can_repeat = start.key.unique_id is None
        if can_repeat and self._waits_on(start.key, connection):
            self._wait(start.key, start, connection)
            return
        same_key = self._open_with(start.key)
        if same_key and same_key[-1].join(start, connection.number):
            self._note(same_key[-1], connection)
            return
        waiting = self._waiting.pop(start.key, None) or Waiting(start.key, self._now)
        waiting.is_closed = True
        for other in same_key:
            other.left_by |= {connection.number, *waiting.connections}
        series = self._open(start.key, start)
        series.start_connections.add(connection.number)
        self._note(series, connection)
        since_last_s = 0 if same_key else time.monotonic() - self._closed_at.get(start.key, -math.inf)
        if can_repeat and self._can_overtake and since_last_s < self._rules.end_wait:
            for one in (*same_key, series):
                notices.warn_of_neighbours(one)
        for other in self.open[:-1]:
            self._supersede(other, series, connection)
        its_own = [entry for entry in waiting.events if not (can_repeat and entry[1] is connection)]
        self._replay(its_own, may_wait=may_wait)

    def _supersede(self, older: Series, newer: Series, connection: TrackedConnection) -> None:
        if older.key == newer.key:
            if not self._can_overtake or self._now - older.active_at >= self._rules.end_wait:
                self._close(older, "superseded")
                return
        elif (
            _is_later(older, newer)
            and connection.number not in older.start_connections
            and self._now - older.opened_at < self._rules.start_wait
            and self._can_overtake
        ):
            # The higher number's start has overtaken this one on another connection. It is not a reboot.
            newer.superseded = True
            return
        if not older.superseded:
            older.superseded, older.active_at = True, self._now
        if self._has_everything(older):
            self._close(older, "superseded")

    def _add(self, item: Event, connection: TrackedConnection) -> None:
        assert not isinstance(item, Start)
        subject = item.frames if isinstance(item, Table) else item
        subject.key = self._full_key(subject.key)
        family = subject.key.family
        if (
            isinstance(item, Table)
            and self._rules.splits_on_restart
            and not (family.has_start or family.has_end)
        ):
            item = self._split_at_restarts(item, connection)
        self._place(item, connection, may_wait=True)

    def _split_at_restarts(self, table: Table, connection: TrackedConnection) -> Table:
        """Enter the frames before the last restart, and return the rest. Else they would be duplicates."""
        frames, numbers = table.frames, table.frames.numbers
        backwards = np.flatnonzero((numbers[1:] <= numbers[:-1]) & (numbers[1:] != UNNUMBERED)) + 1
        for first, stop in itertools.pairwise([0, *backwards.tolist(), len(frames)]):
            piece = Table(table.token, frames.cut(first, stop))
            for series in self._open_with(frames.key):
                if series.is_restarted_by(piece.frames, self._senders):
                    self._close(series, "superseded")
            if stop < len(frames) and (open_series := self._open_with(frames.key)):
                self._enter(open_series[0], piece, connection)
            elif stop < len(frames):
                self._place_without_start(piece, connection)
        return piece

    def _place(self, item: Item, connection: TrackedConnection, *, may_wait: bool) -> None:
        key = key_of(item)
        may_wait = may_wait and key.family.has_start and self._can_overtake
        if may_wait and self._waits_on(key, connection):
            self._wait(key, item, connection)
            return
        candidates = [series for series in self._open_with(key) if connection.number not in series.left_by]
        for series in candidates:
            has_successor = series is not candidates[-1]
            if has_successor or (may_wait and series.may_have_successor):
                count = count_belonging(series, item, connection)
                if count < frame_count(item):
                    if count and isinstance(item, Table):
                        self._enter(series, Table(item.token, item.frames.cut(0, count)), connection)
                        item = Table(item.token, item.frames.cut(count))
                    if has_successor:
                        series.left_by.add(connection.number)
                    continue
            self._enter(series, item, connection)
            break
        else:
            if may_wait:
                self._wait(key, item, connection)
                return
            if not isinstance(item, End):
                self._place_without_start(item, connection)
        if isinstance(item, Table):
            self._decisions.append(Released(item.token))

    def _place_without_start(self, item: Table | BadFrame, connection: TrackedConnection) -> None:
        key = key_of(item)
        closed_at = self._closed_at.get(key)
        # If the sender has reconnected since the series closed, the detector may have been restarted, and
        # a number without a unique id then means a new series.
        is_late = closed_at is not None and (key.unique_id is not None or connection.connected_at < closed_at)
        if is_late or self._follows_aborted(item):
            self._counters.late += frame_count(item)
            log.warn("late", f"a frame of series {key.number} came after the series had closed")
            return
        series = self._open(key, None)
        series.superseded = any(other.start and _is_later(other, series) for other in self.open)
        if key.family.has_start:
            notices.warn_of_missed_start(series)
        if isinstance(item, Table) and item.frames.metadata:
            series.metadata = item.frames.metadata
        self._enter(series, item, connection)

    def _follows_aborted(self, item: Table | BadFrame) -> bool:
        """Without start messages, an aborted series goes on until it falls silent or its numbers restart."""
        if (aborted := self._aborted) is None:
            return False
        is_restart = isinstance(item, Table) and aborted.is_restarted_by(item.frames, self._senders)
        if (
            is_restart
            or aborted.key != key_of(item)
            or self._now - aborted.active_at >= self._rules.idle_timeout
        ):
            self._aborted = None
        aborted.active_at = self._now
        return self._aborted is not None

    def _wait(self, key: SeriesKey, event: Event, connection: TrackedConnection) -> None:
        if (waiting := self._waiting.get(key)) is None:
            waiting = self._waiting[key] = Waiting(key, self._now)
        waiting.events.append((event, connection))
        connection.note(waiting, may_be_new=isinstance(event, Start) or key.unique_id is None)
        if not isinstance(event, End):
            waiting.connections.add(connection.number)

    def _stop_waiting(self, key: SeriesKey) -> None:
        waiting = self._waiting.pop(key)
        waiting.is_closed = True
        if waiting.connections:
            for series in self._open_with(key):
                series.is_disorderly = True
        # An end opens no series, so a frame has to go first.
        events = waiting.events
        first = next((index for index, (event, _) in enumerate(events) if not isinstance(event, End)), 0)
        events.insert(0, events.pop(first))
        self._replay(events, may_wait=False)

    def _replay(self, events: list[tuple[Event, TrackedConnection]], *, may_wait: bool) -> None:
        for event, connection in events:
            if isinstance(event, Start):
                self._begin(event, connection, may_wait=may_wait)
            else:
                self._place(event, connection, may_wait=may_wait)

    def _enter(self, series: Series, item: Item, connection: TrackedConnection) -> None:
        series.active_at, series.heard_at = self._now, time.monotonic()
        series.heard_on.add(connection.number)
        self._note(series, connection)
        self._entered[series] = None
        if isinstance(item, End):
            series.ended_on.add(connection.number)
            series.end_missed |= item.inferred
            series.least_frames = max(series.least_frames, item.least_frames)
            if item.key.family.ends_each_connection:
                series.left_by.add(connection.number)
        elif isinstance(item, BadFrame):
            series.admit_bad(item)
            if item.messages:
                self._decisions.append(Rejected(series.uid, list(item.messages)))
        else:
            if series.ports:
                self._endpoints.note_frames(series, item.frames, connection, self.open)
            if series.admit(item.frames, connection.number):
                self._assign(series, item)
                if item.frames.damaged:
                    notices.warn_of_damage(series, item.frames.channel)

    def _assign(self, series: Series, table: Table) -> None:
        self._decisions.append(Assigned(series.uid, table.token, table.frames.channel, table.frames.rows))

    def _note(self, series: Series, connection: TrackedConnection) -> None:
        connection.note(series)
        if len(self._ports) > 1 and connection.state.port:
            series.ports.add(connection.state.port)

    def _open(self, key: SeriesKey, start: Start | None) -> Series:
        if len(self.open) >= open_series_limit(self._senders):
            # Damaged headers open series without a start, which must not push out the real one.
            least = min(self.open, key=lambda one: (not one.superseded, one.start is not None, one.active_at))
            self._close(least, "superseded")
        self.open.append(series := self._new_series(key, start, self._counters))
        self.series[series.uid] = series
        self._counters.series += 1
        self._decisions.append(Opened(series.info))
        return series

    def _new_series(self, key: SeriesKey, start: Start | None, counters: Counters) -> Series:
        series = Series(key, start, counters, self._now, self._rules.every)
        if key.family.ends_each_connection:
            series.due_channels = self._ports
        return series

    def _close(self, series: Series, reason_without_end: str) -> None:
        self.open.remove(series)
        if series.ended:
            series.reason = "superseded" if series.end_missed else "end"
        else:
            series.reason = reason_without_end
        self._endpoints.note_closed(series)
        notices.warn_of_ledgers(series)
        if series.key.family.has_start:
            self._closed_at[series.key] = time.monotonic()
        self._decisions.append(Closed(series.uid))


def _is_later(series: Series, other: Series) -> bool:
    mine, theirs = series.key.number, other.key.number
    return series.key.family == other.key.family and mine is not None and theirs is not None and mine > theirs
