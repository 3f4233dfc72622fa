"""A sparse matrix of bins x pixels, cut up so that azimuthal.cl reads frames in order.

A frame is divided into rectangular *tiles*. The entries that one bin has in one tile form a *run*, which
is stored as whole *segments* of 16 entries. A *patch* is a tile with as many of its runs as a work-group
can hold, a segment for each work-item. All patches are thus about the same work, however long a bin is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.corrections import Shape

SEGMENT = 16
TILE_COLUMNS = 64
# The distance between a tile's rows. It is odd, so that the pixels of a column lie in different banks of a
# GPU's local memory.
PITCH = TILE_COLUMNS + 3
_PIXELS_PER_LANE = 8
# Longer runs are split, because a single work-item adds up a run's segments while the others wait.
_MAX_RUN_SEGMENTS = 16

PATCH = np.dtype([(name, np.uint32) for name in ("origin", "rows", "columns", "first_run", "end_run")])

Integers = NDArray[np.integer[Any]]


def max_tile_rows(lanes: int) -> int:
    return lanes * _PIXELS_PER_LANE // TILE_COLUMNS


@dataclass(frozen=True)
class TiledMatrix:
    patches: NDArray[np.void]
    run_starts: NDArray[np.uint32]
    """The index of each run's first segment, followed by the total number of segments."""
    offsets: NDArray[np.uint16]
    """Segments x 16: row * PITCH + column within the tile. Padding points just beyond the largest tile."""
    weights: NDArray[np.float32]
    bin_starts: NDArray[np.uint32]
    """Where each bin's runs begin in `bin_runs`, and then the number of runs."""
    bin_runs: NDArray[np.uint32]

    def weights_times(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        """Each entry's weight times its pixel in `image`. The values of padding entries are meaningless."""
        rows, columns = np.divmod(np.arange(int(self.offsets.max()) + 1, dtype=np.int32), PITCH)
        pixels = (rows * image.shape[1] + columns)[self.offsets]
        segments = self.run_starts[self.patches["end_run"]] - self.run_starts[self.patches["first_run"]]
        pixels += np.repeat(self.patches["origin"].astype(np.int32), segments)[:, None]
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(image.take(pixels, mode="clip") * self.weights, np.float32)


@dataclass(frozen=True)
class _Runs:
    """The entries sorted by tile and then by bin, and the runs that they form."""

    order: Integers
    lengths: Integers
    tiles: Integers
    bins: Integers

    @property
    def segments(self) -> Integers:
        return -(-self.lengths // SEGMENT)


def tile_matrix(
    bins: Integers, pixels: Integers, weights: NDArray[np.float32], bin_count: int, shape: Shape, lanes: int
) -> TiledMatrix:
    """Tile a sparse matrix, into patches of at most `lanes` segments.

    `bins`, `pixels` and `weights` list the matrix's entries, with the entries of each bin next to each other.
    """
    rows, columns = np.divmod(pixels, shape[1])
    across = -(-shape[1] // TILE_COLUMNS)

    def runs_for(height: int) -> _Runs:
        tiles = rows // height * across + columns // TILE_COLUMNS
        return _find_runs(tiles, bins, min(_MAX_RUN_SEGMENTS, lanes) * SEGMENT)

    # A tile with more segments than one patch holds is read once for each of its patches. Reduce the tiles'
    # height until few tiles need a second patch.
    height = max_tile_rows(lanes)
    runs = runs_for(height)
    loads = np.bincount(runs.tiles, runs.segments)
    if (crowded := np.quantile(loads[loads > 0], 0.9)) > lanes:
        height = max(1, int(0.95 * height * lanes / crowded))
        runs = runs_for(height)

    run_starts = _starts(runs.segments)
    first_runs = _first_runs(runs.tiles, run_starts, lanes)
    patches = np.empty(len(first_runs) - 1, PATCH)
    tile_rows, tile_columns = np.divmod(runs.tiles[first_runs[:-1]], across)
    top, left = tile_rows * height, tile_columns * TILE_COLUMNS
    patches["origin"] = top * shape[1] + left
    patches["rows"] = np.minimum(height, shape[0] - top)
    patches["columns"] = np.minimum(TILE_COLUMNS, shape[1] - left)
    patches["first_run"], patches["end_run"] = first_runs[:-1], first_runs[1:]

    places = _places(runs, run_starts)
    offsets = np.full((run_starts[-1], SEGMENT), max_tile_rows(lanes) * PITCH, np.uint16)
    offsets.ravel()[places] = (rows % height * PITCH + columns % TILE_COLUMNS)[runs.order]
    placed_weights = np.zeros(offsets.shape, np.float32)
    placed_weights.ravel()[places] = weights[runs.order]
    return TiledMatrix(
        patches,
        run_starts.astype(np.uint32),
        offsets,
        placed_weights,
        _starts(np.bincount(runs.bins, minlength=bin_count)).astype(np.uint32),
        np.argsort(runs.bins, kind="stable").astype(np.uint32),
    )


def _starts(lengths: Integers) -> Integers:
    return np.concatenate([[0], np.cumsum(lengths)])


def _ranks(lengths: Integers) -> Integers:
    """The ranges from 0 to each length, concatenated: [2, 3] gives [0, 1, 0, 1, 2]."""
    starts = _starts(lengths)
    return np.arange(starts[-1], dtype=np.int32) - np.repeat(starts[:-1].astype(np.int32), lengths)


def _find_runs(tiles: Integers, bins: Integers, longest: int) -> _Runs:
    # Narrow the keys, because NumPy sorts keys of up to 16 bits in linear time.
    order = np.argsort(tiles.astype(np.min_scalar_type(int(tiles.max()))), kind="stable")
    tiles, bins = tiles[order], bins[order]
    firsts = np.flatnonzero(np.concatenate([[True], (tiles[1:] != tiles[:-1]) | (bins[1:] != bins[:-1])]))
    pieces = -(-np.diff(firsts, append=len(order)) // longest)
    firsts = np.repeat(firsts, pieces) + _ranks(pieces) * longest
    return _Runs(order, np.diff(firsts, append=len(order)), tiles[firsts], bins[firsts])


def _first_runs(tiles: Integers, run_starts: Integers, lanes: int) -> Integers:
    """The index of each patch's first run, followed by the total number of runs."""
    ends = np.minimum(
        np.searchsorted(tiles, tiles, side="right"),
        np.searchsorted(run_starts, run_starts[:-1] + lanes, side="right") - 1,
    )
    firsts = [0]
    while firsts[-1] < len(tiles):
        firsts.append(int(ends[firsts[-1]]))
    return np.array(firsts)


def _places(runs: _Runs, run_starts: Integers) -> Integers:
    """Each entry's flat index in the segments.

    A run's entries go to its segments round-robin, so that neighbouring work-items read neighbouring pixels.
    """
    slots, segments = np.divmod(_ranks(runs.lengths), np.repeat(runs.segments.astype(np.int32), runs.lengths))
    return np.asarray((np.repeat(run_starts[:-1], runs.lengths) + segments) * SEGMENT + slots)
