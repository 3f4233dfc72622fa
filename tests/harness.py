"""What most tests need: the testbed's daemon, frames to send it, and checks of its results."""

import time

import numpy as np

from testbed.daemon import DEVICE as DEVICE
from testbed.daemon import IMAGES_AND_STATS as IMAGES_AND_STATS
from testbed.daemon import TIMEOUT_S as TIMEOUT_S
from testbed.daemon import Daemon as Daemon
from testbed.daemon import cpu_seconds_by_thread as cpu_seconds_by_thread
from testbed.daemon import decode as decode
from testbed.daemon import free_address as free_address


def wait_until(condition, what, timeout=TIMEOUT_S):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return result


def random_frames(shape, dtype, count, seed=0):
    """Mostly small counts, which compress, with the type's extremes among them."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    frames = random.poisson(1.5, (count, *shape)).astype(dtype)
    wild = random.random(frames.shape) < 0.02
    if dtype.kind == "f":
        frames += random.normal(0, 1, frames.shape).astype(dtype)
        frames[wild] = random.choice([np.nan, 1e6, -3.5], wild.sum())
    else:
        limits = np.iinfo(dtype)
        frames[wild] = random.choice([limits.min, limits.max, limits.max - 1, limits.max // 3], wild.sum())
    return frames


def valid_pixels(frames, format="dectris-v2"):
    """`invalid_values: auto`, for a stream in that format."""
    if frames.dtype.kind == "f":
        return ~np.isnan(frames)
    limits = np.iinfo(frames.dtype)
    if format == "array":
        return np.ones(frames.shape, bool)
    valid = (frames != limits.max) & ((frames != limits.min) | (frames.dtype.kind == "u"))
    if format.startswith("dectris") and limits.max == 2**32 - 1:
        valid &= frames != 2**32 - 2
    return valid


def assert_stats(result, frames, valid):
    """`frames` and `valid` have a row for each row of the result."""
    exact = frames.dtype.kind != "f"
    values = frames.astype(np.int64 if exact else np.float64)
    largest = [frame[ok].max() if ok.any() else 0 for frame, ok in zip(values, valid, strict=True)]
    assert result["sum"].dtype == result["max"].dtype == values.dtype
    np.testing.assert_array_equal(result["valid"], valid.sum(axis=(1, 2)))
    if exact:
        np.testing.assert_array_equal(result["sum"], np.where(valid, values, 0).sum(axis=(1, 2)))
        np.testing.assert_array_equal(result["max"], largest)
    else:
        np.testing.assert_allclose(result["sum"], np.where(valid, values, 0).sum(axis=(1, 2)), rtol=1e-6)
        np.testing.assert_allclose(result["max"], largest, rtol=1e-6)


def assert_came_through(outcome, frames, *, count=None, format="dectris-v2", channel=None, in_order=True):
    """The series cycled through `frames`; `image` and `stats` must show just that."""
    count = len(frames) if count is None else count
    images, stats = outcome.result("image", channel), outcome.result("stats", channel)
    for result in (images, stats):
        numbers = result["frame"].tolist()
        assert (numbers if in_order else sorted(numbers)) == list(range(count))
    native = frames.astype(frames.dtype.newbyteorder("<"))
    assert images["image"].dtype == native.dtype
    assert images["image"].shape[1:] == native.shape[1:]
    assert images["image"].tobytes() == native[images["frame"] % len(frames)].tobytes()
    expected = native[stats["frame"] % len(frames)]
    assert_stats(stats, expected, valid_pixels(expected, format))
    assert outcome.ledger["complete"], outcome.ledger
