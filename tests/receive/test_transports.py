"""One suite over both transports, against real libzmq peers."""

import time

import numpy as np
import pytest
import zmq

from ingestd.simulator.streams import make_stream
from tests.harness import (
    assert_came_through,
    assert_stats,
    free_address,
    random_frames,
    valid_pixels,
    wait_until,
)
from tests.peers import InBackground

FRAMES = random_frames((64, 80), "uint16", 7)
TINY_RING = {"slots": 2, "slot_size": "64 KiB"}


@pytest.fixture(params=["direct", "libzmq"])
def transport(request):
    return request.param


@pytest.fixture
def start(start_daemon, transport):
    return lambda input=(), **sections: start_daemon(
        input={"transport": transport, **dict(input)}, **sections
    )


def series(number=1, count=20, frames=FRAMES, format="dectris-v1", **options):
    return list(make_stream(format, frames, series=number, count=count, **options).messages())


@pytest.mark.parametrize(
    ("socket", "bind", "scheme"),
    [("pull", True, "tcp"), ("pull", False, "ipc"), ("sub", False, "tcp"), ("sub", True, "ipc")],
)
def test_socket_types_directions_and_schemes(start, tmp_path, socket, bind, scheme):
    address = free_address() if scheme == "tcp" else f"ipc://{tmp_path}/in"
    daemon = start({"endpoints": address, "socket": socket, "bind": bind})
    daemon.sender = daemon.socket(zmq.PUSH if socket == "pull" else zmq.XPUB)
    (daemon.sender.connect if bind else daemon.sender.bind)(address)
    if socket == "sub":
        assert daemon.sender.recv() == b"\x01"
    assert_came_through(daemon.run(series()), FRAMES, count=20)


def test_it_reconnects_to_a_sender_that_restarts(start):
    address = free_address()
    daemon = start({"endpoints": address})
    for number in (1, 2, 3):
        with zmq.Context() as context, context.socket(zmq.PUSH) as daemon.sender:
            daemon.sender.bind(address)
            assert_came_through(daemon.run(series(number)), FRAMES, count=20)
    assert daemon.status()["connections"][0]["connects"] == 3


def test_several_endpoints_with_several_connections_each(start):
    addresses = [free_address(), free_address()]
    daemon = start({"endpoints": addresses, "connections": 2})
    senders = [daemon.socket(zmq.PUSH) for _ in addresses]
    for sender, address in zip(senders, addresses, strict=True):
        sender.bind(address)
    daemon.status(lambda status: all(entry["connected"] for entry in status["connections"]))
    for index, message in enumerate(series(count=2000, format="dectris-v2")):
        senders[index % 2].send_multipart(message)
    assert_came_through(daemon.next_outcome(), FRAMES, count=2000, in_order=False)
    assert all(entry["messages"] > 0 for entry in daemon.status()["connections"])


@pytest.mark.parametrize(("format", "memory"), [("dectris-v1", "pinned"), ("dectris-v2", "auto")])
def test_a_ring_that_wraps_thousands_of_times(start, transport, format, memory):
    frames = random_frames((100, 101), "uint16", 13)
    daemon = start(ring=TINY_RING | {"memory": memory}, analyses={"stats": {"type": "stats"}})
    count = 13_000
    with InBackground(daemon.send, make_stream(format, frames, "none", count=count).messages()):
        outcome = daemon.next_outcome()
    result, counters = outcome.result("stats"), daemon.status()["counters"]
    assert result["frame"].tolist() == list(range(count))
    for first in range(0, count, 1300):
        rows = {name: values[first : first + 1300] for name, values in result.items()}
        assert_stats(rows, np.tile(frames, (100, 1, 1)), np.tile(valid_pixels(frames), (100, 1, 1)))
    assert outcome.ledger["complete"]
    assert counters["bytes_received"] > 2000 * 2 * 65536
    copied = counters["payload_bytes_copied"] / counters["payload_bytes"]
    assert copied < 0.01 if transport == "direct" else copied == 1


@pytest.mark.parametrize("format", ["dectris-v1", "dectris-v2"])
def test_no_byte_of_a_large_frame_is_copied(start_daemon, format):
    frames = random_frames((1000, 1000), "uint16", 5)
    frames[1, 560:], frames[3, 700:] = 0, 0
    daemon = start_daemon(ring={"slots": 3, "slot_size": "8 MiB"}, analyses={"stats": {"type": "stats"}})
    stream = make_stream(format, frames, count=300)
    assert min(map(len, stream.frames.payloads)) > 256 << 10
    with InBackground(daemon.send, stream.messages()):
        assert daemon.next_outcome().ledger["complete"]
    counters = daemon.status()["counters"]
    assert counters["payload_bytes"] == 60 * sum(len(payload) - 12 for payload in stream.frames.payloads)
    assert counters["payload_bytes_copied"] == 0


def test_messages_larger_than_a_slot(start):
    frames = random_frames((300, 400), "uint16", 3)
    daemon = start(ring=TINY_RING)
    for number, format in enumerate(["dectris-v1", "dectris-v2"]):
        outcome = daemon.run(series(number, 9, frames, format, encoding="none", header_detail="all"))
        assert_came_through(outcome, frames, count=9)


def test_a_message_over_the_limit_is_skipped_and_the_connection_kept(start):
    daemon = start({"max_message_size": "100 KiB"})
    messages = series()
    messages[5:5] = [[b"{}", bytes(5 << 20), b"tail"], [b""] * 2000]
    assert_came_through(daemon.run(messages), FRAMES, count=20)
    status = daemon.status()
    assert (status["counters"]["oversized"], status["connections"][0]["connects"]) == (2, 1)
    assert "input.max_message_size" in daemon.log


def test_heartbeats_between_parts_are_answered(start):
    address = free_address()
    daemon = start({"endpoints": address})
    daemon.sender = daemon.socket(zmq.PUSH, heartbeat_ivl=1, heartbeat_timeout=1500)
    daemon.sender.bind(address)
    began, number = time.monotonic(), 0
    while time.monotonic() < began + 2:
        assert_came_through(daemon.run(series(number := number + 1, 100)), FRAMES, count=100)
    assert daemon.status()["connections"][0]["connects"] == 1


def test_a_full_ring_holds_the_sender_back_and_nothing_is_lost(start, transport):
    address = free_address()
    daemon = start(
        {"endpoints": address, "end_wait": 0.2},
        ring=TINY_RING,
        output={"queue_size": "64 KiB"},
        read_results=False,
    )
    # libzmq itself lets such a heartbeat lapse while it is not read.
    heartbeat = {"heartbeat_ivl": 100, "heartbeat_timeout": 1000} if transport == "direct" else {}
    daemon.sender = daemon.socket(zmq.PUSH, sndhwm=10, sndbuf=65536, **heartbeat)
    daemon.sender.bind(address)
    with InBackground(daemon.send, series(count=4000, encoding="none")) as sending:
        status = daemon.status(lambda status: status["connections"][0]["held_back_s"] > 2)
        assert sending.is_alive()
        assert status["ring"]["slots_in_use"] == 2
        wait_until(lambda: "s: the reader of output.push is slow or absent" in daemon.log, "the log to tell")
        daemon.reader = daemon.connect(zmq.PULL, daemon.output["push"])
        assert_came_through(daemon.next_outcome(), FRAMES, count=4000)


def test_curve(start_daemon):
    (server_key, server_secret), (public_key, secret_key) = zmq.curve_keypair(), zmq.curve_keypair()
    keys = {"server_key": server_key, "public_key": public_key, "secret_key": secret_key}
    address = free_address()
    curve = {name: key.decode() for name, key in keys.items()}
    daemon = start_daemon(input={"endpoints": address, "transport": "libzmq", "curve": curve})
    daemon.sender = daemon.socket(zmq.PUSH, curve_server=True, curve_secretkey=server_secret)
    daemon.sender.bind(address)
    outcome = daemon.run(series())
    assert_came_through(outcome, FRAMES, count=20)
    assert "curve" not in outcome.start["settings"]["input"]


def test_kernels_read_a_shared_ring_in_place(start_daemon, cl_device):
    from ingestd.device.memory import supports_shared_ring

    daemon = start_daemon(ring={"memory": "shared", "slots": 3, "slot_size": 100_001}, wait=False)
    if not supports_shared_ring(cl_device, 1 << 20):
        assert daemon.process.wait(60) == 1
        assert "use pinned or auto" in daemon.log
        return
    assert daemon.wait_until_connected()["ring"]["memory"] == "shared"
    large = random_frames((300, 400), "uint16", 2)
    for number, (frames, encoding) in enumerate(
        [(FRAMES, "bslz4"), (FRAMES, "none"), (FRAMES, "lz4"), (large, "none")]
    ):
        assert_came_through(daemon.run(series(number, 100, frames, encoding=encoding)), frames, count=100)
