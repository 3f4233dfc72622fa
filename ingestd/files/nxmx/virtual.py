"""The master's virtual dataset, which puts the rows of the data files in the order of their frames."""

from collections.abc import Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from ingestd.files.nxmx.data_header import DATASET
from ingestd.files.nxmx.rows import Numbers, Rows, runs_of
from ingestd.files.nxmx.storage import fill_value
from ingestd.series.ranges import Ranges

# HDF5's time to build or read a selection grows with the square of its blocks.
_MOST_BLOCKS = 128
_NO_FRAMES = np.empty(0, np.int64)

Mapping = tuple[Ranges, Ranges]
"""Rows of the master, and as many rows of a data file."""
Selections = tuple[h5py.h5s.SpaceID, h5py.h5s.SpaceID]
"""A mapping as HDF5 takes it."""


class Contents:
    """Which frames a data file has."""

    def __init__(self, first_frame: int | None) -> None:
        """With `first_frame`, each frame's row follows from its number. Without, frames are appended."""
        self.first_frame = first_frame
        self.row_count = 0
        self._frames = _NO_FRAMES
        self._added: list[Numbers] = []
        self._selected: tuple[Any, list[Selections]] = None, []

    def add(self, frames: Numbers) -> None:
        if self.first_frame is None:
            self._added.append(frames)
            self.row_count += len(frames)
        else:
            self.row_count = max(self.row_count, int(frames.max()) - self.first_frame + 1)

    def selections(self, rows: Rows, shape: tuple[int, int]) -> list[Selections]:
        def select(mappings: Iterable[Mapping]) -> list[Selections]:
            return [
                (_selection(own, len(rows), shape), _selection(theirs, self.row_count, shape))
                for own, theirs in mappings
            ]

        if self.first_frame is not None:
            last_frame = self.first_frame + self.row_count - 1
            overlap = (rows.ranges[:, 1] >= self.first_frame) & (rows.ranges[:, 0] <= last_frame)
            own = rows.ranges[overlap].clip(self.first_frame, last_frame)
            return select((rows.of(one)[None], one[None] - self.first_frame) for one in own)
        if self._added:
            self._frames, self._added = np.concatenate([self._frames, *self._added]), []
        # Where files take turns, selecting is most of the work of publishing, so it is not done again.
        # Rows are only ever inserted, so those of this file have not moved if its outermost ones have not.
        state = self.row_count, rows.of(np.array([self._frames.min(), self._frames.max()])).tolist()
        if state != self._selected[0]:
            self._selected = state, select(_ascending_mappings(rows.of(self._frames)))
        for own_rows, _ in self._selected[1]:
            own_rows.set_extent_simple((len(rows), *shape))
        return self._selected[1]


def _ascending_mappings(targets: Numbers) -> Iterator[Mapping]:
    """HDF5 pairs the rows of two selections in ascending order, so each mapping must ascend on both sides."""
    sources = np.arange(len(targets))
    while len(targets):
        # Taken from the end, one frame with a far higher number does not leave all those behind it over.
        forward = targets == np.maximum.accumulate(targets)
        backward = targets == np.minimum.accumulate(targets[::-1])[::-1]
        chosen = forward if forward.sum() >= backward.sum() else backward
        own, theirs = targets[chosen], sources[chosen]
        targets, sources = targets[~chosen], sources[~chosen]
        steps = np.diff(own), np.diff(theirs)
        breaks = np.flatnonzero((steps[0] != 1) | (steps[1] != 1)) + 1
        is_regular = len(own) > 1 and all(step.min() == step.max() for step in steps)
        cuts = breaks[:0] if is_regular else breaks[_MOST_BLOCKS - 1 :: _MOST_BLOCKS]
        yield from zip(map(runs_of, np.split(own, cuts)), map(runs_of, np.split(theirs, cuts)), strict=True)


def create_virtual(
    group: h5py.Group, shape: tuple[int, int], dtype: np.dtype[Any], rows: Rows, files: dict[str, Contents]
) -> None:
    """Make `data` in `group`. `files` are named without their folder, so that they can be moved together."""
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_fill_value(fill_value(dtype))
    for name, contents in files.items():
        for own, theirs in contents.selections(rows, shape):
            creation.set_virtual(own, name.replace("%", "%%").encode(), DATASET.encode(), theirs)
    space = h5py.h5s.create_simple((len(rows), *shape))
    h5py.h5d.create(group.id, b"data", h5py.h5t.py_create(dtype), space, creation)


def _selection(ranges: Ranges, row_count: int, shape: tuple[int, int]) -> h5py.h5s.SpaceID:
    space = h5py.h5s.create_simple((row_count, *shape))
    firsts, lengths = ranges[:, 0], ranges[:, 1] - ranges[:, 0] + 1
    if len(strides := np.unique(np.diff(firsts))) == 1 and lengths.min() == lengths.max():
        space.select_hyperslab(
            (firsts[0], 0, 0), (len(firsts), 1, 1), (strides[0], 1, 1), (lengths[0], *shape)
        )
        return space
    space.select_none()
    for first, length in zip(firsts.tolist(), lengths.tolist(), strict=True):
        space.select_hyperslab((first, 0, 0), (1, 1, 1), block=(length, *shape), op=h5py.h5s.SELECT_OR)
    return space
