"""Geometry files as people have them."""

import json

import numpy as np
import pyFAI
import pytest
from pyFAI.integrator.azimuthal import AzimuthalIntegrator
from pyFAI.spline import Spline

from ingestd.analyses import array_cache
from ingestd.analyses.azimuthal_matrix import AzimuthalSettings, MatrixBuilder
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.calibration.geometry import Geometry
from ingestd.config.load import load_config
from ingestd.errors import ConfigError
from ingestd.pipeline.processing_config import ProcessingConfig

PLACE = "Distance: 0.1\nPoni1: 0.002\nPoni2: 0.003\nRot1: 0.1\nRot2: 0.2\nRot3: 0\nWavelength: 1e-10\n"
PIXELS = '"pixel1": 1e-4, "pixel2": 2e-4'
V2 = f'poni_version: 2\nDetector: Detector\nDetector_config: {{{PIXELS}, "max_shape": [30, 40]}}\n{PLACE}'


def load(folder, text, encoding="utf-8"):
    (folder / "geometry.poni").write_bytes(text.encode(encoding))
    return Geometry(folder / "geometry.poni")


def write_spline(path, displacement):
    """Of a 40 x 30 detector whose pixels are all displaced alike."""
    spline = Spline()
    spline.xmin, spline.ymin, spline.xmax, spline.ymax = 0.0, 0.0, 40.0, 30.0
    spline.grid, spline.pixelSize = 10.0, (50.0, 50.0)
    spline.xSplineKnotsX = spline.ySplineKnotsX = np.repeat([0.0, 40.0], 4)
    spline.xSplineKnotsY = spline.ySplineKnotsY = np.repeat([0.0, 30.0], 4)
    spline.xSplineCoeff = spline.ySplineCoeff = np.full(16, displacement)
    spline.write(str(path))


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (f"PixelSize1: 1e-4\nPixelSize2: 2e-4\nSplineFile: None\nDistance: 9\n{PLACE}", None),
        (f"Detector: Pilatus100k\n{PLACE}", (195, 487)),
        (V2, (30, 40)),
        (
            f'poni_version: 2.1\nDetector: Eiger2_1M\nDetector_config: {{"orientation": 2}}\n{PLACE}',
            (1062, 1028),
        ),
        (
            "poni_version: 3\nDetector: Pilatus100k\nParallax: True\nDetector_config: "
            f'{{"orientation": 3, "sensor": {{"material": "Si", "thickness": 0.00045}}}}\n{PLACE}',
            (195, 487),
        ),
    ],
    ids=["1, appended to", "1, named", "2", "2.1", "3"],
)
def test_each_version_gives_pyfais_geometry(tmp_path, text, shape):
    geometry = load(tmp_path, text)
    ours, theirs = geometry.integrator, pyFAI.load(str(tmp_path / "geometry.poni"))
    assert (geometry.shape, geometry.warnings) == (shape, [])
    assert ours.get_config() == theirs.get_config()
    np.testing.assert_array_equal(*(one.center_array(shape or (9, 9), "q_nm^-1") for one in (ours, theirs)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_files_saved_on_windows(tmp_path, encoding):
    text = f"{V2}# 1 Å\n".replace("\n", "\r\n")
    assert (
        load(tmp_path, text, encoding).integrator.get_config() == load(tmp_path, V2).integrator.get_config()
    )


@pytest.mark.parametrize("written", ["ccd.spline", "/gone/ccd.spline", "C:\\calibration\\ccd.spline"])
def test_a_spline_is_found_beside_the_file(tmp_path, written):
    write_spline(tmp_path / "ccd.spline", 1.0)
    config = json.dumps({"splineFile": written})
    for detector in (f"SplineFile: {written}", f"Detector: Detector\nDetector_config: {config}"):
        geometry = load(tmp_path, f"{detector}\n{PLACE}")
        assert geometry.shape == (30, 40)
        assert geometry.referenced_files == [tmp_path / "ccd.spline"]


def test_a_changed_spline_is_not_served_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(array_cache, "cache_folder", lambda: tmp_path / "cache")
    poni, axes = tmp_path / "geometry.poni", []
    poni.write_text(f"SplineFile: ccd.spline\n{PLACE}")
    for displacement in (1.0, 2.0):
        write_spline(tmp_path / "ccd.spline", displacement)
        builder = MatrixBuilder(poni, AzimuthalSettings(type="azimuthal", poni=poni))
        axes.append(builder.matrix((30, 40), None, 256).radial)
    assert (axes[0] != axes[1]).all()


@pytest.mark.parametrize(
    "detector",
    ["Detector: sub/ccd.h5", 'Detector: NexusDetector\nDetector_config: {"filename": "sub/ccd.h5"}'],
)
def test_a_detector_file_is_found_from_the_files_folder(tmp_path, detector):
    (tmp_path / "sub").mkdir()
    load(tmp_path, V2).integrator.detector.save(str(tmp_path / "sub/ccd.h5"))
    geometry = load(tmp_path, f"{detector}\n{PLACE}")
    assert geometry.shape == (30, 40)
    assert geometry.referenced_files == [tmp_path / "sub/ccd.h5"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a .poni file"),
        ("input:\n  endpoints: []\n", "not a .poni file"),
        ("\x89HDF\0\0\0", "not a text file"),
        (V2[: V2.index("Rot2")], "no Rot2, Rot3"),
        (V2.replace("0.002", "0,002"), "Poni1 is '0,002'.*decimal point"),
        (V2.replace("0.002", "nan"), "not a number"),
        (V2.replace("Distance: 0.1", "Distance: 0"), "Distance must be positive"),
        (V2.replace("1e-10", "0.98"), "in metres"),
        (V2.replace("version: 2", "version: 9"), "too recent"),
        (V2.replace("}", ""), "not valid JSON"),
        (V2.replace("[30, 40]", "[30]"), r"\[rows, columns\]"),
        (V2.replace("2e-4", "-2e-4"), "no positive pixel size"),
        (V2.replace("max_shape", "max_shap"), "did you mean 'max_shape'"),
        (V2 + "Parallax: maybe", "True or False"),
        (PLACE, "no positive pixel size"),
        (f"Detector: Pilatos1M\n{PLACE}", "did you mean 'Pilatus1M'"),
        (f"SplineFile: gone.spline\n{PLACE}", "gone.spline, which does not exist"),
        (f"SplineFile: geometry.poni\n{PLACE}", "cannot set up its detector"),
    ],
    ids=lambda value: value if len(value) < 32 else "",
)
def test_what_is_wrong_is_named(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        load(tmp_path, text)
    assert "geometry.poni" in str(refusal.value)


@pytest.mark.parametrize("analysis", ["azimuthal", "peaks"])
def test_a_changed_spline_changes_the_config_hash(tmp_path, analysis):
    (tmp_path / "geometry.poni").write_text(f"SplineFile: ccd.spline\n{PLACE}")
    (tmp_path / "c.yaml").write_text(
        "input: {endpoints: 'ipc://in'}\noutput: {publish: 'ipc://out'}\n"
        f"analyses: {{{analysis}: {{poni: geometry.poni}}}}\n"
    )
    readings = []
    for displacement in (1.0, 2.0):
        write_spline(tmp_path / "ccd.spline", displacement)
        readings.append(ProcessingConfig(load_config(tmp_path / "c.yaml", SETTINGS_BY_TYPE)))
    assert readings[0].name != readings[1].name
    assert tmp_path / "ccd.spline" in readings[0].analyses[analysis]._referenced_files()


def save_with(folder, detector):
    AzimuthalIntegrator(0.2, 0.01, 0.02, detector=detector, wavelength=1e-10).save(str(folder / "saved.poni"))
    return Geometry(folder / "saved.poni")


def assert_same_detector(geometry, detector):
    loaded = geometry.integrator.detector
    assert (geometry.shape, geometry.warnings) == (tuple(detector.shape), [])
    assert (loaded.pixel1, loaded.pixel2) == pytest.approx((detector.pixel1, detector.pixel2))


@pytest.mark.parametrize("binning", [(1, 1), (4, 4), (8, 4)], ids=str)
@pytest.mark.parametrize("name", ["Mar555", "FReLoN", "Rapid", "Pixirad1", "Perkin", "Mar345", "Basler"])
def test_a_binned_model_as_pyfai_saves_it(tmp_path, name, binning):
    detector = pyFAI.detector_factory(name)
    detector.binning = binning
    assert_same_detector(save_with(tmp_path, detector), detector)


@pytest.mark.parametrize(("name", "side"), [("Mar345", 2300), ("Mar345", 1800), ("RayonixMx225", 1536)])
def test_a_mode_that_pyfai_took_from_the_calibration_image(tmp_path, name, side):
    detector = pyFAI.detector_factory(name)
    assert detector.guess_binning((side, side))
    assert_same_detector(save_with(tmp_path, detector), detector)


def test_a_binned_spline_as_pyfai_saves_it(tmp_path):
    write_spline(tmp_path / "ccd.spline", 1.0)
    detector = pyFAI.detectors.Detector(splinefile=str(tmp_path / "ccd.spline"))
    detector.binning = 2
    geometry = save_with(tmp_path, detector)
    assert_same_detector(geometry, detector)
    positions = (one.calc_cartesian_positions()[:2] for one in (geometry.integrator.detector, detector))
    np.testing.assert_allclose(*positions)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            V2.replace("version: 2", "version: 3") + "Parallax: True\n",
            "parallax correction, and none is applied",
        ),
        (
            f"Detector: FReLoN\nDetector_config: {{{PIXELS.replace('2e-4', '7e-5')}}}\n{PLACE}",
            "use the 5e-05 x",
        ),
    ],
    ids=["parallax", "pixel size"],
)
def test_what_pyfai_would_ignore_is_a_warning(tmp_path, text, said):
    [warning] = load(tmp_path, text).warnings
    assert said in warning
