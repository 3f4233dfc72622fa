"""`xpcs` with 20 rings over half the frame, and scikit-beam on the same frames."""

import functools
import importlib.util
import tempfile
import time
from pathlib import Path

import numpy as np

from testbed.xpcs import reference_g2

REGIONS = 20
BUFFERS = 8
LEVELS = 16
_INVALID = 65535
_PEER_FRAMES = 64


def labels_for(shape):
    """Rings of equal area about the centre."""
    rows, columns = np.indices(shape)
    by_radius = np.argsort(np.hypot(rows - shape[0] / 2, columns - shape[1] / 2), axis=None, kind="stable")
    labels, used = np.zeros(shape, np.int32), len(by_radius) // 2
    labels.flat[by_radius[:used]] = 1 + np.arange(used) * REGIONS // used
    return labels


@functools.cache
def _folder_with_labels(shape):
    folder = tempfile.TemporaryDirectory(prefix="ingestd-benchmark-")
    np.save(Path(folder.name, "labels.npy"), labels_for(shape))
    return folder


def settings(shape):
    labels = f"{_folder_with_labels(shape).name}/labels.npy"
    return {"type": "xpcs", "labels": labels, "buffers": BUFFERS, "levels": LEVELS}


def check_summary(summary, frames, count):
    """Check the first level's lags for a series that cycles through `frames`, and that all others are there.

    The reference would take minutes on the whole series, so each distinct pair is weighted by its number.
    """
    labels = np.where((frames == _INVALID).any(axis=0), 0, labels_for(frames.shape[1:]))
    assert np.isfinite(summary["g2"]).all()
    assert summary["lag"][-1] >= min(count // 2, (BUFFERS - 1) << (LEVELS - 1)), summary["lag"]
    for region in range(REGIONS):
        values = frames[:, labels == region + 1].astype(np.float64)
        products, means = values @ values.T / values.shape[1], values.mean(axis=1)
        for lag in range(BUFFERS):
            earlier, later = np.arange(count - lag) % len(frames), np.arange(lag, count) % len(frames)
            expected = products[earlier, later].mean() / (means[earlier].mean() * means[later].mean())
            np.testing.assert_allclose(summary["g2"][lag, region], expected, rtol=1e-5)


def scikit_beam(frames, runs):
    """Its rate on decoded frames in memory, if it is installed. The frames repeat, and g2 must be right."""
    if importlib.util.find_spec("skbeam") is None:
        return
    from skbeam.core.correlation import multi_tau_auto_corr

    # It knows no invalid pixels, so they are taken out of the regions.
    labels = np.where((frames == _INVALID).any(axis=0), 0, labels_for(frames.shape[1:]))
    series = frames[np.arange(_PEER_FRAMES) % len(frames)]
    _, expected = reference_g2(series, labels, BUFFERS, LEVELS)

    def run():
        began = time.perf_counter()
        g2, _ = multi_tau_auto_corr(LEVELS, BUFFERS, labels, series)
        seconds = time.perf_counter() - began
        np.testing.assert_allclose(g2, expected, rtol=1e-5)
        return {"seconds": seconds, "frames_per_s": _PEER_FRAMES / seconds}

    yield "scikit-beam", [run() for _ in range(runs)]
