"""Masks, darks, flats and the invalid-pixel rule, as `stats` and `image` show them."""

import numpy as np
import pytest

from ingestd.errors import ConfigError
from ingestd.simulator.streams import make_stream
from tests.harness import assert_stats, random_frames, valid_pixels
from tests.rig import Rig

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


def assert_corrected(results, frames, valid, mask=0, dark=0.0, flat=1.0):
    """Against float64, to 1e-6 of the signal and the dark before they cancel."""
    valid = valid & (mask == 0) & np.isfinite(dark) & np.isfinite(flat) & (flat > 0)
    with np.errstate(all="ignore"):
        values = np.where(valid, (frames.astype(np.float64) - dark) / flat, np.nan)
        scale = np.where(valid, (np.abs(frames.astype(np.float64)) + dark) / flat, np.nan)

    def assert_close(ours, reduce):
        expected = reduce(values)
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(expected))
        assert not (np.abs(ours - expected) > 1e-6 * reduce(scale)).any()

    stats = results["stats"]
    assert (stats["sum"].dtype, stats["max"].dtype) == (np.float64, np.float64)
    np.testing.assert_array_equal(stats["valid"], valid.sum(axis=(1, 2)))
    assert_close(stats["sum"], lambda pixels: np.nansum(pixels, axis=(1, 2)))
    assert_close(stats["max"], lambda pixels: np.nanmax(pixels, axis=(1, 2)))
    assert results["image"]["image"].dtype == results["binned"]["image"].dtype == np.float32
    assert_close(results["image"]["image"], lambda pixels: pixels)
    assert_close(results["binned"]["image"], lambda pixels: binned(pixels[::2], 4))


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
    results = Rig(tmp_path, analyses=ANALYSES, corrections=save(tmp_path, **files) | rule).process(frames)
    largest = np.finfo(dtype).max if dtype == "float32" else np.iinfo(dtype).max
    valid = (frames.astype(np.float64) >= -100) & (frames != 2) & (frames != largest)
    assert_corrected(results, frames, valid, **files)


@pytest.mark.parametrize("name", ["dark", "flat"])
def test_a_dark_or_a_flat_alone(tmp_path, name):
    frames, files = random_frames(SHAPE, "uint16", 3), {name: calibration(SHAPE)[name]}
    results = Rig(tmp_path, analyses=ANALYSES, corrections=save(tmp_path, **files)).process(frames)
    assert_corrected(results, frames, valid_pixels(frames), **files)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [*((dtype, SHAPE) for dtype in TYPES), pytest.param("uint16", (9, 31), marks=pytest.mark.kernels)],
    ids=str,
)
def test_masks_and_a_range_leave_integers_exact(tmp_path, dtype, shape):
    frames, mask = random_frames(shape, dtype, 3), calibration(shape)["mask"]
    own_mask = np.random.default_rng(5).random(shape) < 0.1
    corrections = save(tmp_path, mask=mask) | {"valid_range": [0.5, 1e12]}
    results = Rig(tmp_path, analyses=ANALYSES, corrections=corrections).process(frames, mask=own_mask)
    valid = valid_pixels(frames) & (frames >= 0.5) & (mask == 0) & ~own_mask
    assert_stats(results["stats"], frames, valid)
    assert results["image"]["image"].tobytes() == frames.tobytes()
    expected = binned(np.where(valid, frames.astype(np.float64), np.nan)[::2], 4)
    np.testing.assert_allclose(results["binned"]["image"], expected, rtol=1e-6)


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
    stats = Rig(tmp_path, corrections=rule).process(frames, flagged=flagged)["stats"]
    assert [stats[name][0] for name in ("valid", "sum", "max")] == [
        len(kept),
        sum(kept),
        max(kept, default=0),
    ]


def test_a_sum_survives_the_cancelling_of_a_large_dark(tmp_path):
    random = np.random.default_rng(0)
    frames = random.integers(20000, 40000, (2, 500, 700)).astype(np.uint16)
    dark = np.full((500, 700), 30000.25)
    stats = Rig(tmp_path, corrections=save(tmp_path, dark=dark)).process(frames)["stats"]
    np.testing.assert_allclose(stats["sum"], (frames - dark).sum(axis=(1, 2)), rtol=1e-9)


def test_float_frames_that_are_negative_infinite_or_wholly_invalid(tmp_path):
    frames = np.full((3, 5, 7), -2, np.float32)
    frames[1, 2, 3], frames[2] = np.inf, np.nan
    stats = Rig(tmp_path).process(frames)["stats"]
    assert stats["sum"].tolist() == [-70, np.inf, 0]
    assert stats["max"].tolist() == [-2, np.inf, 0]
    assert stats["valid"].tolist() == [35, 35, 0]


def test_every_goes_by_frame_number_and_a_bin_may_exceed_the_frame(tmp_path):
    frames = random_frames((10, 13), "uint16", 6)
    analyses = {"image": {"every": 3}, "mean": {"type": "image", "bin": 1000}}
    results = Rig(tmp_path, analyses=analyses).process(frames, numbers=[9, 1, 2, 3, 4, 6], batch=2, lost=[3])
    assert results["image"]["frame"].tolist() == [9, 6]
    np.testing.assert_array_equal(results["image"]["image"], frames[[0, 5]])
    means = [frame[frame != 65535].mean() for frame in frames[[0, 1, 2, 4, 5]]]
    np.testing.assert_allclose(results["mean"]["image"], np.reshape(means, (5, 1, 1)), rtol=1e-6)


def test_each_channel_has_its_own_files(tmp_path):
    first, second = calibration(SHAPE, 1), calibration((20, 30), 2)
    corrections = {
        "mask": {"a": save(tmp_path, mask_a=first["mask"])["mask_a"]},
        "dark": save(tmp_path, a=first["dark"], b=second["dark"]),
    }
    rig = Rig(tmp_path, analyses=ANALYSES, corrections=corrections)
    frames = random_frames(SHAPE, "uint16", 3)
    small = frames[:, :20, :30]
    assert_corrected(
        rig.process(frames, channel="a"), frames, valid_pixels(frames), first["mask"], first["dark"]
    )
    assert_corrected(rig.process(small, channel="b"), small, valid_pixels(small), dark=second["dark"])
    assert_stats(rig.process(frames, channel="c")["stats"], frames, valid_pixels(frames))


def test_batch_boundaries_change_no_bit(tmp_path):
    corrections = save(tmp_path, **calibration(SHAPE)) | {"invalid_values": [2, "max"]}
    rig, frames = (
        Rig(tmp_path, analyses=ANALYSES, corrections=corrections),
        random_frames(SHAPE, "uint16", 23),
    )
    whole = rig.process(frames)
    for batch in (1, 2, 9):
        for name, arrays in rig.process(frames, batch=batch).items():
            for key, values in arrays.items():
                assert values.tobytes() == whole[name][key].tobytes(), (batch, name, key)


def test_files_that_disagree_are_refused(tmp_path):
    with pytest.raises(
        ConfigError, match=r"dark\.npy\) is 5 x 4 but .*mask\.npy\) is 4 x 5; one is transposed"
    ):
        Rig(tmp_path, corrections=save(tmp_path, mask=np.zeros((4, 5)), dark=np.zeros((5, 4))))


def test_a_series_of_another_shape_is_dropped_and_the_daemon_lives_on(tmp_path, start_daemon):
    mask = calibration((40, 50))["mask"]
    daemon = start_daemon(corrections=save(tmp_path, mask=mask), analyses={"stats": {}})
    for series, (rows, columns) in enumerate([(50, 40), (41, 50)], start=1):
        frames = random_frames((rows, columns), "uint16", 3)
        outcome = daemon.run(make_stream("dectris-v2", frames, series=series).messages())
        assert outcome.counts("processed", "dropped", "failed", "complete") == (0, 3, [[0, 2]], False)
        assert not outcome.results
        complaint = f"is 40 x 50 but the frames are {rows} x {columns}"
        [line] = [line for line in daemon.log.splitlines() if complaint in line]
        assert "mask.npy" in line
        assert ("it is transposed" in line) == (rows == 50)

    frames = random_frames((40, 50), "uint16", 3)
    outcome = daemon.run(make_stream("dectris-v2", frames, series=3).messages())
    assert outcome.ledger["complete"]
    assert_stats(outcome.result("stats"), frames, valid_pixels(frames) & (mask == 0))
