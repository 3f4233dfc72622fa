"""However wire bytes are cut into reads, MessageReader finds the messages that a plain loop finds.

The input's first four bytes choose the size of reads, of slots and of the largest message, and how often
the rest is repeated: the reader changes its read mode only after many messages.
"""

import contextlib

import numpy as np

from fuzz.streams import series
from ingestd.receive import zmtp
from ingestd.receive.reader import MAX_PARTS, MessageReader
from ingestd.receive.ring import Ring
from ingestd.receive.span import Connection

_RINGS = [Ring([np.zeros(size, np.uint8) for _ in range(2)]) for size in (64 << 10, 256 << 10)]
_CLAIMS = [ring.join("receive") for ring in _RINGS]


def seeds():
    for number, messages in enumerate(series()):
        wire = [piece for message in messages for piece in zmtp.encode_parts(message)]
        wire.insert(2 * (number % 5), zmtp.PING if number % 2 else b"")
        yield bytes([number, number // 2, number // 3, number // 4]) + b"".join(wire)
    yield bytes([3, 0, 1, 3]) + zmtp.part_header(70_000)


class _Sink:
    def __init__(self, claim):
        self._claim = claim
        self.messages = []

    def take_slot(self):
        return self._claim.take(0)

    def take_overflow(self, size_bytes):
        return self._claim.take_overflow(size_bytes, 0)

    def has_spare_slot(self):
        return self._claim.has_spare

    def deliver(self, span):
        parts = [bytes(span.slot.view[start:end]) for start, end in zip(span.starts, span.ends, strict=True)]
        firsts = [0, *span.message_ends]
        self.messages += [parts[first:stop] for first, stop in zip(firsts, span.message_ends, strict=False)]

    def on_command(self, name, data):
        assert len(name) + len(data) < zmtp.MAX_COMMAND_BYTES

    def on_oversized(self):
        self.messages.append(None)


def _plain_loop(wire, limit):
    """The messages up to the first fault, with None for one that is too large."""
    parts, position = [], 0
    while position < len(wire):
        flags = wire[position]
        start = position + (zmtp.LONG_HEADER_BYTES if flags & zmtp.LONG else 2)
        if start > len(wire):
            return
        size = int.from_bytes(wire[position + 1 : start])
        position = start + size
        if flags >= zmtp.COMMAND:
            is_command = not flags & ~(zmtp.COMMAND | zmtp.LONG) and 0 < size <= zmtp.MAX_COMMAND_BYTES
            if not is_command or position > len(wire) or wire[start] >= size:
                return
            continue
        if parts is not None:
            if sum(map(len, parts)) + size > limit or len(parts) + (flags & zmtp.MORE) >= MAX_PARTS:
                parts = None
                yield None
            else:
                parts.append(wire[start:position])
        if not flags & zmtp.MORE and position <= len(wire):
            yield from [] if parts is None else [parts]
            parts = []


def check(data):
    if len(data) < 4:
        return
    wire = data[4:] * (1, 2, 12, 150_000 // len(data))[data[3] % 4]
    read_bytes = max((1, 11, 700, 1 << 20)[data[0] % 4], len(wire) // 300)
    ring, limit = _RINGS[data[1] % 2], (1024, 100_000, 1 << 20)[data[2] % 3]
    sink = _Sink(_CLAIMS[data[1] % 2])
    reader, position = MessageReader(Connection(0, "", ""), sink, ring.slot_bytes, limit), 0
    with contextlib.closing(reader), contextlib.suppress(zmtp.ProtocolError):
        while position < len(wire):
            buffer = reader.buffer()
            count = min(len(buffer), read_bytes, len(wire) - position)
            assert count > 0
            buffer[:count] = wire[position : position + count]
            position += count
            reader.advance(count)
    assert sink.messages == list(_plain_loop(wire, limit))
    assert ring.slots_in_use == 0
