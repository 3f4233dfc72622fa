"""What the tracker knows of one connection, and of the messages that wait for a start message."""

from __future__ import annotations

import itertools
import time
from collections import deque
from dataclasses import dataclass, field

from ingestd.formats.events import SeriesKey
from ingestd.series.decisions import ConnectionState, Event
from ingestd.series.series import Series


@dataclass(eq=False)
class Waiting:
    """Messages with one key that may belong to a start message which is still under way."""

    key: SeriesKey
    opened_at: float
    events: list[tuple[Event, TrackedConnection]] = field(default_factory=list)
    connections: set[int] = field(default_factory=set)
    """Those with frames here. What follows on them under the same key waits too, to keep its order."""
    is_closed: bool = False


class TrackedConnection:
    def __init__(self, number: int) -> None:
        self.number = number
        self.state = ConnectionState(connects=0)
        self.connected_at = 0.0
        self.queue: deque[Event] = deque()
        self.last_key: SeriesKey | None = None
        self.silent_s = 0.0
        """For how long it has sent nothing while other connections were held for it."""
        self._counter = itertools.count()
        self._key_order: dict[SeriesKey, int] = {}
        self._unfinished: dict[Series | Waiting, int] = {}

    @property
    def senders(self) -> int:
        """One that has left still counts until its last message is placed."""
        return self.state.senders or int(bool(self.queue))

    def update(self, state: ConnectionState) -> None:
        if state.connects != self.state.connects:
            self.connected_at = time.monotonic()
        self.state = state

    def is_idle(self, after_silence_s: float) -> bool:
        """Whether it is no use to hold the other connections for this one, which has nothing queued."""
        is_gone = self.state.has_ended or not self.state.senders
        return not self.state.has_more and (is_gone or self.silent_s >= after_silence_s)

    def note(self, entry: Series | Waiting, *, may_be_new: bool = False) -> None:
        """A message from this connection has gone to `entry`. It counts extra if its series may be new."""
        self._unfinished[entry] = (self._unfinished.get(entry, 0) + may_be_new) or 1
        if entry.key not in self._key_order:
            self._key_order[entry.key] = next(self._counter)

    def unfinished_in_order(self) -> list[Series | Waiting]:
        """As their first messages came. A series whose frames waited for its start keeps their place."""
        return sorted(self.unfinished(), key=lambda entry: self._key_order[entry.key])

    def unfinished(self) -> dict[Series | Waiting, int]:
        """The series that it has sent something for and that are still open, with how much each counts.

        A series that a damaged header has opened may never close, so it does not count.
        """
        self._unfinished = {entry: count for entry, count in self._unfinished.items() if not entry.is_closed}
        self._key_order = {entry.key: self._key_order[entry.key] for entry in self._unfinished}
        return {
            entry: count
            for entry, count in self._unfinished.items()
            if isinstance(entry, Waiting) or entry.start or entry.is_ending
        }


def earliest_of(connections: list[TrackedConnection]) -> Series | Waiting:
    """The unfinished entry that the most connections have passed, by the order in which each met them.

    Series numbers only break ties, since a sender may start counting again at any time.
    """
    orders = [connection.unfinished_in_order() for connection in connections]

    def rank(entry: Series | Waiting) -> tuple[bool, int, bool, int]:
        not_earlier, ahead = {entry.key}, orders
        while passed := [order for order in ahead if any(one.key in not_earlier for one in order)]:
            ahead = [order for order in ahead if order not in passed]
            for order in passed:
                first = next(at for at, one in enumerate(order) if one.key in not_earlier)
                not_earlier.update(one.key for one in order[first:])
        # A series that is still running must not be closed for the sake of damaged headers.
        is_running = isinstance(entry, Series) and not entry.is_ending
        return is_running, len(ahead), any(entry in order[1:] for order in orders), entry.key.number or 0

    return min({entry: None for order in orders for entry in order[:2]}, key=rank)
