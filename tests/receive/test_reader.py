"""The compiled ZMTP reader, over a real socket, and the handshake: the same bytes, split in many ways."""

import random
import socket
import struct
import threading
import time

import numpy as np
import pytest

from ingestd.receive import sockets, zmtp
from ingestd.receive.copy_threads import open_pipes
from ingestd.receive.receiver import Receiver
from ingestd.receive.ring import Claim, Ring
from ingestd.receive.span import Connection
from ingestd.receive.zmtp import MAX_PARTS
from ingestd.util.threads import Wakeup

KIB = 1024


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = socket.create_connection(listener.getsockname())
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sender, listener.accept()[0]


class Collector:
    """Takes what a receiver delivers, and frees it at once."""

    def __init__(self, slot_bytes, max_message_bytes=1 << 24, threads=0, pair=socket.socketpair, **options):
        self.ring = Ring([np.zeros(slot_bytes, np.uint8) for _ in range(2)])
        self.claim, self.connection, self.wakeup = self.ring.join("receive"), Connection(0, "", ""), Wakeup()
        self.sender, self.socket = pair()
        self.receiver = Receiver(
            self.socket,
            self.connection,
            self.claim,
            self.deliver,
            wakeup=self.wakeup.descriptor,
            field_paths=[],
            slot_bytes=slot_bytes,
            max_message_bytes=max_message_bytes,
            pipes=open_pipes(threads),
            **options,
        )
        self.messages, self.forwarded, self.slot_ends = [], [], []
        self.copied = 0

    def deliver(self, span):
        view = span.slot.view
        parts = [bytes(view[start:end]) for start, end in zip(span.starts, span.ends, strict=True)]
        self.messages += [
            parts[a:b] for a, b in zip([0, *span.message_ends], span.message_ends, strict=False)
        ]
        whole = [view[span.begin : span.ends[-1]]] if span.contiguous else sum(span.wire_messages(), [])  # noqa: RUF017
        self.forwarded += map(bytes, whole)
        for start, end in zip(span.starts, span.ends, strict=True):
            self.copied += max(0, min(end, span.copied_end) - start) if end - start > KIB else 0
        self.slot_ends.append(span.ends[-1])
        self.connection.messages_parsed = self.connection.messages

    def send(self, wire, piece_size):
        """Each piece is read before the next is sent, so that reads end where pieces do."""
        wire, position = memoryview(wire), 0
        with self.sender:
            while position < len(wire) and not self.state.has_ended:
                self.sender.sendall(wire[position : (position := position + piece_size())])
                while sockets.unread_bytes(self.socket) and not self.state.has_ended:
                    time.sleep(1e-5)

    def feed(self, wire, piece_size=lambda: 1 << 30):
        self.receiver.start(lambda index: None)
        self.state = self.receiver.collect()
        sending = threading.Thread(target=self.send, args=(wire, piece_size))
        sending.start()
        while not self.state.has_ended:
            self.receiver.wait(0.001)
            self.state = self.receiver.collect()
            if (size := self.state.needed_bytes) > self.ring.slot_bytes:
                self.receiver.give(self.claim.take_overflow(size, 0))
            elif size:
                self.receiver.give(self.claim.take(0))
        sending.join()
        self.state = self.receiver.close()
        self.socket.close()
        assert self.ring.slots_in_use == 0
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
    wire, kept, pings, skipped = [], [], [], 0
    for _ in range(12):
        sizes = chance.choice(
            [[0, 1, 6, 7, 255, 256], [90, 3000], [100, 30_000, 65_527, 65_528, 140_000, 300_000]]
        )
        for _ in range(2 if max(sizes) > 3000 else 60):
            parts = [chance.randbytes(chance.choice(sizes)) for _ in range(chance.randint(1, 4))]
            for index, body in enumerate(parts):
                if chance.random() < heartbeat_rate:
                    pings.append(chance.randbytes(chance.randint(2, 18)))
                    wire.append(part(b"\x04PING" + pings[-1], 4, long=chance.random() < 0.2))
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
        threads, pair = chance.choice([0, 2, 4]), chance.choice([socket.socketpair, tcp_pair])
        # TCP does not wake the reader for a few bytes of a large part, which would make `send` slow.
        pair = pair if piece_size is splits[0] else socket.socketpair
        got = Collector(slot_bytes, limit, threads, pair).feed(b"".join(wire), piece_size)
        assert (got.messages, got.state.pings, got.state.oversized) == (kept, len(pings), skipped)
        assert bytes(got.state.ping[: got.state.ping_bytes]) == (pings[-1] if pings else b"")
        assert (got.state.is_mid_message, got.state.fault) == (False, None)
        assert got.connection.bytes_spliced == (got.connection.bytes_received if threads else 0)
        again = Collector(4096 * KIB).feed(b"".join(got.forwarded))
        assert (again.messages, again.state.pings) == (kept, 0)


def test_one_byte_at_a_time():
    messages = [[b""], [b"a", b"", b"b" * 300], [b"c" * 3000], [b"d"] * 5] * 3
    assert Collector(2 * KIB).feed(on_the_wire(messages), lambda: 1).messages == messages


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("slot_kib", [1024, 2048, 16384])
def test_large_payloads_are_never_moved(slot_kib, threads):
    chance = random.Random(0)
    messages = [
        [b"h" * 90, b"d" * 90, chance.randbytes(chance.randint(500, 950) * KIB), b"t" * 90] for _ in range(60)
    ]
    got = Collector(slot_kib * KIB, threads=threads, pair=tcp_pair).feed(on_the_wire(messages))
    assert got.messages == messages
    assert got.copied == 0


def test_a_slot_is_left_half_full_only_while_the_consumers_keep_up(monkeypatch):
    wire, mib = on_the_wire([[bytes(1000 * KIB)]] * 70), 1024 * KIB
    # Pieces of one message leave time to hand over the spare slot.
    assert 32 * mib <= max(Collector(64 * mib).feed(wire, lambda: mib).slot_ends) < 60 * mib
    monkeypatch.setattr(Claim, "is_keeping_up", False)
    assert max(Collector(64 * mib).feed(wire, lambda: mib).slot_ends) > 63 * mib


@pytest.mark.parametrize("is_keeping_up", [True, False])
def test_the_next_slot_is_asked_for_before_it_is_needed(monkeypatch, is_keeping_up):
    monkeypatch.setattr(Claim, "is_keeping_up", is_keeping_up)
    got, message = Collector(1024 * KIB), on_the_wire([[bytes(10 * KIB)]])
    got.receiver.start(lambda index: None)
    got.receiver.wait(30)
    got.receiver.give(got.claim.take(0))
    # To 85% of the first slot, and then of the second. No engine collects in between.
    for count in (87, 100):
        got.sender.sendall(message * count)
        timeout_at = time.monotonic() + 30
        got.receiver.wait(30)
        assert time.monotonic() < timeout_at
        assert not got.receiver.collect(may_leave_table=True).needed_bytes
        assert got.ring.slots_in_use == 2
    assert len(got.slot_ends) == 1, "the first slot's messages come as one span"
    got.sender.close()
    got.receiver.close()
    assert len(got.slot_ends) == 2
    got.socket.close()


def test_copy_threads_join_in_by_themselves_when_one_thread_cannot_keep_up():
    # A long JSON header takes the receiver far longer to read than the sender to send.
    message = [b'{"spots": [%s0]}' % (b"1," * 100_000)]
    got, sent = Collector(8192 * KIB, threads=2, pair=tcp_pair, is_automatic=True), []

    def send_until_spliced(wire, piece_size):
        with got.sender:
            while not got.connection.bytes_spliced:
                got.sender.sendall(wire)
                sent.append(message)

    got.send = send_until_spliced
    assert got.feed(on_the_wire([message])).messages == sent
    assert got.connection.bytes_spliced < got.connection.bytes_received


@pytest.mark.parametrize(
    ("slot_kib", "largest"), [(64, 4000), (64, 30_000), (1024, 120_000), (1024, 250_000)]
)
def test_few_bytes_of_small_payloads_are_moved(slot_kib, largest):
    chance = random.Random(0)
    messages = [[bytes(chance.randint(largest // 2, largest))] for _ in range(500)]
    wire = on_the_wire(messages)
    assert Collector(slot_kib * KIB).feed(wire).copied < len(wire) / 100


@pytest.mark.parametrize("piece", [33, 1 << 30])
def test_the_limit_on_parts(piece):
    messages = [[b"x"]] * 10 + [[b"p" * 99] * MAX_PARTS, [b"q" * 99] * (MAX_PARTS + 1), [b"last"]]
    got = Collector(4096 * KIB).feed(on_the_wire(messages), lambda: piece)
    assert (got.messages, got.state.oversized) == ([*messages[:11], [b"last"]], 1)


def test_an_absurd_length_is_skipped_at_once_and_takes_no_memory():
    got = Collector(64 * KIB).feed(struct.pack(">BQ", 2, 2**64 - 1) + bytes(5 << 20))
    assert (got.messages, got.state.oversized, got.state.is_mid_message) == ([], 1, True)


@pytest.mark.parametrize(
    ("wire", "fault"),
    [
        (b"\x08\x00", b"unknown flags"),
        (b"\x05\x05\x04PING", b"unknown flags"),
        (b"\x04\x02\x09P", b"shorter than its name"),
        (struct.pack(">BQ", 6, 1 << 40), b"too long"),
    ],
)
def test_broken_framing_costs_the_connection_but_not_what_came_before(wire, fault):
    got = Collector(64 * KIB).feed(part(b"good") + wire)
    assert got.messages == [[b"good"]]
    assert fault in got.state.fault


def test_endless_commands_inside_a_message_cost_the_connection():
    command = part(b"\x01X" + bytes(16_000), 4)
    got = Collector(64 * KIB, KIB).feed(part(b"begun", 1) + command * 67)
    assert b"drowned" in got.state.fault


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
