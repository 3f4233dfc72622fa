"""slsReceiver's stream through the daemon."""

import numpy as np
import pytest
import zmq

from ingestd.files.capture import CaptureReader
from ingestd.simulator.frames import jungfrau_pedestals, make_frames
from ingestd.simulator.streams import make_stream
from tests.analyses.test_jungfrau import GAINS, MODULE, assert_converted, converted
from tests.commands import sample
from tests.harness import TIMEOUT_S, assert_stats, valid_pixels


@pytest.fixture
def publishers():
    """Binds sockets that, unlike a plain PUB, tell when the daemon has subscribed."""
    with zmq.Context() as context:
        sockets = []

        def bind(count):
            for _ in range(count):
                sockets.append(context.socket(zmq.XPUB))
                sockets[-1].rcvtimeo = TIMEOUT_S * 1000
                sockets[-1].bind("tcp://127.0.0.1:*")
            return {socket.last_endpoint.decode().rpartition(":")[2]: socket for socket in sockets}

        yield bind
        for socket in sockets:
            socket.close(linger=0)


def subscribed_daemon(start_daemon, ports, **sections):
    endpoints = [f"tcp://127.0.0.1:{port}" for port in ports]
    daemon = start_daemon(input={"endpoints": endpoints, "socket": "sub", "format": "sls"}, **sections)
    for socket in ports.values():
        assert socket.recv() == b"\x01"
    return daemon


def test_each_port_is_a_channel_with_its_own_calibration(tmp_path, start_daemon, publishers):
    shape, ports = (32, 64), publishers(3)
    raw = make_frames("jungfrau", shape, "uint16", 4)
    pedestals = {port: jungfrau_pedestals(shape) - 50 * index for index, port in enumerate(ports)}
    gains = {port: [gain * (index + 1) for gain in GAINS] for index, port in enumerate(ports)}
    for port, pedestal in pedestals.items():
        np.save(tmp_path / port, pedestal)
    # As people write them: the port numbers are YAML integers.
    jungfrau = {
        "pedestal": {int(port): f"{port}.npy" for port in ports},
        "gain": {int(port): gain for port, gain in gains.items()},
    }
    daemon = subscribed_daemon(start_daemon, ports, corrections={"jungfrau": jungfrau})
    for series in (1, 2):
        streams = make_stream("sls", raw, channels=3, series=series).ports()
        for messages in zip(*(stream.messages() for stream in streams), strict=True):
            for socket, message in zip(ports.values(), messages, strict=True):
                socket.send_multipart(message)
        outcome = daemon.next_outcome()
        assert outcome.counts("series", "processed", "reason", "complete") == (series, 12, "end", True)
        assert sorted(outcome.ledger["channels"]) == sorted(ports)
        for shift, port in enumerate(ports):
            expected = converted(np.roll(raw, -shift, axis=0), pedestals[port], gains[port])
            assert_converted(outcome.result("image", port), outcome.result("stats", port), expected)
    units = {entry["name"]: entry["unit"] for entry in outcome.results["stats"][0][0]["arrays"]}
    assert units["sum"] == "keV"


def test_a_capture_of_psis_own_receiver(start_daemon, publishers):
    with CaptureReader(sample("captures/sls_jungfrau.zmqcap")) as capture:
        messages = list(capture)
    [(port, socket)] = publishers(1).items()
    daemon = subscribed_daemon(start_daemon, {port: socket})
    for message in messages:
        socket.send_multipart(message)
    outcome = daemon.next_outcome()
    assert outcome.counts("processed", "reason", "complete") == (3, "end", True)
    frames = outcome.result("image", port)["image"]
    assert frames.shape == (3, *MODULE)
    assert frames.sum(axis=(1, 2)).tolist() == [13220708352] * 3
    assert frames.tobytes() == b"".join(message[1] for message in messages[:3])
    assert_stats(outcome.result("stats", port), frames, valid_pixels(frames, "sls"))
