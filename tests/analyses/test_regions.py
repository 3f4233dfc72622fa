"""`regions` against NumPy in float64."""

import numpy as np
import pytest

from ingestd.errors import ConfigError, UserError
from tests.harness import random_frames, valid_pixels
from tests.processing import Analyser


def rect(top, bottom, left, right):
    return {"rect": {"rows": [top, bottom], "columns": [left, right]}}


def annulus(row, column, inner, outer):
    return {"annulus": {"center": [row, column], "inner": inner, "outer": outer}}


# Not in alphabetical order. Pixels lie exactly on the radii 5 and 13.
SHAPES = {
    "ring": annulus(12, 15, 5, 13),
    "disk": annulus(10.5, 20.25, 0, 7.5),
    "off_centre": annulus(-30, 400, 100, 390),
    "all": rect(0, 10_000, 0, 10_000),
    "pixel": rect(3, 4, 7, 8),
    "outside": rect(9000, 9001, 0, 5),
}


def weights_of(region, shape, folder):
    rows, columns = np.indices(shape)
    if "weights" in region:
        return np.load(folder / region["weights"]).astype(np.float64)
    if "rect" in region:
        (top, bottom), (left, right) = region["rect"]["rows"], region["rect"]["columns"]
        return (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)
    ring = region["annulus"]
    distance = np.sqrt((rows - ring["center"][0]) ** 2 + (columns - ring["center"][1]) ** 2)
    return (ring["inner"] <= distance) & (distance < ring["outer"])


def assert_regions(result, values, valid, regions, folder=None):
    """Integer `values` in regions without weights must sum exactly."""
    values = np.where(valid, values, 0).astype(np.float64 if values.dtype.kind == "f" else np.int64)
    weights = np.array([weights_of(region, values.shape[1:], folder) for region in regions.values()])
    total = np.einsum("fyx,ryx->fr", values, weights)
    assert result["sum"].dtype == total.dtype
    if total.dtype == np.int64:
        np.testing.assert_array_equal(result["sum"], total)
    else:
        np.testing.assert_allclose(result["sum"], total, rtol=1e-5)
    if "center_of_mass" in result:
        moments = [
            np.einsum("fyx,ryx->fr", values * (1.0 * at), weights) for at in np.indices(values.shape[1:])
        ]
        centers = np.stack(moments, axis=-1) / np.where(total == 0, np.nan, total)[..., None]
        np.testing.assert_allclose(
            result["center_of_mass"], centers, 1e-12 if total.dtype == np.int64 else 1e-5
        )


def analyser_for(folder, regions, corrections=None, center_of_mass=True, **more):
    settings = {"type": "regions", "regions": regions, "center_of_mass": center_of_mass, **more}
    return Analyser(folder, analyses={"roi": settings}, corrections=corrections)


def with_weights(folder, shape):
    random = np.random.default_rng(5)
    np.save(folder / "dense.npy", random.uniform(-0.2, 1, shape))
    np.save(folder / "sparse.npy", (random.random(shape) < 0.08).astype(">u2") * 3)
    return SHAPES | {"dense": {"weights": "dense.npy"}, "sparse": {"weights": "sparse.npy"}}


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "center_of_mass"), [("uint16", True), ("int32", True), ("uint16", False), ("float32", False)]
)
def test_shapes_on_small_frames(tmp_path, dtype, center_of_mass):
    frames = random_frames((23, 37), dtype, 2)
    result = analyser_for(tmp_path, SHAPES, center_of_mass=center_of_mass).process(frames).result("roi")
    assert ("center_of_mass" in result) == center_of_mass
    assert_regions(result, frames, valid_pixels(frames), SHAPES)


@pytest.mark.kernels
def test_weights(tmp_path):
    frames = random_frames((23, 37), "uint16", 2)
    regions = with_weights(tmp_path, (23, 37))
    result = analyser_for(tmp_path, regions).process(frames).result("roi")
    assert_regions(result, frames, valid_pixels(frames), regions, tmp_path)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int8"])
def test_large_regions_of_extreme_values_are_exact(tmp_path, dtype):
    frames, limits = random_frames((515, 1031), dtype, 3), np.iinfo(dtype)
    frames[1], frames[2] = limits.max - 1, limits.min + 1
    mask = np.random.default_rng(1).random(frames.shape[1:]) < 0.001
    result = analyser_for(tmp_path, SHAPES).process(frames, mask=mask).result("roi")
    assert_regions(result, frames, valid_pixels(frames) & ~mask, SHAPES)


def test_hundreds_of_regions(tmp_path):
    random = np.random.default_rng(2)
    regions = {}
    for number in range(150):
        row, column, inner, width = (random.integers(0, 200, 4) / [2, 2, 8, 16]).tolist()
        regions[f"ring{number}"] = annulus(row, column, inner, inner + width + 0.25)
        regions[f"box{number}"] = rect(int(row), int(row + width) + 1, int(column), int(column + inner) + 1)
    frames = random_frames((96, 96), "uint16", 5)
    assert_regions(
        analyser_for(tmp_path, regions).process(frames).result("roi"), frames, valid_pixels(frames), regions
    )


def test_a_faint_signal_on_a_dark_has_the_same_bits_in_any_batch(tmp_path):
    shape, random = (301, 523), np.random.default_rng(3)
    dark, flat = (random.uniform(*span, shape).astype(np.float32) for span in ((900, 1100), (0.8, 1.2)))
    flat[5, 5:9] = 0
    np.save(tmp_path / "dark.npy", dark)
    np.save(tmp_path / "flat.npy", flat)
    frames = np.rint(dark + random.normal(1, 5, (7, *shape))).astype(np.uint16)
    frames[random.random(frames.shape) < 0.01] = 65535
    regions = with_weights(tmp_path, shape)
    analyser = analyser_for(tmp_path, regions, {"dark": "dark.npy", "flat": "flat.npy"})

    result = analyser.process(frames).result("roi")
    values = (frames - dark.astype(np.float64)) / np.where(flat > 0, flat, 1)
    assert_regions(result, values, valid_pixels(frames) & (flat > 0), regions, tmp_path)
    for batch in (1, 3):
        order = random.permutation(len(frames))
        again = analyser.process(frames[order], numbers=order.tolist(), batch=batch).result("roi")
        for name in ("sum", "center_of_mass"):
            assert again[name].tobytes() == result[name].tobytes()


def test_an_infinite_pixel_reaches_only_the_regions_that_weigh_it(tmp_path):
    frames, weights = np.ones((1, 4, 8), np.float32), np.ones((4, 8))
    frames[0, 2, 3], weights[2, 3] = np.inf, 0
    np.save(tmp_path / "around.npy", weights)
    regions = {"all": rect(0, 4, 0, 8), "around": {"weights": "around.npy"}}
    result = analyser_for(tmp_path, regions, center_of_mass=False).process(frames).result("roi")
    assert result["sum"].tolist() == [[np.inf, 31]]


def test_a_region_without_pixels_is_reported_once(tmp_path):
    data = analyser_for(tmp_path, SHAPES).process(random_frames((23, 37), "uint16", 2), batch=1)
    assert sum("'outside' has no pixel in frames of 23 x 37" in warning for warning in data.warnings) == 1


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
def test_scan_maps(tmp_path, weighted, shuffled):
    regions = with_weights(tmp_path, (23, 37)) if weighted else SHAPES
    numbers = np.delete(np.arange(15), 5)
    if shuffled:
        np.random.default_rng(4).shuffle(numbers)
    analyser = analyser_for(tmp_path, regions, scan=[3, 4])
    frames, corrupt = random_frames((23, 37), "uint16", 14), numbers.tolist().index(9)
    data = analyser.process(frames, numbers=numbers.tolist(), batch=4, lost=[corrupt])

    result, maps = data.result("roi"), data.summary("roi")
    assert maps["sum"].dtype == result["sum"].dtype
    assert maps["sum"].shape == (len(regions), 3, 4)
    assert np.flatnonzero(~maps["measured"]).tolist() == [5, 9]
    assert maps["beyond_scan"] == 3
    for name in ("sum", "center_of_mass"):
        by_frame = dict(zip(result["frame"], result[name], strict=True))
        absent = 0 if name == "sum" and not weighted else np.nan
        for number in range(12):
            np.testing.assert_array_equal(
                maps[name][:, number // 4, number % 4], by_frame.get(number, absent)
            )


def test_each_channel_has_its_own_weights(tmp_path):
    for name, weight in (("low", 1), ("high", 2)):
        np.save(tmp_path / f"{name}.npy", np.full((4, 6), weight))
    analyser = analyser_for(tmp_path, {"w": {"weights": {"low": "low.npy", "high": "high.npy"}}})
    frames = np.ones((1, 4, 6), np.uint16)
    assert [
        analyser.process(frames, channel=name).result("roi")["sum"].item() for name in ("low", "high")
    ] == [24, 48]
    with pytest.raises(UserError, match=r"regions\.w\.weights has no file for this channel"):
        analyser.process(frames, channel="other")
    with pytest.raises(UserError, match=r"is 4 x 6 but the frames are 6 x 4 .* transposed"):
        analyser.process(frames.reshape(1, 6, 4), channel="low")


@pytest.mark.parametrize(
    ("regions", "more", "message"),
    [
        ({}, {}, "roi.regions: is empty"),
        ({"a": None}, {}, "regions.a: needs exactly one of"),
        ({"a": rect(0, 1, 0, 1) | annulus(0, 0, 0, 1)}, {}, "regions.a: needs exactly one of"),
        ({"a": rect(5, 5, 0, 1)}, {}, r"a.rect.rows: \[5, 5\] holds no pixel"),
        ({"a": rect(-1, 5, 0, 1)}, {}, r"a.rect.rows\[0\]: "),
        ({"a": annulus(0, 0, 4, 4)}, {}, "a.annulus.outer: must be more than inner"),
        ({"a": annulus(float("nan"), 0, 0, 4)}, {}, r"a.annulus.center\[0\]: "),
        ({"a": {"weights": "nan.npy"}}, {}, "has 4 weights that are NaN"),
        ({"a": {"weights": "2.npy"}, "b": {"weights": "3.npy"}}, {}, "2.npy is 2 x 2, .*3.npy is 3 x 3"),
        (SHAPES, {"scan": [0, 4]}, r"scan\[0\]: "),
        (SHAPES, {"scan": [100_000, 100_000]}, "scan: its maps would take"),
    ],
)
def test_mistakes_are_named(tmp_path, regions, more, message):
    for name, weights in (("nan", np.full((2, 2), np.nan)), ("2", np.ones((2, 2))), ("3", np.ones((3, 3)))):
        np.save(tmp_path / f"{name}.npy", weights)
    with pytest.raises(ConfigError, match=message):
        analyser_for(tmp_path, regions, **more)
