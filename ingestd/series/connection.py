"""What the tracker knows of one connection, and of the messages that wait for a start message."""

from __future__ import annotations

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
        self._unfinished: dict[Series | Waiting, int] = {}

    @property
    def senders(self) -> int:
        """One that has left still counts until its last message is placed."""
        return self.state.senders or int(bool(self.queue))

    def update(self, state: ConnectionState) -> None:
        if state.connects != self.state.connects:
            self.connected_at = time.monotonic()
        self.state = state

    def note(self, entry: Series | Waiting, *, is_start: bool = False) -> None:
        """A message from this connection has gone to `entry`. Each start that waits there counts extra."""
        self._unfinished[entry] = (self._unfinished.get(entry, 0) + is_start) or 1

    def unfinished(self) -> dict[Series | Waiting, int]:
        """The series that it has sent something for and that are still open, with how much each counts.

        A series that a damaged header has opened may never close, so it does not count.
        """
        self._unfinished = {entry: count for entry, count in self._unfinished.items() if not entry.is_closed}
        return {
            entry: count
            for entry, count in self._unfinished.items()
            if isinstance(entry, Waiting) or entry.start or entry.is_ending
        }
