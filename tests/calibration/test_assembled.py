"""An assembled detector's calibration, from files by port or of the assembled shape."""

import numpy as np
import pytest

from ingestd.calibration.assembled import AssembledFiles
from ingestd.calibration.placing import PortHeader, likely_assembly, module_of, place_ports
from ingestd.config.corrections import Corrections
from ingestd.config.detector import Detector
from ingestd.errors import UserError
from ingestd.simulator.modules import ModuleGrid

MODULE, GRID = (512, 1024), ModuleGrid(2, 1)


def calibrate(folder, double_pixels="keep", pedestal=None, gain=(40, -1.5, -0.1), **images):
    def saved(name, value):
        if isinstance(value, dict):
            return {port: saved(name + port, one) for port, one in value.items()}
        np.save(folder / name, value)
        return f"{folder / name}.npy"

    given = {key: saved(key, value) for key, value in images.items()}
    if pedestal is not None:
        gain = gain if isinstance(gain, tuple) else saved("gain", gain)
        given["jungfrau"] = {"pedestal": saved("pedestal", pedestal), "gain": gain}
    detector = Detector(modules="auto", double_pixels=double_pixels)
    assembly, _ = place_ports(detector, module_of(MODULE), None, dict.fromkeys("ab", PortHeader()))
    return AssembledFiles(Corrections(**given)).calibration(assembly)


@pytest.mark.parametrize("double_pixels", ["keep", "mask", "split"])
def test_files_by_port_and_of_the_assembled_shape_agree(tmp_path, double_pixels):
    pedestals = np.random.default_rng(0).random((2, 3, *MODULE), np.float32)
    whole = np.zeros((3, *GRID.shape), np.float32)
    for module, planes in enumerate(pedestals):
        GRID.place(planes, module, whole)
    by_port = calibrate(tmp_path, double_pixels, dict(zip("ab", pedestals, strict=True)))
    np.testing.assert_array_equal(by_port.pedestal, calibrate(tmp_path, double_pixels, whole).pedestal)
    places = {"keep": 512 * 1024, "mask": 510 * 1018, "split": 514 * 1030}[double_pixels]
    assert (np.count_nonzero(~by_port.masked), by_port.warnings) == (2 * places, [])
    if double_pixels == "split":
        # Each place has a copy of the word, so the gains are what keeps the sum.
        np.testing.assert_allclose(GRID.collect(40 / by_port.gain[0], 1), 1)


def test_double_pixels_are_not_corrected_twice_in_silence(tmp_path):
    flat = np.ones(MODULE)
    assert not calibrate(tmp_path, "split", flat=flat).warnings
    flat[255:257] *= 2
    flat[:, [255, 256, 511, 512, 767, 768]] *= 2
    assert not calibrate(tmp_path, "keep", flat=flat).warnings
    [warning] = calibrate(tmp_path, "split", flat=flat).warnings
    assert "too dark" in warning


def test_a_port_without_a_file_is_named(tmp_path):
    calibration = calibrate(tmp_path, pedestal={"a": np.ones((3, *MODULE))}, flat={"b": np.full(MODULE, 2)})
    assert calibration.masked[514:].all()
    assert (calibration.flat[0, 0], calibration.flat[-1, -1]) == (1, 2)
    flat, pedestal = calibration.warnings
    assert "flat has no file for port a" in flat
    assert "port b, whose pixels are therefore invalid" in pedestal


def test_one_modules_files_serve_all_but_its_pedestals_are_suspect(tmp_path):
    calibration = calibrate(tmp_path, pedestal=np.ones((3, *MODULE)), mask=np.eye(*MODULE))
    assert calibration.mask[0, 0] and calibration.mask[550, 0] and calibration.mask.sum() == 1024
    [warning] = calibration.warnings
    assert "one port's pedestals" in warning


def test_a_file_of_neither_shape_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"is 1024 x 1024, but a port is 512 x 1024 and .* 1064 x 1030"):
        calibrate(tmp_path, mask=np.zeros((1024, 1024)))


@pytest.mark.parametrize(
    ("shape", "is_found"), [((2164, 2068), True), ((4364, 1030), True), ((2162, 2068), False)]
)
def test_the_files_tell_how_the_ports_are_likely_to_lie(shape, is_found):
    assembly = likely_assembly(Detector(modules="auto"), "abcdefgh", {MODULE}, {shape})
    assert (assembly and assembly.shape) == (shape if is_found else None)
