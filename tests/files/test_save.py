import json
import os
import resource
import signal

import h5py
import numpy as np
import pytest
from silx.io import nxdata

import ingestd
from ingestd.files.nexus import columns, saver
from ingestd.files.nexus.saver import Saver
from ingestd.files.nexus.series_file import SeriesFile
from tests.commands import TIMEOUT_S, Command, refusal
from tests.harness import wait_until
from tests.results.recording import recording

RADIAL = (np.linspace(1, 40, 5), {"per_frame": False, "unit": "nm^-1"})
RAGGED = {"per_frame": False, "ragged": True}


def curves(frames, sectors=()):
    intensity = np.multiply.outer(frames, np.ones((*sectors, 5), np.float32))
    return {"intensity": intensity, "sigma": intensity / 10, "radial": RADIAL}


def settings(**analyses):
    return {"analyses": {name: {"type": name, **more} for name, more in analyses.items()}}


@pytest.fixture
def saved(pusher, tmp_path):
    """Save all that `pusher` has sent, and give the files in the order in which they were finished."""
    with ingestd.Client(pusher.endpoint, "pull") as client:
        opened = []

        def save():
            pusher.status()
            with Saver(tmp_path, lambda file: opened.append(h5py.File(file.path)), period_s=0) as saving:
                while (message := client.receive(TIMEOUT_S)).topic != "status":
                    saving.add(message)
                    saving.publish_if_due()
            return opened

        yield save
    for file in opened:
        file.close()


def test_a_series_becomes_a_file_that_silx_plots(publisher, tmp_path):
    configuration = settings(stats={}, azimuthal={})
    (tmp_path / "series_000007.nxs").write_text("precious")
    with Command("save", publisher.endpoint, tmp_path, "--series=1") as save:
        publisher.wait_for_reader()
        publisher.start(7, expected=5, settings=configuration, metadata={"wavelength": 1.0})
        for frames in ([0, 1], [3, 4]):
            publisher.result("stats", frames, {"sum": frames}, series=7)
            publisher.result("azimuthal", frames, curves(frames), series=7)
        publisher.end(4, 7, expected=5, missing=[[2, 2]], missing_count=1, complete=False)
        errors = save.finish()[1]
        assert "series_000007-2.nxs\n" in errors
        assert "unread" not in errors

    assert (tmp_path / "series_000007.nxs").read_text() == "precious"
    assert len(list(tmp_path.iterdir())) == 2
    with h5py.File(tmp_path / "series_000007-2.nxs") as file:
        plot = nxdata.get_default(file)
        np.testing.assert_array_equal(plot.signal, curves([0, 1, 3, 4])["intensity"])
        np.testing.assert_array_equal(plot.errors, plot.signal[()] / 10)
        assert plot.is_curve
        assert (list(plot.axes[0]), plot.axes[1].attrs["units"]) == ([0, 1, 3, 4], "nm^-1")
        assert file.attrs["ingestd_format_version"] == 1
        entry = file["entry"]
        assert json.loads(entry["configuration/data"][()]) == configuration
        assert json.loads(entry["metadata/data"][()]) == {"wavelength": 1.0}
        assert entry["ledger/channels/channel_0/missing"][()].tolist() == [[2, 2]]
        assert not entry["ledger/complete"][()]
        assert entry["saving/complete"][()], "the detector lost a frame, but the file lost no result"


def test_every_analysis_is_a_valid_plot(pusher, saved):
    frames, image = [0, 1], np.ones((2, 3, 4), ">u2")
    azimuth = (np.arange(3.0), {"per_frame": False})
    pusher.start(settings={"input": {"frame_fields": {"monitor": "i0"}}})
    pusher.result("stats", frames, {"sum": [1, 2], "max": [1, 2], "valid": [3, 3]})
    pusher.result("image", frames, {"image": image})
    pusher.result("azimuthal", frames, {**curves(frames, [3]), "azimuth": azimuth})
    pusher.result(
        "regions", frames, {"sum": np.eye(2), "center_of_mass": np.ones((2, 2, 2))}, regions=["a", "b"]
    )
    pusher.result("peaks", frames, {"count": [0, 0], "hit": [False, False], "row": (np.empty(0), RAGGED)})
    pusher.result("my/own", frames, {"monitor": [1, 1], "histogram": np.eye(2), "none": np.empty((2, 0))})
    pusher.summary("accumulate", {"sum": image[0], "mean": image[0] / 2})
    pusher.summary("my/own", {"total": 3, "map": image[0]})
    pusher.end(2)
    (file,) = saved()

    plots = {
        f"{section}/{name}": nxdata.get_default(group)
        for section in ("results", "summaries")
        for name, group in file["entry"][section].items()
    }
    assert {name: (plot.signal_dataset_name, plot.axes_dataset_names) for name, plot in plots.items()} == {
        "results/stats": ("sum", ["frame"]),
        "results/image": ("image", ["frame", None, None]),
        "results/azimuthal": ("intensity", ["frame", "azimuth", "radial"]),
        "results/regions": ("sum", ["frame", None]),
        "results/peaks": ("count", ["frame"]),
        "results/my_own": ("histogram", ["frame", None]),
        "summaries/accumulate": ("mean", [None, None]),
        "summaries/my_own": ("map", [None, None]),
    }
    assert list(file["entry/results/regions/channel_0/regions"].asstr()) == ["a", "b"]
    assert plots["results/image"].signal.dtype == ">u2"


@pytest.mark.parametrize("block_bytes", [1, 200, 1 << 20])
def test_rows_and_peak_lists_are_put_in_frame_order(pusher, saved, monkeypatch, block_bytes):
    def peaks(frames):
        return {"count": frames % 4, "row": (np.repeat(frames, frames % 4) + 0.5, RAGGED)}

    monkeypatch.setattr(columns, "_BLOCK_BYTES", block_bytes)
    arrival = np.r_[0:30, np.random.default_rng(1).permutation(np.arange(30, 90))]
    for frames in np.split(arrival, 9):
        pusher.result("peaks", frames, peaks(frames))
    (file,) = saved()
    expected = peaks(np.arange(90))
    np.testing.assert_array_equal(file["entry/data/frame"], np.arange(90))
    np.testing.assert_array_equal(file["entry/data/count"], expected["count"])
    np.testing.assert_array_equal(file["entry/data/row"], expected["row"][0])


def test_series_overlap_channels_are_apart_and_a_new_shape_gets_a_new_group(pusher, saved):
    pusher.result("image", [0], {"image": np.ones((1, 2, 2))}, series=1)
    pusher.result("image", [0], {"image": np.ones((1, 3, 3))}, series=None, channel="threshold_2")
    pusher.result("image", [1], {"image": np.ones((1, 4, 4))}, series=1)
    pusher.end(1, series=None)
    pusher.end(2, series=1)
    shapes = {
        file.filename.rpartition("/")[2]: {
            name: group["image"].shape for name, group in file["entry/results/image"].items()
        }
        for file in saved()
    }
    assert shapes == {
        "series_unnumbered.nxs": {"threshold_2": (1, 3, 3)},
        "series_000001.nxs": {"channel_0": (1, 2, 2), "channel_0-2": (1, 4, 4)},
    }


def test_missed_results_are_named_even_where_seq_shows_no_gap(pusher, saved):
    analyses = settings(
        stats={}, image={"every": 4}, accumulate={}, peaks={}, regions={"channels": ["other"]}
    )
    pusher.start(expected=10**12, settings=analyses)
    pusher.result("stats", [0, 1], {"sum": [0, 0]})
    pusher.seq["result/stats/"] += 1
    pusher.result("stats", [6, 7], {"sum": [0, 0]})
    pusher.result("image", [0], {"image": np.ones((1, 2, 2))})
    pusher.end(9, expected=10**12, failed=[[4, 4]], missing=[[10, 10**12 - 1]])
    saving = saved()[0]["entry/saving"]

    assert not saving["complete"][()]
    assert saving["lost_messages/stats"][()] == 1
    assert set(saving["missed"]) == {"stats", "image", "accumulate", "peaks"}
    assert saving["missed/stats/channel_0/frames"][()].tolist() == [[2, 3], [5, 5], [8, 9]]
    assert saving["missed/image/channel_0/frames"][()].tolist() == [[8, 8]]
    assert saving["missed/peaks/channel_0/frame_count"][()] == 9
    assert saving["missed/accumulate/channel_0/summary"][()]


def test_a_stream_of_unknown_length_is_checked_by_count(pusher, saved):
    for series, processed in [(1, 2), (2, 5)]:
        pusher.start(series, settings=settings(stats={}))
        pusher.result("stats", [100, 101], {"sum": [0, 0]}, series)
        pusher.end(processed, series, expected=None)
    whole, short = (file["entry/saving"] for file in saved())
    assert whole["complete"][()]
    assert short["missed/stats/channel_0/frame_count"][()] == 3


def test_a_missed_start_or_end_is_marked(pusher, saved):
    pusher.result("stats", [5], {"sum": [0]}, series=1)
    pusher.end(6, series=1)
    pusher.start(series=2)
    pusher.restart()
    pusher.start(series=3)
    pusher.end(0, series=3)
    marks = [
        [
            file["entry"][name][()]
            for name in ("series", "saving/start_seen", "saving/end_seen", "saving/complete")
        ]
        for file in saved()
    ]
    assert marks == [[1, False, True, False], [2, True, False, False], [3, True, True, True]]


def test_a_reload_splits_only_the_analyses_that_changed(pusher, saved):
    pusher.start(expected=4, settings=settings(stats={}, image={}))
    for config, frames in [("old", [0, 1]), ("new", [2, 3])]:
        header = {"config": "c0ffee" if config == "old" else config}
        pusher.result("stats", frames, {"sum": frames}, analysis_config="same", **header)
        pusher.result("image", frames, {"image": np.ones((2, 2, 2))}, analysis_config=config, **header)
    pusher.end(4, config="new", warnings=["Mind the gap."], failed_analyses=[])
    entry = saved()[0]["entry"]
    assert {name: list(group) for name, group in entry["results"].items()} == {
        "stats": ["channel_0"],
        "image": ["channel_0", "channel_0-2"],
    }
    assert list(entry["configurations"].asstr()) == ["c0ffee", "new"]
    assert list(entry["warnings"].asstr()) == ["Mind the gap."]
    assert entry["ledger/failed_analyses"].shape == (0,)
    assert entry["saving/complete"][()]


def test_a_step_scan_gives_one_complete_file_a_series_with_few_descriptors(pusher, tmp_path):
    count, together = 350, 64
    with Command("save", pusher.endpoint, tmp_path, "--socket=pull", f"--series={count}") as save:
        save.wait_for("Saving")
        resource.prlimit(save.pid, resource.RLIMIT_NOFILE, (128, 128))
        for series in range(count):
            pusher.start(series, settings=settings(stats={}))
        wait_until(lambda: len(list(tmp_path.glob("*.nxs"))) == count, "a file for each start")
        for first in range(0, count, together):
            batch = range(first, min(first + together, count))
            for series in batch:
                pusher.result("stats", [0], {"sum": [series]}, series)
            for series in batch:
                pusher.end(1, series)
        assert "lacks" not in save.finish()[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"series_{n:06}.nxs" for n in range(count)]
    for series in range(count):
        with h5py.File(tmp_path / f"series_{series:06}.nxs") as file:
            assert (file["entry/saving/complete"][()], list(file["entry/data/sum"])) == (True, [series])


def test_a_start_waits_in_memory_until_files_are_brought_up_to_date(tmp_path):
    daemon, messages = recording()
    daemon.start()
    with Saver(tmp_path, lambda _: None) as saving:
        saving.add(messages[0])
        assert not list(tmp_path.iterdir())
        saving.publish_if_due()
        assert ingestd.open(tmp_path / "series_000001.nxs").series_uid == "uid-1"


def test_a_series_goes_on_in_its_file_after_others_have_displaced_it(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "_MAX_OPEN_FILES", 2)
    daemon, messages = recording()
    for series in range(5):
        daemon.start(series, settings=settings(stats={}))
    for frame in (2, 0, 1):
        for series in range(5):
            daemon.result("stats", [frame], {"sum": [10 * series + frame]}, series)
    for series in range(5):
        daemon.end(3, series)
    files, descriptors = [], len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with Saver(tmp_path, files.append) as saving:
        for number, message in enumerate(messages):
            saving.add(message)
            assert len(os.listdir("/proc/self/fd")) <= descriptors + 2  # noqa: PTH208
            if number == 12:
                (tmp_path / "series_000000.nxs").unlink()
                (tmp_path / "series_000001.nxs").write_bytes(b"spoilt")
    assert [file.complete for file in files] == [True] * 5
    sums = [ingestd.open(path).result("stats")["sum"].tolist() for path in sorted(tmp_path.iterdir())]
    assert sums == [[10 * series + frame for frame in range(3)] for series in range(5)]


def test_series_whose_ends_were_missed_do_not_gather_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "MAX_UNFINISHED_SERIES", 3)
    daemon, messages = recording()
    for series in range(5):
        daemon.start(series)
        daemon.result("stats", [series], {"sum": [0]}, series=0)
    files = []
    with Saver(tmp_path, files.append) as saving:
        for message in messages:
            saving.add(message)
        assert [file.path.name for file in files] == ["series_000001.nxs", "series_000002.nxs"]


def test_a_free_name_is_found_without_trying_each(tmp_path, monkeypatch):
    for name in ["run", *(f"run-{number}" for number in range(2, 3000))]:
        (tmp_path / f"{name}.nxs").touch()
    tried, lexists = [], os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda path: tried.append(path) or lexists(path))
    daemon, messages = recording()
    daemon.start()
    file = SeriesFile(tmp_path / "run.nxs", messages[0])
    file.close()
    assert file.path == tmp_path / "run-3000.nxs"
    assert len(tried) < 30


def test_a_signal_finishes_the_file_with_the_chosen_analyses(publisher, tmp_path):
    with Command("save", publisher.endpoint, tmp_path, "--analysis=stats", "--analysis=iq") as save:
        publisher.wait_for_reader(subscriptions=7)
        publisher.start(settings=settings(stats={}, image={}))
        assert "only stats, image" in save.wait_for("no analysis 'iq'")
        publisher.result("image", [0], {"image": np.ones((1, 2, 2))})
        publisher.result("stats", [0], {"sum": [5]})
        save.send_signal(signal.SIGTERM)
        assert "lacks some results" in save.finish()[1]
    with h5py.File(tmp_path / "series_000001.nxs") as file:
        assert (list(file["entry/results"]), list(file["entry/data/sum"])) == (["stats"], [5])


def test_what_is_left_unread_after_the_last_series_is_named(pusher, tmp_path):
    with Command("save", pusher.endpoint, tmp_path, "--socket=pull", "--series=1") as save:
        pusher.start(1)
        wait_until(lambda: list(tmp_path.glob("*.nxs")), "the file")
        save.send_signal(signal.SIGSTOP)  # so that all the rest is there when the first series ends
        pusher.end(0, 1)
        for series in (2, 3):
            pusher.start(series)
            pusher.end(0, series)
        pusher.socket.close(linger=1000 * TIMEOUT_S)
        pusher.socket.context.term()  # returns once the kernel has every message
        save.send_signal(signal.SIGCONT)
        errors = save.finish()[1]
    assert "Left unread: at least 4 messages, of series 2, 3." in errors
    assert "the next reader of output.push will not get them" in errors
    assert [path.name for path in tmp_path.iterdir()] == ["series_000001.nxs"]


def test_a_full_disk_gets_one_message_and_leaves_a_sound_file(pusher, tmp_path):
    with Command("save", pusher.endpoint, tmp_path, "--socket=pull") as save:
        save.wait_for("Saving")
        resource.prlimit(save.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        pusher.start()
        pusher.result("image", [0], {"image": np.ones((1, 2000, 2000))})
        assert "make room" in save.finish(1)[1]
    (path,) = tmp_path.iterdir()
    with h5py.File(path) as file:
        assert file["entry/saving/start_seen"][()]


def test_a_folder_that_cannot_be_made_is_refused_at_once(publisher, tmp_path):
    (tmp_path / "file").touch()
    assert "choose another folder" in refusal("save", publisher.endpoint, tmp_path / "file")
