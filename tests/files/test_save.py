import json
import resource
import signal

import h5py
import numpy as np
import pytest
from silx.io import nxdata

import ingestd
from ingestd.files.nexus import columns
from ingestd.files.nexus.saver import Saver
from tests.commands import TIMEOUT_S, Command, refusal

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
            with Saver(tmp_path, lambda file: opened.append(h5py.File(file.path)), period_s=0) as saver:
                while (message := client.receive(TIMEOUT_S)).topic != "status":
                    saver.add(message)
                    saver.publish_if_due()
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
        assert "series_000007-2.nxs\n" in save.finish()[1]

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
