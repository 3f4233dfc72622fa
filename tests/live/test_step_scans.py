"""Many short series, above all when they queue up."""

import signal

import pytest
import zmq

from tests.harness import free_address
from tests.peers import InBackground
from tests.step_scan import StepScan

STATS = {"stats": {"type": "stats"}}


def send_while_paused(daemon, messages):
    """The backlog then does not depend on the machine's speed."""
    messages = list(messages)
    daemon.sender.sndhwm = 0
    daemon.process.send_signal(signal.SIGSTOP)
    daemon.send(messages)
    daemon.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("format", "frames", "masked"),
    [("dectris-v2", 1, False), ("dectris-v1", 1, False), ("dectris-v2", 3, True)],
)
def test_a_backlog_over_four_connections_has_true_ledgers(start_daemon, format, frames, masked):
    daemon, scan = (
        start_daemon(input={"connections": 4}, analyses=STATS),
        StepScan(format, frames, masked=masked),
    )
    numbers = range(300 if masked else 1500)
    send_while_paused(daemon, scan.messages(numbers))
    scan.check(daemon, numbers)
    counters = daemon.status()["counters"]
    assert (counters["late"], counters["series"]) == (0, len(numbers))


def test_waiting_series_share_batches_and_a_corrupt_frame_costs_only_its_own(start_daemon):
    daemon, scan = start_daemon(analyses=STATS | {"image": {"every": 2}}), StepScan(frames=3)
    messages = list(scan.messages(range(200)))
    # Frame 2 of series 100 gets a wrong length for its block, which follows the chunk's 12-byte header.
    image = messages[5 * 100 + 3]
    at = image[0].index((16 * 16 * 2).to_bytes(8, "big")) + 12
    image[0] = image[0][:at] + b"\xff" * 4 + image[0][at + 4 :]
    send_while_paused(daemon, messages)
    outcomes = [daemon.next_outcome() for _ in range(200)]
    for number, outcome in enumerate(outcomes):
        sound, pixels = [0, 1] if number == 100 else [0, 1, 2], scan.valid_pixels(number)
        assert outcome.counts("series", "failed") == (number, [[2, 2]] if number == 100 else [])
        assert outcome.result("stats")["sum"].tolist() == pixels[sound].sum(axis=(1, 2)).tolist()
        assert outcome.result("image")["image"].tolist() == pixels[sound[::2]].tolist()
    assert daemon.status()["counters"]["batches"] < 50


def test_each_waiting_series_has_a_summary_of_its_own(start_daemon):
    daemon, scan = start_daemon(analyses=STATS | {"total": {"type": "accumulate"}}), StepScan(frames=2)
    send_while_paused(daemon, scan.messages(range(300)))
    scan.check(daemon, range(300))


def test_a_burst_that_fits_the_ring_is_not_dropped(start_daemon):
    daemon, scan = start_daemon(input={"when_full": "drop"}, analyses=STATS), StepScan()
    send_while_paused(daemon, scan.messages(range(600)))
    scan.check(daemon, range(600))


@pytest.mark.parametrize(
    ("slot_size", "count", "cause"),
    [("64 KiB", 2000, "the ring is full"), ("16 MiB", 9000, "too many series wait")],
)
def test_with_drop_a_step_scan_is_forwarded_though_nobody_reads_its_results(
    start_daemon, slot_size, count, cause
):
    output = {"forward": free_address(), "queue_size": "4 KiB"}
    daemon = start_daemon(
        input={"when_full": "drop"},
        ring={"slot_size": slot_size},
        analyses=STATS,
        output=output,
        read_results=False,
    )
    writer, messages = daemon.connect(zmq.PULL, output["forward"]), list(StepScan().messages(range(count)))
    with InBackground(daemon.send, messages):
        assert [writer.recv_multipart() for _ in messages] == messages
    daemon.wait_for_counter("dropped", 1000)
    assert cause in daemon.log


@pytest.mark.parametrize("connections", [1, 4])
def test_stopping_under_a_backlog_gives_every_frame_that_was_read_a_ledger(start_daemon, connections):
    # The absent reader builds up the backlog.
    daemon = start_daemon(
        input={"connections": connections},
        ring={"slot_size": "16 MiB"},
        analyses=STATS,
        output={"queue_size": "4 KiB"},
        shutdown_timeout=0.2,
        read_results=False,
    )
    daemon.send(StepScan().messages(range(5000)))
    assert daemon.wait_for_counter("messages", 15_000)["received"] < 1000
    assert daemon.stop() == 0
    assert daemon.log.count(": 1 received, ") == daemon.log.count(" closed (end)") == 5000
    assert "stopped: 5000 received" in daemon.log


def test_senders_that_have_left_a_bound_socket_delay_no_later_series(start_daemon):
    address = free_address()
    daemon = start_daemon(input={"endpoints": address, "bind": True, "end_wait": 3600}, analyses=STATS)
    senders = [daemon.connect(zmq.PUSH, address) for _ in range(3)]
    daemon.status(lambda status: sum(one["connected"] for one in status["connections"]) == 3)
    daemon.sender = senders.pop()
    for sender in senders:
        sender.close()
    daemon.status(lambda status: sum(one["connected"] for one in status["connections"]) == 1)
    # An sls series closes once every sender has sent its end.
    scan = StepScan("sls", frames=2)
    daemon.send(scan.messages(range(3)))
    scan.check(daemon, range(3))


def test_a_series_whose_summary_was_given_up_at_a_stop_is_not_complete(start_daemon):
    daemon = start_daemon(analyses=STATS | {"total": {"type": "accumulate"}}, shutdown_timeout=0)
    daemon.send(StepScan().messages(range(300)))
    outcomes = [daemon.next_outcome()]
    daemon.wait_for_counter("messages", 900)
    daemon.process.terminate()
    outcomes += [daemon.next_outcome() for _ in range(299)]
    for outcome in outcomes:
        assert outcome.ledger["complete"] == ("total" in outcome.summaries)
        assert bool(outcome.ledger["warnings"]) == (outcome.ledger["processed"] and not outcome.summaries)
