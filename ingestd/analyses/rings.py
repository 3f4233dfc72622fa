"""Divides a frame into thin rings about the beam, and picks the pixels that measure their background."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A ring with fewer pixels cannot tell a spot from its background, so it is merged with its neighbour.
MIN_RING_PIXELS = 128
_MAX_RINGS = 65000
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Rings:
    ring_of: NDArray[np.uint16]
    """Each pixel's ring. The last ring holds the pixels that are left out, and has no sample."""
    samples: NDArray[np.uint32]
    """Flat pixel indices, ring after ring."""
    starts: NDArray[np.uint32]
    """Where each ring begins in `samples`, and where the last one ends."""

    @property
    def count(self) -> int:
        return len(self.starts) - 1


def distance_from(center: tuple[float, float], shape: tuple[int, int]) -> NDArray[np.float64]:
    rows, columns = (np.arange(size) - at for size, at in zip(shape, center, strict=True))
    return np.asarray(np.sqrt(rows[:, None] ** 2 + columns**2))


def in_pixels(angle: NDArray[Any]) -> NDArray[Any]:
    """Scale a map of the scattering angle so that it typically grows by 1 from pixel to pixel."""
    corners = angle[:-1:4, :-1:4]
    steps = np.hypot(angle[1::4, :-1:4] - corners, angle[:-1:4, 1::4] - corners)
    steps = steps[steps > 0]
    # A detector of one row or column has no such steps.
    step = np.median(steps) if steps.size else np.ptp(angle) / angle.size or 1.0
    return np.asarray(angle / step)


def make_rings(radius: NDArray[Any], used: NDArray[np.bool_], sample_size: int) -> Rings:
    """Divide the `used` pixels into rings one unit of `radius` wide, and sample each ring's pixels."""
    ring_of = np.zeros(radius.shape, np.uint16)
    sizes = np.zeros(0, np.int64)
    if used.any():
        thin = np.floor(radius[used])
        thin = (thin - thin.min()).astype(np.intp)
        joined = _join_small(np.bincount(thin), max(MIN_RING_PIXELS, len(thin) // _MAX_RINGS + 1))[thin]
        sizes = np.bincount(joined)
        ring_of[...] = len(sizes)
        ring_of[used] = joined

    taken = np.minimum(sizes, sample_size)
    starts = np.concatenate([[0], np.cumsum(taken), [taken.sum()]])
    ring = np.repeat(np.arange(len(sizes)), taken)
    turn = np.arange(len(ring)) - starts[ring]
    # Sample one pixel from each equal stretch of the ring, at a varying place. In row order a ring's pixels
    # alternate between its left and right side, so a fixed stride could sample only one side.
    begin, end = (step * sizes[ring] // taken[ring] for step in (turn, turn + 1))
    place = begin + (turn * _GOLDEN_RATIO % 1 * (end - begin)).astype(np.intp)
    by_ring = np.argsort(ring_of, axis=None, kind="stable")
    samples = by_ring[(np.cumsum(sizes) - sizes)[ring] + place]
    return Rings(ring_of, samples.astype(np.uint32), starts.astype(np.uint32))


def _join_small(sizes: NDArray[np.intp], least: int) -> NDArray[np.uint16]:
    """Merge neighbouring rings until each has `least` pixels. Returns the new index of each old ring."""
    joined = np.empty(len(sizes), np.uint16)
    ring, gathered, ahead = 0, 0, int(sizes.sum())
    for index, size in enumerate(sizes.tolist()):
        joined[index] = ring
        gathered, ahead = gathered + size, ahead - size
        if gathered >= least and ahead >= least:
            ring, gathered = ring + 1, 0
    return joined
