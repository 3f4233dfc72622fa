"""`ingestd export`, with the programs that read what it writes."""

import contextlib
import gzip
import io
import shutil
import tracemalloc
from pathlib import Path

import fabio
import h5py
import numpy as np
import pyFAI
import pytest
import yaml
from nexusformat.nexus.validate import validate_application
from pyFAI.calibrant import get_calibrant
from pyFAI.goniometer import SingleGeometry
from sasdata.dataloader.loader import Loader

import ingestd
from ingestd.analyses.azimuthal_background import TextBackground
from ingestd.cli.main import app
from ingestd.errors import UserError
from ingestd.files.processing.api import _open
from ingestd.files.processing.saving import ResultFile
from ingestd.files.processing.series import process_series
from ingestd.files.processing.settings import Settings
from ingestd.simulator.frames import make_frames
from ingestd.simulator.geometry import WAVELENGTH_M, module_gaps, poni_text
from testbed.processing import workspace

SHAPE, COUNT, BINS = (128, 128), 3, 60
RELEASED = Path(__file__).parent.parent / "released/2eb846e/series_000001.nxs.gz"
AVERAGE, CURVES = "entry/summaries/iq/channel_0", "entry/results/iq/channel_0"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The last bins lie beyond the detector's corners, so they are NaN."""
    folder = tmp_path_factory.mktemp("export")
    (folder / "geometry.poni").write_text(poni_text(SHAPE))
    common = {"type": "azimuthal", "poni": "geometry.poni", "bins": BINS}
    analyses = {
        "iq": common | {"radial_range": [2, 62], "average": True, "polarization": 0.9},
        "cake": common | {"sectors": 4, "unit": "2th_deg", "average": True},
        "angle": common | {"unit": "2th_deg", "average": True},
        "radius": common | {"unit": "r_mm"},
        "total": {"type": "accumulate"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump({"analyses": analyses}))
    frames = make_frames("powder", SHAPE, "float32", COUNT, brightness=20)
    with _open(frames) as source, ResultFile(folder / "run.nxs") as file:
        process_series(source, Settings(folder / "config.yaml", None), workspace(), file.add, lambda _: None)
    return file.path


@pytest.fixture(scope="module")
def data(original):
    return ingestd.open(original)


@pytest.fixture
def export(original, tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a copy of the file, and gives what it said."""
    shutil.copy(original, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(arguments, file="run.nxs"):
        app(["export", file, *arguments.split()], standalone_mode=False)
        return capsys.readouterr().err

    return run


def files():
    return sorted(path.name for path in Path().iterdir() if path.name != "run.nxs")


def filled(radial, intensity, sigma):
    assert 0 < np.isnan(intensity).sum() < BINS / 2
    return np.column_stack([radial, intensity, sigma])[~np.isnan(intensity)]


def average_of(data):
    return filled(*(data.summary("iq")[name] for name in ("radial", "intensity", "sigma")))


def nxvalidate_errors(path):
    with contextlib.redirect_stdout(io.StringIO()):
        return validate_application(path)[1]


def test_dat_states_its_unit_and_is_read_back_as_a_background(export, data):
    assert "the average of 3 frames, against q in 1/nm" in export("out/a.dat --analysis iq")
    assert "# columns: q in 1/nm," in Path("out/a.dat").read_text()
    np.testing.assert_allclose(np.loadtxt("out/a.dat"), average_of(data), rtol=1e-8)
    export("a.xye --analysis iq --unit q_nm^-1")
    average = data.summary("iq")
    for name in ("out/a.dat", "a.xye"):
        curve = TextBackground(Path(name)).curve("0", average["radial"], None)
        np.testing.assert_array_equal(np.float32(curve), [average["intensity"], average["sigma"]])


def test_xye_has_two_theta_in_degrees_and_only_numbers(export, data):
    assert "at a wavelength of 1 angstrom" in export("a.xye --analysis iq")
    table, expected = np.loadtxt("a.xye", comments=None), average_of(data)
    expected[:, 0] = np.degrees(2 * np.arcsin(expected[:, 0] * 1e9 * WAVELENGTH_M / (4 * np.pi)))
    np.testing.assert_allclose(table, expected, rtol=1e-8)


def test_each_frame_gets_a_file_unless_it_has_no_value(export, data):
    with h5py.File("run.nxs", "r+") as file:
        file[CURVES]["frame"][...] = [4, 7, 12]
        file[CURVES]["intensity"][1] = np.nan
    assert "1 frames have no value" in export("a.dat --analysis iq --frames")
    assert files() == ["a_000004.dat", "a_000012.dat"]
    result = data.result("iq")
    expected = filled(result["radial"], result["intensity"][2], result["sigma"][2])
    np.testing.assert_allclose(np.loadtxt("a_000012.dat"), expected, rtol=1e-8)


@pytest.mark.parametrize("frames", ["", "--frames"])
@pytest.mark.parametrize("name", ["iq", "cake"])
def test_nxazint(export, data, name, frames):
    export(f"a.h5 --format nxazint --analysis {name} {frames}")
    assert nxvalidate_errors("a.h5") == 0
    expected, is_cake = data.result(name) if frames else data.summary(name), name == "cake"
    with h5py.File("a.h5") as file:
        entry, plot = file["entry"], file["entry/data"]
        assert entry["definition"][()] == (b"NXazint2d" if is_cake else b"NXazint1d")
        applied = [entry[f"{key}_applied"][()] for key in ("solid_angle", "polarization", "monitor")]
        assert applied == [True, not is_cake, False]
        assert {
            key: (field[()], field.attrs["units"]) for key, field in entry["instrument/monochromator"].items()
        } == {"wavelength": (pytest.approx(1), "angstrom"), "energy": (pytest.approx(12.39842), "keV")}
        assert entry["reduction/input/bins"][()] == BINS
        assert list(plot.attrs["axes"]) == [".", *["azimuthal_axis"] * is_cake, "radial_axis"]
        assert (plot.attrs["signal"], plot.attrs["interpretation"]) == (
            "I",
            "image" if is_cake else "spectrum",
        )
        assert plot["I"].shape == (COUNT if frames else 1, *[4] * is_cake, BINS)
        fields = {
            "I": ("intensity", "intensity", "arbitrary units"),
            "I_errors": ("sigma", "estimated intensity error", "arbitrary units"),
            "radial_axis": ("radial", "2theta", "degrees") if is_cake else ("radial", "q", "1/nm"),
        } | ({"azimuthal_axis": ("azimuth", "azimuthal bin center", "degrees")} if is_cake else {})
        for key, (array, long_name, units) in fields.items():
            assert dict(plot[key].attrs) == {"long_name": long_name, "units": units}
            np.testing.assert_array_equal(np.squeeze(plot[key]), expected[array])


def test_sasdata_loads_nxcansas(export, data):
    export("a.h5 --format nxcansas --analysis iq")
    assert nxvalidate_errors("a.h5") == 0
    [curve] = Loader().load("a.h5")
    assert (curve.errors, curve.x_unit, curve.source.wavelength) == ([], "A^{-1}", pytest.approx(1))
    np.testing.assert_allclose(np.transpose([10 * curve.x, curve.y, curve.dy]), average_of(data))

    export("b.h5 --format nxcansas --analysis angle --frames")
    curves, result = Loader().load("b.h5"), data.result("angle")
    assert [curve.title for curve in curves] == [f"run, frame {frame}" for frame in range(COUNT)]
    np.testing.assert_allclose(curves[0].x, 4 * np.pi * np.sin(np.radians(result["radial"]) / 2))
    np.testing.assert_array_equal([curve.y for curve in curves], result["intensity"])


@pytest.mark.parametrize("suffix", ["edf", "tif"])
def test_the_mean_image_and_its_mask(export, data, suffix):
    assert f"pyFAI-calib2 a.{suffix} --mask a_mask.{suffix}" in export(f"a.{suffix}")
    expected = np.where(module_gaps(SHAPE), -1, data.summary("total")["mean"]).astype(np.float32)
    with fabio.open(f"a.{suffix}") as image, fabio.open(f"a_mask.{suffix}") as mask:
        np.testing.assert_array_equal(image.data, expected, strict=True)
        np.testing.assert_array_equal(mask.data, module_gaps(SHAPE))


def test_pyfai_finds_the_rings_that_cross_the_gaps_even_without_the_mask(export, original):
    export("a.edf")
    geometry, calibrant = pyFAI.load(str(original.with_name("geometry.poni"))), get_calibrant("LaB6")
    calibrant.wavelength = WAVELENGTH_M
    with fabio.open("a.edf") as image:
        single = SingleGeometry(
            "a", image.data, calibrant=calibrant, detector=geometry.detector, geometry=geometry
        )
    points = np.array(single.extract_cp(max_rings=4, pts_per_deg=0.1).getList())
    assert set(points[:, 2]) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.dat", "add --analysis with one of angle, cake, iq"),
        ("a.dat --analysis radius", "choose from angle, cake, iq; or add --frames .* `average: true`"),
        ("a.dat --analysis iq --channel 1", "--channel 1: choose from 0"),
        ("a.dat --analysis cake", "has sectors.* --format nxazint"),
        ("a.xye --analysis radius --frames", "r_mm, which cannot be converted to 2th_deg"),
        ("a.h5 --format nxazint --analysis radius --frames", "holds q or 2theta"),
        ("a.h5 --format nxcansas --analysis iq --unit 2th_deg", "holds q"),
        ("a.dat --analysis iq --unit q", "unknown unit"),
        ("a.xye --analysis iq --wavelength 1.54", "integrated at 1 angstrom"),
        ("a.xye --analysis iq --wavelength 1e-10", "no wavelength in angstroms"),
        ("a.nxs", "cannot tell the format"),
        ("a.dat --format nxazint", "writes an HDF5 file"),
        ("a.edf --frames", "leave out --frames"),
        ("run.nxs --format nxazint --analysis iq", "run.nxs exists"),
        ("run.nxs/a.dat --analysis iq", "cannot write"),
    ],
)
def test_a_refusal_names_the_remedy_and_leaves_nothing(export, arguments, message):
    with pytest.raises(UserError, match=message):
        export(arguments)
    assert files() == []


@pytest.mark.parametrize(
    ("arguments", "taken"), [("a.dat --analysis iq --frames", "a_000002.dat"), ("a.tif", "a_mask.tif")]
)
def test_one_name_that_is_taken_stops_all_files(export, arguments, taken):
    Path(taken).write_text("mine")
    with pytest.raises(UserError, match=f"{taken} exists"):
        export(arguments)
    assert (files(), Path(taken).read_text()) == ([taken], "mine")


def test_channels_and_parts_must_be_chosen(export, data):
    with h5py.File("run.nxs", "r+") as file:
        for name, channel, factor in (("channel_1", "1", 2), ("channel_1-2", "1", 3)):
            file.copy(AVERAGE, path := f"entry/summaries/iq/{name}")
            file[path].attrs.update(channel=channel, partial="true")
            file[path]["intensity"][...] *= factor
    with pytest.raises(UserError, match="add --channel with one of 0, 1"):
        export("a.dat --analysis iq")
    with pytest.raises(UserError, match="add --part with one of 0, 1"):
        export("a.dat --analysis iq --channel 1")
    assert "it is partial" in export("a.dat --analysis iq --channel 1 --part 1")
    np.testing.assert_allclose(np.loadtxt("a.dat")[:, 1], 3 * average_of(data)[:, 1], rtol=1e-6)


def test_warnings_and_losses_are_shown_and_kept(export):
    with h5py.File("run.nxs", "r+") as file:
        file["entry/warnings"] = ["The beam\nwas lost."]
        file["entry/ledger"].attrs["ingestd_json"] = (
            '{"complete": false, "processed": 3, "missing_count": 2, "channels": {}}'
        )
        file[AVERAGE].attrs["averaged"] = "2"
    said = [export(f"{out} --analysis iq") for out in ("a.dat", "a.h5 --format nxazint")]
    with h5py.File("a.h5") as file:
        kept = [Path("a.dat").read_text(), file["entry/reduction/note"].asstr()[()]]
    for text in said + kept:
        assert "was lost." in text and "incomplete: 3 frames processed, 2 missing" in text
        assert "Only 2 of 3 frames" in text
    assert np.isfinite(np.loadtxt("a.dat")).all()


def test_the_wavelength_of_from_stream_counts(export):
    with h5py.File("run.nxs", "r+") as file:
        file[AVERAGE].attrs["wavelength"] = "7e-11"
    assert "wavelength of 0.7 angstrom" in export("a.xye --analysis iq")


def test_a_file_of_the_released_version(export, data):
    """That sample has no I(q), so one is added as the release wrote it: pyFAI's unit, and no .poni text."""
    Path("old.nxs").write_bytes(gzip.decompress(RELEASED.read_bytes()))
    export("old.edf", "old.nxs")
    with fabio.open("old.edf") as image:
        mean = ingestd.open("old.nxs").summary("a")["mean"]
        np.testing.assert_array_equal(image.data, np.nan_to_num(mean, nan=-1).astype(np.float32))
    with pytest.raises(UserError, match=r"has no I\(q\): .* or export its mean image"):
        export("a.dat", "old.nxs")

    result = data.result("iq")
    with h5py.File("old.nxs", "r+") as file:
        group = file.create_group("entry/results/iq/threshold_1")
        group.attrs.update(file["entry/results/s/threshold_1"].attrs)
        group.attrs.update(type="azimuthal", signal="intensity")
        group.update(result)
        group["radial"].attrs["units"] = "q_nm^-1"
    with pytest.raises(UserError, match="no average: add --frames"):
        export("a.dat", "old.nxs")
    with pytest.raises(UserError, match="with --wavelength"):
        export("a.xye --frames", "old.nxs")
    export("old.xye --frames --wavelength 1", "old.nxs")
    export("new.xye --frames --analysis iq")
    assert Path("old_000002.xye").read_text() == Path("new_000002.xye").read_text()


def test_memory_does_not_grow_with_the_frames(export):
    count = 100_000
    with h5py.File("run.nxs", "r+") as file:
        for name in ("frame", "intensity", "sigma"):
            file[CURVES][name].resize(count, axis=0)
        file[CURVES]["intensity"][-1] = 7
    tracemalloc.start()
    try:
        export("a.h5 --format nxazint --analysis iq --frames")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < count * BINS * 8 / 3
    with h5py.File("a.h5") as file:
        assert file["entry/data/I"][count - 1].tolist() == [7] * BINS
