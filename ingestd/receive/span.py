"""What a transport hands on: whole messages that lie in one slot."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ingestd.receive import zmtp
from ingestd.receive.ring import Slot
from ingestd.receive.table import Headers, Table

# A list for a few positions, since a list is quicker to make, and an array for many.
Positions = list[int] | NDArray[np.int64]


@dataclass(eq=False)
class Connection:
    """One input connection. An outgoing one keeps its identity when it reconnects."""

    number: int
    endpoint: str
    port: str
    """Its channel in formats with a socket per channel. `channel_names` has the rule."""
    forward_index: int = 0
    """Its place in the list `output.forward`. All senders on one bound endpoint have the same."""
    peers: int = 0
    """0 or 1, except while libzmq cannot tell a new sender from one that has just left."""
    connects: int = 0
    bytes_received: int = 0
    bytes_spliced: int = 0
    """Those of them that copy threads took."""
    messages: int = 0
    messages_parsed: int = 0
    oversized: int = 0
    unreadable: int = 0
    held_back_s: float = 0.0

    def mark_connected(self) -> None:
        self.peers += 1
        self.connects += 1

    def describe(self) -> dict[str, object]:
        shown = ("endpoint", "connects", "messages", "bytes_received", "bytes_spliced", "held_back_s")
        skipped = {"unreadable": self.unreadable, "oversized": self.oversized}
        return {name: getattr(self, name) for name in shown} | skipped | {"connected": self.peers > 0}


@dataclass(slots=True)
class Span:
    """Whole messages that lie in one slot.

    Part `i` is `slot.view[starts[i]:ends[i]]`. Message `m` ends before part `message_ends[m]`.
    """

    connection: Connection
    slot: Slot
    begin: int
    starts: Positions
    ends: Positions
    message_ends: Positions
    contiguous: bool = True
    """Whether the bytes from `begin` on are these messages in wire form, with no command among them."""
    copied_end: int = 0
    """Bytes before this offset were copied into the slot by the host.

    The rest came straight from the socket.
    """
    arrived_at: float = field(default_factory=time.monotonic)
    headers: Headers | None = None
    """None if libzmq has framed the messages. Their headers are then still to be read."""

    @classmethod
    def of_table(cls, connection: Connection, slot: Slot, table: Table) -> Span:
        places = table.begin, table.starts, table.ends, table.bounds[1:]
        return cls(
            connection,
            slot,
            *places,
            not table.has_commands,
            table.copied_end,
            table.arrived_at,
            table.headers,
        )

    def message_at(self, offset: int) -> list[bytes]:
        """A copy of the message that has this byte of the slot."""
        part = int(np.searchsorted(self.starts, offset, "right")) - 1
        message = int(np.searchsorted(self.message_ends, part, "right"))
        parts = range(self.message_ends[message - 1] if message else 0, self.message_ends[message])
        return [bytes(self.slot.view[self.starts[one] : self.ends[one]]) for one in parts]

    def wire_messages(self) -> list[list[bytes | memoryview]]:
        view = self.slot.view
        parts = [view[start:end] for start, end in zip(self.starts, self.ends, strict=True)]
        firsts = [0, *self.message_ends]
        return [
            zmtp.encode_parts(parts[first:stop])
            for first, stop in zip(firsts, self.message_ends, strict=False)
        ]


def merge_spans(spans: list[Span]) -> Span:
    """Merge spans that follow each other in one slot, so that their headers can be read together."""
    first = spans[0]
    if len(spans) == 1:
        return first
    starts, ends = (
        np.concatenate([span.starts for span in spans]),
        np.concatenate([span.ends for span in spans]),
    )
    parts_before = itertools.accumulate((len(span.ends) for span in spans), initial=0)
    message_ends = np.concatenate(
        [np.add(span.message_ends, count) for span, count in zip(spans, parts_before, strict=False)]
    )
    merged = Span(first.connection, first.slot, first.begin, starts, ends, message_ends, contiguous=False)
    merged.copied_end, merged.arrived_at = spans[-1].copied_end, first.arrived_at
    return merged
