import gzip
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import ingestd
from ingestd.errors import UserError
from ingestd.files.nexus.plots import DESCRIPTION
from ingestd.files.nexus.series_file import SeriesFile
from ingestd.results.collector import SeriesCollector
from tests.results.recording import recording

RELEASED = Path(__file__).parents[1] / "released/2eb846e/series_000001.nxs.gz"
RAGGED = {"per_frame": False, "ragged": True}


@pytest.fixture
def released(tmp_path):
    path = tmp_path / "released.nxs"
    path.write_bytes(gzip.decompress(RELEASED.read_bytes()))
    return path


def both_ways(path, messages, *, killed=False):
    """Write the messages to `path`, and give the same series as it is collected in memory."""
    file, series = SeriesFile(path, messages[0]), SeriesCollector(messages[0])
    for message in messages[1:]:
        file.add(message)
        series.add(message)
    if killed:
        file.publish()
        file.abandon()
    else:
        file.close()
    return series.finish()


def awkward_series(series=None):
    daemon, messages = recording()
    analyses = {"my/own": {"type": "stats"}, "total": {"type": "accumulate"}}
    daemon.start(series, metadata={"gain": None, "é": [1]}, settings={"analyses": analyses})
    for frames in map(np.array, ([3, 2], [0])):
        arrays = {"count": frames, "row": (np.repeat(frames, frames).astype(">f4"), RAGGED)}
        arrays |= {"intensity": np.full((len(frames), 2), np.nan), "sigma": np.ones((len(frames), 2))}
        arrays["radial"] = ([1, 2], {"per_frame": False, "unit": "nm^-1"})
        daemon.result("my/own", frames, arrays, series, type="azimuthal", regions=["a"], order=3)
    for size in range(1, 13):
        daemon.result("image", [size], {"image": np.ones((1, size, 1))}, series, channel="10.0.0.1:5")
    daemon.summary("my/own", {"scalar": 3}, series, frames=4, partial=False)
    return daemon, messages


def test_a_file_gives_back_exactly_what_was_collected(tmp_path):
    daemon, messages = awkward_series(2**70)
    daemon.result("odd", [0], {"a/b": [1]}, 2**70, signal="mine", text="5")
    daemon.end(4, 2**70, expected=None, warnings=["One.", "Two."], failed_analyses=["odd"], later={"a": None})
    expected = both_ways(tmp_path / "run.nxs", messages)
    data = ingestd.open(tmp_path / "run.nxs")
    assert data == expected
    assert (data.series, data.ledger["expected"], data.ledger["failed_analyses"]) == (2**70, None, ["odd"])
    assert data.result("image", part=10)["image"].shape == (1, 11, 1)
    assert data.warnings[:2] == ["One.", "Two."]
    assert "Analysis 'total' on channel '0' lacks a summary." in data.warnings
    data.result("my/own")["row"][0] += 1
    assert data != expected


def test_names_and_nulls_are_restored_where_a_file_has_no_descriptions(tmp_path):
    daemon, messages = awkward_series()
    daemon.end(4, None, expected=None, missing=[[7, 8]])
    expected = both_ways(tmp_path / "run.nxs", messages)
    with h5py.File(tmp_path / "run.nxs", "r+") as file:
        file.visititems(lambda _, item: item.attrs.pop(DESCRIPTION, None) and None)
    assert ingestd.open(tmp_path / "run.nxs") == expected


def test_an_unfinished_file_is_sorted_and_says_what_it_lacks(tmp_path):
    expected = both_ways(tmp_path / "run.nxs", awkward_series()[1], killed=True)
    data = ingestd.open(tmp_path / "run.nxs")
    assert data == expected
    assert (data.result("my/own")["row"].tolist(), data.ledger) == ([2, 2, 3, 3, 3], {"complete": False})
    assert "end of this series was not received" in data.warnings[0]


def test_a_file_without_its_start_says_so(tmp_path):
    daemon, messages = recording()
    daemon.end(3)
    SeriesFile(tmp_path / "run.nxs", messages[0]).close()
    data = ingestd.open(tmp_path / "run.nxs")
    assert (data.metadata, data.settings, data.ledger["processed"]) == ({}, {}, 3)
    assert "start of this series was not received" in data.warnings[0]


def test_the_released_file_opens_with_its_values(released):
    frames = (np.arange(4 * 48 * 64).reshape(4, 48, 64) % 7 + np.arange(4)[:, None, None]).astype(np.uint16)
    data = ingestd.open(released)
    np.testing.assert_array_equal(data.result("i")["image"], frames, strict=True)
    np.testing.assert_array_equal(data.result("s")["sum"], frames.sum(axis=(1, 2)))
    np.testing.assert_array_equal(data.summary("a")["mean"], frames.mean(axis=0))
    assert (data.result("r").header["regions"], data.result("p")["row"].shape) == (["top"], (0,))
    assert data.summary("r").keys() == {"sum", "center_of_mass", "measured", "beyond_scan"}
    assert (data.summary("a").header["partial"], data.summary("a").units["count"]) == (False, "frames")
    assert (data.series, data.channels, data.warnings) == (1, ["threshold_1"], [])
    assert (data.metadata["number_of_images"], data.settings["analyses"]["s"]["type"]) == (4, "stats")
    assert (data.ledger["complete"], data.ledger["channels"]["threshold_1"]["missing"]) == (True, [])
    for ledger in (data.ledger, data.ledger["channels"]["threshold_1"]):
        assert (ledger["damaged"], ledger["damaged_count"]) == ([], 0)
    (configuration,) = data.configurations
    assert configuration == {
        "config": data.result("s").header["config"],
        "settings": data.settings,
        "poni": {},
    }
    assert data.versions == {}


def test_damaged_frames_are_stored_as_ranges(tmp_path):
    daemon, messages = recording()
    daemon.start()
    daemon.end(9, damaged=[[2, 3], [7, 7]], damaged_count=3, complete=False)
    expected = both_ways(tmp_path / "run.nxs", messages)
    assert ingestd.open(tmp_path / "run.nxs") == expected
    assert expected.ledger["channels"]["0"]["damaged"] == [[2, 3], [7, 7]]
    assert "3 damaged, INCOMPLETE" in repr(expected)
    with h5py.File(tmp_path / "run.nxs") as file:
        for ledger in (file["entry/ledger"], file["entry/ledger/channels/channel_0"]):
            assert (ledger["damaged"][()].tolist(), ledger["damaged_count"][()]) == ([[2, 3], [7, 7]], 3)


def test_each_configuration_is_kept_in_order_though_one_comes_twice(tmp_path):
    def configuration(name):
        poni = {f"/data/{name}-{number}.poni": f"# é\nDistance: {number}\n" for number in range(11)}
        return {"config": name, "settings": {"analyses": {}, "device": name}, "poni": poni}

    configurations = [configuration(name) for name in ["c0ffee", *"bcdefghijk", "c0ffee"]]
    daemon, messages = recording()
    daemon.start(**configurations[0], versions={"ingestd": "9", "pyFAI": "8"})
    daemon.end(0, reloads=configurations[1:])
    expected = both_ways(tmp_path / "run.nxs", messages)
    assert ingestd.open(tmp_path / "run.nxs") == expected
    assert (expected.configurations, expected.versions) == (configurations, {"ingestd": "9", "pyFAI": "8"})
    assert "reloads" not in expected.ledger
    with h5py.File(tmp_path / "run.nxs") as file:
        assert list(file["entry/configurations"].asstr()) == [one["config"] for one in configurations]

    SeriesFile(tmp_path / "late.nxs", messages[1]).close()
    assert ingestd.open(tmp_path / "late.nxs").configurations == configurations[1:]


def test_only_the_analyses_that_are_named_are_read(released):
    assert ingestd.open(released, ["s", "a"]).analyses == ["a", "s"]
    with pytest.raises(UserError, match="no analysis 'iq'; it has: 'a', 'i'"):
        ingestd.open(released, "iq")


def test_files_that_cannot_be_read_say_why(released, tmp_path):
    whole = released.read_bytes()
    (tmp_path / "text").write_text("words")
    (tmp_path / "short").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "spoilt").write_bytes(b"????".join(whole.rsplit(b"SNOD", 1)))  # a group's list of members
    (tmp_path / "emptied").write_bytes(whole)
    with h5py.File(tmp_path / "emptied", "r+") as file:
        file["entry/summaries/r/threshold_1"].clear()
    h5py.File(tmp_path / "foreign", "w").close()
    with h5py.File(released, "r+") as file:
        file.attrs["ingestd_format_version"] = 2
    for name, complaint in [
        ("absent", "No such file"),
        (".", "Is a directory"),
        ("text", "not an HDF5 file"),
        ("short", "damaged"),
        ("spoilt", "damaged"),
        ("emptied", "damaged"),
        ("foreign", "does not hold ingestd's results"),
        (released, "install a newer release"),
    ]:
        with pytest.raises(UserError, match=complaint):
            ingestd.open(tmp_path / name)


def test_opening_needs_no_opencl_and_importing_stays_lazy(released):
    code = (
        "import sys, ingestd; assert 'numpy' not in sys.modules; "
        "assert isinstance(ingestd.open(sys.argv[1]), ingestd.SeriesData); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, released], text=True).split()
    assert {"pyopencl", "pydantic", "hdf5plugin"}.isdisjoint(modules)
