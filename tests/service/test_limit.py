"""Which stage is named as the limit."""

import threading
import time

import pytest
import zmq

from ingestd.live.load import Load, Reading, load_between, receiving_cpu_seconds
from ingestd.simulator.streams import make_stream
from tests.harness import random_frames, wait_until
from tests.service.web import free_http_address, get_status

IDLE = dict.fromkeys(("engine", "upload", "compute", "download"), 0.0)
FULL_RING = {"held_back_s": {0: 0.0, 1: 0.6}, "has_backlog": True, "unprocessed": 500, "batches": 20}


@pytest.mark.parametrize(
    ("limit", "busy", "state"),
    [
        (None, {}, {}),
        (None, {"compute": 0.99}, {"batches": 500, "latency_s": 2.0, "has_backlog": True}),
        (None, {}, {"dropped": 100}),
        (None, {}, {"push_share": 0.9}),
        ("compute", {"compute": 0.99}, {"batches": 5, "latency_s": 10.0, "has_backlog": True}),
        ("compute", {"compute": 0.9}, FULL_RING | {"held_back_s": {0: 0.001}, "dropped": 9}),
        ("compute", {}, FULL_RING | {"batches": 0, "batches_under_way": 3}),
        ("upload", {"upload": 0.95, "compute": 0.75}, FULL_RING | {"unforwarded": 3}),
        ("download", {"download": 0.95, "engine": 0.4}, FULL_RING),
        ("engine", {"engine": 0.9, "compute": 0.2}, FULL_RING | {"unprocessed": 0, "unforwarded": 3}),
        ("prepare", {}, FULL_RING | {"batches": 0}),
        ("push", {"compute": 0.3}, FULL_RING | {"push_share": 0.8}),
        ("forward", {"compute": 0.3}, FULL_RING | {"unprocessed": 4, "unforwarded": 400}),
        ("receive", {"compute": 0.5}, {"receiving_s": {7: 0.2, 8: 0.97}, "batches": 100}),
    ],
)
def test_a_second_of_readings(limit, busy, state):
    assert load_between(Reading(0, busy_s=IDLE), Reading(1, busy_s=IDLE | busy, **state)).limit == limit


def test_a_receiving_thread_is_timed_by_its_own_clock():
    readings = []

    def work():
        while time.thread_time() < 0.02:
            pass
        readings.extend([time.thread_time(), receiving_cpu_seconds()[thread.native_id], time.thread_time()])

    thread = threading.Thread(target=work, name="receive-0")
    thread.start()
    thread.join()
    before, measured, after = readings
    assert before <= measured <= after


def test_an_absent_writer_is_named_until_it_comes(start_daemon):
    address, forward = free_http_address(), f"ipc://@limit-{time.monotonic_ns()}"
    daemon = start_daemon(
        http=address,
        analyses={"stats": {"type": "stats"}},
        output={"forward": forward},
        ring={"slots": 2, "slot_size": "1 MiB"},
    )
    daemon.send(
        make_stream("dectris-v2", random_frames((256, 256), "uint16", 2), "none", count=40).messages()
    )
    wait_until(lambda: get_status(address)["limit"] == "forward", "the writer to be named")
    assert get_status(address)["healthy"]
    daemon.connect(zmq.PULL, forward)
    assert daemon.next_outcome().ledger["complete"]
    wait_until(lambda: get_status(address)["limit"] is None, "the limit to lift")


@pytest.mark.parametrize(
    ("workers_limit", "push_share", "coordinator", "limit"),
    [
        (None, 0, 0.1, None),
        ("compute", 0, 0.1, "compute"),
        ("push", 1, 0.1, "push"),
        ("push", 0, 0.1, "coordinator"),
        (None, 0, 0.9, "coordinator"),
    ],
)
def test_a_cluster_shows_each_stage_where_it_is_busiest(workers_limit, push_share, coordinator, limit):
    workers = [Load(shares={"compute": 0.4}), Load(shares={"compute": 0.5}, limit=workers_limit)]
    before = Reading(0, busy_s={"coordinator": 0, "compute": 0}, workers=[])
    now = Reading(
        1, busy_s={"coordinator": coordinator, "compute": 0.9}, push_share=push_share, workers=workers
    )
    load = load_between(before, now)
    assert (load.shares, load.limit) == ({"coordinator": coordinator, "compute": 0.5}, limit)
