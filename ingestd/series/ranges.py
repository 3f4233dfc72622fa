"""Sets of frame numbers, as ranges or as every n-th."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_RANGES = 10_000

Ranges = NDArray[np.int64]
"""Rows of inclusive [first, last], ascending and not overlapping."""
NO_RANGES: Ranges = np.empty((0, 2), np.int64)


def ranges_of(flags: NDArray[np.bool_], first_frame: int) -> Ranges:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return (edges.reshape(-1, 2) - [0, 1] + first_frame).astype(np.int64)


def union(pieces: Iterable[Ranges]) -> Ranges:
    rows = np.concatenate([NO_RANGES, *pieces])
    if not len(rows):
        return rows
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    reach = np.maximum.accumulate(rows[:, 1])
    opens = np.concatenate([[True], rows[1:, 0] - 1 > reach[:-1]])
    return np.column_stack([rows[opens, 0], reach[np.roll(opens, -1)]])


def gaps_in(seen: Ranges, first: int, last: int) -> Ranges:
    gaps = []
    for low, high in seen.tolist():
        if low > last:
            break
        if low > first:
            gaps.append((first, low - 1))
        first = max(first, high + 1)
    if first <= last:
        gaps.append((first, last))
    return np.array(gaps, np.int64).reshape(-1, 2)


class Due(NamedTuple):
    """The frames that a sender streams: those whose number is `phase` modulo `every`."""

    every: int = 1
    phase: int = 0

    def among(self, first: int, last: int) -> range:
        return range(first + (self.phase - first) % self.every, last + 1, self.every)

    def count_among(self, first: int, last: int) -> int:
        return max(0, (last - self.phase) // self.every - (first - 1 - self.phase) // self.every)

    def count_in(self, ranges: Ranges) -> int:
        return sum(self.count_among(first, last) for first, last in ranges.tolist())

    def ranges_in(self, ranges: Ranges) -> Ranges:
        """The first MAX_RANGES ranges of the frames that are due."""
        if self.every == 1:
            return ranges[:MAX_RANGES]
        frames = (frame for first, last in ranges.tolist() for frame in self.among(first, last))
        return np.fromiter(itertools.islice(frames, MAX_RANGES), np.int64).repeat(2).reshape(-1, 2)

    def flags(self, frames: NDArray[np.int64]) -> NDArray[np.bool_]:
        flags: NDArray[np.bool_] = frames % self.every == self.phase
        return flags


EVERY_FRAME = Due()
