"""Peers that die, stall or misbehave, and devices and memory that fail."""

import contextlib
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import zmq

from ingestd.receive import zmtp
from ingestd.simulator.streams import make_stream
from tests.harness import assert_came_through, free_address, random_frames, wait_until
from tests.peers import InBackground, dial, raw_peer, wait_for_hang_up, wire
from tests.soak import resident_mib

FRAMES = random_frames((64, 80), "uint16", 7)
SMALL_RING = {"slots": 4, "slot_size": "128 KiB"}


def series(number=1, count=20, frames=FRAMES):
    return list(make_stream("dectris-v1", frames, "none", series=number, count=count).messages())


@pytest.fixture
def listening(start_daemon):
    def start(input=(), **sections):
        address = free_address()
        daemon = start_daemon(
            input={"endpoints": address, "bind": True, "end_wait": 0.2, **dict(input)}, **sections
        )
        daemon.address = address
        return daemon

    return start


def assert_still_works(daemon, number=9):
    daemon.sender = daemon.connect(zmq.PUSH, daemon.address)
    assert_came_through(daemon.run(series(number)), FRAMES, count=20)


@pytest.mark.parametrize("transport", ["direct", "libzmq"])
def test_a_producer_killed_mid_frame(listening, transport):
    daemon = listening({"transport": transport})
    with raw_peer(daemon.address, "PUSH") as producer:
        producer.sendall(wire(series()[:7])[:-5000])
    daemon.wait_for_counter("processed", 5)
    daemon.sender = daemon.connect(zmq.PUSH, daemon.address)
    daemon.send(series(2))
    outcomes = {
        outcome.ledger["series"]: outcome for outcome in (daemon.next_outcome(), daemon.next_outcome())
    }
    assert outcomes[1].counts("processed", "missing", "reason") == (5, [[5, 19]], "superseded")
    assert_came_through(outcomes[2], FRAMES, count=20)


def test_peers_that_are_not_ours_cost_only_their_connection(listening):
    daemon = listening()
    for greeting, cause in [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak ZeroMQ"),
        (zmtp.GREETING[:10] + b"\x01", "ZMTP 2.0"),
        (zmtp.GREETING + zmtp.ready("PUSH") + b"\xf0\x00", "a part has unknown flags"),
    ]:
        with dial(daemon.address) as stranger:
            stranger.sendall(greeting)
            wait_for_hang_up(stranger)
        wait_until(lambda cause=cause: cause in daemon.log, cause)
    daemon.connect(zmq.PUB, daemon.address)
    wait_until(
        lambda: re.search("is a PUB socket|socket types a pair", daemon.log), "the wrong type to be named"
    )
    with dial(daemon.address):
        assert_still_works(daemon)


@pytest.mark.parametrize("transport", ["direct", "libzmq"])
def test_the_wrong_socket_type_is_named_and_the_right_one_found_later(start_daemon, transport):
    address = free_address()
    daemon = start_daemon(input={"endpoints": address, "transport": transport})
    with zmq.Context() as context, context.socket(zmq.PUB) as wrong:
        wrong.bind(address)
        wait_until(lambda: re.search("PUB socket|socket type", daemon.log), "the wrong type to be named")
    daemon.sender = daemon.socket(zmq.PUSH)
    daemon.sender.bind(address)
    assert_came_through(daemon.run(series()), FRAMES, count=20)


def test_a_stalled_peer_and_a_silent_link_are_given_up_but_an_idle_sender_is_not(listening):
    daemon = listening({"heartbeat_timeout": 1.5})
    daemon.sender = daemon.connect(zmq.PUSH, daemon.address)
    daemon.status(lambda status: status["connections"][0]["connected"])
    with (
        raw_peer(daemon.address, "PUSH") as stalled,
        raw_peer(daemon.address, "PUSH", knows_ping=True) as silent,
    ):
        stalled.sendall(wire(series(5)[1:2])[:2000])
        assert wait_for_hang_up(stalled) == b""
        assert wait_for_hang_up(silent).startswith(zmtp.PING)
    wait_until(lambda: daemon.log.count("input.heartbeat_timeout") == 2, "both to be logged")
    assert_came_through(daemon.run(series()), FRAMES, count=20)
    status = daemon.status(lambda status: status["ring"]["slots_in_use"] == 1)
    assert [entry["connected"] for entry in status["connections"]] == [True, False, False]
    assert status["connections"][0]["connects"] == 1


def test_a_sender_without_slots_is_refused_until_there_is_room_and_loses_nothing(listening):
    daemon = listening(ring={"slots": 2})
    with raw_peer(daemon.address, "PUSH"):
        daemon.sender = daemon.connect(zmq.PUSH, daemon.address)
        daemon.send(series())
        wait_until(lambda: "raise ring.slots" in daemon.log, "the refusal")
    assert_came_through(daemon.next_outcome(), FRAMES, count=20)


def test_a_frozen_subscriber_costs_the_others_nothing(start_daemon):
    frames = random_frames((256, 256), "uint16", 2)
    daemon = start_daemon(
        output={"publish": free_address(), "push": None, "queue_size": "4 MiB"}, read_results=False
    )
    frozen = daemon.subscriber("", rcvhwm=1, rcvbuf=4096)
    daemon.reader = daemon.subscriber("start", "result", "end", "status")
    assert daemon.receive(daemon.reader)[0] == daemon.receive(frozen)[0] == "status"
    for number in range(30):
        assert_came_through(daemon.run(series(number, 10, frames)), frames, count=10)
    assert daemon.status()["readers"]["publish"] == 3
    ends = []
    while not ends or ends[-1] != 29:
        topic, header, _ = daemon.receive(frozen)
        ends += [header["seq"]] if topic == "end" else []
    assert len(ends) < 30, "it skipped ahead, and can see so from seq"


def test_a_reader_that_leaves_and_returns_misses_nothing(start_daemon):
    daemon = start_daemon()
    assert_came_through(daemon.run(series(1)), FRAMES, count=20)
    daemon.reader.close()
    daemon.status(lambda status: status["readers"]["push"] == 0)
    daemon.send(series(2))
    daemon.wait_for_counter("processed", 40)
    daemon.reader = daemon.connect(zmq.PULL, daemon.output["push"])
    assert_came_through(daemon.next_outcome(), FRAMES, count=20)


@pytest.mark.parametrize("where", ["output", "direct", "libzmq"])
def test_an_address_in_use(start_daemon, where):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"tcp://127.0.0.1:{squatter.getsockname()[1]}"
        bound_input = {"input": {"endpoints": address, "bind": True, "transport": where}}
        daemon = start_daemon(
            wait=False, **({"output": {"forward": address}} if where == "output" else bound_input)
        )
        assert daemon.process.wait(60) == 1
    assert f"cannot bind {address}: address already in use" in daemon.log


def test_an_ipc_file_left_by_a_killed_daemon_is_reused(start_daemon, tmp_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(tmp_path / "results"))
    daemon = start_daemon(output={"push": f"ipc://{tmp_path}/results"})
    assert_came_through(daemon.run(series()), FRAMES, count=20)
    assert daemon.stop() == 0
    assert not (tmp_path / "results").exists()


def test_a_ring_that_cannot_be_allocated(start_daemon):
    daemon = start_daemon(ring={"slots": 60_000, "slot_size": "1 GiB"}, wait=False)
    assert daemon.process.wait(60) == 1
    assert re.search("cannot allocate a ring of 60000 x 1 GiB: .* lower ring.slots", daemon.log)


# It counts for hours on a frame whose first pixel is 777. The bound keeps it from being optimised away.
SPINNING_KERNEL = """
kernel void spin(BATCH, global volatile uint *turns)
{
    const Batch batch = OPEN_BATCH;
    const uint frame = get_global_id(1);
    const ulong limit = frame_pixels(&batch, frame)[0] == 777 ? 1ul << 40 : 1;
    for (ulong turn = 0; turn < limit; turn++)
        turns[frame] += 1;
}
"""
# A driver's failure cannot be had to order, so its report of one is put in place of the real status.
FAILING_DRIVER = """
from ingestd.cli.main import main
from ingestd.device.loader import prepare_opencl_environment
prepare_opencl_environment()
from types import SimpleNamespace
from ingestd.device import queues
from ingestd.pipeline.processor import Processor
open_series, has_finished = Processor.open, queues.has_finished
def open_and_fail(self, series, config):
    open_series(self, series, config)
    if series.key.number == 2:
        queues.has_finished = lambda _: has_finished(SimpleNamespace(command_execution_status=-5))
Processor.open = open_and_fail
main()
"""


@pytest.mark.parametrize("fault", ["hang", "error"])
def test_a_failed_device_finishes_forwarding_publishes_nothing_wrong_and_exits(start_daemon, tmp_path, fault):
    (tmp_path / "spin.cl").write_text(SPINNING_KERNEL)
    spin = {"type": "kernel", "file": "spin.cl", "outputs": {"turns": {}}, "work_items": 1}
    forward = free_address()
    daemon = start_daemon(
        # A kernel that never ends is not something to do to a GPU that others may share.
        device="cpu",
        command=[sys.executable, "-c", FAILING_DRIVER] if fault == "error" else None,
        analyses={"stats": {"type": "stats"}, "image": {"type": "image"}, "spin": spin},
        output={"forward": forward},
        device_timeout=8,
        shutdown_timeout=30,
    )
    poisoned = FRAMES.copy()
    poisoned[0, 0, 0] = 777 if fault == "hang" else 0
    messages = series(1) + series(2, frames=poisoned)
    assert_came_through(daemon.run(messages[:22]), FRAMES, count=20)
    outcome = daemon.run(messages[22:])
    assert outcome.counts("received", "dropped", "failed") == (20, 20, [[0, 19]])
    assert not outcome.results
    writer = daemon.connect(zmq.PULL, forward)
    assert [writer.recv_multipart() for _ in messages] == messages
    assert daemon.process.wait(60) == 1
    assert ("has hung" if fault == "hang" else "OpenCL error -5") in daemon.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopping_when_idle_publishes_the_open_ledger(start_daemon, number):
    daemon = start_daemon()
    daemon.send(series()[:8])
    daemon.wait_for_counter("processed", 7)
    assert daemon.stop(number) == 0
    assert daemon.next_outcome().counts("processed", "missing", "reason") == (7, [[7, 19]], "shutdown")
    assert "series 1 closed (shutdown), incomplete: 7 received, 7 processed" in daemon.log


@pytest.mark.parametrize("transport", ["direct", "libzmq"])
def test_stopping_when_busy_drains(start_daemon, transport):
    forward = free_address()
    daemon = start_daemon(
        input={"transport": transport},
        output={"forward": forward},
        analyses={"stats": {"type": "stats"}},
        ring=SMALL_RING,
    )
    stream = make_stream("dectris-v1", FRAMES, count=10**9)
    daemon.sender.sndtimeo = 100
    writer = daemon.connect(zmq.PULL, forward, rcvhwm=0)

    def send_until_it_exits():
        messages = stream.messages()
        while daemon.process.poll() is None:
            if daemon.sender.poll(100, zmq.POLLOUT):
                try:
                    daemon.sender.send_multipart(next(messages))
                except zmq.Again:
                    return

    with InBackground(send_until_it_exits):
        daemon.wait_for_counter("processed", 500)
        daemon.process.terminate()
        outcome = daemon.next_outcome()
        assert daemon.process.wait(60) == 0
    received = outcome.ledger["received"]
    assert outcome.counts("processed", "reason") == (received, "shutdown")
    assert outcome.result("stats")["frame"].tolist() == list(range(received))
    assert [writer.recv_multipart() for _ in range(received + 1)][-1] == stream.image(received - 1)


def test_stopping_when_blocked_counts_the_rest(start_daemon):
    output = {"forward": free_address(), "queue_size": "16 KiB"}
    daemon = start_daemon(
        ring=SMALL_RING | {"batch_size": "32 KiB"}, output=output, read_results=False, shutdown_timeout=1
    )
    daemon.reader = daemon.subscriber("start", "end", "status")
    daemon.receive(daemon.reader)
    daemon.send(series(count=200))
    daemon.status(lambda status: status["ring"]["holding_back"])
    assert daemon.stop() == 0
    ledger = daemon.next_outcome().ledger
    assert ledger["dropped"] > 0
    assert ledger["received"] + ledger["missing_count"] == 200
    assert f"{ledger['dropped']} dropped" in daemon.log
    assert f"0 forwarded, {ledger['received'] + 1} unforwarded" in daemon.log


def test_stopping_during_start_up(start_daemon):
    daemon = start_daemon(wait=False)

    def handles_sigterm():
        with open(f"/proc/{daemon.process.pid}/status") as status:  # noqa: PTH123
            return int(re.search(r"SigCgt:\s*(\w+)", status.read())[1], 16) >> (signal.SIGTERM - 1) & 1

    wait_until(handles_sigterm, "its handler")
    assert daemon.stop() == 0


def test_check_prints_the_memory_bound_and_opens_no_socket(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        (tmp_path / "c.yaml").write_text(
            "input: {endpoints: 'ipc://in', transport: libzmq, max_message_size: 100 MiB}\n"
            f"output: {{publish: 'tcp://127.0.0.1:{squatter.getsockname()[1]}'}}\n"
        )
        printed = subprocess.check_output(
            [sys.executable, "-m", "ingestd", "check", tmp_path / "c.yaml"], text=True
        )
    terms = {name: int(size.replace(",", "")) for size, name in re.findall(r"([\d,]+) MiB  (.+)", printed)}
    assert (terms["the ring"], terms["messages larger than a slot"], terms["libzmq's queues"]) == (
        512,
        100,
        3400,
    )
    assert terms.pop("in all") == pytest.approx(sum(terms.values()), abs=1)


def test_a_flood_of_tiny_messages_is_held_back_and_all_that_was_read_is_counted(listening):
    daemon = listening(
        ring={"slot_size": "64 MiB"}, analyses={"stats": {"type": "stats"}}, shutdown_timeout=2
    )
    flood = wire([[b'{"dtype":"uint8","shape":[4,4]}', bytes(16)]]) * 2_000_000

    def send(producer):
        with contextlib.suppress(ConnectionError):
            producer.sendall(flood)

    with raw_peer(daemon.address, "PUSH") as producer, InBackground(send, producer):
        counters = daemon.wait_for_counter("processed", 20_000)
        assert counters["messages"] - counters["received"] < 50_000
        daemon.process.terminate()
        ledger = daemon.next_outcome().ledger
        assert daemon.process.wait(60) == 0
    assert ledger["received"] >= counters["messages"]
    assert f"stopped: {ledger['received']} received" in daemon.log


def test_many_short_series_behind_an_absent_reader_do_not_each_take_accumulators(start_daemon):
    analyses, output = {"sum": {"type": "accumulate"}}, {"queue_size": "1 MiB"}
    daemon = start_daemon(analyses=analyses, output=output, read_results=False)
    before = resident_mib(daemon)
    one = list(make_stream("array", np.ones((1, 256, 256), "uint16"), "bslz4", dialect="stins").messages())
    daemon.send(one * 300)
    # Each summary is 2 MiB, and its accumulators about as much again.
    began = daemon.wait_for_counter("received", 250)
    later = daemon.status(lambda status: status["uptime_s"] > 3)["counters"]
    assert began["processed"] <= later["processed"] < 20
    assert resident_mib(daemon) - before < 200
    daemon.reader = daemon.connect(zmq.PULL, daemon.output["push"])
    assert all(daemon.next_outcome().summary("sum")["sum"].sum() == 65536 for _ in range(300))


def test_an_overlong_payload_is_corrupt_before_it_reaches_the_device(start_daemon):
    daemon = start_daemon()
    stream = make_stream("dectris-v2", FRAMES)
    stream.frames.payloads[3] += bytes(100_000)
    assert daemon.run(stream.messages()).counts("processed", "failed") == (6, [[3, 3]])
    assert "too many for a frame of 10240" in daemon.log


def test_frames_keep_their_order_where_the_type_changes_within_a_series(start_daemon):
    streams = [make_stream("dectris-v1", FRAMES.astype(dtype), count=40) for dtype in ("uint16", "uint32")]
    messages = [
        streams[0].start(),
        *(streams[frame // 3 % 2].image(frame) for frame in range(40)),
        streams[0].end(),
    ]
    assert start_daemon().run(messages).result("stats")["frame"].tolist() == list(range(40))
