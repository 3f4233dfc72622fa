"""Which series a message belongs to, and when a series opens and closes. docs/guarantees.md has the rules.

With several connections, `start` and `end` come on one of them, before or after images on the others.
Where a series' number can repeat, all there is to go by is that each connection keeps its own order.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from ingestd.config.schema import Input
from ingestd.formats.events import UNNUMBERED, BadFrame, End, SeriesKey, Start
from ingestd.limits import MAX_OPEN_SERIES
from ingestd.logs import RateLimitedLog
from ingestd.series import Counters, Run, Series
from ingestd.transport.span import Connection

_CLOSED_SERIES_REMEMBERED = 1024

log = RateLimitedLog(logging.getLogger(__name__))

Item = Run | BadFrame | End


class Listener(Protocol):
    def on_open(self, series: Series) -> None: ...
    def on_frames(self, series: Series, run: Run) -> None: ...
    def on_close(self, series: Series) -> None: ...


@dataclass
class _Waiting:
    """What came before its start message."""

    since: float
    items: list[tuple[Item, Connection]] = field(default_factory=list)
    connections: set[int] = field(default_factory=set)


def _key(item: Item) -> SeriesKey:
    return item.frames.key if isinstance(item, Run) else item.key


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
        self._closed_at: dict[SeriesKey, float] = {}
        self.open: list[Series] = []
        self.now = 0.0

    def start(self, start: Start, connection: Connection) -> None:
        namesakes = [series for series in self.open if series.key == start.key]
        if namesakes and self._joins(namesakes[-1], start, connection):
            return
        series = self._open(start.key, start)
        series.start_connections.add(connection.number)
        for other in self.open[:-1]:
            self._supersede(other, series, connection)
        if start.mask_fault:
            log.warn(
                "mask", f"{series} runs without the detector's mask, which is unreadable: {start.mask_fault}"
            )
        if waiting := self._waiting.pop(start.key, None):
            for other in namesakes:
                other.left_by |= waiting.connections
            self._replay(waiting)

    def add(self, item: Item, connection: Connection, *, may_wait: bool = True) -> None:
        key = _key(item)
        may_wait = may_wait and key.family.has_start and self._connection_count() > 1
        if may_wait and key in self._waiting and connection.number in self._waiting[key].connections:
            self._wait(item, connection)
            return
        candidates = [
            series for series in self.open if series.key == key and connection.number not in series.left_by
        ]
        if isinstance(item, End):
            candidates = [series for series in candidates if not series.ended] or candidates
        for series in candidates:
            is_last = series is candidates[-1]
            could_be_over = not is_last or (may_wait and (series.ended or series.has_all_expected))
            if isinstance(item, Run) and key.unique_id is None and could_be_over:
                count = self._count_continuing(series, item, connection)
                if count < len(item.frames):
                    if count:
                        self._enter(series, item.split(count), connection)
                    if not is_last:
                        series.left_by.add(connection.number)
                    continue
            self._enter(series, item, connection)
            return
        self._add_stray(item, connection, may_wait)

    def tick(self) -> None:
        settings = self._settings
        for key in [
            key for key, waiting in self._waiting.items() if self.now - waiting.since >= settings.start_wait
        ]:
            self._replay(self._waiting.pop(key))
        for series in self.open[:]:
            idle_s = self.now - series.active_at
            if series.key in self._waiting:
                continue
            if series.ended or series.superseded:
                if series.has_all_expected or idle_s >= settings.end_wait:
                    self._close(series, "superseded")
            elif not series.key.family.has_end and idle_s >= settings.idle_timeout:
                self._close(series, "timeout")

    def close_all(self) -> None:
        while self._waiting:
            self._replay(self._waiting.pop(next(iter(self._waiting))))
        for series in self.open[:]:
            self._close(series, "superseded" if series.superseded else "shutdown")

    def _joins(self, series: Series, start: Start, connection: Connection) -> bool:
        """Whether this is the open series' own start, repeated or overdue, rather than a new series."""
        is_unique = start.key.unique_id is not None
        if series.start is None:
            if not is_unique and (connection.number in series.last_frame_on or series.superseded):
                return False
            series.expected = start.expected
            for ledger in series.ledgers.values():
                ledger.learn_expected(start.expected)
        elif (
            series.start != start
            or connection.number in series.start_connections
            or (not is_unique and connection.number in series.last_frame_on)
        ):
            return False
        series.start_connections.add(connection.number)
        return True

    def _supersede(self, older: Series, newer: Series, connection: Connection) -> None:
        if older.key == newer.key:
            older.left_by.add(connection.number)
            if self._connection_count() == 1 or self.now - older.active_at >= self._settings.end_wait:
                self._close(older, "superseded")
                return
        elif (
            _is_later(older, newer)
            and connection.number not in older.start_connections
            and self.now - older.opened_at < self._settings.start_wait
            and self._connection_count() > 1
        ):
            # Its start merely overtook this one.
            newer.superseded = True
            return
        if not older.superseded:
            older.superseded, older.active_at = True, self.now
        if older.has_all_expected and (older.ended or self._connection_count() == 1):
            self._close(older, "superseded")

    def _count_continuing(self, series: Series, run: Run, connection: Connection) -> int:
        """How many frames of the run go on where the series left off, before one that begins again."""
        ledger = series.ledgers.get(run.frames.channel)
        last = series.last_frame_on.get(connection.number, -1)
        for count, frame in enumerate(run.frames.numbers.tolist()):
            if frame != UNNUMBERED and (frame <= last or (ledger is not None and ledger.has_seen(frame))):
                return count
            last = frame
        return len(run.frames)

    def _add_stray(self, item: Item, connection: Connection, may_wait: bool) -> None:
        key = _key(item)
        is_unique = key.unique_id is not None
        closed_at = self._closed_at.get(key)
        # On a connection made since then, a number that can repeat means a detector that was restarted.
        is_late = closed_at is not None and (is_unique or connection.connected_at < closed_at)
        if may_wait and not (is_late and is_unique):
            self._wait(item, connection)
        elif isinstance(item, End):
            return
        elif is_late:
            self._counters.late += len(item.frames) if isinstance(item, Run) else 1
            log.warn("late", f"a frame of series {key.number} came after the series had closed")
            if isinstance(item, Run):
                item.slot.release()
        else:
            series = self._open(key, None)
            series.superseded = any(other.start and _is_later(other, series) for other in self.open)
            if key.family.has_start:
                log.warn(
                    "no start", f"{series} was joined without its start message, and so without its mask"
                )
            self._enter(series, item, connection)

    def _wait(self, item: Item, connection: Connection) -> None:
        waiting = self._waiting.setdefault(_key(item), _Waiting(self.now))
        waiting.items.append((item, connection))
        if not isinstance(item, End):
            waiting.connections.add(connection.number)

    def _replay(self, waiting: _Waiting) -> None:
        for item, connection in sorted(waiting.items, key=lambda entry: isinstance(entry[0], End)):
            self.add(item, connection, may_wait=False)

    def _enter(self, series: Series, item: Item, connection: Connection) -> None:
        series.active_at = self.now
        if isinstance(item, End):
            series.ended = True
            series.end_missed |= item.inferred
            if item.key.family.ends_each_connection:
                series.left_by.add(connection.number)
                if len(series.left_by) >= self._connection_count():
                    self._close(series, "end")
                return
        elif isinstance(item, BadFrame):
            series.admit_bad(item)
        elif series.admit(item.frames):
            series.last_frame_on[connection.number] = item.frames.numbers.item(-1)
            self._listener.on_frames(series, item)
        else:
            item.slot.release()
        # After frames, closing is left to `tick`: the same message may hold them for another channel too.
        if isinstance(item, End) and series.has_all_expected and series.key not in self._waiting:
            self._close(series, "end")

    def _open(self, key: SeriesKey, start: Start | None) -> Series:
        if len(self.open) == MAX_OPEN_SERIES:
            self._close(
                min(self.open, key=lambda series: (not series.superseded, series.active_at)), "superseded"
            )
        series = Series(key, start, self._counters, self.now)
        self.open.append(series)
        self._counters.series += 1
        self._listener.on_open(series)
        return series

    def _close(self, series: Series, reason_without_end: str) -> None:
        self.open.remove(series)
        series.reason = "end" if series.ended else reason_without_end
        if series.ended and series.end_missed:
            series.reason = "superseded"
        if series.key.family.has_start:
            self._closed_at.pop(series.key, None)
            self._closed_at[series.key] = time.monotonic()
            if len(self._closed_at) > _CLOSED_SERIES_REMEMBERED:
                del self._closed_at[next(iter(self._closed_at))]
        self._listener.on_close(series)


def _is_later(series: Series, other: Series) -> bool:
    mine, theirs = series.key.number, other.key.number
    return series.key.family == other.key.family and mine is not None and theirs is not None and mine > theirs
