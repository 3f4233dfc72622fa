"""What a transport hands on: whole messages that lie in one slot."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ingestd.ring import Slot
from ingestd.transport import zmtp


@dataclass(eq=False)
class Connection:
    """One input connection. An outgoing one keeps its identity when it reconnects."""

    number: int
    endpoint: str
    port: str
    """Names the channel in formats that have one channel a socket."""
    peers: int = 0
    """0 or 1, except where libzmq accepts several senders on one socket."""
    connected_at: float = 0.0
    connects: int = 0
    bytes_received: int = 0
    messages: int = 0
    oversized: int = 0
    held_back_s: float = 0.0

    def mark_connected(self) -> None:
        self.connected_at = time.monotonic()
        self.peers += 1
        self.connects += 1

    def describe(self) -> dict[str, object]:
        shown = ("endpoint", "connects", "messages", "bytes_received", "held_back_s")
        return {name: getattr(self, name) for name in shown} | {"connected": self.peers > 0}


@dataclass(slots=True)
class Span:
    """Part `i` is `slot.view[starts[i]:ends[i]]`; message `m` ends before part `message_ends[m]`."""

    connection: Connection
    slot: Slot
    begin: int
    starts: list[int]
    ends: list[int]
    message_ends: list[int]
    contiguous: bool = True
    """Whether the bytes from `begin` on are these messages in wire form, with no command among them."""
    copied_end: int = 0
    """The host copied the bytes before this into the slot. The others came straight from the socket."""

    def wire_messages(self) -> list[list[bytes | memoryview]]:
        view = self.slot.view
        parts = [view[start:end] for start, end in zip(self.starts, self.ends, strict=True)]
        firsts = [0, *self.message_ends]
        return [
            zmtp.encode_parts(parts[first:stop])
            for first, stop in zip(firsts, self.message_ends, strict=False)
        ]


def merge_spans(spans: list[Span]) -> list[Span]:
    """One span for each slot, for parsing. Each connection's order is kept; the originals are not changed."""
    by_slot: dict[Slot, list[Span]] = {}
    for span in spans:
        by_slot.setdefault(span.slot, []).append(span)
    return [_merge(group) if len(group) > 1 else group[0] for group in by_slot.values()]


def _merge(spans: list[Span]) -> Span:
    first = spans[0]
    merged = Span(first.connection, first.slot, first.begin, [], [], [], contiguous=False)
    merged.copied_end = spans[-1].copied_end
    for span in spans:
        parts_before = len(merged.ends)
        merged.message_ends += [parts_before + end for end in span.message_ends]
        merged.starts += span.starts
        merged.ends += span.ends
    return merged
