import numpy as np
import pytest

import ingestd
from ingestd.errors import UserError
from ingestd.results import collector
from ingestd.results.collector import SeriesCollector
from tests.commands import TIMEOUT_S
from tests.results.recording import recording

RAGGED = {"per_frame": False, "ragged": True}
STATS = {"analyses": {"stats": {"type": "stats"}}}


def collected(messages):
    series = SeriesCollector(messages[0])
    for message in messages[1:]:
        series.add(message)
    return series.finish()


@pytest.fixture
def client(publisher):
    with ingestd.Client(publisher.endpoint) as client:
        publisher.wait_for_reader()
        yield client


def test_batches_are_joined_in_frame_order():
    daemon, messages = recording()
    daemon.start(7, metadata={"wavelength": 1.0})
    for frames in map(np.array, ([4, 1], [3], [0, 2])):
        arrays = {"count": frames % 3, "row": (np.repeat(frames, frames % 3) + 0.5, RAGGED)}
        daemon.result("peaks", frames, arrays | {"axis": ([1, 2], {"per_frame": False, "unit": "nm"})}, 7)
    daemon.summary("total", {"mean": np.eye(2)}, 7, frames=5, partial=False)
    daemon.end(5, 7, warnings=["Mind the gap."])
    data = collected(messages)

    assert {name: array.tolist() for name, array in data.result("peaks").items()} == {
        "frame": [0, 1, 2, 3, 4],
        "time": [0, 0.01, 0.02, 0.03, 0.04],
        "count": [0, 1, 2, 0, 1],
        "row": [1.5, 2.5, 2.5, 4.5],
        "axis": [1, 2],
    }
    assert data.result("peaks").units["axis"] == "nm"
    assert (data.summary("total")["mean"].trace(), data.summary("total").header["frames"]) == (2, 5)
    assert (data.series, data.series_uid, data.metadata) == (7, "uid-7", {"wavelength": 1.0})
    assert (data.analyses, data.channels) == (["peaks", "total"], ["0"])
    assert (data.warnings[0], "warnings" in data.ledger) == ("Mind the gap.", False)
    assert repr(data).splitlines()[:3] == [
        "<SeriesData: series 7, 5 processed, complete",
        "  result('peaks'): frame, time, count, row, axis",
        "  summary('total'): mean",
    ]


def test_ragged_arrays_that_do_not_match_their_count_are_left_alone_with_a_warning():
    daemon, messages = recording()
    daemon.start()
    daemon.result("mine", [1, 0], {"count": [1, 1], "entries": ([1, 2, 3], RAGGED)})
    daemon.end(2)
    data = collected(messages)
    assert data.result("mine")["frame"].tolist() == [1, 0]
    assert "order of arrival" in data.warnings[0]


def test_a_choice_is_needed_only_where_there_is_one_and_errors_list_the_choices():
    daemon, messages = recording()
    daemon.start()
    for frame, config in enumerate(["old", "new"]):
        daemon.result("same", [frame], {}, config=config, analysis_config="same")
        daemon.result("moved", [frame], {}, config=config, analysis_config=config)
        daemon.result("from an older daemon", [frame], {}, config=config)
        daemon.result("both", [0], {"sum": [frame]}, channel=f"threshold_{frame}")
        daemon.summary("total", {}, frames=frame + 5, partial=True)
    daemon.end(2, failed_analyses=["broken"])
    data = collected(messages)

    assert data.result("same")["frame"].tolist() == [0, 1]
    assert data.result("moved", part=1)["frame"].tolist() == [1]
    assert data.result("both", "threshold_1")["sum"].tolist() == [1]
    for arguments, complaint in [
        (["moved"], r"part=0 \(frames 0 to 0\), part=1 \(frames 1 to 1\)"),
        (["from an older daemon"], "is in parts"),
        (["same", None, 1], "no part 1: choose part=0"),
        (["both"], "'threshold_0', 'threshold_1' with channel="),
        (["both", "0"], "its channels are: 'threshold_0', 'threshold_1'"),
        (["absent"], "it has: 'both', 'from"),
        (["total"], r"try .summary\('total'\)"),
        (["broken"], "that analysis failed"),
    ]:
        with pytest.raises(UserError, match=complaint):
            data.result(*arguments)
    with pytest.raises(UserError, match=r"part=0 \(5 frames\), part=1 \(6 frames\)"):
        data.summary("total")


def test_overlapping_series_are_kept_apart_and_a_timeout_loses_nothing(publisher, client):
    publisher.result("stats", [5], {"sum": [0]}, series=0)
    publisher.end(6, series=0)
    for series in (1, 2, 3):
        publisher.start(series, settings=STATS)
        publisher.result("stats", [1], {"sum": [series]}, series)
    with pytest.raises(TimeoutError, match="no series ended"):
        client.next_series(0.05)
    for series in (2, 1, 3):
        publisher.result("stats", [0], {"sum": [-series]}, series)
        publisher.end(2, series)
    given = [client.next_series(TIMEOUT_S) for _ in range(3)]
    assert [data.result("stats")["sum"].tolist() for data in given] == [[-2, 2], [-1, 1], [-3, 3]]
    assert [data.warnings for data in given] == [[]] * 3


def test_a_busy_stream_does_not_defeat_the_timeout(publisher, client):
    for _ in range(500):
        publisher.status()
    publisher.start()
    publisher.end(0)
    with pytest.raises(TimeoutError):
        client.next_series(0)
    assert client.next_series(TIMEOUT_S).series == 1


def test_lost_results_starts_and_ends_are_never_silent(publisher, client):
    publisher.start(1, settings=STATS)
    publisher.result("stats", [0], {"sum": [0]})
    publisher.end(3)
    assert client.next_series(TIMEOUT_S).warnings == [
        "Analysis 'stats' on channel '0' lacks the results of 2 of the processed frames (1 to 2)."
    ]
    publisher.start(2)
    publisher.seq.update(start=1, end=2)
    publisher.start(4)
    publisher.end(0, 4)
    endless, after_a_gap = client.next_series(TIMEOUT_S), client.next_series(TIMEOUT_S)
    assert (endless.series, endless.ledger) == (2, {"complete": False})
    assert "end of this series was not received" in endless.warnings[0]
    assert "1 series before this one" in after_a_gap.warnings[0]


def test_a_restart_gives_the_series_that_it_cut_short(publisher, client):
    publisher.start(1)
    publisher.result("stats", [0], {"sum": [5]})
    publisher.restart()
    publisher.status()
    cut = client.next_series(TIMEOUT_S)
    assert (cut.result("stats")["sum"], cut.ledger["complete"], len(cut.warnings)) == ([5], False, 1)
    publisher.start(2)
    publisher.end(0, 2)
    assert client.next_series(TIMEOUT_S).ledger["complete"]


def test_series_without_ends_do_not_gather_without_bound(publisher, client, monkeypatch):
    monkeypatch.setattr(collector, "MAX_UNFINISHED_SERIES", 2)
    for series in range(3):
        publisher.start(series)
    assert client.next_series(TIMEOUT_S).series == 0


def test_topics_must_have_start_and_end_and_those_left_out_are_no_loss(publisher, pusher):
    with ingestd.Client(publisher.endpoint, topics=["result/", "end"]) as client:  # noqa: SIM117
        with pytest.raises(UserError, match=r"add \['start'\]"):
            client.next_series()
    with ingestd.Client(pusher.endpoint, "pull", ["start", "end"]) as client:
        pusher.start(settings=STATS)
        pusher.result("stats", [0], {"sum": [0]})
        pusher.end(1)
        data = client.next_series(TIMEOUT_S)
    assert (data.analyses, data.warnings) == ([], [])
