"""`input.copy_threads`: several threads on one connection give what one thread gives."""

import pytest
import zmq

from ingestd.config.schema import Config
from ingestd.receive.copy_threads import copy_thread_count
from ingestd.simulator.streams import make_stream
from tests.harness import assert_came_through, free_address, random_frames

FRAMES = random_frames((700, 1000), "uint16", 3)


@pytest.mark.parametrize("threads", [0, 3])
def test_frames_are_analysed_and_forwarded_with_one_copy(start_daemon, threads):
    forward = free_address()
    daemon = start_daemon(
        input={"copy_threads": threads},
        ring={"slot_size": "8 MiB", "slots": 12},
        output={"push": free_address(), "forward": forward},
    )
    writer = daemon.socket(zmq.PULL)
    writer.connect(forward)
    messages = list(make_stream("dectris-v2", FRAMES, "none", count=30).messages())
    assert_came_through(daemon.run(messages), FRAMES, count=30)
    assert [writer.recv_multipart() for _ in messages] == [list(map(bytes, parts)) for parts in messages]
    status = daemon.status()
    [connection] = status["connections"]
    assert connection["bytes_spliced"] == (connection["bytes_received"] if threads else 0)
    assert status["counters"]["payload_bytes_copied"] == 0


@pytest.mark.parametrize(
    ("settings", "cores", "expected"),
    [
        ({}, 2, 0),
        ({}, 16, 3),
        ({"connections": 4}, 16, 2),
        ({"connections": 6}, 16, 2),
        ({"connections": 6}, 15, 1),
        ({"connections": 2, "cpus": [2, 3, 4]}, 64, 1),
        ({"cpus": [2, 3]}, 64, 2),
        ({"copy_threads": 4}, 2, 4),
    ],
)
def test_auto_takes_only_free_cores(settings, cores, expected):
    config = Config.model_validate(
        {"input": {"endpoints": "tcp://127.0.0.1:1", **settings}, "output": {"publish": "tcp://127.0.0.1:2"}}
    )
    assert copy_thread_count(config, cores) == expected
