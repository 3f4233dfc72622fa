"""What a transport hands on: whole messages that lie in one slot."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from ingestd.ring import Slot
from ingestd.transport import zmtp


@dataclass(eq=False)
class Connection:
    """One input connection. An outgoing one keeps its identity when it reconnects."""

    number: int
    endpoint: str
    port: str
    """Names the channel in formats that have one channel a socket."""
    connected: bool = False
    connected_at: float = 0.0
    connects: int = 0
    bytes_received: int = 0
    messages: int = 0
    oversized: int = 0
    held_back_s: float = 0.0

    def mark_connected(self) -> None:
        self.connected, self.connected_at = True, time.monotonic()
        self.connects += 1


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
    copied: list[tuple[int, int]] = field(default_factory=list)
    """Ranges of the slot that the host copied there, where the others came straight from the socket."""

    def wire_messages(self) -> list[list[bytes | memoryview]]:
        view = self.slot.view
        parts = [view[start:end] for start, end in zip(self.starts, self.ends, strict=True)]
        firsts = [0, *self.message_ends]
        return [zmtp.encode_parts(parts[first:stop]) for first, stop in zip(firsts, self.message_ends, strict=False)]
