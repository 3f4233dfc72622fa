"""Masks, darks, flats and the invalid-pixel rule, as `stats` and `image` show them."""

import numpy as np
import pytest

from ingestd.errors import ConfigError
from tests.harness import assert_stats, random_frames, valid_pixels
from tests.processing import Analyser, bits_of

TYPES = ["uint8", "uint16", "uint32", "int8", "int16", "int32", "float32"]
# More than one tile of `stats`, and a multiple of no vector's length.
SHAPE = (157, 211)
ANALYSES = {"stats": {}, "image": {}, "binned": {"type": "image", "bin": 4, "every": 2}}


def save(folder, **images):
    for name, image in images.items():
        np.save(folder / f"{name}.npy", image)
    return {name: f"{name}.npy" for name in images}


def calibration(shape, seed=0):
    """With a flat and a dark that cannot be used for some pixels, and a corner that is wholly masked."""
    random = np.random.default_rng(seed)
    mask = random.choice([0, 0, 0, 0, 0, 0, 1, -2], shape)
    mask[:4, :4] = 1
    dark, flat = random.uniform(0.5, 2, (2, *shape)).astype(np.float32)
    flat[-1, :4], dark[-1, 4:6] = [0, -1, np.nan, np.inf], [np.nan, np.inf]
    return {"mask": mask, "dark": dark, "flat": flat}


def assert_corrected(data, frames, valid, mask=0, dark=0.0, flat=1.0):
    """Against float64, to 1e-6 of the signal and the dark before they cancel."""
    valid = valid & (mask == 0) & np.isfinite(dark) & np.isfinite(flat) & (flat > 0)
    with np.errstate(all="ignore"):
        values = np.where(valid, (frames.astype(np.float64) - dark) / flat, np.nan)
        scale = np.where(valid, (np.abs(frames.astype(np.float64)) + dark) / flat, np.nan)

    def assert_close(ours, reduce):
        expected = reduce(values)
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(expected))
        assert not (np.abs(ours - expected) > 1e-6 * reduce(scale)).any()

    stats = data.result("stats")
    assert (stats["sum"].dtype, stats["max"].dtype) == (np.float64, np.float64)
    np.testing.assert_array_equal(stats["valid"], valid.sum(axis=(1, 2)))
    assert_close(stats["sum"], lambda pixels: np.nansum(pixels, axis=(1, 2)))
    assert_close(stats["max"], lambda pixels: np.nanmax(pixels, axis=(1, 2)))
    assert data.result("image")["image"].dtype == data.result("binned")["image"].dtype == np.float32
    assert_close(data.result("image")["image"], lambda pixels: pixels)
    assert_close(data.result("binned")["image"], lambda pixels: binned(pixels[::2], 4))


def binned(values, size):
    """The mean of what is not NaN in each square, partial ones included."""
    count, rows, columns = values.shape
    padded = np.pad(values, [(0, 0), (0, -rows % size), (0, -columns % size)], constant_values=np.nan)
    squares = padded.reshape(count, -(-rows // size), size, -(-columns // size), size)
    with np.errstate(invalid="ignore"):
        return np.nansum(squares, axis=(2, 4)) / (~np.isnan(squares)).sum(axis=(2, 4))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [*((dtype, SHAPE) for dtype in TYPES), pytest.param("uint16", (9, 31), marks=pytest.mark.kernels)],
    ids=str,
)
def test_all_corrections_together(tmp_path, dtype, shape):
    frames, files = random_frames(shape, dtype, 3), calibration(shape)
    rule = {"valid_range": [-100, None], "invalid_values": [2, "max"]}
    data = Analyser(tmp_path, analyses=ANALYSES, corrections=save(tmp_path, **files) | rule).process(frames)
    largest = np.finfo(dtype).max if dtype == "float32" else np.iinfo(dtype).max
    valid = (frames.astype(np.float64) >= -100) & (frames != 2) & (frames != largest)
    assert_corrected(data, frames, valid, **files)


@pytest.mark.parametrize("name", ["dark", "flat"])
def test_a_dark_or_a_flat_alone(tmp_path, name):
    frames, files = random_frames(SHAPE, "uint16", 3), {name: calibration(SHAPE)[name]}
    data = Analyser(tmp_path, analyses=ANALYSES, corrections=save(tmp_path, **files)).process(frames)
    assert_corrected(data, frames, valid_pixels(frames), **files)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [*((dtype, SHAPE) for dtype in TYPES), pytest.param("uint16", (9, 31), marks=pytest.mark.kernels)],
    ids=str,
)
def test_masks_and_a_range_leave_integers_exact(tmp_path, dtype, shape):
    frames, mask = random_frames(shape, dtype, 3), calibration(shape)["mask"]
    own_mask = np.random.default_rng(5).random(shape) < 0.1
    corrections = save(tmp_path, mask=mask) | {"valid_range": [0.5, 1e12]}
    data = Analyser(tmp_path, analyses=ANALYSES, corrections=corrections).process(frames, mask=own_mask)
    valid = valid_pixels(frames) & (frames >= 0.5) & (mask == 0) & ~own_mask
    assert_stats(data.result("stats"), frames, valid)
    assert data.result("image")["image"].tobytes() == frames.tobytes()
    expected = binned(np.where(valid, frames.astype(np.float64), np.nan)[::2], 4)
    np.testing.assert_allclose(data.result("binned")["image"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("rule", "flagged", "kept"),
    [
        ({}, True, [0, 1, 2, 65534]),
        ({}, False, [0, 1, 2, 65534, 65535]),
        ({"invalid_values": []}, True, [0, 1, 2, 65534, 65535]),
        ({"invalid_values": ["min", 65534, -1, 1.5]}, True, [1, 2, 65535]),
        ({"invalid_values": ["max"]}, False, [0, 1, 2, 65534]),
        ({"valid_range": [1, 2]}, True, [1, 2]),
        ({"valid_range": [-5, 1.9]}, True, [0, 1]),
        ({"valid_range": [70000, None]}, True, []),
    ],
    ids=str,
)
def test_which_values_are_valid(tmp_path, rule, flagged, kept):
    frames = np.array([[[0, 1, 2, 65534, 65535]]], np.uint16)
    stats = Analyser(tmp_path, corrections=rule).process(frames, flagged=flagged).result("stats")
    assert [stats[name][0] for name in ("valid", "sum", "max")] == [
        len(kept),
        sum(kept),
        max(kept, default=0),
    ]


def test_a_sum_survives_the_cancelling_of_a_large_dark(tmp_path):
    random = np.random.default_rng(0)
    frames = random.integers(20000, 40000, (2, 500, 700)).astype(np.uint16)
    dark = np.full((500, 700), 30000.25)
    stats = Analyser(tmp_path, corrections=save(tmp_path, dark=dark)).process(frames).result("stats")
    np.testing.assert_allclose(stats["sum"], (frames - dark).sum(axis=(1, 2)), rtol=1e-9)


def test_float_frames_that_are_negative_infinite_or_wholly_invalid(tmp_path):
    frames = np.full((3, 5, 7), -2, np.float32)
    frames[1, 2, 3], frames[2] = np.inf, np.nan
    stats = Analyser(tmp_path).process(frames).result("stats")
    assert stats["sum"].tolist() == [-70, np.inf, 0]
    assert stats["max"].tolist() == [-2, np.inf, 0]
    assert stats["valid"].tolist() == [35, 35, 0]


def test_every_goes_by_frame_number_and_a_bin_may_exceed_the_frame(tmp_path):
    frames = random_frames((10, 13), "uint16", 6)
    analyses = {"image": {"every": 3}, "mean": {"type": "image", "bin": 1000}}
    data = Analyser(tmp_path, analyses=analyses).process(
        frames, numbers=[9, 1, 2, 3, 4, 6], batch=2, lost=[3]
    )
    assert data.result("image")["frame"].tolist() == [6, 9]
    np.testing.assert_array_equal(data.result("image")["image"], frames[[5, 0]])
    means = [frame[frame != 65535].mean() for frame in frames[[1, 2, 4, 5, 0]]]
    np.testing.assert_allclose(data.result("mean")["image"], np.reshape(means, (5, 1, 1)), rtol=1e-6)


def test_each_channel_has_its_own_files(tmp_path):
    first, second = calibration(SHAPE, 1), calibration((20, 30), 2)
    corrections = {
        "mask": {"a": save(tmp_path, mask_a=first["mask"])["mask_a"]},
        "dark": save(tmp_path, a=first["dark"], b=second["dark"]),
    }
    analyser = Analyser(tmp_path, analyses=ANALYSES, corrections=corrections)
    frames = random_frames(SHAPE, "uint16", 3)
    small = frames[:, :20, :30]
    assert_corrected(
        analyser.process(frames, channel="a"), frames, valid_pixels(frames), first["mask"], first["dark"]
    )
    assert_corrected(analyser.process(small, channel="b"), small, valid_pixels(small), dark=second["dark"])
    assert_stats(analyser.process(frames, channel="c").result("stats"), frames, valid_pixels(frames))


def test_batch_boundaries_change_no_bit(tmp_path):
    corrections = save(tmp_path, **calibration(SHAPE)) | {"invalid_values": [2, "max"]}
    analyser, frames = (
        Analyser(tmp_path, analyses=ANALYSES, corrections=corrections),
        random_frames(SHAPE, "uint16", 23),
    )
    whole = analyser.process(frames)
    for batch in (1, 2, 9):
        assert bits_of(analyser.process(frames, batch=batch)) == bits_of(whole), batch


def test_files_that_disagree_are_refused(tmp_path):
    with pytest.raises(
        ConfigError, match=r"dark\.npy\) is 5 x 4 but .*mask\.npy\) is 4 x 5; one is transposed"
    ):
        Analyser(tmp_path, corrections=save(tmp_path, mask=np.zeros((4, 5)), dark=np.zeros((5, 4))))
