"""`azimuthal` against pyFAI, and the cache of its matrices."""

import os

import cbor2
import numpy as np
import pyFAI
import pytest

from ingestd.analyses import array_cache
from ingestd.analyses.azimuthal_matrix import MatrixBuilder
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_config
from ingestd.errors import ConfigError, UserError
from ingestd.pipeline.chains import FrameSpec
from tests.analyses.azimuthal_reference import SHAPE, assert_agrees, write_poni
from tests.commands import sample
from tests.harness import random_frames, valid_pixels
from tests.processing import Analyser

SPLITS = ["no", "bbox", "full"]
FRAMES = random_frames(SHAPE, "uint16", 3)
VALID = valid_pixels(FRAMES)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(array_cache, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def poni(tmp_path):
    return write_poni(tmp_path / "geometry.poni")


@pytest.fixture
def make_analyser(tmp_path, poni):
    def make_analyser(settings=None, **images):
        for name, image in images.items():
            np.save(tmp_path / f"{name}.npy", image)
        analysis = {"type": "azimuthal", "poni": poni.name} | (settings or {})
        corrections = {name: f"{name}.npy" for name in images}
        return Analyser(tmp_path, analyses={"iq": analysis}, corrections=corrections)

    return make_analyser


@pytest.fixture
def builds(monkeypatch):
    """The shapes for which pyFAI was asked for a matrix."""
    shapes, build = [], MatrixBuilder._build

    def counted(self, shape, *arguments):
        shapes.append(shape)
        return build(self, shape, *arguments)

    monkeypatch.setattr(MatrixBuilder, "_build", counted)
    return shapes


def calibration(shape):
    random = np.random.default_rng(1)
    mask = random.random(shape) < 0.05
    mask[: shape[0] // 8, : shape[1] // 8] = True
    dark, flat = random.uniform(0.5, 2, (2, *shape)).astype(np.float32)
    return {"mask": mask, "dark": dark, "flat": flat}


def decoded(chunk, shape):
    """By the bitshuffle library, which owes nothing to our decoder."""
    bitshuffle = pytest.importorskip("bitshuffle")
    return bitshuffle.decompress_lz4(np.frombuffer(chunk, np.uint8, offset=12), shape, np.dtype("u2"))


@pytest.mark.kernels
@pytest.mark.parametrize("corrected", [False, True])
def test_a_small_detector(make_analyser, poni, corrected):
    shape = (9, 67)
    write_poni(poni, shape)
    files = calibration(shape) if corrected else {}
    # Enough frames that a work-group has several to do.
    frames, settings = random_frames(shape, "uint16", 17) | 4, {"bins": 3 if corrected else 40}
    analyser = make_analyser(settings, **files)
    assert_agrees(
        analyser.process(frames).result("iq"), poni, frames, valid_pixels(frames), settings, **files
    )


@pytest.mark.kernels
def test_a_tile_with_several_patches(make_analyser, poni):
    shape, settings = (9, 67), {"bins": 600}
    write_poni(poni, shape)
    frames, analyser = random_frames(shape, "uint16", 2), make_analyser(settings)
    result = analyser.process(frames).result("iq")
    assert_agrees(result, poni, frames, valid_pixels(frames), settings)
    chain, _ = analyser.chains(frames.nbytes).get(FrameSpec("0", shape, frames.dtype))
    assert chain.steps[0].plan.matrix.patches > 2  # the frame has two tiles


@pytest.mark.parametrize("split", [*SPLITS, "pseudo"])
@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("sectors", [{}, {"sectors": 7}])
def test_each_splitting(make_analyser, poni, split, corrected, sectors):
    settings = {"split": split, "bins": 60} | sectors
    files, frames = (calibration(SHAPE), FRAMES | 2) if corrected else ({}, FRAMES)
    result = make_analyser(settings, **files).process(frames).result("iq")
    assert result["intensity"].shape == (3, *sectors.values(), 60)
    assert_agrees(result, poni, frames, valid_pixels(frames), settings, **files)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bins": 1},
        {"bins": 5000},
        {"unit": "2th_deg", "radial_range": [5, 25.5]},
        {"unit": "q_A^-1", "radial_range": [0, 20]},
        {"unit": "r_mm", "solid_angle": False},
        {"unit": "log(q.nm)_None", "bins": 30},
        {"polarization": 0.95, "azimuth_range": [-100, 35]},
        {"polarization": 0},
        {"errors": "counts"},
        {"sectors": 1},
        {"sectors": 360, "bins": 100, "radial_range": [3, 30], "azimuth_range": [-180, 90]},
    ],
    ids=str,
)
def test_settings_mean_what_they_do_in_pyfai(make_analyser, poni, split, settings):
    settings = settings | {"split": split}
    assert_agrees(make_analyser(settings).process(FRAMES).result("iq"), poni, FRAMES, VALID, settings)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int8", "int16", "int32", "float32"])
def test_each_pixel_type(make_analyser, poni, dtype):
    frames, settings = random_frames(SHAPE, dtype, 2), {"bins": 50}
    result = make_analyser(settings).process(frames, flagged=dtype != "float32").result("iq")
    assert_agrees(result, poni, frames, valid_pixels(frames), settings)


def test_the_first_pixel_is_split_like_any_other(make_analyser):
    """pyFAI is no oracle for it in 2D, so compare a pixel as the first with the same as the second."""
    settings = {"split": "full", "sectors": 90, "radial_range": [0, 50], "azimuth_range": [-180, 180]}
    frames, mask = np.zeros((1, *SHAPE), np.uint16), np.zeros(SHAPE, bool)
    frames[0, 0, :2], mask[0, 0] = [65535, 1000], True
    second = make_analyser(settings).process(frames).result("iq")["intensity"]
    first = make_analyser(settings, mask=mask).process(frames).result("iq")["intensity"]
    assert (second > 0).sum() > 3
    np.testing.assert_allclose(first, second, rtol=1e-6)


def test_an_infinite_pixel_spoils_only_its_own_bin(make_analyser):
    frames = np.ones((1, *SHAPE), np.float32)
    frames[0, 0, 0] = np.inf
    result = (
        make_analyser({"bins": 20, "split": "no", "solid_angle": False})
        .process(frames, flagged=False)
        .result("iq")
    )
    assert sorted(result["intensity"][0]) == [1] * 19 + [np.inf]


@pytest.mark.parametrize("split", SPLITS)
def test_the_real_diffraction_frame(make_analyser, poni, split):
    shape, chunk = (2167, 2070), sample("v1_eiger1_4m/streamfile_12").read_bytes()
    write_poni(poni, shape)
    frames, files = decoded(chunk, shape)[None], calibration(shape)
    files["dark"] /= 10
    result = make_analyser({"split": split}, **files).process_chunks([chunk], shape, "uint16").result("iq")
    assert_agrees(result, poni, frames, valid_pixels(frames), {"split": split}, **files)


def test_the_real_16m_frame(make_analyser, poni):
    message = cbor2.loads(sample("v2_eiger2_16m/image.cbor").read_bytes())
    shape, pixels = message["data"]["threshold_1"].value
    shape, chunk = tuple(shape), pixels.value.value[2]
    write_poni(poni, shape)
    frames, settings = decoded(chunk, shape)[None], {"split": "no"}
    result = make_analyser(settings).process_chunks([chunk], shape, "uint16").result("iq")
    assert_agrees(result, poni, frames, valid_pixels(frames), settings)


@pytest.mark.parametrize("settings", [{"bins": 100}, {"bins": 3000}, {"bins": 30, "sectors": 12}], ids=str)
def test_batch_boundaries_and_corrupt_neighbours_change_no_bit(make_analyser, settings):
    frames, analyser = random_frames(SHAPE, "uint16", 200), make_analyser(settings, **calibration(SHAPE))
    whole = analyser.process(frames).result("iq")
    for batch, count in ((1, 20), (7, 40), (77, 200)):
        cut = analyser.process(frames[:count], batch=batch, lost=[3]).result("iq")
        assert cut["frame"].tolist() == [0, 1, 2, *range(4, count)]
        for name in ("intensity", "sigma"):
            assert cut[name].tobytes() == whole[name][cut["frame"]].tobytes()


def test_only_the_mask_file_narrows_the_automatic_range(make_analyser, poni):
    settings = {"bins": 40}
    outer = pyFAI.load(str(poni)).center_array(SHAPE, "q_nm^-1") > 25
    whole = make_analyser(settings).process(FRAMES).result("iq")["radial"]

    narrowed = make_analyser(settings, mask=outer).process(FRAMES).result("iq")
    assert narrowed["radial"][-1] < 26 < whole[-1]
    assert_agrees(narrowed, poni, FRAMES, VALID, settings, mask=outer)

    by_stream = make_analyser(settings).process(FRAMES, mask=outer).result("iq")
    ones = np.ones(SHAPE, np.float32)
    by_flat = (
        make_analyser(settings, dark=0 * ones, flat=np.where(outer, 0, ones)).process(FRAMES).result("iq")
    )
    for result in (by_stream, by_flat):
        np.testing.assert_array_equal(result["radial"], whole)
        assert np.isnan(result["intensity"][:, -1]).all()
        assert_agrees(result, poni, FRAMES, VALID & ~outer, settings)


def test_a_detector_models_gaps_are_masked_with_a_mask_file_or_without(make_analyser, poni):
    poni.write_text(
        "Detector: Pilatus200k\nDistance: 0.1\nPoni1: 0.03\nPoni2: 0.04\nRot1: 0\nRot2: 0\nRot3: 0\n"
    )
    gaps = pyFAI.load(str(poni)).detector.mask
    frames = np.where(gaps, 1000, 1).astype(np.uint16)[None]
    settings = {"bins": 10, "unit": "2th_deg", "solid_angle": False}
    for files in ({}, {"mask": np.zeros_like(gaps)}):
        result = make_analyser(settings, **files).process(frames).result("iq")
        np.testing.assert_allclose(result["intensity"], 1, rtol=1e-5)
        assert_agrees(result, poni, frames, [gaps == 0], settings, **files)


@pytest.mark.parametrize("sectors", [{}, {"sectors": 4}])
def test_an_azimuth_range_may_cross_180_degrees(make_analyser, poni, sectors):
    integrator = pyFAI.load(str(poni))
    # Without counts above -180 degrees, a result that stopped at 180 would be all zeros.
    frames = (integrator.center_array(SHAPE, "chi_deg") < 0).astype(np.uint16)[None]
    settings = {"bins": 10, "azimuth_range": [150, 210], "solid_angle": False} | sectors
    result = make_analyser(settings).process(frames).result("iq")
    assert 0.4 < result["intensity"][..., :4].mean() < 0.6
    integrator = pyFAI.load(str(poni))
    integrator.setChiDiscAtZero()
    assert_agrees(result, integrator, frames, [True], settings)


def test_a_geometry_without_a_shape_serves_any_frames(make_analyser, poni):
    write_poni(poni, with_shape=False)
    settings = {"bins": 30, "radial_range": [36, 50]}
    analyser = make_analyser(settings)
    analyser.chains().warm_up()
    for frames in (FRAMES, random_frames((90, 200), "uint16", 2)):
        assert_agrees(analyser.process(frames).result("iq"), poni, frames, valid_pixels(frames), settings)


def test_each_channel_has_its_own_geometry(make_analyser, poni, tmp_path):
    other = write_poni(tmp_path / "other.poni", (40, 50), orientation=2)
    analyser = make_analyser({"poni": {"a": poni.name, "b": other.name}})
    small = FRAMES[:, :40, :50]
    assert_agrees(analyser.process(FRAMES, channel="a").result("iq"), poni, FRAMES, VALID, {})
    assert_agrees(analyser.process(small, channel="b").result("iq"), other, small, valid_pixels(small), {})
    with pytest.raises(UserError, match="poni has no file for this channel"):
        analyser.process(FRAMES, channel="c")


def test_one_matrix_is_ready_for_all_pixel_types_before_the_first_frame(make_analyser, builds):
    analyser = make_analyser()
    chains = analyser.chains()
    chains.warm_up()
    assert builds == [SHAPE]
    (narrow, _), (wide, _) = (chains.cached(FrameSpec("0", SHAPE, np.dtype(name))) for name in ("u2", "u4"))
    assert narrow.steps[0].plan.matrix is wide.steps[0].plan.matrix
    analyser.process(FRAMES)
    assert builds == [SHAPE]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unit": "q_nm-1"}, r"did you mean 'q_nm\^-1'"),
        ({"split": "box"}, "did you mean 'bbox'"),
        ({"bins": 0}, "bins"),
        ({"bins": 5000, "sectors": 5000}, "bins times sectors"),
        ({"radial_range": [5, 1]}, "first limit must be below"),
        ({"radial_range": [1, None]}, "two numbers"),
        ({"azimuth_range": [170, -170]}, r"such as \[150, 210\]"),
        ({"azimuth_range": [-90, 200]}, "within"),
        ({"polarization": 95}, "polarization"),
        ({"radial_range": [500, 600]}, r"no unmasked pixel .* radial_range \(in q_nm\^-1\)"),
    ],
    ids=str,
)
def test_bad_settings(make_analyser, settings, message):
    with pytest.raises(ConfigError, match=message):
        make_analyser(settings).chains().warm_up()


def test_split_no_needs_no_quotes(poni):
    file = poni.with_name("ingestd.yaml")
    sockets = "input: {endpoints: ipc://in}\noutput: {publish: ipc://out}\n"
    file.write_text(f"{sockets}analyses: {{azimuthal: {{poni: {poni.name}, split: no}}}}")
    assert load_config(file, SETTINGS_BY_TYPE).analyses["azimuthal"].split == "no"


def test_a_geometry_that_does_not_suit(make_analyser, poni):
    with pytest.raises(UserError, match=r"is 75 x 131 but the frames are 131 x 75 .* transposed"):
        make_analyser().process(FRAMES.transpose(0, 2, 1))
    with pytest.raises(ConfigError, match="no unmasked pixel"):
        make_analyser(mask=np.ones(SHAPE)).chains().warm_up()
    poni.write_text(poni.read_text().replace("Wavelength", "#"))
    with pytest.raises(ConfigError, match=r"has no Wavelength, which q_nm\^-1 needs"):
        make_analyser()


def test_the_cache_is_keyed_on_all_that_shapes_the_matrix(make_analyser, poni, builds, monkeypatch):
    def is_built(settings=None, **files):
        builds.clear()
        make_analyser(settings, **files).process(FRAMES)
        return bool(builds)

    files = calibration(SHAPE)
    assert is_built()
    assert not is_built()
    assert not is_built({"errors": "counts"}, dark=files["dark"], flat=files["flat"])
    changes = {"bins": 9, "sectors": 2, "unit": "r_m", "split": "no", "solid_angle": False, "polarization": 0}
    for key, value in (changes | {"radial_range": [1, 9], "azimuth_range": [1, 9]}).items():
        assert is_built({key: value}), key
    assert is_built(mask=files["mask"])
    assert is_built(mask=~files["mask"])
    for change in ({"distance": 0.0100001}, {"distance": 0.0100002}, {"orientation": 1}, {"pixel1": 76e-6}):
        write_poni(poni, **change)
        assert is_built(), change
    monkeypatch.setattr(pyFAI, "version", "2099.1")
    assert is_built()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content,
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:20000] + bytes([content[20000] ^ 1]) + content[20001:],
    ],
    ids=["none", "empty", "cut short", "one bit"],
)
def test_a_damaged_cache_file_is_replaced(make_analyser, cache, builds, damage):
    first = make_analyser().process(FRAMES).result("iq")
    [file] = cache.iterdir()
    content = file.read_bytes()
    file.write_bytes(damage(content))
    for _ in range(2):
        again = make_analyser().process(FRAMES).result("iq")
        assert all(again[name].tobytes() == first[name].tobytes() for name in first)
    assert len(builds) == (1 if damage(content) == content else 2)


def test_an_unwritable_cache_costs_only_a_warning(make_analyser, poni, cache, caplog):
    cache.write_text("a file where the folder should be")
    assert_agrees(make_analyser().process(FRAMES).result("iq"), poni, FRAMES, VALID, {})
    assert "set XDG_CACHE_HOME" in caplog.text


@pytest.mark.parametrize(("bound", "value"), [("MAX_BYTES", 35_000), ("MAX_FILES", 3)])
def test_the_cache_drops_what_was_used_longest_ago(cache, monkeypatch, bound, value):
    monkeypatch.setattr(array_cache, bound, value)
    arrays = {"values": np.zeros(10_000, np.uint8)}
    for age, key in enumerate("abc"):
        array_cache.cached(key, arrays.copy)
        os.utime(cache / f"{key}.npz", (age + 1, age + 1))
    (cache / "killed.partial").touch()
    os.utime(cache / "killed.partial", (0, 0))
    for key in "ad":
        array_cache.cached(key, arrays.copy)
    assert sorted(file.name for file in cache.iterdir()) == ["a.npz", "c.npz", "d.npz"]
