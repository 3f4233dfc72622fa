"""Messages that have been received and not yet parsed, and their parsing in bounded steps."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ingestd.config.input import Input
from ingestd.formats.events import Frames, Messages, Unreadable
from ingestd.formats.parser import Parser
from ingestd.pipeline.tables import PendingTables
from ingestd.receive.intake import Intake
from ingestd.receive.receiver import MAX_UNPARSED_MESSAGES
from ingestd.receive.ring import Lease
from ingestd.receive.span import Connection, Span, merge_spans
from ingestd.series.decisions import ConnectionState, Event
from ingestd.series.series import Counters
from ingestd.util.logs import RateLimitedLog

PARSER = "parser"
"""The holder of the leases on messages that have not been parsed."""
# Both bound a round of the engine. The time is shared among the connections.
MESSAGES_A_ROUND = 16384
PARSE_S = 0.02
# The headers of this many messages from libzmq are read in one call.
_JOINED = 4096

log = RateLimitedLog(logging.getLogger(__name__))


class Parsed(NamedTuple):
    events: list[tuple[int, list[Event]]]
    """With the number of the connection that they came on."""
    messages: int
    size_bytes: int


class _Unparsed:
    """One connection's messages, in order."""

    def __init__(self, connection: Connection, settings: Input, for_files: bool) -> None:
        self.connection = connection
        self.parser = Parser(settings.format, connection.port, settings.frame_fields, for_files=for_files)
        self.spans: deque[tuple[Span, Lease]] = deque()
        self.current: tuple[Span, Messages, Lease] | None = None
        """A span whose parsing has begun. `position` is its first message that has not been parsed."""
        self.position = 0

    def __bool__(self) -> bool:
        return bool(self.current or self.spans)

    def begin_next(self) -> tuple[Span, Messages, Lease]:
        """Spans from libzmq are often small, so those that follow each other in one slot are joined."""
        first, lease = self.spans.popleft()
        spans, count = [first], len(first.message_ends)
        while not first.headers and self.spans and self.spans[0][0].slot is first.slot and count < _JOINED:
            span, further_lease = self.spans.popleft()
            further_lease.release()
            spans.append(span)
            count += len(span.message_ends)
        span = merge_spans(spans)
        bounds = np.zeros(count + 1, np.int64)
        bounds[1:] = span.message_ends
        messages = Messages(
            span.slot.view, np.asarray(span.starts), np.asarray(span.ends), bounds, span.headers
        )
        self.current, self.position = (span, self.parser.with_headers(messages), lease), 0
        return self.current


class Inbox:
    """`put` is for any thread, and all else for the engine's."""

    def __init__(self, intake: Intake, tables: PendingTables, counters: Counters) -> None:
        self._intake = intake
        self._settings = intake.config.input
        self._is_for_files = intake.config.output.files is not None
        self._connections = intake.connections
        self._tables = tables
        self._counters = counters
        self._arrivals: deque[tuple[Span, Lease]] = deque()
        self._unparsed: dict[int, _Unparsed] = {}

    def put(self, span: Span) -> None:
        self._arrivals.append((span, span.slot.lease(PARSER)))

    @property
    def has_arrivals(self) -> bool:
        """Whether anything has come since the last `parse`."""
        return self._intake.has_uncollected or bool(self._arrivals)

    @property
    def left_over(self) -> list[int]:
        """The connections whose messages the last `parse` did not finish."""
        return [number for number, unparsed in self._unparsed.items() if unparsed]

    @property
    def is_filling_up(self) -> bool:
        """Whether a connection is half-way to being held back for its unparsed messages."""
        return any(
            2 * (one.messages - one.messages_parsed) > MAX_UNPARSED_MESSAGES for one in self._connections
        )

    def parse(self, is_wanted: Callable[[int], bool]) -> Parsed:
        """Parse some of each connection's messages, unless its earlier events still wait to be placed."""
        self._intake.collect()
        if arrived := len(self._arrivals):
            self._tables.note_arrival(self._arrivals[0][0] if arrived == 1 else None)
        for _ in range(arrived):
            connection = (entry := self._arrivals.popleft())[0].connection
            if connection.number not in self._unparsed:
                self._unparsed[connection.number] = _Unparsed(connection, self._settings, self._is_for_files)
            self._unparsed[connection.number].spans.append(entry)
        due = list(filter(is_wanted, self.left_over))
        found, total, size_bytes = [], 0, 0
        for number in due:
            unparsed, deadline, count = self._unparsed[number], time.monotonic() + PARSE_S / len(due), 0
            events: list[Event] = []
            while unparsed and (not count or (count < MESSAGES_A_ROUND and time.monotonic() < deadline)):
                span, messages, lease = unparsed.current or unparsed.begin_next()
                first = unparsed.position
                parsed, unparsed.position = unparsed.parser.parse(messages, first, deadline)
                for event in parsed:
                    if isinstance(event, Frames):
                        self._count_payloads(event, span)
                        events.append(self._tables.register(event, span.slot, span.arrived_at, span))
                    elif isinstance(event, Unreadable):
                        self._counters.unreadable += 1
                        span.connection.unreadable += 1
                        log.warn(
                            "unreadable",
                            f"{span.connection.endpoint}: a message cannot be read: {event.cause}",
                        )
                    else:
                        events.append(event)
                count += unparsed.position - first
                if unparsed.position == len(span.message_ends):
                    size_bytes += span.ends[-1] - span.begin
                    unparsed.current = None
                    lease.release()
            unparsed.connection.messages_parsed += count
            total += count
            found += [(number, events)] if events else []
        return Parsed(found, total, int(size_bytes))

    def connection_states(self, *, input_has_ended: bool) -> list[ConnectionState]:
        states = []
        for connection in self._connections[:]:
            # In this order, so that a sender which leaves just now cannot seem to have left nothing behind.
            peers, is_empty = connection.peers, connection.messages == connection.messages_parsed
            has_left = self._settings.bind and connection.connects > 0 and is_empty
            has_more = bool(self._unparsed.get(connection.number))
            senders = peers or int(not has_left)
            has_ended = input_has_ended and is_empty
            states.append(ConnectionState(senders, connection.connects, has_more, has_ended, connection.port))
        return states

    def _count_payloads(self, frames: Frames, span: Span) -> None:
        header_bytes = frames.layout.header_bytes
        total = (frames.sizes.item() if len(frames) == 1 else int(frames.sizes.sum())) - header_bytes * len(
            frames
        )
        self._counters.payload_bytes += total
        # The driver copies what it uploads from ordinary memory.
        if frames.joined is not None or span.slot.index is None:
            self._counters.payload_bytes_copied += total
        elif frames.offsets[0] < span.copied_end:
            copied = (span.copied_end - header_bytes - frames.offsets).clip(0, frames.sizes - header_bytes)
            self._counters.payload_bytes_copied += int(copied.sum())
