"""The outlets by themselves, where a small message is written by the thread that puts it."""

import asyncio
import contextlib
import itertools
import re
import socket
import time

import pytest
import zmq

from ingestd.config.endpoint import Endpoint
from ingestd.output.outlet import OutgoingMessages, write_pieces
from ingestd.output.pub_outlet import PubOutlet
from ingestd.output.push_outlet import PushOutlet
from ingestd.receive import sockets, zmtp
from tests.harness import TIMEOUT_S, free_address, wait_until
from tests.peers import InBackground, raw_peer, receive_exactly, wire


def message(number, size=50_000):
    return [b"%d" % number, bytes([number % 251]) * size]


class Noted(OutgoingMessages):
    is_sent = False

    def sent(self):
        assert not self.is_sent
        self.is_sent = True


def put(outlet, parts):
    outlet.put(parcel := Noted(zmtp.encode_parts(parts), parts[0]))
    return parcel


@contextlib.contextmanager
def serving(outlet):
    loop = asyncio.new_event_loop()
    task = loop.create_task(outlet.serve())
    with contextlib.closing(loop), InBackground(loop.run_until_complete, asyncio.wait([task])):
        try:
            yield outlet
        finally:
            loop.call_soon_threadsafe(task.cancel)


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def push(address):
    with serving(PushOutlet(Endpoint.parse(address), "output.push")) as outlet:
        yield outlet


@pytest.fixture
def connect(address):
    context, readers = zmq.Context(), []

    def connect(kind):
        readers.append(reader := context.socket(kind))
        reader.rcvtimeo = int(TIMEOUT_S * 1000)
        reader.connect(address)
        return reader

    yield connect
    context.destroy(linger=0)


def fill(push):
    """Until the socket takes no more. Returns how many went out whole."""
    wait_until(lambda: push.reader_count == 1, "the reader")
    return next(number for number in itertools.count() if not put(push, message(number)).is_sent)


def test_readers_that_keep_up_take_turns(push, connect):
    readers = [connect(zmq.PULL) for _ in range(3)]
    wait_until(lambda: push.reader_count == 3, "the readers")
    assert all(put(push, message(number, 10)).is_sent for number in range(30))
    shares = sorted([int(reader.recv_multipart()[0]) for _ in range(10)] for reader in readers)
    assert shares == [list(range(first, 30, 3)) for first in range(3)]
    assert push.queued_bytes == 0


def test_a_message_that_does_not_fit_is_finished_later_and_nothing_overtakes_it(push, address):
    with raw_peer(address, "PULL") as reader:
        whole = fill(push)
        assert whole > 0
        later = [put(push, message(number)) for number in range(whole + 1, whole + 20)]
        expected = wire(map(message, range(whole + 20)))
        assert receive_exactly(reader, len(expected)) == expected
        wait_until(lambda: push.queued_bytes == 0, "the queue to empty")
    assert all(parcel.is_sent for parcel in later)


def test_a_message_that_its_reader_left_in_the_middle_of_goes_whole_to_the_next(
    push, address, connect, monkeypatch
):
    def write_and_return_late(sock, pieces):
        """On a busy machine, the next reader may be there before the last one's thread has gone on."""
        if (written := write_pieces(sock, pieces)) < sum(map(len, pieces)):
            wait_until(lambda: push.reader_count == 1, "the next reader")
            time.sleep(0.05)
        return written

    monkeypatch.setattr("ingestd.output.outlet.write_pieces", write_and_return_late)
    with raw_peer(address, "PULL") as first:
        number = fill(push)
        # The kernel may make room once more, but not for all of these.
        parcels = [put(push, message(later)) for later in range(number + 1, number + 400)]
        first.shutdown(socket.SHUT_WR)
        wait_until(lambda: push.reader_count == 0, "the hang-up")
        written = b"".join(iter(lambda: first.recv(1 << 20), b""))
    second = connect(zmq.PULL)
    resumed = int((received := second.recv_multipart())[0])
    assert received == message(resumed)
    assert len(wire(map(message, range(resumed)))) <= len(written)
    assert len(written) < len(wire(map(message, range(resumed + 1))))
    for later in range(resumed + 1, number + 400):
        assert second.recv_multipart() == message(later)
    wait_until(lambda: push.queued_bytes == 0, "the queue to empty")
    assert all(parcel.is_sent for parcel in parcels)


@pytest.mark.parametrize("count", [1, 6])
def test_a_frozen_subscriber_costs_the_others_nothing_and_gets_whole_messages(address, connect, count):
    subscriptions = []
    outlet = PubOutlet(Endpoint.parse(address), "output.publish", 64 << 20, subscriptions.append)
    with serving(outlet), raw_peer(address, "SUB") as frozen:
        frozen.sendall(zmtp.SUBSCRIBE_TO_ALL)
        readers = [connect(zmq.SUB) for _ in range(count)]
        for reader in readers:
            reader.subscribe(b"")
        wait_until(lambda: len(subscriptions) == count + 1, "the subscriptions")
        for number in range(200):
            put(outlet, message(number))
            assert [reader.recv_multipart() for reader in readers] == [message(number)] * count
        assert outlet.queued_bytes > 0
        expected = wire(map(message, range(200)))
        assert receive_exactly(frozen, len(expected)) == expected


def test_a_python_without_the_name_tcp_notsent_lowat_still_limits_unsent_bytes(monkeypatch):
    monkeypatch.delattr(socket, "TCP_NOTSENT_LOWAT", raising=False)
    with socket.socket() as sock:
        sockets.limit_unsent_bytes(sock, 4096)
        assert sock.getsockopt(socket.IPPROTO_TCP, 25) == 4096


def test_a_second_reader_of_push_is_a_warning_and_one_that_leaves_when_done_is_not(push, connect, caplog):
    caplog.set_level("INFO")
    first = connect(zmq.PULL)
    wait_until(lambda: "a reader has connected: 127.0.0.1:" in caplog.text, "the first reader")
    put(push, message(0, 10))
    first.recv_multipart()
    connect(zmq.PULL)
    wait_until(lambda: "The 2 readers now share" in caplog.text, "the second reader")
    first.close()
    wait_until(lambda: "It was sent 1 messages" in caplog.text, "the departure")
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING", "INFO"]


def test_a_subscriber_that_is_too_slow_is_named_once(address, caplog):
    caplog.set_level("INFO")
    subscriptions = []
    outlet = PubOutlet(Endpoint.parse(address), "output.publish", 1 << 20, subscriptions.append)
    with serving(outlet):
        with raw_peer(address, "SUB") as frozen:
            frozen.sendall(zmtp.SUBSCRIBE_TO_ALL)
            name = f"127.0.0.1:{frozen.getsockname()[1]}"
            wait_until(lambda: subscriptions, "the subscription")
            for number in range(400):
                put(outlet, message(number))
        wait_until(lambda: "has left" in caplog.text, "the departure")
    assert caplog.text.count(f"the reader {name} is too slow") == 1
    assert 200 < int(re.search(r"has missed at least (\d+)", caplog.text)[1]) < 400
