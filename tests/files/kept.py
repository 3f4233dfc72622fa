"""What the tests of `output.files` share: reading a master back, and a daemon whose disk can be stopped."""

import sys
from pathlib import Path
from typing import NamedTuple

import h5py
import hdf5plugin  # noqa: F401
import numpy as np

from ingestd.simulator.streams import make_stream
from tests.harness import random_frames

FRAMES = random_frames((32, 40), "uint16", 7)
# A frame is a hit if its one bright pixel is.
HIT = {"type": "regions", "regions": {"corner": {"rect": {"rows": [0, 1], "columns": [0, 1]}}}}
FRAMES[:, 0, 0] = [0, 9, 0, 0, 9, 9, 0]
HITS = (1, 4, 5)

_STOPPABLE = """
import errno, os, sys, time
from ingestd.__main__ import main

def stoppable(name, call):
    def wait_and_call(*arguments):
        while os.path.exists(sys.argv[2] + ".stop-" + name):
            open(sys.argv[2] + ".stopped-" + name, "w").close()
            time.sleep(0.01)
        return call(*arguments)
    setattr(os, name, wait_and_call)

def failing(name, call):
    def call_or_fail(descriptor, *arguments):
        is_ours = "/kept/" in os.readlink(f"/proc/self/fd/{descriptor}")
        result = call(descriptor, *arguments)
        if is_ours and os.path.exists(sys.argv[2] + ".quota"):
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return result
    setattr(os, name, call_or_fail)

for name in ("pwrite", "pwritev", "close"):
    failing(name, getattr(os, name))
stoppable("pwritev", os.pwritev)
stoppable("fsync", os.fsync)
main()
"""
WITH_STOPPABLE_DISK = [sys.executable, "-c", _STOPPABLE]
"""Its `pwritev` or `fsync` waits while CONFIG.stop-NAME exists, and makes CONFIG.stopped-NAME meanwhile.

While CONFIG.quota exists, writing and closing fail, as they do on NFS.
"""


class Kept(NamedTuple):
    frame: list
    present: list
    data: np.ndarray
    complete: bool


def master_of(saved, suffix="_master.h5"):
    [path] = [Path(name) for name in saved["files"] if name.endswith(suffix)]
    return path


def read_master(path):
    with h5py.File(path) as file:
        own = file["entry/ingestd"]
        data = file["entry/data/data"][...]
        return Kept(own["frame"][...].tolist(), own["present"][...].tolist(), data, own["complete"][()])


def assert_kept(path, frames, rows, absent=()):
    """The master has these rows, of a series that cycles through `frames`."""
    kept = read_master(path)
    assert kept.frame == list(rows)
    assert kept.present == [row not in absent for row in rows]
    expected = frames[np.array(kept.frame, int) % len(frames)].astype(frames.dtype.newbyteorder("<"))
    limits = np.iinfo(frames.dtype) if frames.dtype.kind != "f" else None
    expected[np.logical_not(kept.present)] = (limits.min or limits.max) if limits else np.nan
    assert kept.data.dtype == expected.dtype
    np.testing.assert_array_equal(kept.data, expected)
    return kept


def counts(saved):
    return tuple(saved[name] for name in ("written", "vetoed", "unwritten"))


def stream_of(series, count=7, format="dectris-v2", frames=FRAMES, encoding=None, **options):
    return make_stream(format, frames, encoding, count=count, series=series, **options)


def spoiled(message):
    """The same Stream V1 image, with a block that only decoding shows to be damaged."""
    return [*message[:2], message[2][:16] + b"\xff" * (len(message[2]) - 16), *message[3:]]
