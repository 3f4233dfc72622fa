"""A second virtual dataset in the master, which shows its frames as (rows, columns, y, x) of a raster."""

from collections.abc import Iterator

import h5py
import numpy as np

from ingestd.config.scan import Scan
from ingestd.files.nexus.maps import describe_images
from ingestd.files.nexus.nodes import require_group
from ingestd.files.nxmx.rows import Rows
from ingestd.files.nxmx.storage import fill_value


def create_scan_view(parent: h5py.Group, frames: h5py.Dataset, rows: Rows, scan: Scan) -> None:
    """Make `scan/data` in `parent`. It refers to `frames`, and not to the data files."""
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_fill_value(fill_value(frames.dtype))
    shape, period = frames.shape[1:], scan.frames_per_row
    own, theirs = h5py.h5s.create_simple((*scan.shape, *shape)), h5py.h5s.create_simple(frames.shape)
    for first, last in rows.ranges.tolist():
        to_row = int(rows.of(np.array([first]))[0]) - first
        for lines, steps, column in _pieces(scan, max(first, 0), min(last + 1, scan.frame_count)):
            own.select_hyperslab(
                (lines.start, column, 0, 0),
                (len(lines), 1, 1, 1),
                (lines.step, 1, 1, 1),
                (1, len(steps), *shape),
            )
            start = lines.start * period + steps.start + to_row
            theirs.select_hyperslab(
                (start, 0, 0), (len(lines), 1, 1), (lines.step * period, 1, 1), (len(steps), *shape)
            )
            creation.set_virtual(own, b".", frames.name.encode(), theirs)
    group = require_group(parent, "scan", "NXdata")
    own.select_all()
    h5py.h5d.create(group.id, b"data", h5py.h5t.py_create(frames.dtype), own, creation)
    describe_images(group, scan.origin or (0, 0), scan.step_sizes, scan.unit)


def _pieces(scan: Scan, first: int, stop: int) -> Iterator[tuple[range, range, int]]:
    """Divide the frames from `first` up to `stop` into what one mapping can hold.

    A piece is some lines of the scan, the steps along each of them, and the column of the first step.
    """
    period, columns = scan.frames_per_row, scan.shape[1]
    while first < stop:
        line, step = divmod(first, period)
        lines = range(line, line + (1 if step else max(1, (stop - first) // period)))
        steps = range(step, min(columns, stop - line * period))
        first = lines.stop * period
        forward, backward = (
            (lines[line % 2 :: 2], lines[1 - line % 2 :: 2]) if scan.serpentine else (lines, None)
        )
        if forward and steps:
            yield forward, steps, step
        # HDF5 cannot reverse a selection. But one column of all backward lines ascends on both sides.
        if backward:
            yield from ((backward, range(one, one + 1), columns - 1 - one) for one in steps)
