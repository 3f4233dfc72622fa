"""Several senders, and addresses that are shared or taken."""

import socket

import numpy as np
import pytest
import yaml
import zmq

from ingestd.errors import UserError
from ingestd.simulator.streams import make_stream
from ingestd.util.zmq_sockets import attach
from tests.commands import Command
from tests.harness import assert_came_through, free_address, random_frames, wait_until
from tests.peers import dial, raw_peer, wait_for_hang_up, wire

FRAMES = random_frames((16, 24), "uint16", 7)


def connected(daemon, count):
    return daemon.status(lambda status: sum(one["connected"] for one in status["connections"]) == count)


@pytest.mark.parametrize(("transport", "scheme"), [("direct", "tcp"), ("libzmq", "tcp"), ("libzmq", "ipc")])
def test_senders_on_a_bound_socket_each_have_a_connection(start_daemon, tmp_path, transport, scheme):
    address = free_address() if scheme == "tcp" else f"ipc://{tmp_path}/in"
    # With this end_wait, the test would time out if a sender that has left were waited for.
    daemon = start_daemon(input={"endpoints": address, "bind": True, "transport": transport, "end_wait": 600})
    senders = [daemon.connect(zmq.PUSH, address) for _ in range(2)]
    connected(daemon, 2)

    # Each sends the same start and its share of the frames, and the second starts in mid-series.
    for number, format in enumerate(["dectris-v2", "dectris-v1"]):
        start, *images, end = make_stream(format, FRAMES, count=400, series=number).messages()
        for index, sender in enumerate(senders):
            for message in [start, *images[index:10:2]]:
                sender.send_multipart(message)
            daemon.wait_for_counter("received", 400 * number + 5 * (index + 1))
        for index, message in enumerate([*images[10:], end, end]):
            senders[index % 2].send_multipart(message)
        assert_came_through(daemon.next_outcome(), FRAMES, count=400, in_order=False)
    status = daemon.wait_for_counter("messages", 808) and daemon.status()
    assert [one["messages"] for one in status["connections"]] == [404, 404]
    assert status["counters"]["series"] == 2

    senders[0].close()
    connected(daemon, 1)
    daemon.sender = senders[1]
    assert daemon.run(make_stream("sls", FRAMES).messages()).counts("processed", "reason") == (7, "end")
    daemon.connect(zmq.PUSH, address)
    assert sorted(one["connects"] for one in connected(daemon, 2)["connections"]) == [1, 2]


@pytest.mark.parametrize("transport", ["direct", "libzmq"])
def test_all_senders_of_an_endpoint_go_to_its_forward_address(start_daemon, transport):
    inputs, forwards = [free_address(), free_address()], [free_address(), free_address()]
    settings = {"endpoints": inputs, "bind": True, "transport": transport}
    daemon = start_daemon(input=settings, output={"forward": forwards})
    writer = daemon.connect(zmq.PULL, forwards[1])
    # A peer that never shakes hands is no sender.
    with dial(inputs[1]):
        for number in range(3):
            daemon.connect(zmq.PUSH, inputs[1]).send(b"%d" % number)
            assert writer.recv() == b"%d" % number
        assert [one["connected"] for one in daemon.status()["connections"]] == [False, True, True, True]


@pytest.mark.parametrize("transport", ["direct", "libzmq"])
def test_senders_that_connect_for_one_series_each(start_daemon, transport):
    address = free_address()
    settings = {"endpoints": address, "bind": True, "transport": transport}
    daemon = start_daemon(input=settings, ring={"slots": 80, "slot_size": "64 KiB"})
    for number in range(40):
        with raw_peer(address, "PUSH") as sock:
            sock.sendall(wire(make_stream("dectris-v2", FRAMES, series=number).messages()))
    ledgers = sorted(daemon.next_outcome().counts("series", "started", "processed") for _ in range(40))
    assert ledgers == [(number, True, 7) for number in range(40)]
    assert sum(one["connects"] for one in connected(daemon, 0)["connections"]) == 40


def test_libzmq_says_when_it_may_have_taken_one_sender_for_another(start_daemon):
    address, forward = free_address(), free_address()
    daemon = start_daemon(
        input={"endpoints": address, "bind": True, "transport": "libzmq"},
        ring={"slots": 2, "slot_size": "64 KiB"},
        output={"forward": forward},
    )
    # The second sender must get the first one's descriptor, so nobody else may be about to connect.
    daemon.status(lambda status: status["readers"]["push"])
    messages = [[bytes([number]) * 40_000] for number in range(8)]
    with raw_peer(address, "PUSH") as first:
        first.sendall(wire(messages))
        first.shutdown(socket.SHUT_WR)
        wait_for_hang_up(first)
    daemon.status(lambda status: status["ring"]["holding_back"])
    with raw_peer(address, "PUSH"):
        writer = daemon.connect(zmq.PULL, forward)
        assert [writer.recv_multipart() for _ in messages] == messages
        wait_until(lambda: "the two may be mixed up" in daemon.log, "the warning")


def test_libzmq_takes_a_sender_of_zmtp_2(start_daemon):
    address = free_address()
    daemon = start_daemon(input={"endpoints": address, "bind": True, "transport": "libzmq"})
    with dial(address) as sock:
        signature, push_of_revision_1, no_identity = b"\xff" + bytes(7) + b"\x01\x7f", b"\x01\x08", b"\0\0"
        sock.sendall(signature + push_of_revision_1 + no_identity)
        sock.sendall(wire(make_stream("dectris-v2", FRAMES).messages()))
        assert_came_through(daemon.next_outcome(), FRAMES)


def test_libzmq_leaves_an_ipc_address_to_the_daemon_that_has_it(start_daemon, tmp_path):
    address = f"ipc://{tmp_path}/in"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{tmp_path}/in")
    daemon = start_daemon(input={"endpoints": address, "bind": True, "transport": "libzmq"})
    second = daemon.config | {"output": {"publish": free_address()}}
    (tmp_path / "second.yaml").write_text(yaml.safe_dump(second))
    with Command("run", tmp_path / "second.yaml") as command:
        assert f"cannot bind {address}: address already in use" in command.finish(1)[1]
    with pytest.raises(UserError, match="stop the program that holds it"):
        attach(daemon.socket(zmq.PUSH), address, bind=True)
    daemon.sender = daemon.connect(zmq.PUSH, address)
    assert_came_through(daemon.run(make_stream("dectris-v2", FRAMES).messages()), FRAMES)


def test_two_hosts_with_one_port_are_two_channels(start_daemon, tmp_path):
    port = free_address().rpartition(":")[2]
    names = [f"127.0.0.{host}:{port}" for host in (1, 2)]
    np.save(tmp_path / "mask.npy", np.ones(FRAMES.shape[1:], bool))
    daemon = start_daemon(
        input={"endpoints": [f"tcp://{name}" for name in names], "socket": "sub"},
        corrections={"mask": {names[1]: "mask.npy", port: "mask.npy"}},
    )
    assert f"WARNING the settings name the channel '{port}', which no endpoint can give" in daemon.log
    receivers = [daemon.socket(zmq.XPUB) for _ in names]
    for receiver, name in zip(receivers, names, strict=True):
        receiver.bind(f"tcp://{name}")
        assert receiver.recv() == b"\x01"
    for receiver, stream in zip(receivers, make_stream("sls", FRAMES, channels=2).ports(), strict=True):
        for number, message in enumerate(stream.messages()):
            if receiver is receivers[0] or number != 3:
                receiver.send_multipart(message)
    outcome = daemon.next_outcome()
    assert outcome.counts("processed", "duplicate") == (13, 0)
    assert [outcome.result("stats", name)["valid"].any() for name in names] == [True, False]
    wait_until(lambda: f"1 missing (frames 3 in channel {names[1]})" in daemon.log, "the series' line")
