"""`complete` takes every port, channel and endpoint into account."""

from random import Random

import numpy as np
import pytest

from ingestd.formats import array, sls
from ingestd.formats.events import Codec, SeriesKey, Start, make_layout
from tests.series.bench import END_WAIT, IDLE_TIMEOUT, START_WAIT, A, B, Bench, deal, deliver, drain, v1, v2

SLS = SeriesKey(sls.FAMILY, 0)


def missing_by_channel(ledger):
    return {name: own["missing"] for name, own in ledger["channels"].items()}


@pytest.mark.parametrize(
    ("sent", "missing"), [([], [[0, 5]]), ([0, 1], [[2, 5]]), ([3, 4, 5], [[0, 2]]), (range(6), [])]
)
def test_one_ports_frames_prove_the_others(sent, missing):
    bench = Bench(2, "ab")
    bench.frames(A, SLS, range(6), channels="a")
    for frame in sent:
        bench.frames(B, SLS, [frame], channels="b")
    assert bench.tracker.open[0].progress()["missing_count"] == 6 - len(sent)
    bench.end(A, SLS)
    bench.wait(END_WAIT)
    [ledger] = bench.closed
    assert missing_by_channel(ledger) == {"a": [], "b": missing}
    assert (ledger["complete"], ledger["missing_count"]) == (not missing, 6 - len(sent))
    assert ["No frame came for channel b" in text for text in ledger["warnings"]] == [True] * (not sent)


@pytest.mark.parametrize(
    ("announced", "sent", "missing"),
    [
        ("ab", "a", {"a": [], "b": [[0, 1]]}),
        ("ab", "", {"a": [[0, 1]], "b": [[0, 1]]}),
        ("ab", "ab", {"a": [], "b": []}),
        ("1", "a", {"a": []}),
        ("12", "ab", {"a": [], "b": []}),
    ],
)
def test_every_announced_channel_counts_by_whatever_name(announced, sent, missing):
    bench = Bench(1)
    bench.put(A, Start(v2(1), 2, {"label": 0}, tuple(announced)))
    bench.frames(A, v2(1), [0, 1], channels=sent)
    bench.end(A, v2(1))
    bench.wait(END_WAIT)
    [ledger] = bench.closed
    assert missing_by_channel(ledger) == missing
    assert (ledger["expected"], ledger["complete"]) == (2 * len(missing), not any(missing.values()))


def test_a_series_waits_for_a_channel_that_comes_after_its_end():
    bench = Bench(2)
    bench.put(A, Start(v2(1), 1, {"label": 0}, ("a", "b")))
    bench.frames(A, v2(1), [0], channels="a")
    bench.end(A, v2(1))
    bench.frames(B, v2(1), [0], channels="b")
    assert bench.ledgers("processed", "complete") == [(2, True)]


@pytest.mark.parametrize(
    ("shape", "said"), [([1, 4], "has 4 ports"), ([1, 1], "two daemons"), ([1, 2], None)]
)
def test_the_ports_that_an_sls_header_announces(shape, said):
    bench = Bench(2, "ab")
    for on, port in ((A, "a"), (B, "b")):
        bench.frames(on, SLS, [0], channels=port, metadata={"detshape": shape})
        bench.end(on, SLS)
    [(warnings,)] = bench.ledgers("warnings")
    assert [said in text for text in warnings] == [True] * bool(said)


def test_damage_is_told_once_while_the_series_runs():
    bench = Bench(2, "ab")
    for on, port in ((A, "a"), (B, "b")):
        bench.frames(on, SLS, [0, 1], channels=port, damaged=True)
    progress = bench.tracker.open[0].progress()
    assert progress["damaged_count"] == 4
    assert ["as incomplete" in text for text in progress["warnings"]] == [True]


@pytest.mark.parametrize(("announced", "is_said"), [(0, True), (3, True), (4, False)])
def test_frames_beyond_the_announced_number(announced, is_said):
    bench = Bench(1)
    bench.start(A, v2(1), announced)
    bench.frames(A, v2(1), [0, 1, 3])
    bench.end(A, v2(1))
    bench.wait(END_WAIT)
    [(warnings,)] = bench.ledgers("warnings")
    assert ["but frame 3 came" in text for text in warnings] == [True] * is_said


def test_a_damaged_duplicate_does_not_count():
    bench = Bench(1, "a")
    bench.frames(A, SLS, [0, 1], channels="a")
    bench.frames(A, SLS, [1, 2, 3], channels="a", damaged=True)
    bench.end(A, SLS)
    assert bench.ledgers("processed", "damaged", "damaged_count", "complete") == [(4, [[2, 3]], 2, False)]
    assert bench.counters.damaged == 2


@pytest.mark.parametrize(
    ("sent", "missing"),
    [([0, 10, 20, 30], []), ([3, 13, 23, 33], []), ([9, 19, 29], []), ([10, 30], [[0, 0], [20, 20]])],
)
def test_every_nth_frame(sent, missing):
    bench = Bench(1, every=10)
    bench.start(A, v2(1), 35)
    bench.frames(A, v2(1), sent)
    bench.end(A, v2(1))
    assert len(bench.closed) == (not missing), "with all that is due, it does not wait"
    bench.wait(END_WAIT)
    assert bench.ledgers("expected", "missing", "complete", "warnings") == [(35, missing, not missing, [])]


def test_a_sender_that_sends_more_than_every_nth_frame():
    bench = Bench(1, every=10)
    bench.frames(A, array.PLAIN, range(25))
    bench.wait(IDLE_TIMEOUT)
    [(processed, [warning])] = bench.ledgers("processed", "warnings")
    assert processed == 25
    assert "input.every is 10" in warning


def says_two_detectors(ledger):
    return any("Run two daemons" in text for text in ledger["warnings"])


@pytest.mark.parametrize(
    ("keys", "labels"),
    [
        ((v2(1), v2(7)), (0, 1)),
        ((v2(1, "x"), v2(1, "y")), (0, 1)),
        ((v1(1), v2(1)), (0, 1)),
        ((v1(1), v1(1)), (0, 1)),
        ((v1(1), v1(1)), (0, 0)),
        ((array.PLAIN, array.PLAIN), (0, 0)),
    ],
    ids=["numbers", "ids", "formats", "metadata", "identical", "no start"],
)
def test_two_detectors_at_once(keys, labels):
    bench = Bench(2, "ab")
    senders = list(zip((A, B), keys, labels, strict=True))
    for on, key, label in senders:
        if key.family.has_start:
            bench.start(on, key, 3, label)
    for frame in range(3):
        for on, key, label in senders:
            bench.frames(on, key, [frame], label)
    bench.wait(START_WAIT / 4)
    bench.close_all()
    assert bench.closed
    assert all(says_two_detectors(ledger) and not ledger["complete"] for ledger in bench.closed)


def test_two_detectors_whose_frames_have_no_numbers_differ_in_shape():
    bench = Bench(2, "ab")
    bench.frames(A, array.PLAIN, [-1])
    bench.frames(B, array.PLAIN, [-1], layout=make_layout([1, 4], np.dtype("u1"), Codec.RAW))
    bench.wait(IDLE_TIMEOUT)
    [ledger] = bench.closed
    assert says_two_detectors(ledger) and not ledger["complete"]


def test_two_detectors_in_turn_have_true_ledgers_and_are_told():
    bench = Bench(2, "ab")
    for number, on in enumerate((A, A, B)):
        bench.start(on, v2(number), 1)
        bench.frames(on, v2(number), [0])
        bench.end(on, v2(number))
    assert [(says_two_detectors(one), one["complete"]) for one in bench.closed] == [
        (False, True),
        (False, True),
        (True, True),
    ]


@pytest.mark.parametrize("count", [2, 3, 6])
@pytest.mark.parametrize("key_of", [v1, v2])
def test_one_detector_that_deals_its_messages_out_is_not_taken_for_two(key_of, count):
    random, bench = Random(count), Bench(count, "abcdef"[:count])
    queues = deal(bench, [(key_of(label), random.randrange(5)) for label in range(400)], random)
    for on in range(count):
        deliver(queues, on)
    drain(bench)
    assert bench.ledgers("complete", "warnings") == [(True, [])] * 400


def test_one_detector_with_a_start_and_an_end_on_every_endpoint_is_not_taken_for_two():
    bench = Bench(2, "ab")
    # Each series has one frame, so one endpoint can carry all of it before the other is read.
    for number in range(6):
        for on in (number % 2, 1 - number % 2):
            bench.start(on, v2(number), 1)
        bench.frames(number % 2, v2(number), [0])
        for on in (A, B):
            bench.end(on, v2(number))
    assert bench.ledgers("complete", "warnings") == [(True, [])] * 6


def test_a_stop_during_a_stream_without_an_end_message_is_a_warning():
    bench = Bench(1)
    bench.frames(A, array.PLAIN, range(5))
    bench.close_all()
    [([warning],)] = bench.ledgers("warnings")
    assert "The daemon stopped" in warning
