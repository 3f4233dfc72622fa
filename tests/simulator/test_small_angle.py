"""Speckle, and the monitor."""

import json

import numpy as np
import pytest
import zmq

from ingestd.cli.main import app
from ingestd.errors import UserError
from ingestd.simulator.frames import make_frames, monitor_values
from ingestd.simulator.geometry import Geometry
from ingestd.simulator.small_angle import decay_frames
from tests.commands import Command, open_socket


@pytest.mark.parametrize("cycled", [False, True])
def test_speckle_joins_its_last_frame_to_its_first_only_if_it_is_cycled(cycled):
    shape = (64, 64)
    frames = make_frames("speckle", shape, "float32", 64, brightness=50, gaps=False, cycled=cycled) / 100
    q = Geometry(shape, small_angle=True).q()
    ring = frames[:, q > 1]
    expected = 1 + np.exp(-1 / decay_frames(q[q > 1])).mean()

    def g2(earlier, later):
        return (earlier * later).mean() / (earlier.mean() * later.mean())

    np.testing.assert_allclose(ring.mean(axis=1), 1, atol=0.07)
    assert g2(ring[:-1], ring[1:]) == pytest.approx(expected, abs=0.03)
    assert g2(ring[-1], ring[0]) == pytest.approx(expected if cycled else 1, abs=0.12)


@pytest.mark.parametrize("pattern", ["powder", "buffer", "spheres"])
def test_frames_follow_the_monitor(pattern):
    i0 = monitor_values(20, 8)
    sums = make_frames(pattern, (64, 64), "uint32", 8, gaps=False, monitor=i0).sum(axis=(1, 2))
    assert np.ptp(sums) > 0.5 * sums.mean()
    np.testing.assert_allclose(sums / i0, np.mean(sums / i0), rtol=0.01)


def test_header_and_side_stream_carry_the_i0_of_cycled_frames():
    options = (
        "--format array --pattern buffer --shape 64x64 --dtype float32 --count 5 --distinct 3 --monitor 9"
    )
    with Command(
        "simulate", "tcp://127.0.0.1:*", *options.split(), "--side-stream", "tcp://127.0.0.1:*"
    ) as run:
        [frames_at], [side_at] = run.endpoints(), run.endpoints()
        with open_socket(zmq.PULL, side_at) as side, open_socket(zmq.PULL, frames_at) as frames:
            messages = [frames.recv_multipart() for _ in range(5)]
            i0 = side.recv_json()["i0"]
            run.finish()
    assert [json.loads(header)["i0"] for header, _ in messages] == i0
    ratios = np.array([np.nansum(np.frombuffer(pixels, "f4")) for _, pixels in messages]) / i0
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=0.01)


@pytest.mark.parametrize("options", ["--monitor 0", "--monitor nan", "--monitor 1 --channels 2"])
def test_a_monitor_that_would_be_false_is_refused(options, monkeypatch):
    monkeypatch.setattr("ingestd.cli.simulate.exit_on_signal", lambda: None)
    with pytest.raises(UserError, match="--monitor"):
        app(["simulate", *options.split()], standalone_mode=False)
