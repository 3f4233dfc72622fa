"""A tracker in this process, where the test owns the clock and the order of everything."""

from collections import defaultdict, deque

import numpy as np

from ingestd.formats import dectris_v1, dectris_v2
from ingestd.formats.events import Codec, End, Frames, Kind, SeriesKey, Start, make_layout
from ingestd.series.decisions import Assigned, Closed, ConnectionState, Released, Table
from ingestd.series.series import Counters
from ingestd.series.tracker import Rules, Tracker
from ingestd.util.limits import MAX_OPEN_SERIES

LAYOUT = make_layout([2, 2], np.dtype("u1"), Codec.RAW)
START_WAIT, END_WAIT, IDLE_TIMEOUT = 2, 1, 5
A, B, C = range(3)


def v1(number):
    return SeriesKey(dectris_v1.FAMILY, number)


def v2(number, unique_id=None):
    return SeriesKey(dectris_v2.FAMILY, number, unique_id or f"id {number}")


class Bench:
    """Carries out a tracker's decisions. A start and each frame carry a label that says whose they are."""

    def __init__(self, connection_count, ports=None, every=1):
        self.connections = [ConnectionState(port=port) for port in ports or [None] * connection_count]
        self.counters, self.closed, self.tokens = Counters(), [], set()
        self.is_finishing_series = True
        self._taken = defaultdict(list)
        self.tracker = Tracker(Rules(START_WAIT, END_WAIT, IDLE_TIMEOUT, every), self.counters)
        for number in range(connection_count):
            self.update(number)

    def update(self, on, **changes):
        self.connections[on] = self.connections[on]._replace(**changes)
        self.tracker.update(on, self.connections[on])

    def reconnect(self, on):
        self.update(on, connects=self.connections[on].connects + 1)

    def start(self, on, key, expected, label=0, **metadata):
        self.put(on, Start(key, expected, {"label": label, **metadata}))

    def frames(self, on, key, numbers, label=0, channels=("0",), layout=LAYOUT, **marks):
        tables = [
            Table(
                object(),
                Frames.of_columns(Kind(key, channel, layout, **marks), numbers, 0, [label] * len(numbers), 4),
            )
            for channel in channels
        ]
        self.tokens.update(table.token for table in tables)
        self.put(on, *tables)

    def end(self, on, key):
        self.put(on, End(key))

    def put(self, on, *events):
        self.tracker.put(on, events)
        self.wait(0)

    def wait(self, seconds):
        self._carry_out(self.tracker.advance(seconds))
        assert len(self.tracker.open) <= MAX_OPEN_SERIES

    def close_all(self):
        self._carry_out(self.tracker.close_all())

    def _carry_out(self, decisions):
        for decision in decisions:
            match decision:
                case Assigned(uid, token, channel, rows):
                    series = self.tracker.series[uid]
                    assert token in self.tokens
                    if series.started and series.start:
                        assert set(rows["offset"].tolist()) == {series.start.metadata["label"]}, (
                            "another's mask"
                        )
                    self._taken[uid] += rows["number"].tolist()
                    series.mark_processed(channel, len(rows))
                case Released(token):
                    self.tokens.remove(token)
                case Closed(uid):
                    series = self.tracker.series[uid]
                    self.closed.append(
                        series.report()
                        | {"warnings": series.warnings}
                        | {"series": series.key.number, "frames": sorted(self._taken.pop(uid, []))}
                    )
                    if self.is_finishing_series:
                        self.tracker.forget(series)

    def ledgers(self, *names):
        return [tuple(ledger[name] for name in names) for ledger in self.closed]


def deal(bench, series, random):
    """What a PUSH socket does: each message to the next connection. `series` has (key, count) pairs."""
    queues, turn = [deque() for _ in bench.connections], 0
    for label, (key, count) in enumerate(series):
        sends = [(bench.frames, key, [frame], label) for frame in range(count)]
        for send in [(bench.start, key, count, label), *sends, (bench.end, key)]:
            queues[turn % len(queues)].append(send)
            turn += 1 + (random.random() < 0.05)
    return queues


def deliver(queues, on):
    while queues[on]:
        send, *arguments = queues[on].popleft()
        send(on, *arguments)


def drain(bench):
    while bench.tracker.is_behind:
        bench.wait(0)
