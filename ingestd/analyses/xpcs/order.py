"""Puts a series' frames in order: which to store in the ring, and which to correlate, when.

Frames are correlated in chunks that are counted from the series' first frame, and a frame is late by its
place in the stream alone. So no bit of the result depends on where batches begin.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Float32 sums over more frames than this would lose too much on bright pixels.
_MAX_CHUNK_FRAMES = 128
_MIN_CHUNK_FRAMES = 16


class Store(NamedTuple):
    """Store the frames at these positions of the batch."""

    first: int
    end: int


class Correlate(NamedTuple):
    """Correlate these frames, counted from `origin`. Only the first `filled` of them can be in the ring."""

    origin: int
    begin: int
    end: int
    filled: int


def chunk_frames(window: int) -> int:
    return max(_MIN_CHUNK_FRAMES, min(_MAX_CHUNK_FRAMES, window // 2))


class FrameOrder:
    def __init__(self, window: int) -> None:
        self.window = window
        self._chunk = chunk_frames(window)
        self.ring_frames = window + self._chunk
        self.late_count = 0
        self.most_behind = 0
        """How far any frame has been behind the highest number before it."""
        self.spacing = 0
        """The greatest common divisor of the distances between frames."""
        self._origin: int | None = None
        self._highest = -1
        self._done = 0

    @property
    def length(self) -> int:
        """From the first frame to the last, with those that are lost."""
        return 0 if self._origin is None else self._highest + 1 - self._origin

    def take(self, frames: NDArray[np.int64]) -> tuple[NDArray[np.int64], list[Store | Correlate]]:
        """Returns each frame's row in the ring, or -1 if it is late, and what to launch."""
        highest = np.maximum(np.maximum.accumulate(frames), self._highest)
        behind = highest - frames
        is_late = behind >= self.window
        self.late_count += int(is_late.sum())
        self.most_behind = max(self.most_behind, int(behind.max()))
        rows = np.where(is_late, -1, frames % self.ring_frames)
        if is_late.all():
            return rows, []
        # The origin cannot move once a chunk is done, since a frame before that chunk is late.
        lowest = int(frames[~is_late].min())
        known = lowest if self._origin is None else self._origin
        self.spacing = int(np.gcd.reduce(frames - known, initial=self.spacing))
        self._origin = origin = min(known, lowest)

        launches: list[Store | Correlate] = []
        reach, first = highest - origin, 0
        while first < len(frames):
            # Make room for the next frame: take the chunks that it leaves no frame in time for.
            closed = (int(reach[first]) + 1 - self.window) // self._chunk * self._chunk
            if closed > self._done:
                launches += self._correlations(closed)
                self._done = closed
            end = int(np.searchsorted(reach - self._done, self.ring_frames - 1))
            # That is at least one frame, since the next is now less than a window and a chunk ahead.
            launches.append(Store(first, end))
            self._highest, first = int(highest[end - 1]), end
        return rows, launches

    def remaining(self) -> list[Correlate]:
        """What would correlate all the frames that wait. It changes nothing here."""
        return self._correlations(self.length)

    def _correlations(self, end: int) -> list[Correlate]:
        origin, begin, launches = self._origin or 0, self._done, []
        while begin < end:
            # All that lies beyond the stored frames is lost, and goes into one launch.
            filled = min(self._chunk, end - begin) if begin < self.length else 0
            launches.append(Correlate(origin, begin, begin + filled if filled else end, filled))
            begin = launches[-1].end
        return launches
