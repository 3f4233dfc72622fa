"""Series as they happen, through the running daemon: aborted, overtaken, repeated and joined late."""

import numpy as np
import pytest
import zmq

from ingestd.simulator.streams import make_stream
from tests.harness import Daemon, assert_came_through, assert_stats, free_address, random_frames, valid_pixels

FRAMES = random_frames((20, 30), "uint16", 6)
END_WAIT = 1
# For daemons in whose tests no timer may run out, however loaded the machine is.
PATIENT = {"start_wait": 60, "end_wait": 60}

both_formats = pytest.mark.parametrize("format", ["dectris-v1", "dectris-v2"])


def masked_stream(format, series, count=6, seed=None):
    mask = np.random.default_rng(series if seed is None else seed).random(FRAMES.shape[1:]) < 0.3
    return make_stream(format, FRAMES, series=series, count=count, mask=mask)


def images(stream, *numbers):
    return [stream.image(number) for number in numbers]


def assert_processed(outcome, stream, numbers, *, started=True):
    """Just these frames, and with the stream's own mask unless its start was missed."""
    stats = outcome.result("stats")
    assert sorted(stats["frame"].tolist()) == list(numbers)
    assert outcome.counts("series", "started", "processed") == (stream.series, started, len(numbers))
    frames = FRAMES[stats["frame"] % len(FRAMES)]
    assert_stats(stats, frames, valid_pixels(frames) & (~stream.mask if started else True))


def let_the_daemon_run(daemon, seconds):
    until = daemon.status()["uptime_s"] + seconds
    daemon.status(lambda status: status["uptime_s"] > until)


def bound_senders(daemon):
    senders = [daemon.socket(zmq.PUSH) for _ in daemon.config["input"]["endpoints"]]
    for sender, address in zip(senders, daemon.config["input"]["endpoints"], strict=True):
        sender.bind(address)
    daemon.status(lambda status: all(entry["connected"] for entry in status["connections"]))
    return senders


def send_and_wait(daemon, sender, *messages):
    """Returns when the daemon has read them, so that the next message cannot overtake them."""
    before = daemon.status()["counters"]["messages"]
    for message in messages:
        sender.send_multipart(message)
    daemon.wait_for_counter("messages", before + len(messages))


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    waits = {"start_wait": 0.2, "end_wait": END_WAIT, "idle_timeout": 0.2}
    with Daemon(tmp_path_factory.mktemp("one"), input=waits) as daemon:
        yield daemon
        daemon.status(lambda status: status["open_series"] == 0 and status["ring"]["slots_in_use"] <= 1)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """A daemon with three endpoints, and a function that sends on each."""
    settings = {"endpoints": [free_address() for _ in range(3)], **PATIENT}
    with Daemon(tmp_path_factory.mktemp("three"), input=settings) as daemon:
        yield daemon, *(lambda *m, s=sender: send_and_wait(daemon, s, *m) for sender in bound_senders(daemon))


@both_formats
def test_series_that_stop_short(one, format, series_numbers):
    """They go out together, so that they share one `end_wait`."""
    aborted, unended, gapped, huge, whole = (
        masked_stream(format, next(series_numbers), count) for count in (6, 6, 10, 2 * 10**9, 6)
    )
    one.send([aborted.start(), *images(aborted, 0, 1), aborted.end()])
    one.send([unended.start(), *images(unended, 0, 1, 2)])
    one.send([gapped.start(), *images(gapped, 1, 2, 2, 6, 5, 1, 8), gapped.end()])
    one.send([huge.start(), *images(huge, *range(1000)), huge.end()])
    one.send(whole.messages())
    outcomes = {(outcome := one.next_outcome()).ledger["series"]: outcome for _ in range(5)}

    for stream, numbers, ledger in [
        (aborted, [0, 1], ("end", [[2, 5]], 4, 0, False)),
        (unended, [0, 1, 2], ("superseded", [[3, 5]], 3, 0, False)),
        (gapped, [1, 2, 5, 6, 8], ("end", [[0, 0], [3, 4], [7, 7], [9, 9]], 5, 2, False)),
        (huge, range(1000), ("end", [[1000, 2 * 10**9 - 1]], 2 * 10**9 - 1000, 0, False)),
        (whole, range(6), ("end", [], 0, 0, True)),
    ]:
        outcome = outcomes[stream.series]
        assert_processed(outcome, stream, numbers)
        assert outcome.counts("reason", "missing", "missing_count", "duplicate", "complete") == ledger


@both_formats
def test_a_stale_image_after_the_next_start_keeps_its_own_mask(one, format, series_numbers):
    old, new = (masked_stream(format, next(series_numbers), 2) for _ in range(2))
    outcome = one.run([old.start(), old.image(0), old.end(), new.start(), new.image(0), old.image(1)])
    assert_processed(outcome, old, [0, 1])
    assert_processed(one.run([new.image(1), new.end()]), new, [0, 1])


@both_formats
def test_an_image_after_its_series_has_closed_is_late(one, format, series_numbers):
    old, new = (masked_stream(format, next(series_numbers)) for _ in range(2))
    one.run(old.messages())
    late = one.status()["counters"]["late"]
    outcome = one.run([new.start(), old.image(3), *images(new, *range(6)), old.end(), new.end()])
    assert_processed(outcome, new, range(6))
    assert outcome.counts("duplicate", "complete") == (0, True)
    assert one.status()["counters"]["late"] == late + 1
    assert f"series {old.series} came after the series had closed" in one.log


@both_formats
def test_all_frames_but_no_end(one, format, series_numbers):
    old, new = (masked_stream(format, next(series_numbers)) for _ in range(2))
    outcome = one.run([old.start(), *images(old, *range(6)), new.start()])
    assert outcome.counts("reason", "missing", "complete") == ("superseded", [], False)
    assert_processed(one.run([*images(new, *range(6)), new.end()]), new, range(6))


@both_formats
def test_joining_mid_series(one, format, series_numbers):
    before, stream = (masked_stream(format, next(series_numbers), 20) for _ in range(2))
    one.run(before.messages())
    outcome = one.run([*images(stream, 7, 8, 11), stream.end()])
    assert_processed(outcome, stream, [7, 8, 11], started=False)
    assert outcome.counts("expected", "missing", "complete") == (None, [[9, 10]], False)


@both_formats
def test_a_series_number_that_repeats(one, format, series_numbers):
    number = next(series_numbers)
    first, cut_off, last = (masked_stream(format, number, seed=seed) for seed in range(3))
    one.send([*first.messages(), cut_off.start(), *images(cut_off, 0, 1), *last.messages()])
    outcomes = sorted((one.next_outcome() for _ in range(3)), key=lambda outcome: outcome.start["seq"])
    for outcome, stream, count in zip(outcomes, (first, cut_off, last), (6, 2, 6), strict=True):
        assert_processed(outcome, stream, range(count))
    assert [outcome.ledger["reason"] for outcome in outcomes] == ["end", "superseded", "end"]
    assert len({outcome.ledger["series_uid"] for outcome in outcomes}) == 3


def test_a_pause_longer_than_every_timer(one, series_numbers):
    stream = masked_stream("dectris-v2", next(series_numbers))
    send_and_wait(one, one.sender, stream.start(), *images(stream, 0, 1, 2))
    let_the_daemon_run(one, 1.3 * END_WAIT)
    outcome = one.run([*images(stream, 3, 4, 5), stream.end()])
    assert_processed(outcome, stream, range(6))


@both_formats
@pytest.mark.parametrize("order", ["ise", "sei", "eis", "ies", "esi"])
def test_start_images_and_end_in_any_order(three, format, order, series_numbers):
    daemon, a, b, c = three
    stream = masked_stream(format, next(series_numbers))
    steps = {
        "s": lambda: a(stream.start(), *images(stream, 2, 5)),
        "i": lambda: b(*images(stream, 0, 3)),
        "e": lambda: c(*images(stream, 1, 4), stream.end()),
    }
    for step in order:
        steps[step]()
    outcome = daemon.next_outcome()
    assert_processed(outcome, stream, range(6))
    assert outcome.counts("reason", "complete") == ("end", True)


@both_formats
@pytest.mark.parametrize("same_number", [False, True])
def test_the_next_series_overtakes_the_last_frames_and_the_end(three, format, same_number, series_numbers):
    daemon, a, b, c = three
    old = masked_stream(format, next(series_numbers), 3, seed=1)
    new = masked_stream(format, old.series if same_number else next(series_numbers), 3, seed=2)
    opened = daemon.status()["counters"]["series"] + 1
    a(old.start(), old.image(2))
    daemon.wait_for_counter("series", opened)
    b(old.image(0), new.image(0))
    a(new.start(), new.image(2))
    c(old.image(1))
    c(old.end(), new.image(1), new.end())
    outcomes = sorted((daemon.next_outcome() for _ in range(2)), key=lambda outcome: outcome.start["seq"])
    for outcome, stream in zip(outcomes, (old, new), strict=True):
        assert_processed(outcome, stream, range(3))
        assert outcome.counts("reason", "duplicate", "complete") == ("end", 0, True)


@both_formats
def test_the_same_start_on_every_connection(three, format, series_numbers):
    daemon, *sends = three
    stream = masked_stream(format, next(series_numbers), 3)
    start, opened = stream.start(), daemon.status()["counters"]["series"]
    for number, send in enumerate(sends):
        send(start, stream.image(number), stream.end())
    assert_processed(daemon.next_outcome(), stream, range(3))
    assert daemon.status()["counters"]["series"] == opened + 1


def test_many_short_series_over_three_connections_to_one_socket(start_daemon):
    daemon = start_daemon(input={"connections": 3, **PATIENT})
    for format, first in (("dectris-v1", 0), ("dectris-v2", 1000)):
        streams = {
            number: masked_stream(format, number, 1 + number % 7) for number in range(first, first + 120)
        }
        daemon.send([message for stream in streams.values() for message in stream.messages()])
        while streams:
            outcome = daemon.next_outcome()
            stream = streams.pop(outcome.ledger["series"])
            assert_processed(outcome, stream, range(stream.count))
            assert outcome.ledger["complete"]
    assert all(entry["messages"] > 100 for entry in daemon.status()["connections"])


def test_timers_stand_still_while_the_input_is_held_back(start_daemon):
    """An absent writer holds one connection back. Afterwards `start_wait` runs out for want of a start."""
    writers = [free_address(), free_address()]
    daemon = start_daemon(
        input={"endpoints": [free_address(), free_address()], "start_wait": 2, "end_wait": 2},
        ring={"slots": 4, "slot_size": "64 KiB"},
        output={"forward": writers},
    )
    held, free = bound_senders(daemon)
    daemon.connect(zmq.PULL, writers[1])
    frames = random_frames((50, 100), "uint16", 3)
    ending = make_stream("dectris-v2", frames, "none", series=1, count=40)
    overtaken, headless = masked_stream("dectris-v2", 2), masked_stream("dectris-v2", 3)
    for message in [ending.start(), *images(ending, *range(40)), overtaken.start()]:
        held.send_multipart(message)
    daemon.status(lambda status: status["ring"]["holding_back"])
    for message in [ending.end(), *images(overtaken, *range(6)), overtaken.end()]:
        free.send_multipart(message)
    let_the_daemon_run(daemon, 2.5)
    assert daemon.status()["counters"]["received"] < 40

    daemon.connect(zmq.PULL, writers[0])
    outcomes = {(outcome := daemon.next_outcome()).ledger["series"]: outcome for _ in range(2)}
    assert_came_through(outcomes[1], frames, count=40)
    assert_processed(outcomes[2], overtaken, range(6))

    free.send_multipart(headless.image(4))
    daemon.wait_for_counter("processed", 47)
    assert daemon.stop() == 0
    outcome = daemon.next_outcome()
    assert_processed(outcome, headless, [4], started=False)
    assert outcome.ledger["reason"] == "shutdown"
