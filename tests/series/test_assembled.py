"""Ports joined into frames, in a tracker whose clock the test owns."""

import numpy as np
import pytest

from ingestd.calibration.placing import PortHeader
from ingestd.config.detector import Detector
from ingestd.formats import sls
from ingestd.formats.events import BadFrame, Codec, End, Frames, Kind, SeriesKey, make_layout
from ingestd.series.assembled import new_tracker
from ingestd.series.decisions import Closed, ConnectionState, Joined, Released, Table
from ingestd.series.series import Counters
from ingestd.series.tracker import Rules

PORTS = A, B, C = "30001", "30002", "30003"
LAYOUT = make_layout([4, 8], np.dtype("u2"), Codec.RAW)
WAIT = 0.5


class Bench:
    def __init__(self, **settings):
        self.counters, self.key = Counters(), SeriesKey(sls.FAMILY, 1)
        self.tracker = new_tracker(Rules(2, 1, 5), self.counters, Detector(**{"modules": "auto"} | settings))
        self.tables, self.joined, self.closed = {}, {}, []
        for number, port in enumerate(PORTS):
            self.tracker.update(number, ConnectionState(port=port))

    def send(self, ports, numbers, layout=LAYOUT, row=None, **marks):
        for port in ports:
            header = PortHeader((PORTS.index(port) if row is None else row, 0))
            kind = Kind(self.key, port, layout, metadata={"detshape": [1, 3]}, port=header, **marks)
            self.tables[token := max(self.tables, default=0) + 1] = port
            self.put(port, Table(token, Frames.of_columns(kind, numbers, 0, numbers, 64)))

    def put(self, port, event):
        self.tracker.put(PORTS.index(port), [event])
        self.wait(0)

    def wait(self, seconds):
        for decision in self.tracker.advance(seconds):
            if isinstance(decision, Joined):
                self.assembly = decision.frames.layout.assembly
                for row in decision.frames.rows:
                    # A table that has been released would be a KeyError.
                    parts = {self.tables[token]: offset for token, offset in row["places"] if token >= 0}
                    assert set(parts.values()) == {row["number"]}, "parts of different frames"
                    assert row["number"] not in self.joined
                    self.joined[int(row["number"])] = tuple(parts)
            elif isinstance(decision, Released):
                del self.tables[decision.token]
            elif isinstance(decision, Closed):
                self.closed.append(self.tracker.series[decision.series_uid])

    def end(self, ports=PORTS):
        for port in ports:
            self.put(port, End(self.key))
        self.wait(1)
        assert not self.tables, "every slot is given back"
        return self.closed[-1].report(), self.closed[-1].warnings


def test_ports_in_any_order_and_any_tables_give_whole_frames():
    bench, random = Bench(), np.random.default_rng(0)
    sent = dict.fromkeys(PORTS, 0)
    while unfinished := [port for port in PORTS if sent[port] < 200]:
        port = str(random.choice(unfinished))
        bench.send([port], range(sent[port], stop := min(200, sent[port] + random.integers(1, 20))))
        sent[port] = stop
        assert list(bench.joined) == list(range(min(sent.values())))
    ledger, warnings = bench.end()
    assert set(bench.joined.values()) == {PORTS}
    assert (ledger["received"], ledger["damaged"], list(ledger["channels"]), warnings) == (200, [], ["0"], [])
    assert bench.counters.received == 200


def test_a_port_that_is_a_little_late_costs_nothing():
    bench = Bench()
    bench.send([A, B], [0, 1])
    bench.wait(0.9 * WAIT)
    assert not bench.joined
    assert bench.tracker.has_timers
    bench.send([C], [0, 1])
    assert bench.joined == {0: PORTS, 1: PORTS}
    assert bench.end()[1] == []


def test_a_lost_part_shows_by_the_next_one_without_waiting():
    bench = Bench()
    bench.send([A, C], [0, 1, 2])
    bench.send([B], [0, 2])
    assert bench.joined == {0: PORTS, 1: (A, C), 2: PORTS}
    ledger, [warning] = bench.end()
    assert (ledger["damaged"], ledger["missing"], ledger["complete"]) == ([[1, 1]], [], False)
    assert f"Port {B}" in warning


def test_a_dead_port_is_waited_for_once_and_may_come_back():
    bench = Bench()
    bench.send(PORTS, [0])
    bench.send([A, B], [1, 2])
    bench.wait(WAIT)
    bench.send([A, B], [3, 4])
    assert bench.joined == {0: PORTS} | dict.fromkeys([1, 2, 3, 4], (A, B))
    assert not bench.tables
    # It is the last to arrive, so its first part is too late.
    bench.send(PORTS, [5])
    bench.send(PORTS, [6])
    assert (bench.joined[5], bench.joined[6], bench.counters.late) == ((A, B), PORTS, 1)
    assert bench.end()[0]["damaged"] == [[1, 5]]


def test_a_port_that_stays_far_behind_delays_nothing_and_holds_no_slot():
    bench = Bench()
    for number in range(40):
        bench.send([A, B], [number])
        if number >= 10:
            bench.send([C], [number - 10])
            assert number in bench.joined
            assert not bench.tables
        bench.wait(WAIT / 4)
    assert (bench.end()[0]["damaged"], bench.counters.late) == ([[0, 39]], 30)


def test_a_port_that_never_sends_keeps_its_place():
    bench = Bench()
    bench.send([A, C], [0, 1])
    ledger, [warning] = bench.end([A, C])
    assert (ledger["received"], ledger["damaged"]) == (2, [[0, 1]])
    assert f"Port {B}" in warning
    assert [port.origin for port in bench.assembly.ports] == [(0, 0), (40, 0), (80, 0)]


def test_a_frame_that_no_port_sent_is_missing_and_a_repeat_is_a_duplicate():
    bench = Bench()
    bench.send(PORTS, [0, 2])
    bench.send([B], [2])
    ledger, _ = bench.end()
    assert (ledger["missing"], ledger["duplicate"], ledger["received"], ledger["damaged"]) == (
        [[1, 1]],
        1,
        3,
        [],
    )


def test_a_damaged_number_costs_no_other_frame():
    bench = Bench()
    bench.send([A], [0, 10**9, 2])
    bench.send([B, C], [0, 1, 2])
    bench.wait(WAIT)
    bench.wait(WAIT)
    bench.send(PORTS, [3])
    bench.send(PORTS, [4])
    assert [bench.joined[number] for number in (0, 1, 2, 4)] == [PORTS, (B, C), PORTS, PORTS]


@pytest.mark.parametrize("fault", ["shape", "gain", "corrupt", "packets"])
def test_an_unusable_part_damages_its_frame(fault):
    bench = Bench()
    if fault == "corrupt":
        bench.put(A, BadFrame(bench.key, A, 0, "too short"))
    else:
        marks = {"shape": {"layout": LAYOUT._replace(shape=(8, 4))}, "gain": {"high_gain": True}}
        bench.send([A], [0], **marks.get(fault, {"damaged": True}))
    bench.send([B, C], [0])
    ledger, [warning] = bench.end()
    assert bench.joined == {0: PORTS if fault == "packets" else (B, C)}
    assert (ledger["damaged"], ledger["corrupt"]) == ([[0, 0]], 0)
    assert A in warning


def test_a_frame_without_a_sound_part_is_corrupt():
    bench = Bench()
    for port in PORTS:
        bench.put(port, BadFrame(bench.key, port, 0, "too short"))
    ledger, _ = bench.end()
    assert (ledger["received"], ledger["corrupt"], bench.joined) == (1, 1, {})


def test_series_with_one_number_stay_apart_though_a_port_is_a_series_behind():
    bench = Bench()
    bench.send([A, B], [0, 1])
    for port in (A, B):
        bench.put(port, End(bench.key))
    bench.send([A, B], [0])
    bench.send([C], [0, 1])
    assert bench.joined == {0: PORTS, 1: PORTS}
    bench.joined.clear()
    bench.put(C, End(bench.key))
    bench.send([C], [0])
    bench.end()
    assert bench.joined == {0: PORTS}
    assert [series.report()["received"] for series in bench.closed] == [2, 1]


def test_a_series_stays_open_for_a_port_that_is_late_by_less_than_wait():
    bench = Bench(wait=3)
    bench.send([A, B], [0, 1])
    for port in (A, B):
        bench.put(port, End(bench.key))
    bench.wait(2)
    bench.send([C], [0, 1])
    assert bench.joined == {0: PORTS, 1: PORTS}
    assert (bench.end([C])[1], len(bench.closed)) == ([], 1)


@pytest.mark.parametrize("others", [(A, B), (B,)])
def test_parts_of_different_exposures_damage_their_frame(others):
    bench = Bench()
    bench.send([C], [0, 1], counter_offset=102)
    bench.send(others, [0, 1], counter_offset=101)
    ledger, warnings = bench.end()
    assert (bench.joined[1], ledger["damaged"]) == ((*others, C), [[0, 1]])
    assert sum(f"Port {C} gave frame 0 another frameNumber" in warning for warning in warnings) == 1


def test_a_port_that_has_missed_a_series_is_with_the_others_in_the_next():
    bench = Bench()
    bench.send([A, B], [0], counter_offset=1)
    for port in (A, B):
        bench.put(port, End(bench.key))
    bench.send(PORTS, [1], counter_offset=2)
    bench.end()
    assert bench.joined == {0: (A, B), 1: PORTS}
    assert [series.report()["damaged"] for series in bench.closed] == [[[0, 0]], []]


@pytest.mark.parametrize(
    ("settings", "row", "cause"),
    [
        ({}, 0, f"headers of port {B}, {C}"),
        ({"modules": [{"origin": [0, 0]}, {"origin": [3, 7]}, {"origin": [20, 0]}]}, None, "overlap"),
        ({"modules": [{"origin": [0, 0]}]}, None, "1 entries for 3 ports"),
    ],
)
def test_places_that_cannot_be_are_said_and_cost_no_frame(settings, row, cause):
    bench = Bench(**settings)
    bench.send(PORTS, [0], row=row)
    [warning] = bench.end()[1]
    assert cause in warning
    assert (bench.joined, bench.assembly.shape) == ({0: PORTS}, (84, 8))
