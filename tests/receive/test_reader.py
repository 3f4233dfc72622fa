"""The sans-IO ZMTP reader and handshake, fed the same bytes in many ways."""

import random
import struct

import numpy as np
import pytest

from ingestd.receive import zmtp
from ingestd.receive.reader import MAX_PARTS, MessageReader
from ingestd.receive.ring import Ring
from ingestd.receive.span import Connection

KIB = 1024


class Collector:
    """Takes what a reader delivers, and frees it at once."""

    def __init__(self, slot_bytes, max_message_bytes=1 << 24):
        self.ring = Ring([np.zeros(slot_bytes, np.uint8) for _ in range(2)])
        self.claim = self.ring.join("receive")
        self.reader = MessageReader(Connection(0, "", ""), self, slot_bytes, max_message_bytes)
        self.messages, self.commands, self.forwarded = [], [], []
        self.oversized = self.copied = 0
        self.promises = []

    def take_slot(self):
        return self.claim.take(0)

    def take_overflow(self, size_bytes):
        return self.claim.take_overflow(size_bytes, 0)

    def has_spare_slot(self):
        return True

    def on_command(self, name, data):
        self.commands.append((name, data))

    def on_oversized(self):
        self.oversized += 1

    def deliver(self, span):
        view = span.slot.view
        self.promises.append(span.more_follows)
        parts = [bytes(view[start:end]) for start, end in zip(span.starts, span.ends, strict=True)]
        self.messages += [
            parts[a:b] for a, b in zip([0, *span.message_ends], span.message_ends, strict=False)
        ]
        whole = [view[span.begin : span.ends[-1]]] if span.contiguous else sum(span.wire_messages(), [])  # noqa: RUF017
        self.forwarded += map(bytes, whole)
        for start, end in zip(span.starts, span.ends, strict=True):
            self.copied += max(0, min(end, span.copied_end) - start) if end - start > KIB else 0

    def feed(self, wire, piece_size, coalesce_bytes=0):
        wire, position = memoryview(wire), 0
        while position < len(wire):
            buffer = self.reader.buffer(coalesce_bytes)
            assert len(buffer) >= max(1, self.reader.bytes_due)
            count = min(len(buffer), piece_size(), len(wire) - position)
            buffer[:count] = wire[position : position + count]
            position += count
            self.reader.advance(count)
        return self


def part(body, flags=0, long=False):
    if long or len(body) > 255:
        return struct.pack(">BQ", flags | 2, len(body)) + body
    return bytes([flags, len(body)]) + body


def on_the_wire(messages):
    return b"".join(part(body, int(i < len(parts) - 1)) for parts in messages for i, body in enumerate(parts))


@pytest.mark.parametrize("seed", range(25))
def test_the_result_is_the_same_however_the_bytes_are_split(seed):
    chance = random.Random(seed)
    limit = chance.choice([3 * KIB, 100 * KIB, 1024 * KIB])
    heartbeat_rate = chance.choice([0, 0.001, 0.1])
    wire, kept, commands, skipped = [], [], [], 0
    for _ in range(12):
        sizes = chance.choice(
            [[0, 1, 6, 7, 255, 256], [90, 3000], [100, 30_000, 65_527, 65_528, 140_000, 300_000]]
        )
        for _ in range(2 if max(sizes) > 3000 else 60):
            parts = [chance.randbytes(chance.choice(sizes)) for _ in range(chance.randint(1, 4))]
            for index, body in enumerate(parts):
                if chance.random() < heartbeat_rate:
                    commands.append((b"PING", chance.randbytes(chance.randint(2, 18))))
                    wire.append(part(b"\x04PING" + commands[-1][1], 4, long=chance.random() < 0.2))
                wire.append(part(body, int(index < len(parts) - 1), long=chance.random() < 0.1))
            skipped += sum(map(len, parts)) > limit
            kept += [parts] if sum(map(len, parts)) <= limit else []
    splits = [
        lambda: 1 << 30,
        lambda: chance.choice([1, 2, 3, 8, 9, 10, 5000]),
        lambda: chance.randint(1, 200_000),
    ]
    for piece_size in splits:
        slot_bytes = chance.choice([64, 256, 4096]) * KIB
        got = Collector(slot_bytes, limit).feed(b"".join(wire), piece_size, chance.choice([0, 1 << 20]))
        assert (got.messages, got.commands, got.oversized) == (kept, commands, skipped)
        assert not got.reader.mid_message
        again = Collector(4096 * KIB).feed(b"".join(got.forwarded), splits[0])
        assert (again.messages, again.commands) == (kept, [])
        got.reader.close()
        assert got.ring.slots_in_use == 0


def test_one_byte_at_a_time():
    messages = [[b""], [b"a", b"", b"b" * 300], [b"c" * 70_000], [b"d"] * 5]
    assert Collector(64 * KIB).feed(on_the_wire(messages), lambda: 1).messages == messages


@pytest.mark.parametrize(("slot_kib", "coalesce_bytes"), [(1024, 0), (2048, 1 << 22), (16384, 1 << 22)])
def test_large_payloads_are_never_moved(slot_kib, coalesce_bytes):
    chance = random.Random(0)
    messages = [[b"h" * 90, b"d" * 90, bytes(chance.randint(257, 950) * KIB), b"t" * 90] for _ in range(100)]
    got = Collector(slot_kib * KIB).feed(on_the_wire(messages), lambda: 1 << 30, coalesce_bytes)
    assert (len(got.messages), got.copied) == (100, 0)


@pytest.mark.parametrize("size", [200 * KIB, 256 * KIB - 9])
def test_more_is_promised_only_inside_a_message_that_a_coalesced_read_has_cut(size):
    seen = set()
    for count in range(1, 20):
        got = Collector(4096 * KIB).feed(on_the_wire([[bytes(size)]] * count), lambda: 1 << 30, 1 << 24)
        assert len(got.messages) == count
        assert not got.promises[-1]
        seen.update(got.promises)
    reads_end_between_messages = (2048 * KIB) % (size + 9) == 0
    assert (True in seen) != reads_end_between_messages


@pytest.mark.parametrize(
    ("slot_kib", "largest"), [(64, 4000), (64, 30_000), (1024, 120_000), (1024, 250_000)]
)
def test_few_bytes_of_small_payloads_are_moved(slot_kib, largest):
    chance = random.Random(0)
    messages = [[bytes(chance.randint(largest // 2, largest))] for _ in range(500)]
    wire = on_the_wire(messages)
    assert Collector(slot_kib * KIB).feed(wire, lambda: 1 << 30).copied < len(wire) / 100


@pytest.mark.parametrize("piece", [1, 1 << 30])
def test_the_limit_on_parts(piece):
    messages = [[b"x"]] * 10 + [[b"p" * 99] * MAX_PARTS, [b"q" * 99] * (MAX_PARTS + 1), [b"last"]]
    got = Collector(4096 * KIB).feed(on_the_wire(messages), lambda: piece)
    assert (got.messages, got.oversized) == ([*messages[:11], [b"last"]], 1)


def test_an_absurd_length_is_skipped_at_once_and_takes_no_memory():
    got = Collector(64 * KIB).feed(struct.pack(">BQ", 2, 2**64 - 1) + bytes(5 << 20), lambda: 1 << 30)
    assert (got.messages, got.oversized, got.reader.mid_message) == ([], 1, True)


@pytest.mark.parametrize(
    "wire", [b"\x08\x00", b"\x05\x05\x04PING", b"\x04\x02\x09P", struct.pack(">BQ", 6, 1 << 40)]
)
def test_broken_framing_costs_the_connection_but_not_what_came_before(wire):
    collector = Collector(64 * KIB)
    with pytest.raises(zmtp.ProtocolError):
        collector.feed(part(b"good") + wire, lambda: 1 << 30)
    assert collector.messages == [[b"good"]]


def shake_hands(socket_type, wire):
    steps, position = zmtp.read_handshake(socket_type), 0
    wanted = next(steps)
    try:
        while True:
            position += wanted
            assert position <= len(wire), "it waits for bytes that never come"
            wanted = steps.send(wire[position - wanted : position])
    except StopIteration as finished:
        return finished.value, wire[position:]


def test_the_handshake_reads_nothing_beyond_ready():
    greeting = b"\xff" + bytes(7) + b"\x01\x7f\x03\x01" + zmtp.GREETING[12:]
    ready = part(b"\x05READY\x08Identity\0\0\0\0\x0bsocket-TYPE\0\0\0\x04PUSH", 4, long=True)
    assert shake_hands("PULL", greeting + ready + b"data") == (True, b"data")
    assert shake_hands("SUB", zmtp.GREETING + zmtp.ready("XPUB")) == (False, b"")


@pytest.mark.parametrize(
    ("wire", "cause"),
    [
        (b"G", "does not speak ZeroMQ"),
        (zmtp.GREETING[:10] + b"\x01", "ZMTP 2.0"),
        (zmtp.GREETING.replace(b"NULL\0", b"CURVE"), "CURVE"),
        (zmtp.GREETING + zmtp.ready("PUB"), "is a PUB socket"),
        (zmtp.GREETING + part(b"\x05ERROR\x04busy", 4), "busy"),
        (zmtp.GREETING + part(b"data"), "READY"),
        (zmtp.GREETING + part(b"\x05READY\x0bSocket-Type\xff\xff\xff\xff", 4), "past the end"),
    ],
)
def test_a_bad_handshake_is_named(wire, cause):
    with pytest.raises(zmtp.ProtocolError, match=cause):
        shake_hands("PULL", wire)
