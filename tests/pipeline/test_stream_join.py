"""Which series a side stream's values go to, with the order of events chosen exactly."""

import json

import numpy as np
import pytest

import ingestd
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.given import GivenDict
from ingestd.config.load import load_base_config, load_changes
from ingestd.errors import ConfigError
from ingestd.formats.events import Codec, End, Family, Frames, Kind, SeriesKey, Start, make_layout
from ingestd.pipeline import held_reports
from ingestd.pipeline.accounts import Accounts
from ingestd.pipeline.outcomes import Finished, Label, Origin, Processed, Rows, Source
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.reports import BatchReport, EndReport
from ingestd.pipeline.streams.messages import parse_messages
from ingestd.results.encoding import Array
from ingestd.series.decisions import ConnectionState, Table
from ingestd.series.tracker import Rules

MOTORS = {"endpoint": "tcp://127.0.0.1:2", "fields": ["x"]}
INPUT = {"endpoints": "tcp://127.0.0.1:1", "streams": {"motors": MOTORS}}
LAYOUT = make_layout((1, 1), np.dtype("u1"), Codec.RAW)
NAN = [None] * 3


class Bench:
    """Series of three frames. The value of frame n in the run `base` is base + n."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(held_reports, "time", self)
        self.accounts = Accounts(
            Rules(1, 1, 1), ProcessingConfig(load_base_config({"input": INPUT}, SETTINGS_BY_TYPE))
        )
        self.accounts.tracker.update(0, ConnectionState())
        [self.join] = self.accounts.streams
        self.join.arrivals.connected = True
        self.values, self.warnings, self._count = {}, {}, 0

    def monotonic(self):
        return self.now

    def wait(self, seconds=0):
        self.now += seconds
        self.accounts.advance(seconds)
        for report in self.accounts.take_reports():
            assert report.series.uid not in self.warnings, "the end comes last"
            values = self.values.setdefault(report.series.uid, [])
            if isinstance(report, BatchReport):
                values += [None if np.isnan(x) else x for x in report.batch.results[0].columns[-1].values]
            elif isinstance(report, EndReport):
                self.warnings[report.series.uid] = report.series.warnings

    def send(self, base, frames=(0, 1, 2), **keys):
        message = json.dumps({"frame": frames, "x": [base + frame for frame in frames]} | keys)
        self.join.arrivals.blocks.extend(parse_messages([message.encode()], ["x"])[0])
        self.wait()

    def open(self, number=None):
        self._count += 1
        self._key = SeriesKey(Family("test", flags_invalid_pixels=False), number or self._count)
        self.accounts.tracker.put(0, [Start(self._key, 3, {}, ("0",), {})])
        self.wait()

    def finish(self):
        series, numbers = self.accounts.tracker.open[-1], np.arange(3)
        frames = Frames.of_columns(Kind(self._key, "0", LAYOUT), numbers, 0.0, numbers, np.ones(3), [])
        self.accounts.tracker.put(0, [Table(0, frames), End(self._key)])
        self.wait()
        rows = Rows(Label("stats", "stats", {}), [Array("frame", numbers)], [])
        source, serial = Source("0", (1, 1), "|u1"), self.accounts.config.serial
        self.accounts.record(Processed(series.uid, serial, Origin(3), source, "", numbers, {}, [rows], [], 0))
        self.accounts.record(Finished(series.uid))
        self.wait()

    def play(self, script):
        """`(` opens a series, `)` ends it, and `+2` waits.

        `10` sends a run, `10:01` its frames 0 and 1, and `10@2` the run with `series: 2`.
        """
        for word in script.split():
            run, _, label = word.partition("@")
            base, _, frames = run.partition(":")
            if word[0] == "(":
                self.open(int(label) if label else None)
            elif word == ")":
                self.finish()
            elif word[0] == "+":
                self.wait(float(word))
            else:
                self.send(int(base), [*map(int, frames or "012")], series=int(label) if label else None)
        self.wait(3)


def run(base):
    return [base, base + 1, base + 2]


CASES = {
    "early": ("10 ( ) 20 ( )", [run(10), run(20)]),
    "during": ("( 10 ) ( 20 )", [run(10), run(20)]),
    "late": ("( ) +1 10 ( ) +1 20", [run(10), run(20)]),
    "the rest comes in the next series": ("( 10:0 ) ( 10:12 20 )", [run(10), run(20)]),
    "out of order": ("( 10:201 ) ( ) 20:021", [run(10), run(20)]),
    "repeated": ("( 10 10 ) 10:2 ( 20:001122 )", [run(10), run(20)]),
    "sent again after the end": ("( 10 ) 10 ( ) 20", [run(10), run(20)]),
    "the same scan again": ("10 ( ) 10 ( )", [run(10), run(10)]),
    "the first value wins": ("( 10:01 50:01 10:2 50:1 ) ( 20 )", [run(10), run(20)]),
    "too early": ("10 +11 ( )", [NAN]),
    "too late": ("( ) +3 10 ( 20 )", [NAN, run(20)]),
    "too late, and then gone": ("( ) +3 10 ( )", [NAN, NAN]),
    "too late, in the next series": ("( ) +3 ( 10 20 ) ( 30 )", [NAN, NAN, run(30)]),
    "the rest is too late": ("( 10:0 ) +30 10:12 ( )", [[10, None, None], NAN]),
    "absent from one series": ("( ) ( 20 ) +3 +20 ( 30 )", [NAN, NAN, run(30)]),
    "back in the midst of the next series": ("( 10:0 ) ( 20:2 )", [[10, None, None], NAN]),
    "a series ahead": ("10 20 ( ) 30 ( ) ( ) 40 ( )", [run(10), NAN, NAN, run(40)]),
    "a series ahead, during each": ("( 10 20 ) ( 30 ) ( ) ( 40 )", [run(10), NAN, NAN, run(40)]),
    "labelled, in any order": ("30@3 ( ) ( ) ( ) 20:210@2 10@1", [run(10), run(20), run(30)]),
    "labelled, and absent from one": ("( ) ( 20@2 ) +3 10@1 ( )", [NAN, run(20), NAN]),
    "a label that repeats": ("(@7 10@7 ) (@7 20@7 ) 30@7 (@7 )", [run(10), run(20), run(30)]),
}


@pytest.mark.parametrize(("script", "expected"), CASES.values(), ids=CASES)
def test_values_go_to_their_own_series_or_to_none(monkeypatch, script, expected):
    (bench := Bench(monkeypatch)).play(script)
    assert list(bench.values.values()) == expected
    for uid, values in bench.values.items():
        assert any("NaN" in text for text in bench.warnings[uid]) == (None in values)
        assert None not in values or "@" in script or "`series`" in bench.warnings[uid][-1]


@pytest.mark.parametrize(("limit", "size"), [("HELD_BYTES", 30_000), ("MAX_CLOSING_SERIES", 3)])
def test_beyond_its_bounds_the_oldest_results_go_out_with_nan(monkeypatch, limit, size):
    monkeypatch.setattr(held_reports, limit, size)
    bench = Bench(monkeypatch)
    for _ in range(5):
        bench.open()
        bench.finish()
    assert not bench.accounts.tracker.series
    assert list(bench.values.values()) == [NAN, NAN, [], [], []]
    assert all("Too many results were waiting" in text for [text] in bench.warnings.values())


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"frame_fields": {"x": "a"}}, "'x' is already in input.frame_fields"),
        ({"streams": {"a": MOTORS, "b": MOTORS}}, "'x' is already in input.streams.a"),
        ({"streams": {"a": MOTORS | {"fields": "time"}}}, "already has an array 'time'"),
        ({"streams": {"a": MOTORS | {"fields": "a/b"}}}, "input.streams.a.fields: a name goes"),
        ({"streams": {"a": MOTORS | {"fields": "sum"}}}, "analyses.stats have an array 'sum' too"),
        ({"streams": {"a": MOTORS | {"endpoint": "tcp://*:2"}}}, "name the sender's host"),
        ({"endpoints": MOTORS["endpoint"]}, "already in input.endpoints; give each socket its own"),
        ({}, "output.files.frames: 'x' comes from input.streams"),
    ],
)
def test_mistakes(given, cause):
    output = {"files": {"folder": ".", "frames": "all" if given else "stats.x"}}
    with pytest.raises(ConfigError, match=cause):
        load_base_config({"input": INPUT | given, "output": output}, SETTINGS_BY_TYPE)


def test_new_settings_are_held_to_the_fields_in_force():
    given = {"input": INPUT | {"streams": {"a": MOTORS | {"fields": "image"}}}}
    fields = load_base_config(given, SETTINGS_BY_TYPE).input.field_keys
    with pytest.raises(ConfigError, match="still in force"):
        load_changes(GivenDict({"analyses": {"image": {}}}), SETTINGS_BY_TYPE, fields)


def test_stored_frames_have_nan_and_a_warning():
    data = ingestd.process(np.ones((3, 8, 16), np.uint16), {"input": INPUT})
    np.testing.assert_array_equal(data.result("stats")["x"], [np.nan] * 3)
    [warning] = data.warnings
    assert "x of input.streams.motors" in warning
