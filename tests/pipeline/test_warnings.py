"""Settings that do not suit a series are named once in its `warnings`, and suitable ones never."""

import numpy as np
import pytest

from ingestd.errors import ConfigError
from ingestd.simulator.streams import make_stream
from tests.analyses.azimuthal_reference import assert_agrees, write_poni
from tests.commands import Command
from tests.harness import Daemon
from tests.processing import Analyser

SHAPE = (16, 32)
FRAMES = np.ones((6, *SHAPE), np.uint16)
CORNER = {"corner": {"rect": {"rows": [0, 2], "columns": [0, 2]}}}
# The geometry's, in each format's names.
TRUE = {
    "dectris-v1": {"detector_distance": 0.2, "wavelength": 1.0, "x_pixel_size": 75e-6, "y_pixel_size": 75e-6},
    "dectris-v2": {
        "detector_translation": [0.001, 0.001, -0.2],
        "incident_wavelength": 1.0,
        "pixel_size_x": 75e-6,
        "pixel_size_y": 75e-6,
    },
    "array": {},
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warnings")
    write_poni(folder / "geometry.poni", SHAPE, distance=0.2)
    analyses = {
        "iq": {"type": "azimuthal", "poni": "geometry.poni", "bins": 5},
        "spots": {"type": "peaks", "poni": "geometry.poni"},
        "map": {"type": "regions", "regions": CORNER, "scan": "2x3"},
        "first": {"type": "stats", "channels": ["0"]},
    }
    with Daemon(folder, analyses=analyses, input={"frame_fields": {"i0": "monitor.counts"}}) as running:
        yield running


@pytest.fixture
def warnings_of(daemon, series_numbers):
    def warnings_of(format, metadata=(), **options):
        usual = {"appendix": {"monitor": {"counts": 1}}, "series": next(series_numbers)}
        usual |= {"dectris-v2": {"channels": ["0"]}, "array": {"dialect": "stins"}}.get(format, {})
        logged = len(daemon.log)
        stream = make_stream(format, FRAMES, metadata=TRUE[format] | dict(metadata), **usual | options)
        ledger = daemon.run(stream.messages()).ledger
        assert ledger["complete"]
        assert all(daemon.log[logged:].count(text) <= 1 for text in ledger["warnings"])
        return ledger["warnings"]

    return warnings_of


@pytest.mark.parametrize(
    ("format", "metadata"),
    [
        ("dectris-v1", {}),
        ("dectris-v2", {}),
        ("dectris-v1", {"detector_distance": 0, "detector_translation": [0, 0, 0], "wavelength": 0}),
        ("dectris-v2", {"detector_translation": [0, 0, 0], "pixel_size_x": 0, "incident_wavelength": None}),
        ("dectris-v1", {"detector_distance": 0.2028, "wavelength": 1.001}),
        ("array", {"detector_distance": 200, "wavelength": 0.1}),
    ],
    ids=["V1", "V2", "V1 unset", "V2 unset", "tilted and calibrated", "unknown units"],
)
def test_suitable_settings_give_none(warnings_of, format, metadata):
    assert warnings_of(format, metadata) == []


@pytest.mark.parametrize(
    ("format", "metadata", "said"),
    [
        ("dectris-v1", {"detector_distance": 0.21}, "distance of 210 mm, but"),
        ("dectris-v2", {"detector_translation": [0, 0, -0.4]}, "distance of 400 mm, but"),
        ("dectris-v2", {"detector_distance": 0.1}, "distance of 100 mm, but"),
        ("dectris-v1", {"wavelength": 0.99}, "wavelength of 0.99 Å, but"),
        ("dectris-v2", {"incident_wavelength": 1.54}, "wavelength of 1.54 Å, but"),
        ("dectris-v1", {"wavelength": 0, "photon_energy": 6199.21}, "wavelength of 2 Å, but"),
        ("dectris-v1", {"x_pixel_size": 172e-6, "y_pixel_size": 172e-6}, "pixel size of 172 µm, but"),
        ("dectris-v2", {"pixel_size_y": 150e-6}, "pixel size of 150 µm, but"),
    ],
)
def test_a_start_message_that_contradicts_the_geometry(warnings_of, format, metadata, said):
    [warning] = warnings_of(format, metadata)
    assert said in warning
    assert "geometry.poni has" in warning


def test_a_channel_that_matches_nothing(warnings_of):
    [warning] = warnings_of("dectris-v2", channels=["threshold_1"])
    assert "analyses.first.channels lists '0'" in warning
    assert "Choose among 'threshold_1'" in warning


def test_a_frame_field_that_no_frame_has(warnings_of):
    [warning] = warnings_of("dectris-v2", appendix={"monitor": {"cuonts": 1}})
    assert "No frame had a number at monitor.counts" in warning
    only_last = {"appendix": lambda number: {"monitor": {"counts": 1} if number == 5 else {}}}
    assert warnings_of("dectris-v2", **only_last) == []


@pytest.mark.parametrize(("format", "said"), [("dectris-v1", "announces 8"), ("array", "has 8")])
def test_a_scan_that_does_not_fit_the_series(warnings_of, format, said):
    [warning] = warnings_of(format, count=8)
    assert f"analyses.map.scan is 2 x 3, or 6 frames, but the series {said}," in warning


@pytest.mark.parametrize("scan", ["2x3", "2 X 3", "2\N{MULTIPLICATION SIGN}3", [2, 3]])
def test_the_forms_of_a_scan(tmp_path, scan):
    data = Analyser(tmp_path, analyses={"regions": {"regions": CORNER, "scan": scan}}).process(FRAMES)
    assert (data.summary("regions")["measured"].shape, data.warnings) == ((2, 3), [])


@pytest.mark.parametrize("scan", ["256", 256, "2x3x4", "2,3"])
def test_a_scan_that_is_no_shape_is_refused(tmp_path, scan):
    with pytest.raises(ConfigError, match=r"as in \[256, 256\] or 256x256"):
        Analyser(tmp_path, analyses={"regions": {"regions": CORNER, "scan": scan}})


def with_gaps(dtype, place=np.s_[:, 7:9]):
    frames = np.random.default_rng(0).integers(-2, 3, (3, *SHAPE)).astype(dtype)
    frames[place] = -1
    return frames


@pytest.mark.parametrize(
    ("dtype", "place"),
    [
        pytest.param("int32", np.s_[:, 7:9], marks=pytest.mark.kernels),
        ("int32", np.s_[2, :, 31]),
        ("int16", np.s_[:, 0]),
        ("float32", np.s_[:, :, 3:6]),
    ],
)
def test_a_pilatuss_gaps_that_count_as_photons(tmp_path, dtype, place):
    [warning] = Analyser(tmp_path).process(with_gaps(dtype, place), batch=1).warnings
    assert "corrections.valid_range: [0, null]" in warning


def test_gaps_that_enter_no_result_and_negative_noise_give_no_warning(tmp_path):
    frames = with_gaps("int32")
    assert Analyser(tmp_path).process(with_gaps("int32", np.s_[:0])).warnings == []
    assert Analyser(tmp_path).process(frames, mask=frames[0] == -1).warnings == []
    assert Analyser(tmp_path, corrections={"valid_range": [0, None]}).process(frames).warnings == []
    assert Analyser(tmp_path, analyses={"image": {}}).process(frames).warnings == []

    place = "Distance: 0.1\nPoni1: 0.03\nPoni2: 0.04\nRot1: 0\nRot2: 0\nRot3: 0\nWavelength: 1e-10\n"
    (tmp_path / "pilatus.poni").write_text(f"Detector: Pilatus200k\n{place}")
    pilatus = np.ones((1, 407, 487), np.int32)
    pilatus[:, 195:212] = -1
    assert (
        Analyser(tmp_path, analyses={"azimuthal": {"poni": "pilatus.poni"}}).process(pilatus).warnings == []
    )


def test_parallax_without_a_sensor(tmp_path):
    poni = write_poni(tmp_path / "geometry.poni", SHAPE)
    poni.write_text(poni.read_text() + "Parallax: True\n")
    analyses = {"azimuthal": {"poni": poni.name}, "peaks": {"poni": poni.name}}
    [warning] = Analyser(tmp_path, analyses=analyses).process(FRAMES).warnings
    assert "asks for parallax correction" in warning


def test_check_and_run_tell_of_an_ignored_entry_before_any_series(tmp_path, start_daemon):
    poni = write_poni(tmp_path / "geometry.poni", SHAPE)
    poni.write_text(poni.read_text() + "Parallax: True\n")
    daemon = start_daemon(analyses={"azimuthal": {"poni": poni.name}})
    assert "asks for parallax correction" in daemon.log
    with Command("check", daemon.config_file) as command:
        assert "asks for parallax correction" in command.finish()[1]


@pytest.mark.parametrize("orientation", [2, 3])
def test_binned_frames_of_a_detector_without_a_model(tmp_path, orientation):
    """pyFAI saves the binned pixel size with the unbinned shape, so the file cannot say that it is binned."""
    frames = np.random.default_rng(0).poisson(50, (1, *SHAPE)).astype(np.uint16)
    true = write_poni(tmp_path / "true.poni", SHAPE, orientation=orientation)
    (tmp_path / "saved.poni").write_text(true.read_text().replace("[16, 32]", "[32, 64]"))
    np.save(tmp_path / "mask.npy", np.zeros(SHAPE))
    settings = {"poni": "saved.poni", "bins": 8}
    analyser = Analyser(tmp_path, analyses={"azimuthal": settings}, corrections={"mask": "mask.npy"})
    data = analyser.process(frames)
    assert_agrees(data.result("azimuthal"), true, frames, [True], settings)
    [warning] = data.warnings
    assert "2 x 2 binned pixels. If it is, set max_shape to [16, 32]" in warning


def test_a_region_outside_the_frame_and_a_correction_for_another_channel(tmp_path):
    np.save(tmp_path / "dark.npy", np.zeros(SHAPE))
    outside = {"far": {"rect": {"rows": [20, 22], "columns": [0, 2]}}}
    analyser = Analyser(
        tmp_path, analyses={"regions": {"regions": outside}}, corrections={"dark": {"b": "dark.npy"}}
    )
    for _ in range(2):
        region, correction = analyser.process(FRAMES, batch=2).warnings[-2:]
        assert "The region 'far' has no pixel in frames of 16 x 32" in region
        assert "corrections.dark has no file for channel '0'" in correction
