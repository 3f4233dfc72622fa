"""The kernels that keep a frame for the dashboard, and bin a part of it."""

import numpy as np
import pyopencl as cl
import pytest

from ingestd.device.context import kernel_source
from ingestd.pipeline.chains import FrameSpec
from testbed.processing import Analyser, workspace

pytestmark = pytest.mark.kernels

COUNT, VECTORS = 300, 37


@pytest.mark.parametrize(
    ("corrupt", "least", "chosen"),
    [([], 0, 299), ([298, 299], 0, 297), (range(COUNT), 0, None), ([], 5, 280), ([280], 5, 3), ([], 9, None)],
)
def test_the_last_sound_frame_with_enough_spots_is_kept(corrupt, least, chosen):
    device = workspace().device
    frames = np.arange(1, COUNT * VECTORS * 4 + 1, dtype=np.uint32).reshape(COUNT, -1)
    status, found = np.zeros((2, COUNT), np.int32)
    status[list(corrupt)], found[[3, 280, 290]] = 1, [8, 5, 4]
    kept, inputs = (
        device.allocate(16 * (VECTORS + 1)),
        [device.upload(one) for one in (frames, status, found)],
    )
    kernel = cl.Kernel(device.build(kernel_source("keep_frame.cl"), {}), "keep_last")
    sizes = np.int32(least), np.uint32(COUNT), np.uint32(VECTORS)
    kernel(device.side_queue, (5 * device.group_size,), (device.group_size,), *inputs, *sizes, kept)
    expected = np.zeros(4 * VECTORS, np.uint32) if chosen is None else frames[chosen]
    assert device.download(kept, np.uint32, (4 * VECTORS + 4,)).tolist() == [*expected, 0, 0, 0, 0]


def test_a_window_has_the_means_of_valid_pixels_up_to_the_frames_edge(tmp_path):
    frame = np.random.default_rng(0).integers(0, 1000, (11, 13)).astype(np.uint16)
    frame[3:6, 6:10] = 65535
    chain, validity = (
        Analyser(tmp_path, analyses={"stats": {}}).chains().get(FrameSpec("0", frame.shape, frame.dtype))
    )
    feed, device = chain.feed, chain.feed.device
    pixels, image = device.upload(frame), device.allocate(4 * 3 * 3)
    batch = feed.batch(device.side_queue, np.zeros(1, np.int64), pixels, validity, validity)
    feed.kernel("image.cl", "bin_window", arguments=[None, *[np.uint32] * 4]).over(
        batch, 3, 3, image, 3, 6, 3, 3
    )
    padded = np.ma.masked_equal(np.pad(frame[3:, 6:], ((0, 1), (0, 2)), constant_values=65535), 65535)
    expected = padded.reshape(3, 3, 3, 3).mean(axis=(1, 3)).filled(np.nan)
    np.testing.assert_allclose(device.download(image, np.float32, (3, 3)), expected, rtol=1e-6)
