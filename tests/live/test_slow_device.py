"""A device that is slow, or a process that is paused, has not hung."""

import signal
import time

import numpy as np
import pytest
import zmq

from ingestd.simulator.streams import make_stream
from tests.harness import free_address
from tests.peers import InBackground
from tests.soak import resident_mib
from tests.step_scan import StepScan

# It takes as many dependent steps as the frame's first pixel says, times 1000.
SLOW_KERNEL = """
kernel void slow(BATCH, global uint *state)
{
    const Batch batch = OPEN_BATCH;
    if (get_global_id(1) > 0)
        return;
    // One work-item does all frames, so that the time grows with the batch on any device.
    for (uint frame = 0; frame < batch.count; frame++) {
        const uint steps = 1000 * read_pixel(&batch, frame, 0).raw;
        uint x = frame;
        for (uint step = 0; step < steps; step++)
            x = (x ^ (x >> 7)) * 1664525u + step;
        state[frame] = x;
    }
}
"""


@pytest.fixture
def start_slow_daemon(start_daemon, tmp_path):
    (tmp_path / "slow.cl").write_text(SLOW_KERNEL)
    slow = {"type": "kernel", "file": "slow.cl", "outputs": {"state": {}}, "work_items": 1}
    return lambda **sections: start_daemon(analyses={"slow": slow}, **sections)


def series(number, count, thousands_of_steps, shape=(16, 16)):
    frames = np.full((1, *shape), thousands_of_steps, np.uint32)
    return list(make_stream("dectris-v2", frames, "none", series=number, count=count).messages())


def thousands_for(daemon, seconds):
    """What makes a frame take about that long on this device."""
    totals_s = [0]
    for number, thousands in enumerate((1, 10_000), 1):
        daemon.run(series(number, 1, thousands))
        totals_s.append(
            daemon.status(lambda status: status["busy_s"]["compute"] > totals_s[-1])["busy_s"]["compute"]
        )
    return round(10_000 * seconds / (totals_s[2] - totals_s[1]))


def test_a_backlog_is_cut_into_batches_by_their_measured_cost(start_slow_daemon):
    daemon = start_slow_daemon(device_timeout=3)
    # As one batch it would take twice the timeout.
    thousands = thousands_for(daemon, 0.01)
    # A blank frame, which is quick, must not be taken for the measure of all.
    daemon.run(series(4, 1, 0))
    outcome = daemon.run(series(3, 600, thousands))
    assert outcome.counts("processed", "complete") == (600, True)
    assert max(len(arrays["frame"]) for _, arrays in outcome.results["slow"]) < 100


def test_the_time_that_a_batch_queues_behind_others_does_not_count(start_slow_daemon):
    daemon = start_slow_daemon(device_timeout=4)
    thousands = thousands_for(daemon, 1.5)
    # Different shapes cannot share a batch, so three are under way at once.
    for number in range(3):
        daemon.run(series(3 + number, 1, 0, (16, 17 + number)))
    daemon.send(
        message for number in range(3) for message in series(6 + number, 1, thousands, (16, 17 + number))
    )
    assert [daemon.next_outcome().ledger["complete"] for _ in range(3)] == [True] * 3


def test_a_paused_process_has_not_hung(start_slow_daemon):
    daemon = start_slow_daemon(device_timeout=2)
    thousands, batches = thousands_for(daemon, 0.2), daemon.status()["counters"]["batches"]
    daemon.send(series(3, 5, thousands))
    daemon.wait_for_counter("batches", batches + 1)
    daemon.process.send_signal(signal.SIGSTOP)
    time.sleep(5)  # the pause is what is being tested
    daemon.process.send_signal(signal.SIGCONT)
    assert daemon.next_outcome().ledger["complete"]
    assert daemon.run(series(4, 1, 1)).ledger["complete"]
    assert daemon.stop() == 0


def test_a_burst_of_start_messages_with_large_masks_is_taken_a_few_at_a_time(start_daemon):
    daemon = start_daemon(analyses={"stats": {}}, device_timeout=1, ring={"slot_size": "64 MiB"})
    frame = np.zeros((1, 2000, 2000), np.uint8)
    stream = make_stream("dectris-v2", frame, count=0, mask=frame[0])
    messages = [stream.start(), stream.end()] * 150
    daemon.send(messages)
    times = [daemon.next_outcome().ledger["sent"] for _ in range(150)]
    assert np.diff(times).max() < (times[-1] - times[0]) / 4
    assert daemon.stop() == 0


@pytest.mark.parametrize("ring", [{"slots": 2, "slot_size": "256 KiB"}, {"slots": 8, "slot_size": "1 MiB"}])
def test_with_drop_forwarding_never_waits_for_a_kernel(start_slow_daemon, ring):
    forward = free_address()
    daemon = start_slow_daemon(
        input={"when_full": "drop"}, ring=ring, output={"forward": forward}, device_timeout=60
    )
    writer = daemon.connect(zmq.PULL, forward)
    thousands = thousands_for(daemon, 5)
    daemon.run(series(3, 1, 0, (128, 128)))
    for _ in range(9):
        writer.recv_multipart()
    before, messages = daemon.status()["counters"], series(4, 600, thousands, (128, 128))
    with InBackground(daemon.send, messages):
        for message in messages:
            assert writer.recv_multipart() == message
    after = daemon.wait_for_counter("received", before["received"] + 600)
    assert after["processed"] == before["processed"], "all was forwarded during the first batch"
    assert after["dropped"] > 400


def test_what_a_start_message_announces_allocates_nothing(start_daemon):
    daemon, scan = start_daemon(analyses={"stats": {}, "total": {"type": "accumulate"}}), StepScan()
    daemon.send(scan.messages([1]))
    scan.check(daemon, [1])
    before = resident_mib(daemon, "VmHWM")
    announced = {"image_size_x": 8000, "image_size_y": 8000}
    stream = make_stream("dectris-v2", np.ones((1, 16, 16), np.uint16), series=2, metadata=announced)
    daemon.send([stream.start()])
    daemon.status(lambda status: status["open_series"])
    assert daemon.run([stream.image(0), stream.end()]).summary("total")["sum"].sum() == 256
    assert resident_mib(daemon, "VmHWM") - before < 50
