"""What crosses the bus, and which thread gets it ready."""

import numpy as np

from ingestd.simulator.compress import compress
from ingestd.simulator.streams import make_stream
from tests.harness import (
    assert_came_through,
    assert_stats,
    cpu_seconds_by_thread,
    random_frames,
    valid_pixels,
)
from tests.live.test_step_scans import send_while_paused


def test_each_of_two_thresholds_is_uploaded_once(start_daemon):
    daemon = start_daemon(ring={"memory": "pinned", "slot_size": "16 MiB"})
    frames = random_frames((300, 300), "uint16", 3)
    send_while_paused(daemon, make_stream("dectris-v2", frames, "none", count=40, channels=2).messages())
    outcome = daemon.next_outcome()
    assert_came_through(outcome, frames, count=40, channel="threshold_1")
    assert_came_through(outcome, np.roll(frames, -1, axis=0), count=40, channel="threshold_2")
    counters = daemon.status()["counters"]
    assert counters["batches"] < 60, "several frames of a channel must have lain side by side"
    assert counters["uploaded_bytes"] == counters["payload_bytes"] == 80 * frames[0].nbytes


def test_a_lone_frame_that_is_uploaded_early_and_left_out_does_not_stand_in_for_the_next(start_daemon):
    # Each frame fills a slot, so the same place in the ring has one frame after another.
    daemon = start_daemon(analyses={"stats": {}}, ring={"memory": "pinned", "slot_size": "256 KiB"})
    frames = random_frames((300, 300), "uint16", 7)
    stream = make_stream("dectris-v2", frames, "none", count=20)
    daemon.send([stream.start()])
    duplicates = 0
    for number in range(20):
        daemon.send([stream.image(number)])
        daemon.wait_for_counter("processed", number + 1)
        for _ in range(number % 4):
            daemon.send([stream.image(number)])
            daemon.wait_for_counter("duplicate", duplicates := duplicates + 1)
    outcome = daemon.run([stream.end()])
    own = frames[np.arange(20) % 7]
    assert_stats(outcome.result("stats"), own, valid_pixels(own))
    # After each frame, the first duplicate is uploaded in vain, and no frame twice.
    assert daemon.status()["counters"]["uploaded_bytes"] == (20 + 15) * frames[0].nbytes


def test_frames_are_decoded_on_the_host_by_another_thread_than_the_engine(start_daemon):
    daemon = start_daemon(analyses={"stats": {}})
    stream = make_stream("dectris-v2", random_frames((300, 400), "uint16", 3), "bszstd", count=400)
    send_while_paused(daemon, stream.messages())
    assert daemon.next_outcome().counts("processed", "complete") == (400, True)
    assert daemon.status()["counters"]["decoded_on_host"] == 400
    seconds = cpu_seconds_by_thread(daemon.process.pid)
    assert seconds["decode"] > seconds["engine"]


def test_a_payload_that_outgrows_the_device_buffer_is_still_decoded(start_daemon):
    daemon = start_daemon(ring={"memory": "pinned", "batch_size": "1 KiB"})
    noise = np.random.default_rng(0).integers(0, 60_000, (3, 64, 64), np.uint16)
    stream = make_stream("dectris-v2", noise)
    for index, frame in enumerate(noise):
        # In the smallest blocks, noise grows by a third.
        stream.frames.payloads[index] = compress(frame, "bslz4", block_bytes=16)
        assert len(stream.frames.payloads[index]) > 1.2 * frame.nbytes
    assert_came_through(daemon.run(stream.messages()), noise)
