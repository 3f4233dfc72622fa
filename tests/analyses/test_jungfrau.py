"""JUNGFRAU's three-gain conversion."""

import numpy as np
import pytest

from ingestd.errors import UserError
from ingestd.simulator.frames import jungfrau_gains, jungfrau_pedestals
from tests.analyses.azimuthal_reference import assert_agrees, write_poni
from tests.commands import sample
from tests.harness import IMAGES_AND_STATS
from tests.processing import Analyser

MODULE = (512, 1024)
GAINS = [41, -1.44, -0.115]
ERROR_WORDS = [0x4000, 0x8000, 0x8123, 0xC000, 0xFFFF]


def converted(raw, pedestal, gain):
    """In float64, with NaN for the words that are no measurement."""
    code = raw >> 14
    stage = np.minimum(code, 2)
    energy = ((raw & 0x3FFF).astype(np.float64) - np.choose(stage, pedestal)) / np.choose(stage, gain)
    return np.where((code == 2) | np.isin(raw, ERROR_WORDS), np.nan, energy)


def assert_converted(images, stats, expected):
    np.testing.assert_allclose(images["image"], expected, rtol=1e-5)
    np.testing.assert_array_equal(stats["valid"], (~np.isnan(expected)).sum(axis=(1, 2)))
    np.testing.assert_allclose(stats["sum"], np.nansum(expected, axis=(1, 2)), rtol=1e-5)
    np.testing.assert_allclose(stats["max"], np.nanmax(expected, axis=(1, 2)), rtol=1e-5)


def real_module():
    files = [sample(f"jungfrau/mod5_pedeG{stage}.bin") for stage in range(3)]
    raw = np.fromfile(sample("jungfrau/mod5_raw0.bin"), "<u2").reshape(1, *MODULE)
    pedestal = [np.fromfile(file, "<f4").reshape(MODULE) for file in files]
    return raw, pedestal, {"pedestal": [str(file) for file in files], "gain": GAINS}


@pytest.mark.parametrize("photon_energy", [None, 12.4])
def test_the_real_frame(tmp_path, photon_energy):
    raw, pedestal, settings = real_module()
    expected = converted(raw, pedestal, GAINS) / (photon_energy or 1)
    assert np.bincount(raw.ravel() >> 14).tolist() == [523750, 501, 0, 37]
    assert np.isnan(expected).sum() == 3
    corrections = {"jungfrau": settings | {"photon_energy": photon_energy}}
    data = Analyser(tmp_path, analyses=IMAGES_AND_STATS, corrections=corrections).process(raw)
    assert_converted(data.result("image"), data.result("stats"), expected)
    assert data.result("stats")["saturated"].tolist() == [3]


def test_the_real_frame_integrated(tmp_path):
    raw, pedestal, settings = real_module()
    poni, photons = write_poni(tmp_path / "module.poni", MODULE), converted(raw, pedestal, GAINS) / 12.4
    analyser = Analyser(
        tmp_path,
        analyses={"azimuthal": {"poni": poni.name}},
        corrections={"jungfrau": settings | {"photon_energy": 12.4}},
    )
    assert_agrees(analyser.process(raw).result("azimuthal"), poni, photons, ~np.isnan(photons), {})


@pytest.mark.kernels
def test_each_stage_error_words_and_unusable_calibration(tmp_path):
    shape = (3, 21)
    pedestal, gain = jungfrau_pedestals(shape), jungfrau_gains(shape)
    raw = np.random.default_rng(0).integers(0, 2**16, (2, *shape), np.uint16)
    raw[0, 0, :6] = [*ERROR_WORDS, 0x3FFF]
    raw[:, 1, :2] = [[100], [0x4100]]
    expected = converted(raw, pedestal, gain)
    # Only in G0: the same pixels count in the frame where they are in G1.
    pedestal[0, 1, 0], gain[0, 1, 1], expected[0, 1, :2] = np.nan, 0, np.nan
    np.save(tmp_path / "pedestal.npy", pedestal)
    np.save(tmp_path / "gain.npy", gain)
    corrections = {"jungfrau": {"pedestal": "pedestal.npy", "gain": "gain.npy"}}
    analyser = Analyser(tmp_path, analyses=IMAGES_AND_STATS, corrections=corrections)
    data = analyser.process(raw)
    assert_converted(data.result("image"), data.result("stats"), expected)
    with pytest.raises(UserError, match="needs raw uint16 frames, and these are uint32"):
        analyser.process(raw.astype(np.uint32))


def test_high_gain_with_a_dark_and_a_flat(tmp_path):
    shape, random = (8, 33), np.random.default_rng(0)
    pedestal, gain = jungfrau_pedestals(shape), jungfrau_gains(shape)
    dark, flat = random.uniform(0.5, 2, (2, *shape)).astype(np.float32)
    files = {"pedestal": pedestal, "gain": np.concatenate([gain, 2.5 * gain[:1]]), "dark": dark, "flat": flat}
    for name, array in files.items():
        np.save(tmp_path / name, array)
    raw = random.integers(0, 2**16, (2, *shape), np.uint16)
    raw[0, 0, 0] = 0x3FFF
    expected = (converted(raw, pedestal, files["gain"][[3, 1, 2]]) - dark) / flat
    expected[raw == 0x3FFF] = np.nan
    jungfrau = {"pedestal": "pedestal.npy", "gain": "gain.npy", "high_gain": True}
    corrections = {"jungfrau": jungfrau, "dark": "dark.npy", "flat": "flat.npy"}
    data = Analyser(tmp_path, analyses=IMAGES_AND_STATS, corrections=corrections).process(raw)
    assert_converted(data.result("image"), data.result("stats"), expected)
    overloads = np.isin(raw, [0x3FFF, 0xC000]).sum(axis=(1, 2))
    np.testing.assert_array_equal(data.result("stats")["saturated"], overloads)


def drifting(shape, count, drift_adu):
    """Read noise and sparse photons, but for an empty first row, on pedestals that drift steadily."""
    random = np.random.default_rng(3)
    photons = random.poisson(0.2, (count, *shape)) * (np.arange(shape[0]) > 0)[:, None]
    drift = np.linspace(0, 1, count)[:, None, None] * drift_adu * random.choice([-1, 1], shape)
    adc = (
        jungfrau_pedestals(shape)[0] + drift + 12.4 * GAINS[0] * photons + random.normal(0, 12, photons.shape)
    )
    return np.rint(adc).astype(np.uint16), photons


def tracking(folder, shape, track, **sections):
    np.save(folder / "pedestal", jungfrau_pedestals(shape))
    conversion = {"pedestal": "pedestal.npy", "gain": GAINS, "photon_energy": 12.4, "track": track}
    return Analyser(folder, analyses={"image": {}}, corrections={"jungfrau": conversion}, **sections)


def test_tracking_follows_a_drift_of_a_photon(tmp_path):
    raw, photons = drifting(shape := (4, 32), 6000, drift_adu=500)
    images = tracking(tmp_path, shape, 100).process(raw).result("image")["image"]
    assert np.abs(images[-1000:, 0].mean(axis=0)).max() < 0.05
    np.testing.assert_array_equal(np.rint(images), photons)
    untracked = tracking(tmp_path, shape, None).process(raw).result("image")["image"]
    assert np.abs(untracked[-1000:, 0].mean(axis=0)).min() > 0.8


@pytest.mark.kernels
def test_tracking_depends_on_no_batch_or_earlier_call_and_leaves_other_stages(tmp_path):
    raw, _ = drifting(shape := (3, 11), 24, drift_adu=100)
    raw[20, 0, :3] = 0x4000 | 9000, 0xC000 | 9000, 0xFFFF
    analyser = tracking(tmp_path, shape, 4)
    first, second = (analyser.process(raw).result("image")["image"] for _ in range(2))
    in_fours = tracking(tmp_path, shape, 4, ring={"batch_size": 1024}).process(raw).result("image")["image"]
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, in_fours)
    expected = converted(raw[20], jungfrau_pedestals(shape), GAINS) / 12.4
    np.testing.assert_allclose(first[20, 0, :3], expected[0, :3], rtol=1e-5)
