"""Which series a message belongs to, and when a series closes."""

from collections import deque
from random import Random

import pytest

from ingestd.formats import array, dectris_v2, sls
from ingestd.formats.events import BadFrame, SeriesKey
from ingestd.util.limits import MAX_CLOSING_SERIES, MAX_OPEN_SERIES
from tests.series.bench import END_WAIT, START_WAIT, A, B, Bench, C, deal, deliver, drain, v1, v2


@pytest.mark.parametrize("key_of", [v1, v2, lambda label: v2(1, f"id {label}")])
@pytest.mark.parametrize("longest_lead", [3, 40, 1000])
@pytest.mark.parametrize("seed", range(2))
def test_short_series_however_far_one_connection_leads(key_of, longest_lead, seed):
    random, bench = Random(seed), Bench(3)
    counts = [random.randrange(7) for _ in range(300)]
    queues = deal(bench, [(key_of(label), count) for label, count in enumerate(counts)], random)
    while any(queues):
        on = random.randrange(3)
        for _ in range(min(len(queues[on]), random.randint(1, longest_lead))):
            send, *arguments = queues[on].popleft()
            send(on, *arguments)
    for _ in counts:
        bench.wait(0)
    assert sorted(bench.ledgers("processed", "complete", "reason")) == [
        (n, True, "end") for n in sorted(counts)
    ]
    assert (bench.tokens, bench.counters.late) == (set(), 0)


@pytest.mark.parametrize("seed", range(20))
def test_series_with_one_number_back_to_back(seed):
    """Each connection carries frames of every series, and none leads by a whole series."""
    random, bench = Random(seed), Bench(3)
    queues = deal(bench, [(v1(1), 30)] * 10, random)
    while any(queues):
        for on in random.sample(range(3), 3):
            while queues[on] and len(queues[on]) + 4 > max(map(len, queues)) and random.random() < 0.7:
                send, *arguments = queues[on].popleft()
                send(on, *arguments)
    assert bench.ledgers("frames", "complete") == [(list(range(30)), True)] * 10


@pytest.mark.parametrize("connection_count", [1, 3])
@pytest.mark.parametrize("seed", range(15))
def test_every_frame_is_counted_once_whatever_comes(connection_count, seed):
    random, bench, sent = Random(seed), Bench(connection_count), 0
    keys = [v1(1), v1(2), v1(None), v2(1), v2(2), array.STINS, array.PLAIN, SeriesKey(sls.FAMILY, 1)]
    keys = random.sample(keys, 3) + [v1(number) for number in range(3, 200) if seed % 5 == 0]
    for _ in range(600):
        on, key, choice = random.randrange(connection_count), random.choice(keys), random.random()
        if choice < 0.2 and key.family.has_start:
            bench.start(on, key, random.choice([None, 0, 3, 8]))
        elif choice < 0.3 and key.family.has_end:
            bench.end(on, key)
        elif choice < 0.35:
            bench.put(on, BadFrame(key, "0", random.choice([None, 2]), ""))
            sent += 1
        elif choice < 0.4:
            bench.wait(random.choice([0.1, 1, 2]) * (seed % 5))
        elif choice < 0.42:
            bench.reconnect(on)
        else:
            bench.frames(on, key, numbers := random.choices(range(-1, 9), k=random.randint(1, 4)))
            sent += len(numbers)
    bench.close_all()
    assert (bench.tokens, bench.tracker.open, len(bench.closed)) == (set(), [], bench.counters.series)
    assert sum(ledger["received"] for ledger in bench.closed) + bench.counters.late == sent
    for received, *handled in bench.ledgers("received", "processed", "corrupt", "duplicate"):
        assert received == sum(handled)


def test_hours_between_triggers():
    bench = Bench(3)
    bench.start(A, v1(1), 2)
    for on in (B, C):
        bench.wait(10 * 3600)
        bench.frames(on, v1(1), [on - 1])
    bench.wait(10 * 3600)
    bench.end(A, v1(1))
    assert bench.ledgers("complete") == [(True,)]


def test_each_timer_runs_out_when_it_should():
    bench = Bench(3)
    bench.frames(A, v1(1), [4])
    bench.end(B, v1(1))
    bench.frames(C, array.PLAIN, [0])
    seen = []
    for _ in range(10):
        bench.wait(0.5)
        seen.append((bench.counters.series, len(bench.closed)))
    assert seen == [(1, 0)] * 3 + [(2, 0)] * 2 + [(2, 1)] * 4 + [(2, 2)]
    assert bench.ledgers("reason", "started") == [("end", False), ("timeout", True)]


def test_the_next_start_overtakes_the_end():
    bench = Bench(3)
    bench.start(A, v2(1), 1)
    bench.frames(B, v2(1), [0])
    bench.start(A, v2(2), 1)
    bench.end(C, v2(1))
    assert bench.ledgers("series", "reason", "complete") == [(1, "end", True)]


def test_an_end_overtakes_its_start_while_a_namesake_is_open():
    bench = Bench(3)
    bench.start(A, v1(1), 5)
    bench.end(B, v1(1))
    bench.end(C, v1(1))
    bench.start(A, v1(1), 1, label=1)
    bench.frames(B, v1(1), [0], label=1)
    assert bench.ledgers("frames", "complete") == [([0], True)]


def test_frames_before_a_start_on_its_own_connection_are_not_its_own():
    bench = Bench(3)
    bench.frames(A, v1(1), [7], label=0)
    bench.frames(B, v1(1), [8], label=0)
    bench.start(A, v1(1), 2, label=1)
    bench.frames(B, v1(1), [0, 1], label=1)
    bench.wait(START_WAIT)
    bench.close_all()
    assert bench.ledgers("frames", "started") == [([7, 8], False), ([0, 1], True)]


def test_after_a_reboot_frames_overtake_a_start_with_the_open_series_number():
    bench = Bench(3)
    bench.start(A, v1(1), 10)
    bench.frames(B, v1(1), [0])
    bench.wait(60)
    for on in (A, B, C):
        bench.reconnect(on)
    bench.frames(C, v1(1), [1], label=1)
    bench.start(A, v1(1), 10, label=1)
    bench.close_all()
    assert bench.ledgers("frames", "reason") == [([0], "superseded"), ([1], "shutdown")]


def test_disorder_costs_a_series_one_wait_only():
    bench = Bench(3)
    bench.start(A, v1(1), 9)
    bench.frames(B, v1(1), [1, 0])
    assert bench.counters.received == 1
    bench.wait(START_WAIT)
    bench.frames(B, v1(1), [3, 2, 2])
    assert (bench.counters.processed, bench.counters.duplicate) == (4, 1)


def test_channels_of_one_image_do_not_look_like_a_new_series():
    bench, key = Bench(3), SeriesKey(dectris_v2.FAMILY, 1)
    bench.start(A, key, 2)
    bench.end(C, key)
    bench.frames(B, key, [0, 1], channels="ab")
    assert bench.ledgers("processed", "complete") == [(4, True)]


def test_a_capture_played_twice_overtakes_its_second_start():
    bench = Bench(3)
    for _ in range(2):
        bench.frames(B, v2(1), [0])
        bench.start(A, v2(1), 1)
        bench.end(C, v2(1))
    assert bench.ledgers("complete") == [(True,)] * 2


@pytest.mark.parametrize("key", [v1(1), v2(1)])
def test_start_and_end_on_every_connection(key):
    bench = Bench(3)
    for on in (A, B, C):
        bench.start(on, key, 3, socket=on if key.unique_id else None)
        bench.frames(on, key, [on])
        bench.end(on, key)
    bench.close_all()
    assert bench.ledgers("frames", "complete") == [([0, 1, 2], True)]


def test_an_overdue_start_gives_the_count_but_not_the_mask():
    bench = Bench(3)
    bench.frames(B, v2(1), [0])
    bench.wait(START_WAIT)
    bench.start(A, v2(1), 3)
    bench.close_all()
    assert bench.ledgers("started", "expected", "missing") == [(False, 3, [[1, 2]])]


def test_one_sls_port_begins_again_before_the_other_has_ended():
    bench, key = Bench(2), SeriesKey(sls.FAMILY, 0)
    bench.frames(A, key, [0, 1], channels="a")
    bench.frames(B, key, [0, 1], channels="b")
    bench.end(A, key)
    bench.frames(A, key, [0], channels="a")
    bench.end(B, key)
    assert bench.ledgers("frames", "complete") == [([0, 0, 1, 1], True)]
    bench.frames(B, key, [0], channels="b")
    bench.wait(3600)
    bench.end(A, key)
    bench.end(B, key)
    assert bench.ledgers("frames", "complete")[1:] == [([0, 0], True)]


def test_garbled_series_numbers_do_not_push_the_real_series_out():
    bench = Bench(1)
    bench.start(A, v1(1), 1)
    for number in range(2, 3 * MAX_OPEN_SERIES):
        bench.wait(0.1)
        bench.frames(A, v1(number), [0])
    bench.frames(A, v1(1), [0])
    bench.end(A, v1(1))
    assert bench.ledgers("series", "complete")[-1] == (1, True)


@pytest.mark.parametrize("key_of", [v1, v2])
@pytest.mark.parametrize("connection_count", [2, 4, 7, 40])
def test_a_step_scan_whose_connections_arrive_one_after_the_other(key_of, connection_count):
    bench = Bench(connection_count)
    queues = deal(bench, [(key_of(label), 1) for label in range(1500)], Random(0))
    for on in range(connection_count):
        bench.update(on, has_more=True)
    for on in Random(1).sample(range(connection_count), connection_count):
        bench.update(on, has_more=False)
        deliver(queues, on)
        # However long the other connections take to be parsed, no timer runs out meanwhile.
        bench.wait(3600 * any(queues))
    drain(bench)
    assert bench.ledgers("processed", "complete") == [(1, True)] * 1500
    assert (bench.tokens, bench.counters.late) == (set(), 0)


def test_a_lossy_step_scan_is_not_slowed_to_the_pace_of_the_timers():
    bench = Bench(4)
    queues = deal(bench, [(v2(label), 2) for label in range(1000)], Random(0))
    for on, queue in enumerate(queues):
        queues[on] = deque(send for send in queue if send[0] != bench.frames or send[2] != [1])
        deliver(queues, on)
    drain(bench)
    assert len(bench.closed) > 1000 - MAX_OPEN_SERIES
    assert bench.ledgers("frames", "missing", "reason") == [([0], [[1, 1]], "end")] * len(bench.closed)
    assert bench.counters.late == 0


def test_an_idle_connection_holds_the_others_back_once_only():
    bench = Bench(2)
    for number in range(300):
        bench.start(A, v2(number), 1)
        bench.end(A, v2(number))
    assert not bench.closed
    bench.wait(END_WAIT)
    assert len(bench.closed) >= 300 - MAX_OPEN_SERIES


def test_nothing_is_placed_and_no_timer_runs_while_too_many_closed_series_are_unfinished():
    bench = Bench(1)
    bench.is_finishing_series = False
    bench.start(A, v1(0), 1)
    bench.end(A, v1(0))
    for number in range(1, 400):
        bench.start(A, v1(number), 0)
        bench.end(A, v1(number))
    bench.frames(A, v1(0), [0])
    bench.wait(3600)
    assert len(bench.closed) == MAX_CLOSING_SERIES
    bench.is_finishing_series = True
    for series in [one for one in bench.tracker.series.values() if one.is_closed]:
        bench.tracker.forget(series)
    bench.wait(3600)
    assert bench.ledgers("complete") == [(True,)] * 400


def test_a_sender_that_has_left_a_bound_socket_is_not_waited_for():
    bench, key = Bench(3), SeriesKey(sls.FAMILY, 0)
    bench.update(C, senders=0)
    bench.frames(A, key, [0], channels="a")
    bench.frames(B, key, [0], channels="b")
    bench.end(A, key)
    bench.update(A, senders=0)
    bench.wait(0)
    assert not bench.closed
    bench.end(B, key)
    assert bench.ledgers("processed", "complete") == [(2, True)]


def test_sls_ports_stay_paired_in_a_step_scan_that_never_changes_its_number():
    bench, key = Bench(2), SeriesKey(sls.FAMILY, 0)
    for on, channel in ((A, "a"), (B, "b")):
        for step in range(300):
            bench.frames(on, key, [step], channels=channel)
            bench.end(on, key)
    drain(bench)
    assert bench.ledgers("frames") == [([step, step],) for step in range(300)]


@pytest.mark.parametrize("seed", range(4))
def test_a_lossy_backlog_whose_numbers_begin_again_lists_only_what_was_lost(seed):
    random, bench = Random(seed), Bench(4)
    queues = deal(bench, [(v2(label % 150, f"id {label}"), 3) for label in range(600)], random)
    sent = 0
    for on, queue in enumerate(queues):
        queues[on] = deque(send for send in queue if send[0] != bench.frames or random.random() > 0.3)
        sent += sum(send[0] == bench.frames for send in queues[on])
        deliver(queues, on)
    drain(bench)
    bench.close_all()
    assert bench.ledgers("started") == [(True,)] * 600
    assert (bench.counters.processed, bench.counters.late) == (sent, 0)


def test_frames_under_a_repeating_number_wait_in_their_queue_and_the_series_say_what_may_be_wrong():
    bench = Bench(3)
    bench.is_finishing_series = False
    for _ in range(200):
        bench.frames(B, v1(1), [0])
        bench.end(C, v1(1))
    queued = [bench.tracker.queued(on) for on in (B, C)]
    assert min(queued) > 200 - MAX_OPEN_SERIES, "or each start would go through them all"
    for _ in range(200):
        bench.start(A, v1(1), 1)
    drain(bench)
    assert bench.ledgers("frames", "complete") == [([0], True)] * 200
    warnings = [series.warnings for series in bench.tracker.series.values()]
    assert all("may hold a neighbour's frames" in one for [one] in warnings[1:])


def test_senders_that_share_a_socket_share_the_whole_limit():
    bench = Bench(1)
    bench.update(A, senders=4)
    for number in range(40):
        bench.start(A, v2(number), 1)
    for number in range(40):
        bench.frames(A, v2(number), [0])
        bench.end(A, v2(number))
    assert bench.ledgers("complete") == [(True,)] * 40
