"""Dark frames with known faults, and pedestals computed from them in the plainest way."""

import numpy as np

from tests.formats.senders import SLS_END, sls_message

SHAPE = (16, 32)
CODES = (0, 1, 3)
LEVELS = (2400, 13500, 14100)


def dark_frames(count=100, seed=0, shape=SHAPE):
    """As (stage, frame, row, column)."""
    random = np.random.default_rng(seed)
    pedestals = np.reshape(LEVELS, (3, 1, 1, 1)) + random.uniform(-100, 100, (3, 1, *shape))
    adc = np.rint(pedestals + random.normal(0, 8, (3, count, *shape))).astype(np.uint16)
    return adc | np.array(CODES, np.uint16).reshape(3, 1, 1, 1) << 14


def reference(frames):
    """Each pixel's mean and deviation in the stage that its gain bits name, and 0 where it has no reading."""
    frames = frames.reshape(-1, *frames.shape[-2:])
    by_stage = [
        np.ma.array(frames & 0x3FFF, mask=(frames >> 14 != code) | (frames == 0xFFFF)) for code in CODES
    ]
    means = np.array([one.mean(axis=0).filled(0) for one in by_stage])
    return means, np.array([one.std(axis=0).filled(0) for one in by_stage])


def assert_as_the_reference(group, frames):
    pedestals, noise = reference(frames)
    np.testing.assert_array_equal(group["gains"], pedestals.astype(np.float32))
    np.testing.assert_allclose(group["gainsRMS"], noise, rtol=1e-6, atol=1e-4)


def sls_series(frames, series=1, word=0, **keys):
    """slsReceiver's messages. `word` has the bits of `detSpec3` other than the forced gain."""
    keys = {"fileIndex": series, "detType": 3} | keys
    forced = [int(np.median(frame >> 14)) << 12 for frame in frames]
    images = [
        sls_message(frame, index, **{"detSpec3": forced[index] | word} | keys)
        for index, frame in enumerate(frames)
    ]
    return [*images, SLS_END]


def sls_run(darks, **keys):
    return [
        message for stage, frames in enumerate(darks) for message in sls_series(frames, stage + 1, **keys)
    ]
