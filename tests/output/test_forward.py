"""`output.forward`: the daemon between a detector and its file writer."""

import random
import re

import pytest
import zmq

from ingestd.simulator.streams import make_stream
from tests.harness import assert_came_through, free_address, random_frames, wait_until
from tests.peers import InBackground, raw_peer, receive_exactly, wire

FRAMES = random_frames((64, 80), "uint16", 7)
SMALL_RING = {"slots": 4, "slot_size": "128 KiB"}


def series(count, format="dectris-v1"):
    return list(make_stream(format, FRAMES, "none", count=count).messages())


def read(writer, count):
    return [writer.recv_multipart() for _ in range(count)]


@pytest.mark.parametrize("transport", ["direct", "libzmq"])
def test_every_message_goes_through_byte_for_byte(start_daemon, transport):
    address, forward, chance = free_address(), free_address(), random.Random(0)
    settings = {"endpoints": address, "transport": transport, "max_message_size": "1 MiB"}
    daemon = start_daemon(input=settings, ring=SMALL_RING, output={"forward": forward})
    daemon.sender = daemon.socket(zmq.PUSH, heartbeat_ivl=1, heartbeat_timeout=60_000)
    daemon.sender.bind(address)
    writer = daemon.connect(zmq.PULL, forward, heartbeat_ivl=1, heartbeat_timeout=60_000)
    messages = series(1000)
    for _ in range(100):
        strange = [
            b"\x00" + chance.randbytes(chance.choice([0, 300, 200_000])),
            *[b""] * chance.randint(0, 3),
        ]
        messages.insert(chance.randint(1, len(messages) - 1), strange)
    with InBackground(daemon.send, [*messages[:50], [bytes(2 << 20)], *messages[50:]]):
        assert read(writer, len(messages)) == messages
    assert_came_through(daemon.next_outcome(), FRAMES, count=1000)
    counters = daemon.wait_for_counter("forwarded", len(messages))
    assert [counters[name] for name in ("forwarded", "unforwarded", "oversized", "unreadable")] == [
        1102,
        0,
        1,
        100,
    ]


def test_each_connection_can_have_a_writer_of_its_own(start_daemon):
    inputs, forwards = [free_address(), free_address()], [free_address(), free_address()]
    daemon = start_daemon(input={"endpoints": inputs}, output={"forward": forwards})
    messages = series(200, "dectris-v2")
    for index, address in enumerate(inputs):
        daemon.sender = daemon.socket(zmq.PUSH)
        daemon.sender.bind(address)
        daemon.send(messages[index::2])
    for index, address in enumerate(forwards):
        assert read(daemon.connect(zmq.PULL, address), 101) == messages[index::2]


def test_an_absent_writer_holds_the_input_back(start_daemon):
    forward = free_address()
    daemon = start_daemon(input={"when_full": "drop"}, ring=SMALL_RING, output={"forward": forward})
    messages = series(500)
    daemon.send(messages)
    wait_until(lambda: "held back for" in daemon.log, "the log to tell")
    assert re.search(
        r"WARNING the input has been held back for \d+ s: the reader of output.forward", daemon.log
    )
    status = daemon.status()
    assert status["connections"][0]["held_back_s"] >= 3
    assert status["counters"]["forwarded"] == 0
    assert 0 < status["counters"]["unforwarded"] < 60
    assert read(daemon.connect(zmq.PULL, forward), len(messages)) == messages
    assert daemon.next_outcome().counts("received", "missing_count") == (500, 0)
    wait_until(lambda: "the input is no longer held back" in daemon.log, "the end of the hold-back")


def test_a_writer_that_dies_mid_message_is_followed_by_whole_messages(start_daemon):
    forward = free_address()
    daemon = start_daemon(ring={"slot_size": "16 MiB"}, output={"forward": forward})
    messages = [[b"\x00%d" % index, bytes([index]) * (1 << 20)] for index in range(40)]
    daemon.send(messages)
    daemon.wait_for_counter("unreadable", 40)
    with raw_peer(forward, "PULL") as first:
        assert receive_exactly(first, 1500_000) == wire(messages)[:1500_000]
    daemon.status(lambda status: status["readers"]["forward"] == 0)
    written = daemon.status(lambda status: status["counters"]["forwarded"] > 0)["counters"]["forwarded"]
    assert 1 <= written < 20, "only what the socket buffers held is lost"
    said = rf"WARNING output.forward: a reader has left.* sent {written} .* reached it. {40 - written} more"
    wait_until(lambda: re.search(said, daemon.log), "the log to tell")
    assert read(daemon.connect(zmq.PULL, forward), 40 - written) == messages[written:]


def test_what_is_still_queued_at_the_stop_is_logged(start_daemon):
    daemon = start_daemon(output={"forward": free_address()}, read_results=False, shutdown_timeout=0.2)
    for number in (1, 2, 3):
        daemon.send(make_stream("dectris-v2", FRAMES, count=1, series=number).messages())
    wait_until(lambda: daemon.log.count(" closed (end)") == 3, "the series")
    assert daemon.stop() == 0
    # Each series has a start, a result of each of two analyses, and an end.
    assert re.search(
        r"WARNING output.push: 12 messages .* are lost, with the ledgers of 3 series", daemon.log
    )
    assert "WARNING output.forward: 9 messages were still queued" in daemon.log


def test_with_drop_a_slow_reader_costs_analysis_and_never_forwarding(start_daemon):
    forward = free_address()
    output = {"forward": forward, "queue_size": "64 KiB"}
    daemon = start_daemon(input={"when_full": "drop"}, ring=SMALL_RING, output=output, read_results=False)
    messages = series(2000)
    with InBackground(daemon.send, messages):
        assert read(daemon.connect(zmq.PULL, forward), len(messages)) == messages
    daemon.reader = daemon.connect(zmq.PULL, daemon.output["push"])
    outcome = daemon.next_outcome()
    assert outcome.counts("received", "missing_count", "complete") == (2000, 0, False)
    assert outcome.ledger["dropped"] > 1500
    failed = [frame for first, last in outcome.ledger["failed"] for frame in range(first, last + 1)]
    images = outcome.result("image")
    assert sorted(failed + images["frame"].tolist()) == list(range(2000))
    assert (images["image"] == FRAMES[images["frame"] % 7]).all()
