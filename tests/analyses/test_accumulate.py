"""`accumulate` against NumPy in float64."""

import numpy as np
import pytest

from ingestd.pipeline.chains import FrameSpec
from tests.harness import random_frames, valid_pixels
from tests.processing import Analyser, bits_of

ANALYSES = {"total": {"type": "accumulate"}}


def assert_images(summary, values, valid):
    values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
    count, total = valid.sum(axis=0), np.where(valid, values, 0).sum(axis=0)
    largest = np.where(count, np.where(valid, values, -(2**40)).max(axis=0), 0)
    assert summary["sum"].dtype == summary["max"].dtype == values.dtype
    np.testing.assert_array_equal(summary["count"], count, strict=True)
    if values.dtype == np.int64:
        np.testing.assert_array_equal(summary["sum"], total)
        np.testing.assert_array_equal(summary["max"], largest)
    else:
        np.testing.assert_allclose(summary["sum"], total, rtol=1e-5)
        np.testing.assert_allclose(summary["max"], largest, rtol=1e-5)
    mean = total / np.where(count, count, np.nan)
    np.testing.assert_allclose(summary["mean"], mean, rtol=0 if values.dtype == np.int64 else 1e-5)


def accumulated(analyser, frames, **options):
    data = analyser.process(frames, **options)
    assert data.results == [], "there is no result for a frame"
    return data.summary("total")


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32"])
def test_masked_pixels_and_corrupt_frames_are_left_out(tmp_path, dtype):
    frames = random_frames((7, 19), dtype, 40)
    if frames.dtype.kind != "u":
        frames[:, 2, 2] = -7
    mask = np.eye(7, 19, 3, bool)
    valid = valid_pixels(frames) & ~mask
    valid[[0, 37]] = False
    summary = accumulated(Analyser(tmp_path, analyses=ANALYSES), frames, mask=mask, lost=[0, 37], batch=35)
    assert_images(summary, frames, valid)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("uint16", (515, 1031)), ("uint32", (96, 96)), ("int8", (1, 1))]
)
def test_integers_are_exact_in_any_batches_and_order(tmp_path, dtype, shape):
    frames, analyser = random_frames(shape, dtype, 9), Analyser(tmp_path, analyses=ANALYSES)
    for batch in (9, 4, 1):
        order = np.random.default_rng(batch).permutation(9)
        summary = accumulated(analyser, frames[order], numbers=order.tolist(), batch=batch)
        assert_images(summary, frames, valid_pixels(frames))


def test_a_faint_signal_on_a_dark(tmp_path):
    shape, random = (33, 47), np.random.default_rng(3)
    dark, flat = (random.uniform(*span, shape).astype(np.float32) for span in ((900, 1100), (0.8, 1.2)))
    np.save(tmp_path / "dark.npy", dark)
    np.save(tmp_path / "flat.npy", flat)
    frames = np.rint(dark + random.normal(1, 5, (2000, *shape))).astype(np.uint16)
    frames[random.random(frames.shape) < 0.01] = 65535
    analyser = Analyser(tmp_path, analyses=ANALYSES, corrections={"dark": "dark.npy", "flat": "flat.npy"})

    summary = accumulated(analyser, frames)
    assert_images(summary, (frames - dark.astype(np.float64)) / flat, valid_pixels(frames))
    for name, image in accumulated(analyser, frames[::-1], batch=77).items():
        np.testing.assert_allclose(image, summary[name], rtol=1e-6)


@pytest.mark.parametrize("form", ["parallel", "serial"])
def test_float_sums_have_the_same_bits_in_any_batches(tmp_path, form):
    """Each slice gets enough frames to fold its residue, and the values are too far apart to sum exactly."""
    shape, count, random = (3, 5), 8300, np.random.default_rng(4)
    frames = random.standard_normal((count, *shape), np.float32)
    frames *= np.exp(8 * random.random(frames.shape, np.float32))
    np.save(tmp_path / "flat.npy", random.uniform(0.5, 2, shape))
    analyser = Analyser(tmp_path, form, analyses=ANALYSES, corrections={"flat": "flat.npy"})
    whole = bits_of(analyser.process(frames, lost=[5]))
    for batch in (31, 257, 1000):
        assert bits_of(analyser.process(frames, lost=[5], batch=batch)) == whole


def test_infinite_pixels_stay_infinite(tmp_path):
    frames = np.ones((3, 1, 3), np.float32)
    frames[0, 0, :2] = np.inf, -np.inf
    summary = accumulated(Analyser(tmp_path, analyses=ANALYSES), frames, batch=1)
    assert summary["sum"].tolist() == [[np.inf, -np.inf, 3]]
    assert summary["max"].tolist() == [[np.inf, 1, 1]]


@pytest.mark.parametrize(("dtype", "value"), [("uint16", 65533), ("uint32", 2**32 - 3), ("float32", 0.1)])
def test_millions_of_frames(tmp_path, dtype, value):
    """One full batch stays on the device, and is added a thousand times."""
    chain, validity = (
        Analyser(tmp_path, analyses=ANALYSES).chains().get(FrameSpec("0", (2, 4), np.dtype(dtype)))
    )
    feed, summary = chain.feed, chain.steps[0].plan.begin_series()
    device, count = feed.device, feed.max_frames
    pixels = np.full(count * feed.stride_bytes // feed.dtype.itemsize, value, dtype)
    buffers = device.upload(pixels), device.allocate(4 * count), validity
    batch = feed.batch(device.compute_queue, np.arange(count), *buffers)
    for _ in range(1000):
        summary.enqueue(batch)
    device.wait(batch.last_event)

    images = {array.name: array.values for array in summary.finish()}
    assert 1000 * count > 4e6
    assert (images["count"] == 1000 * count).all()
    if feed.exact:
        assert (images["sum"] == 1000 * count * value).all()
    else:
        np.testing.assert_allclose(images["mean"], float(pixels[0]), rtol=1e-7)
