"""What a reader is said to lack, above all when a series ran under several configurations."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

from ingestd.results.audit import Audit
from tests.results.recording import recording

OLD, NEW, NEWER = "c0ffee", "new", "newer"
STATS, TOTAL = {"type": "stats"}, {"type": "accumulate"}


class Series:
    def __init__(self, **analyses):
        self.daemon, self.messages = recording()
        self.daemon.start(settings={"analyses": analyses})

    def rows(self, name, kind, config, frames, **header):
        self.daemon.result(name, list(frames), {}, type=kind, config=config, **header)

    def summary(self, config, frames, lost=0, **header):
        self.daemon.summary("total", {}, type="accumulate", config=config, frames=frames, **header)
        self.messages[-1] = dataclasses.replace(self.messages[-1], lost=lost)

    def missed(self, config=NEW, topics=("",), processed=10, **ledger):
        self.daemon.end(processed, config=config, **ledger)
        audit = Audit(topics)
        for message in self.messages:
            audit.add(message)
        return {
            name: {key: np.asarray(value).tolist() for key, value in by_channel["0"].items()}
            for name, by_channel in audit.missed().items()
        }


def test_an_analysis_that_ran_throughout_is_held_against_the_ledger():
    series = Series(a=STATS)
    series.rows("a", "stats", OLD, range(4))
    series.rows("a", "stats", NEW, range(5, 9))
    assert series.missed() == {"a": {"frame_count": 2, "frames": [[4, 4], [9, 9]]}}


def test_the_others_are_held_against_the_frames_of_their_configuration():
    series = Series(a=STATS, preview={"type": "image", "every": 2}, removed=STATS)
    series.rows("a", "stats", OLD, range(5))
    series.rows("removed", "stats", OLD, range(5))
    series.rows("preview", "image", OLD, [0, 2])
    series.rows("a", "stats", NEW, range(5, 10))
    series.rows("added", "peaks", NEW, [5, 6, 7])
    series.rows("preview", "image", NEW, [])
    assert {name: lacks["frames"] for name, lacks in series.missed().items()} == {
        "added": [[8, 9]],
        "preview": [[4, 4]],
    }


@pytest.mark.parametrize(("later_settings", "missed"), [("same", {"preview"}), ("changed", set())])
def test_an_unchanged_analysis_keeps_its_known_settings(later_settings, missed):
    series = Series(preview={"type": "image", "every": 2})
    series.rows("preview", "image", OLD, [0, 2, 4], analysis_config="same")
    series.rows("preview", "image", NEW, [6], analysis_config=later_settings)
    assert set(series.missed()) == missed


@pytest.mark.parametrize(
    ("summaries", "missed"),
    [
        ([(NEWER, 10, 0)], None),  # unchanged by both reloads
        ([(NEW, 7, 0), (NEWER, 3, 0)], None),  # changed by the second
        ([(OLD, 4, 0), (NEW, 3, 0), (NEWER, 3, 0)], None),
        ([(OLD, 4, 0)], None),  # removed by the first
        ([(NEWER, 10, 1)], None),  # the gap belongs to an earlier series
        ([], {"summary": True}),
        ([(NEWER, 6, 1)], {"summary": True, "messages": 1}),
        ([(OLD, 4, 0), (NEWER, 3, 1)], {"messages": 1}),
    ],
)
def test_summaries_must_cover_the_frames_however_they_are_divided(summaries, missed):
    series = Series(a=STATS, total=TOTAL)
    for config, frames in [(OLD, range(4)), (NEW, range(4, 7)), (NEWER, range(7, 10))]:
        series.rows("a", "stats", config, frames)
    for summary in summaries:
        series.summary(*summary)
    assert series.missed(NEWER).get("total") == missed


def test_a_lone_summary_is_missed_even_if_there_was_a_reload():
    assert Series(total=TOTAL).missed() == {"total": {"summary": True}}


def test_frames_that_went_with_a_worker_are_not_the_readers_loss():
    series = Series(total=TOTAL)
    series.summary(OLD, 6, lost_frames=4)
    assert series.missed(OLD) == {}


def test_what_a_failed_analysis_never_made_is_not_missed():
    series = Series(a=STATS, b=STATS, total=TOTAL)
    series.rows("a", "stats", OLD, range(3))
    assert set(series.missed(OLD, failed_analyses=["a", "total"])) == {"b"}


def test_topics_that_were_not_asked_for_are_not_missed():
    series = Series(a=STATS, total=TOTAL, mine={"type": "plug-in"})
    assert set(series.missed(OLD, topics=["start", "end", "summary/"])) == {"total"}
    assert set(series.missed(OLD, topics=["start", "end", "result/a/"])) == {"a"}
    assert series.missed(OLD)["mine"] == {"messages": 1}


def test_a_long_series_is_audited_exactly_in_little_memory():
    series = Series(a=STATS)
    frames = np.delete(np.arange(1_000_000), 654_321)
    for batch in np.array_split(frames, 500):
        series.rows("a", "stats", OLD, batch[::2])
        series.rows("a", "stats", OLD, batch[1::2])
    audit = Audit()
    tracemalloc.start()
    for message in series.messages:
        audit.add(message)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 200_000
    assert series.missed(OLD, processed=1_000_000) == {"a": {"frame_count": 1, "frames": [[654_321] * 2]}}


def test_frames_that_the_sender_skips_are_not_taken_for_missed():
    daemon, messages = recording()
    daemon.start(settings={"input": {"every": 5}, "analyses": {"stats": {"type": "stats"}}})
    daemon.result("stats", [0, 5], {"sum": [1, 1]})
    daemon.end(10, expected=None)
    audit = Audit()
    for message in messages:
        audit.add(message)
    lacks = audit.missed()["stats"]["0"]
    assert (lacks["frame_count"], lacks["frames"].tolist()) == (8, [])
