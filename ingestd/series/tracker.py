"""Which series a message belongs to, and when a series opens and closes. docs/series.md has the rules.

With several connections, `start` and `end` come on one of them, before or after images on the others.
Where a series' number can repeat, all there is to go by is that each connection keeps its own order.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ingestd.config.schema import Input
from ingestd.formats.events import BadFrame, End, SeriesKey, Start
from ingestd.receive.span import Connection
from ingestd.series.series import Counters, Run, Series
from ingestd.util.limits import MAX_OPEN_SERIES
from ingestd.util.logs import RateLimitedLog

CLOSED_SERIES_REMEMBERED = 1024
MAX_QUEUED_STARTS = 1024

log = RateLimitedLog(logging.getLogger(__name__))

Item = Run | BadFrame | End


class Listener(Protocol):
    def on_open(self, series: Series) -> None: ...
    def on_frames(self, series: Series, run: Run) -> None: ...
    def on_close(self, series: Series) -> None: ...


@dataclass
class _Waiting:
    """What may belong to a start message that is still under way."""

    since: float
    items: list[tuple[Item | Start, Connection]] = field(default_factory=list)
    connections: set[int] = field(default_factory=set)
    """Those with frames here. What follows on them under the same key waits too, to keep its order."""


class _QueuedStart(NamedTuple):
    """One connection can run so far ahead of the others that its series find no room to open."""

    start: Start
    connection: Connection
    since: float


class Tracker:
    """Its clock is `now`, which the caller holds still while the input is held back."""

    def __init__(
        self, settings: Input, counters: Counters, listener: Listener, connection_count: Callable[[], int]
    ) -> None:
        self._settings = settings
        self._counters = counters
        self._listener = listener
        self._connection_count = connection_count
        self._waiting: dict[SeriesKey, _Waiting] = {}
        self._queued: deque[_QueuedStart] = deque()
        self._closed_at: dict[SeriesKey, float] = {}
        self.open: list[Series] = []
        self.now = 0.0

    def start(self, start: Start, connection: Connection) -> None:
        is_crowded = self._queued or len(self.open) >= MAX_OPEN_SERIES
        if is_crowded and self._can_overtake and not self._namesakes(start.key):
            self._queued.append(_QueuedStart(start, connection, self.now))
            if len(self._queued) > MAX_QUEUED_STARTS:
                self._begin_queued()
        else:
            self._begin(start, connection)

    def add(self, item: Item, connection: Connection) -> None:
        subject = item.frames if isinstance(item, Run) else item
        subject.key = self._complete(subject.key)
        series = self._place(item, connection, may_wait=True)
        # After frames, closing is left to `tick`: the same message may hold them for another channel too.
        if series and isinstance(item, End) and self._has_everything(series):
            self._close(series, "end")

    def tick(self) -> None:
        settings = self._settings
        while self._queued and (
            len(self.open) < MAX_OPEN_SERIES or self.now - self._queued[0].since >= settings.start_wait
        ):
            self._begin_queued()
        overdue = [
            key for key, entry in self._waiting.items() if self.now - entry.since >= settings.start_wait
        ]
        queued = {entry.start.key for entry in self._queued} if overdue else ()
        for key in overdue:
            if key not in queued:
                self._stop_waiting(key)
        for series in self.open[:]:
            idle_s = self.now - series.active_at
            if self._has_waiting_frames(series.key):
                continue
            if series.ended or series.superseded:
                if self._has_everything(series) or idle_s >= settings.end_wait:
                    self._close(series, "superseded")
            elif not series.key.family.has_end and idle_s >= settings.idle_timeout:
                self._close(series, "timeout")

    def stop_waiting_for_end(self, series: Series) -> None:
        """Its end message may be lost: close it if it has fallen silent about where it should end."""
        slack = self._connection_count()
        if (
            not (series.ended or series.superseded or self._has_waiting_frames(series.key))
            and self.now - series.active_at >= self._settings.idle_timeout
            and series.ledgers
            and all(ledger.is_near_its_end(slack) for ledger in series.ledgers.values())
        ):
            self._close(series, "timeout")

    def close_all(self) -> None:
        while self._queued:
            self._begin_queued()
        for key in list(self._waiting):
            self._stop_waiting(key)
        for series in self.open[:]:
            self._close(series, "superseded" if series.superseded else "shutdown")

    @property
    def has_timers(self) -> bool:
        """Whether `tick` may have something to do though nothing more arrives."""
        closing = (series.ended or series.superseded or not series.key.family.has_end for series in self.open)
        return bool(self._waiting or self._queued or any(closing))

    @property
    def _can_overtake(self) -> bool:
        return self._connection_count() > 1

    def _namesakes(self, key: SeriesKey) -> list[Series]:
        return [series for series in self.open if series.key == key]

    def _complete(self, key: SeriesKey) -> SeriesKey:
        """The open series' key, for a message that leaves part of it out or was cut short before it."""
        if key.unique_id is not None or self._namesakes(key):
            return key
        for series in reversed(self.open):
            if series.key.family == key.family and (
                series.key.number == key.number or (key.number is None and not self._can_overtake)
            ):
                return series.key
        return key

    def _has_waiting_frames(self, key: SeriesKey) -> bool:
        return key in self._waiting and bool(self._waiting[key].connections)

    def _waits_on(self, key: SeriesKey, connection: Connection) -> bool:
        return key in self._waiting and connection.number in self._waiting[key].connections

    def _has_everything(self, series: Series) -> bool:
        if series.key.family.ends_each_connection:
            return len(series.left_by) >= self._connection_count()
        # A newer start may have overtaken the end, and frames that wait may prove to be duplicates.
        return (
            series.has_all_expected
            and (series.ended or not self._can_overtake)
            and not self._has_waiting_frames(series.key)
        )

    def _begin_queued(self) -> None:
        start, connection, _ = self._queued.popleft()
        self._begin(start, connection, in_order=False)

    def _begin(
        self, start: Start, connection: Connection, *, may_wait: bool = True, in_order: bool = True
    ) -> None:
        """`in_order` says that whatever waits from this connection was sent before this start."""
        follows_others = in_order and start.key.unique_id is None
        if follows_others and self._waits_on(start.key, connection):
            self._wait(start.key, start, connection)
            return
        namesakes = self._namesakes(start.key)
        if namesakes and namesakes[-1].join(start, connection.number):
            return
        waiting = self._waiting.pop(start.key, _Waiting(self.now))
        for other in namesakes:
            other.left_by |= {connection.number, *waiting.connections}
        series = self._open(start.key, start)
        series.start_connections.add(connection.number)
        for other in self.open[:-1]:
            self._supersede(other, series, connection)
        if start.mask_fault:
            log.warn(
                "mask", f"{series} runs without the detector's mask, which is unreadable: {start.mask_fault}"
            )
        # An end that came before the start on its own connection is that of an earlier series.
        theirs = [entry for entry in waiting.items if not (follows_others and entry[1] is connection)]
        self._replay(theirs, may_wait=may_wait)

    def _supersede(self, older: Series, newer: Series, connection: Connection) -> None:
        if older.key == newer.key:
            if not self._can_overtake or self.now - older.active_at >= self._settings.end_wait:
                self._close(older, "superseded")
                return
        elif (
            _is_later(older, newer)
            and connection.number not in older.start_connections
            and self.now - older.opened_at < self._settings.start_wait
            and self._can_overtake
        ):
            # Its start merely overtook this one.
            newer.superseded = True
            return
        if not older.superseded:
            older.superseded, older.active_at = True, self.now
        if self._has_everything(older):
            self._close(older, "superseded")

    def _place(self, item: Item, connection: Connection, *, may_wait: bool) -> Series | None:
        """Returns the series that took the item, or the last of it."""
        key = _key(item)
        may_wait = may_wait and key.family.has_start and self._can_overtake
        if may_wait and self._waits_on(key, connection):
            self._wait(key, item, connection)
            return None
        candidates = [series for series in self._namesakes(key) if connection.number not in series.left_by]
        for series in candidates:
            has_successor = series is not candidates[-1]
            if has_successor or (may_wait and series.may_have_successor):
                count = _count_belonging(series, item, connection)
                if count < _length(item):
                    if count and isinstance(item, Run):
                        self._enter(series, item.split(count), connection)
                    if has_successor:
                        series.left_by.add(connection.number)
                    continue
            self._enter(series, item, connection)
            return series
        if may_wait:
            self._wait(key, item, connection)
        elif not isinstance(item, End):
            self._place_stray(item, connection)
        return None

    def _place_stray(self, item: Run | BadFrame, connection: Connection) -> None:
        key = _key(item)
        closed_at = self._closed_at.get(key)
        # On a connection made since then, a number that can repeat means a detector that was restarted.
        if closed_at is not None and (key.unique_id is not None or connection.connected_at < closed_at):
            self._counters.late += _length(item)
            log.warn("late", f"a frame of series {key.number} came after the series had closed")
            if isinstance(item, Run):
                item.slot.release()
            return
        series = self._open(key, None)
        series.superseded = any(other.start and _is_later(other, series) for other in self.open)
        if key.family.has_start:
            log.warn("no start", f"{series} was joined without its start message, and so without its mask")
        self._enter(series, item, connection)

    def _wait(self, key: SeriesKey, item: Item | Start, connection: Connection) -> None:
        waiting = self._waiting.setdefault(key, _Waiting(self.now))
        waiting.items.append((item, connection))
        if not isinstance(item, End):
            waiting.connections.add(connection.number)

    def _stop_waiting(self, key: SeriesKey) -> None:
        waiting = self._waiting.pop(key)
        if waiting.connections:
            for series in self._namesakes(key):
                series.is_disorderly = True
        # An end opens no series, so a frame has to go first.
        items = waiting.items
        first = next((index for index, (item, _) in enumerate(items) if not isinstance(item, End)), 0)
        items.insert(0, items.pop(first))
        self._replay(items, may_wait=False)

    def _replay(self, items: list[tuple[Item | Start, Connection]], *, may_wait: bool) -> None:
        for item, connection in items:
            if isinstance(item, Start):
                self._begin(item, connection, may_wait=may_wait)
            else:
                self._place(item, connection, may_wait=may_wait)

    def _enter(self, series: Series, item: Item, connection: Connection) -> None:
        series.active_at, series.heard_at = self.now, time.monotonic()
        series.heard_on.add(connection.number)
        if isinstance(item, End):
            series.ended_on.add(connection.number)
            series.end_missed |= item.inferred
            if item.key.family.ends_each_connection:
                series.left_by.add(connection.number)
        elif isinstance(item, BadFrame):
            series.admit_bad(item)
        elif series.admit(item.frames, connection.number):
            self._listener.on_frames(series, item)
        else:
            item.slot.release()

    def _open(self, key: SeriesKey, start: Start | None) -> Series:
        if len(self.open) == MAX_OPEN_SERIES:
            # Damaged headers open series without a start, which must not push out the real one.
            least = min(self.open, key=lambda one: (not one.superseded, one.start is not None, one.active_at))
            self._close(least, "superseded")
        series = Series(key, start, self._counters, self.now)
        self.open.append(series)
        self._counters.series += 1
        self._listener.on_open(series)
        return series

    def _close(self, series: Series, reason_without_end: str) -> None:
        self.open.remove(series)
        if series.ended:
            series.reason = "superseded" if series.end_missed else "end"
        else:
            series.reason = reason_without_end
        if series.key.family.has_start:
            self._closed_at.pop(series.key, None)
            self._closed_at[series.key] = time.monotonic()
            if len(self._closed_at) > CLOSED_SERIES_REMEMBERED:
                del self._closed_at[next(iter(self._closed_at))]
        self._listener.on_close(series)


def _key(item: Item) -> SeriesKey:
    return item.frames.key if isinstance(item, Run) else item.key


def _length(item: Item) -> int:
    return len(item.frames) if isinstance(item, Run) else 1


def _count_belonging(series: Series, item: Item, connection: Connection) -> int:
    """How much of the item is this series' rather than that of a later one with the same key."""
    if isinstance(item, End):
        # Where several connections carry the start, each carries an end.
        ends_each = series.key.family.ends_each_connection or len(series.start_connections) > 1
        return int(connection.number not in series.ended_on if ends_each else not series.ended)
    may_have_rebooted = connection.connects > 1 and connection.connected_at > series.heard_at
    if connection.number in series.ended_on or may_have_rebooted:
        return 0
    if isinstance(item, BadFrame):
        return int(series.is_continued_by(item, connection.number))
    return series.count_continuing(item.frames.channel, item.frames.numbers, connection.number)


def _is_later(series: Series, other: Series) -> bool:
    mine, theirs = series.key.number, other.key.number
    return series.key.family == other.key.family and mine is not None and theirs is not None and mine > theirs
