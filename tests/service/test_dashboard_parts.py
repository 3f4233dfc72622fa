"""The banner's rules on a clock of the test's own, and the limits on the dashboard's work."""

import asyncio
import time

import numpy as np
import pytest

from ingestd.formats.events import Family, SeriesKey
from ingestd.live.load import Load
from ingestd.pipeline.previews import Binned
from ingestd.series.ledger import PAGE_FRAMES, ChannelLedger
from ingestd.series.series import Counters, Series
from ingestd.service.dashboard import images
from ingestd.service.dashboard.series_watch import SeriesWatch
from ingestd.service.dashboard.verdict import RECENT_S, Facts, Judge

SOURCE = "tcp://detector:31001"


class Beamline:
    """A real series, its watch and a judge. `run` takes a snapshot and a verdict ten times a second."""

    def __init__(self):
        self.now, self.judge, self.closed = time.monotonic(), Judge(), []
        self.connection = {"endpoint": SOURCE, "connected": True, "unreadable": 0, "oversized": 0}
        self.status = {
            **{"state": "running", "device": "GPU", "files": None, "last_reload": None, "streams": {}},
            **{"counters": {"late": 0, "series": 0}, "ring": {"holding_back": False}, "readers": {}},
            "connections": [self.connection],
        }
        self.facts = {
            "is_healthy": True,
            "load": Load(),
            "unresponsive_s": 0,
            "unsent_bytes": {},
            "addresses": {},
        }
        self.series = None

    def open(self, expected=1000, **metadata):
        self.series = Series(SeriesKey(Family("test"), 7), None, Counters(), 0)
        self.series.expected, self.series.metadata, self.series.heard_at = expected, metadata, self.now
        self.watch = SeriesWatch(self.series)
        self.status["counters"]["series"] += 1

    def send(self, frames, channel="0"):
        ledger = self.series.ledgers.setdefault(channel, ChannelLedger(self.series.expected))
        ledger.admit(np.array(frames))
        self.series.mark_processed(channel, len(frames))
        self.series.heard_at = self.now

    def close(self):
        ledger = self.series.report() | {
            "reason": "end",
            "started": True,
            "complete": self.series.has_all_expected,
        }
        self.closed.insert(0, self.watch.closed(ledger, self.now) | {"began": self.series.heard_at})
        self.series = None

    def run(self, seconds):
        """Returns the titles that the banner has had, in order."""
        titles = []
        for _ in range(round(10 * seconds)):
            self.now += 0.1
            series = [*([self.watch.so_far(self.now)] if self.series else []), *self.closed]
            self.findings = self.judge.findings(Facts(self.now, self.status, series=series, **self.facts))
            titles.append(self.findings[0].title)
        return list(dict.fromkeys(titles))

    def stream(self, pieces, period_s):
        """Each piece has the frames that come together, by channel."""
        titles = []
        for piece in pieces:
            for channel, frames in piece.items():
                self.send(frames, channel)
            titles += self.run(period_s)
        return list(dict.fromkeys(titles))


@pytest.fixture
def beamline():
    beamline = Beamline()
    beamline.open()
    return beamline


def test_frames_that_others_overtake_are_not_missing(beamline):
    pieces = [{"0": [2 * n + 1, *([2 * n - 6] if n >= 3 else [])]} for n in range(50)]
    assert beamline.stream(pieces, 0.1) == ["Keeping up"]


@pytest.mark.parametrize(
    ("piece", "title", "detail"),
    [
        (lambda n: {"0": [20 + 2 * n]}, "Frames missing", f"missing frames from {SOURCE}"),
        (lambda n: {}, "Sender stalled", f"20 of 1,000 frames: nothing from {SOURCE}"),
    ],
)
def test_a_fault_is_named_in_time_for_the_page_to_show_it_within_two_seconds(beamline, piece, title, detail):
    assert beamline.stream([{"0": [n]} for n in range(20)], 0.1) == ["Keeping up"]
    assert beamline.stream(map(piece, range(14)), 0.1) == ["Keeping up", title]
    assert detail in beamline.findings[0].detail


def test_a_module_that_falls_silent_is_named_until_it_catches_up(beamline):
    assert beamline.stream([{"a": [n], "b": [n]} for n in range(10)], 0.1) == ["Keeping up"]
    assert beamline.stream([{"a": [n]} for n in range(10, 20)], 0.1) == ["Keeping up", "Module silent"]
    assert "channel b, which is 10 frames behind" in beamline.findings[0].detail
    assert beamline.stream([{"b": list(range(10, 20))}], 0.1) == ["Keeping up"]


@pytest.mark.parametrize(("period_s", "metadata"), [(5, {}), (60, {"frame_time": 60.0})])
def test_a_slow_series_keeps_up_until_it_is_slower_than_its_own_pace(period_s, metadata):
    (beamline := Beamline()).open(**metadata)
    assert beamline.run(30) == ["Armed"]
    assert beamline.stream([{"0": [n]} for n in range(6)], period_s) == ["Keeping up"]
    assert beamline.run(2 * period_s) == ["Keeping up", "Sender stalled"]


def test_one_long_pause_does_not_hide_a_later_stall(beamline):
    assert beamline.stream([{"0": [0, 1]}], 5) == ["Keeping up", "Sender stalled"]
    beamline.stream([{"0": [n]} for n in range(2, 250)], 0.1)
    assert beamline.run(1.4) == ["Keeping up", "Sender stalled"]


def test_a_step_scan_is_not_idle_between_its_steps():
    beamline, titles = Beamline(), []
    for _ in range(5):
        beamline.open(expected=1)
        beamline.send([0])
        beamline.close()
        titles.append(beamline.run(5))
    assert titles[1:] == [["Keeping up"]] * 4
    assert beamline.run(10) == ["Keeping up", "Idle"]


def test_a_sender_that_the_daemon_holds_back_is_not_blamed(beamline):
    beamline.facts["load"] = Load(held_back=1, limit="compute")
    assert beamline.stream([{"0": [0, 1]}], 5) == ["Falling behind"]
    assert len(beamline.findings) == 1 and "compute on the device" in beamline.findings[0].detail


def test_faults_stay_on_show_for_a_while_and_then_go(beamline):
    beamline.connection["unreadable"] = 3
    beamline.send([0])
    beamline.close()
    beamline.run(2 * RECENT_S)
    assert [one[:2] for one in beamline.findings] == [
        ("bad", "Series incomplete"),
        ("warn", "Unreadable messages"),
    ]
    beamline.open(expected=2)
    beamline.send([0, 1])
    beamline.close()
    assert beamline.run(0.5)[-1] == "Keeping up"


FILES = {"error": None, "free_bytes": 5 << 20, "folder": "/data"}


@pytest.mark.parametrize(
    ("status", "facts", "title", "detail"),
    [
        ({"files": FILES}, {}, "Disk nearly full", "5 MiB are free in /data"),
        (
            {"files": FILES | {"error": "cannot write in /data"}},
            {"is_healthy": False},
            "Not writing",
            "/data",
        ),
        ({}, {"is_healthy": False}, "Not healthy", "log"),
        ({}, {"unresponsive_s": 4}, "Not processing", "on GPU has not moved for 4 s"),
        ({"state": "stopping"}, {}, "Stopping", "finished"),
        ({"counters": {"late": 4, "series": 0}}, {}, "Late frames", f"4 frames from {SOURCE}"),
        ({"workers": [{"worker": 1, "host": "node", "state": "down"}]}, {}, "Worker down", "1 on node"),
        (
            {"streams": {"motors": {"endpoint": "e", "connected": False}}},
            {},
            "Stream not connected",
            "motors",
        ),
        ({"last_reload": {"error": "no such key", "needs_restart": []}}, {}, "Reload refused", "no such key"),
        ({"last_reload": {"error": None, "needs_restart": ["http"]}}, {}, "Restart needed", "http"),
        (
            {},
            {"addresses": {"forward": "tcp://*:9"}, "unsent_bytes": {"forward": 2048}},
            "No reader on output.forward",
            "Nobody reads tcp://*:9, and 2 KiB wait",
        ),
    ],
)
def test_each_other_fault_is_named(status, facts, title, detail):
    beamline = Beamline()
    beamline.status |= status
    beamline.facts |= facts
    assert beamline.run(0.1) == [title]
    assert detail in beamline.findings[0].detail


@pytest.mark.parametrize("expected", [None, 2 * PAGE_FRAMES + 100])
def test_missing_frames_are_counted_up_to_any_frame(expected):
    has_come = np.random.default_rng(0).random(3 * PAGE_FRAMES) < 0.9
    (ledger := ChannelLedger(expected)).admit(np.flatnonzero(has_come))
    for last in (-1, 0, PAGE_FRAMES - 1, PAGE_FRAMES, 2 * PAGE_FRAMES + 99):
        assert ledger.count_missing_up_to(0, last) == np.count_nonzero(~has_come[: last + 1])


def query_for(**window):
    return {
        key: str(value) for key, value in ({"stack": "s", "index": 0, "top": 0, "left": 0} | window).items()
    }


def test_a_binned_map_is_the_mean_of_what_was_measured(monkeypatch):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 20)
    values, served = np.arange(77).reshape(7, 11), images.Images()
    measured = (values % 3 > 0) & (values < 66)
    served.offer("s", served.stack_of([values], measured, values.nbytes))
    binned = asyncio.run(served.fetch(query_for(top=2, left=4, rows=3, columns=4, bin=2)))
    padded = np.ma.masked_equal(np.pad(np.where(measured, values, 0)[2:, 4:], ((0, 1), (0, 1))), 0)
    np.testing.assert_allclose(binned, padded.reshape(3, 2, 4, 2).mean(axis=(1, 3)).filled(np.nan), rtol=1e-6)


def test_binning_keeps_to_its_share_and_is_done_once_for_viewers_alike():
    served, calls = images.Images(), []

    async def costly(index, window):
        calls.append(time.monotonic())
        return Binned(np.zeros(1, np.float32), images.BURST_S + 0.03)

    async def look():
        served.offer("s", images.Stack((4000, 4000), 1, 1, costly))
        await asyncio.gather(
            *(served.fetch(query_for(top=top, rows=500, columns=500, bin=4)) for top in (0, 0, 4))
        )

    asyncio.run(look())
    assert len(calls) == 2 and calls[1] - calls[0] > 0.99 * 0.03 / images.SHARE
    assert served.is_over_budget
