"""What crosses the bus."""

import numpy as np

from ingestd.simulator.streams import make_stream
from tests.harness import assert_came_through, random_frames
from tests.live.test_step_scans import send_while_paused


def test_each_of_two_thresholds_is_uploaded_once(start_daemon):
    daemon = start_daemon(ring={"memory": "pinned", "slot_size": "16 MiB"})
    frames = random_frames((200, 300), "uint16", 3)
    send_while_paused(daemon, make_stream("dectris-v2", frames, "none", count=40, channels=2).messages())
    outcome = daemon.next_outcome()
    assert_came_through(outcome, frames, count=40, channel="threshold_1")
    assert_came_through(outcome, np.roll(frames, -1, axis=0), count=40, channel="threshold_2")
    counters = daemon.status()["counters"]
    assert counters["batches"] < 60, "several frames of a channel must have lain side by side"
    assert counters["uploaded_bytes"] == counters["payload_bytes"] == 80 * frames[0].nbytes
