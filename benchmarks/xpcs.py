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
