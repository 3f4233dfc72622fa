import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cbor2
import numpy as np
import pytest
import zmq

from ingestd.cli.simulate import _consecutive_ports
from ingestd.simulator.frames import make_frames
from ingestd.simulator.playback import Pacer, play
from ingestd.simulator.sender import Sender
from ingestd.simulator.streams import make_stream
from tests.commands import Command, address, open_socket, refusal

ANY_PORT = "tcp://127.0.0.1:*"


@pytest.mark.parametrize("format", ["dectris-v1", "dectris-v2"])
@pytest.mark.parametrize("shape", [(8, 8), (300, 300)], ids=["copied", "shared"])
def test_reused_buffers_arrive_intact(format, shape):
    stream = make_stream(format, make_frames("powder", shape, "uint16", 3), "none", count=300)
    sender = Sender(ANY_PORT)

    def send():
        with sender:
            sender.wait_for_receivers()
            play([(stream, sender)])

    with ThreadPoolExecutor(1) as pool, open_socket(zmq.PULL, sender.endpoint, rcvhwm=2) as receiver:
        sending = pool.submit(send)
        try:
            receiver.recv_multipart()
            for number in range(300):
                assert receiver.recv_multipart() == stream.image(number)
            assert receiver.recv_multipart() == stream.end()
        finally:
            sender.stop.set()
        sending.result()


def test_a_slow_receiver_that_sends_heartbeats_gets_every_series_whole():
    slow = {"rcvhwm": 1, "rcvbuf": 4096, "heartbeat_ivl": 5, "heartbeat_timeout": 30_000}
    with Command("simulate", ANY_PORT, "--pattern=stem", "--count=100", "--series=2") as simulate:
        with open_socket(zmq.PULL, *simulate.endpoints(), **slow) as receiver:
            messages = [cbor2.loads(receiver.recv()) for _ in range(204)]
        assert "Sent 200 frames" in simulate.finish()[1]
    assert [message.get("image_id") for message in messages] == [None, *range(100), None] * 2
    assert [message["series_id"] for message in messages] == [1] * 102 + [2] * 102


def test_sls_publishes_a_port_for_each_channel():
    options = "--format=sls", "--pattern=jungfrau", "--shape=16x32", "--channels=2", "--count=3"
    with Command("simulate", ANY_PORT, *options) as simulate:
        upper, lower = simulate.endpoints()
        with open_socket(zmq.SUB, upper) as first, open_socket(zmq.SUB, lower) as second:
            for row, receiver in enumerate([first, second]):
                *images, end = (json.loads(receiver.recv_multipart()[0]) for _ in range(4))
                assert [(image["row"], image["frameIndex"]) for image in images] == [
                    (row, n) for n in range(3)
                ]
                assert end["data"] == 0
        simulate.finish()
    assert _consecutive_ports("tcp://host:30001", 2) == ["tcp://host:30001", "tcp://host:30002"]


def test_a_signal_ends_the_series_as_an_abort_does():
    options = "--connect", "--format=dectris-v1", "--shape=8x8", "--rate=100", "--series=0"
    with open_socket(zmq.PULL) as receiver, Command("simulate", address(receiver), *options) as simulate:
        receiver.recv_multipart()
        simulate.send_signal(signal.SIGTERM)
        images = 0
        while b"dseries_end" not in receiver.recv_multipart()[0]:
            images += 1
        assert f"Sent {images} frames" in simulate.finish()[1]


def test_a_signal_ends_the_wait_for_a_receiver():
    with Command("simulate", ANY_PORT, "--shape=8x8") as simulate:
        simulate.endpoints()
        simulate.send_signal(signal.SIGINT)
        assert simulate.finish() == ("", "")


def test_the_rate_is_not_exceeded():
    pacer, began = Pacer(1000, threading.Event()), time.monotonic()
    for _ in range(51):
        pacer.wait()
    assert time.monotonic() - began >= 0.05


def test_mistakes_get_one_line():
    assert "ROWSxCOLUMNS" in refusal("simulate", ANY_PORT, "--shape=12")
    with open_socket(zmq.PUSH) as holder:
        assert "choose another port" in refusal("simulate", address(holder), "--shape=8x8")


def test_calibration_files_are_written_once(tmp_path):
    arguments = "simulate", ANY_PORT, "--pattern=jungfrau", "--shape=4x6", "--write-calibration", tmp_path
    with Command(*arguments) as simulate:
        simulate.finish()
    assert np.load(tmp_path / "pedestal.npy").shape == np.load(tmp_path / "gain.npy").shape == (3, 4, 6)
    assert "geometry.poni exists" in refusal(*arguments)
