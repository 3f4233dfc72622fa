"""A daemon with a side stream, on real sockets."""

import json

import h5py
import numpy as np
import pytest
import zmq

import ingestd
from ingestd.live.stream_reader import MAX_MESSAGE_BYTES
from ingestd.simulator.streams import make_stream
from tests.harness import Daemon, free_address

FRAMES = np.ones((6, 8, 16), np.uint16)
ANALYSES = {"stats": {}, "image": {"every": 2}}


class Motors:
    def __init__(self, daemon, address, kind=zmq.PUSH):
        self.daemon, self.address, self._kind = daemon, address, kind
        self.bind()

    def bind(self):
        self.socket = self.daemon.socket(self._kind)
        self.socket.bind(self.address)
        self.wait_for(lambda status: status["connected"])

    def wait_for(self, condition=lambda status: True):
        return self.daemon.status(lambda status: condition(status["streams"]["motors"]))["streams"]["motors"]

    def send(self, series, frames, *, labelled=True):
        """`frames` is a number or a range. Returns once the daemon has them."""
        before, frames = self.wait_for()["received"], np.array(frames)
        message = {"frame": frames.tolist(), "x": (series + frames / 8).tolist(), "i0": (frames + 1).tolist()}
        self.socket.send_json(message | ({"series": series} if labelled else {}))
        self.wait_for(lambda status: status["received"] >= before + frames.size)


def streams(address, **keys):
    return {"streams": {"motors": {"endpoint": address, "fields": ["x", "i0"]} | keys}}


def messages_of(series, count=6):
    return make_stream("dectris-v2", FRAMES, series=series, count=count).messages()


def assert_joined(outcome, missing=()):
    for name in outcome.results:
        result = outcome.result(name)
        expected = np.where(np.isin(result["frame"], missing), np.nan, result["frame"])
        np.testing.assert_array_equal(result["x"], outcome.ledger["series"] + expected / 8)
        np.testing.assert_array_equal(result["i0"], expected + 1)
    assert outcome.ledger["complete"]


@pytest.fixture(scope="module")
def motors(tmp_path_factory):
    sections = {"input": streams(address := free_address(), wait=1.5), "output": {"files": {"folder": "."}}}
    with Daemon(tmp_path_factory.mktemp("streams"), analyses=ANALYSES, **sections) as daemon:
        yield Motors(daemon, address)


@pytest.mark.parametrize("labelled", [False, True])
def test_early_late_repeated_and_in_blocks(motors, series_numbers, labelled):
    daemon = motors.daemon
    motors.send(series := next(series_numbers), range(3000), labelled=labelled)
    assert_joined(early := daemon.run(messages_of(series, 3000)))

    processed = daemon.status()["counters"]["processed"]
    daemon.send(messages_of(series := next(series_numbers)))
    daemon.wait_for_counter("processed", processed + 6)
    for frames in (0, 0, range(1, 4), 2, range(4, 6)):
        motors.send(series, frames, labelled=labelled)
    assert_joined(late := daemon.next_outcome())
    assert early.ledger["warnings"] == late.ledger["warnings"] == []

    saved = daemon.saved(late)
    assert saved["complete"] and saved["written"] == 6
    np.testing.assert_array_equal(ingestd.open(saved["files"][0]).result("stats")["i0"], range(1, 7))
    with h5py.File(saved["files"][0]) as file:
        assert file["entry/data"].attrs["signal"] == "image"


def test_gone_and_back(motors, series_numbers):
    daemon, missing = motors.daemon, motors.wait_for()["missing"]
    motors.send(first := next(series_numbers), range(4))
    motors.socket.close()
    motors.wait_for(lambda status: not status["connected"])
    daemon.send([*messages_of(first), *messages_of(next(series_numbers))])
    cut, absent = daemon.next_outcome(), daemon.next_outcome()
    assert_joined(cut, missing=[4, 5])
    assert_joined(absent, missing=range(6))
    assert "gave no x, i0 for some frames, the first being 4" in cut.ledger["warnings"][0]
    assert f"Nothing is connected at {motors.address}" in absent.ledger["warnings"][0]
    assert daemon.saved(absent)["complete"] and motors.wait_for()["missing"] == missing + 8

    motors.bind()
    motors.send(first, range(4, 6))
    motors.send(series := next(series_numbers), range(6))
    assert_joined(daemon.run(messages_of(series)))


def test_malformed_and_oversized_messages_cost_only_themselves(motors, series_numbers):
    daemon, before = motors.daemon, motors.wait_for()["malformed"]
    start, *rest = messages_of(series := next(series_numbers))
    daemon.send([start])
    daemon.status(lambda status: status["open_series"])
    for message in (b"\xff", b'{"frame": [0, 1], "x": [1]}', b" " * (MAX_MESSAGE_BYTES + 1)):
        motors.socket.send(message)
    status = motors.wait_for(lambda status: status["malformed"] == before + 3 and status["connected"])
    assert "larger than 4 MiB" in status["last_error"]
    motors.send(series, range(6))
    assert_joined(outcome := daemon.run(rest))
    [warning] = outcome.ledger["warnings"]
    assert "sent a message that was left out" in warning


def test_a_flood_costs_no_frame_and_bounded_memory(motors, series_numbers):
    daemon = motors.daemon
    motors.send(series := next(series_numbers), range(500))
    start, *rest = messages_of(series, 500)
    daemon.send([start])
    received = daemon.status(lambda status: status["open_series"])["streams"]["motors"]["received"]
    # Each value asks for a page of its own.
    for frames in np.arange(4000).reshape(40, 100) << 12:
        motors.socket.send_json({"series": 1, "frame": frames.tolist(), "x": frames.tolist()})
    assert_joined(daemon.run(rest))
    status = motors.wait_for(lambda status: status["received"] == received + 4000)
    assert 60e6 < status["stored_bytes"] <= 64e6
    motors.send(series := next(series_numbers), range(6))
    assert_joined(daemon.run(messages_of(series)))


def test_a_subscription_and_a_stop_while_results_wait(start_daemon):
    settings = streams(address := free_address(), socket="sub", wait="10 min")
    daemon = start_daemon(analyses=ANALYSES, input=settings)
    motors = Motors(daemon, address, zmq.XPUB)
    motors.socket.recv()
    motors.socket.send_multipart([b"topic", json.dumps({"frame": 0, "x": 7, "i0": 1}).encode()])
    daemon.send(messages_of(7))
    daemon.wait_for_counter("processed", 6)
    assert daemon.stop() == 0
    assert_joined(outcome := daemon.next_outcome(), missing=range(1, 6))
    assert len(outcome.ledger["warnings"]) == 1
