"""Which frame each row of a master file has."""

import numpy as np
from numpy.typing import NDArray

from ingestd.series.ranges import NO_RANGES, Due, Ranges, union

# A longer run of lost frames gets no rows. It comes from a damaged number, or from a detector that was armed
# for far more frames than it took.
MAX_LOST_ROWS = 1 << 20

Numbers = NDArray[np.int64]


def runs_of(ascending: Numbers) -> Ranges:
    firsts = np.flatnonzero(np.diff(ascending) != 1) + 1
    return np.column_stack([ascending[np.r_[0, firsts]], ascending[np.r_[firsts - 1, -1]]])


class Rows:
    """Ascending frame numbers, kept as ranges, so that a long series takes little memory."""

    def __init__(self, every: int | None) -> None:
        """With `every`, lost frames keep their rows in a stream of each such frame."""
        self.ranges = NO_RANGES
        self._every = every
        self._firsts = np.zeros(1, np.int64)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def add(self, frames: Numbers, span: tuple[int, int] | None = None) -> int:
        """Give rows to frames, and to those lost between them or in `span`. Returns the first row changed."""
        before = self.ranges
        self.ranges = union([before, *([runs_of(np.sort(frames))] if len(frames) else [])])
        if self._every and len(self.ranges):
            self.ranges = union([self.ranges, *self._lost(self._every, span)])
        self._firsts = np.r_[0, (self.ranges[:, 1] - self.ranges[:, 0] + 1).cumsum()]
        common = min(len(before), len(self.ranges))
        differing = np.flatnonzero((before[:common] != self.ranges[:common]).any(axis=1))
        if not len(differing):
            return int(self._firsts[common])
        (old_first, old_last), at = before[differing[0]].tolist(), differing[0]
        return int(self._firsts[at]) + (old_last - old_first + 1 if old_first == self.ranges[at, 0] else 0)

    def of(self, frames: Numbers) -> Numbers:
        """The row of each frame, or -1."""
        if not len(self.ranges):
            return np.full(len(frames), -1)
        at = np.maximum(self.ranges[:, 0].searchsorted(frames, "right") - 1, 0)
        first, last = self.ranges[at].T
        return np.where((first <= frames) & (frames <= last), self._firsts[at] + (frames - first), -1)

    def frames_from(self, first_row: int, stop_row: int) -> Numbers:
        rows = np.arange(first_row, stop_row)
        at = self._firsts.searchsorted(rows, "right") - 1
        frames: Numbers = self.ranges[at, 0] + (rows - self._firsts[at])
        return frames

    def _lost(self, every: int, span: tuple[int, int] | None) -> list[Ranges]:
        ranges = self.ranges
        first, last = span or (ranges.item(0), ranges.item(-1))
        before, after = np.r_[first - 1, ranges[:, 1]], np.r_[ranges[:, 0] - 1, last]
        lengths = after - before
        is_lost = (lengths >= every) | ((lengths > 0) & np.isin(np.arange(len(lengths)), (0, len(ranges))))
        gaps = np.column_stack([before, after])[is_lost & (lengths <= MAX_LOST_ROWS * every)] + [1, 0]
        if every == 1:
            return [gaps]
        due = Due(every, ranges.item(0) % every)
        return [np.array(due.among(*gap), np.int64).repeat(2).reshape(-1, 2) for gap in gaps.tolist()]
