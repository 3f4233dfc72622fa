"""A sparse matrix of bins x pixels, cut up so that azimuthal.cl reads frames in order.

A frame is divided into rectangular *tiles*. The entries that one bin has in one tile form a *run*, which
is stored as whole *segments* of 16 entries. A *patch* is a tile with as many of its runs as a work-group
can hold, a segment for each work-item. All patches are thus about the same work, however long a bin is.
"""

from __future__ import annotations

from collections.abc import Iterator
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
# Lower tiles are used only if they need at most this many times the segments of the tallest ones.
_MAX_GROWTH = 1.25
# Entries are worked on this many at a time, because NumPy's intermediate arrays are ten times their size.
_CHUNK_ENTRIES = 1 << 17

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
        rows, columns = np.divmod(np.arange(int(self.offsets.max()) + 1), PITCH)
        distances = rows * image.shape[1] + columns
        segments = self.run_starts[self.patches["end_run"]] - self.run_starts[self.patches["first_run"]]
        origins = np.repeat(self.patches["origin"], segments)
        products = np.empty_like(self.weights)
        step = _CHUNK_ENTRIES // SEGMENT
        for chunk in (slice(first, first + step) for first in range(0, len(products), step)):
            pixels = distances[self.offsets[chunk]] + origins[chunk, None]
            with np.errstate(invalid="ignore", over="ignore"):
                products[chunk] = image.take(pixels, mode="clip") * self.weights[chunk]
        return products


@dataclass(frozen=True)
class Entries:
    """A sparse matrix's entries, with those of each bin next to each other."""

    bins: Integers
    pixels: Integers
    weights: NDArray[np.float32]

    def chunks(self) -> Iterator[Entries]:
        """Views of about _CHUNK_ENTRIES entries each. No bin is divided, and so no run is."""
        bin_ends = np.append(np.flatnonzero(self.bins[1:] != self.bins[:-1]) + 1, len(self.bins))
        first = 0
        while first < len(self.bins):
            end = bin_ends[min(int(bin_ends.searchsorted(first + _CHUNK_ENTRIES)), len(bin_ends) - 1)]
            yield Entries(self.bins[first:end], self.pixels[first:end], self.weights[first:end])
            first = end


@dataclass(frozen=True)
class _Runs:
    lengths: Integers
    tiles: Integers
    bins: Integers

    @property
    def segments(self) -> Integers:
        return -(-self.lengths // SEGMENT)


@dataclass(frozen=True)
class _Grid:
    """A division of frames of `shape` into tiles of `height` rows, for patches of `lanes` segments."""

    shape: Shape
    height: int
    lanes: int

    @property
    def across(self) -> int:
        return -(-self.shape[1] // TILE_COLUMNS)

    def runs(self, entries: Entries) -> _Runs:
        """The runs of all chunks, one chunk after the other."""
        found = [self.sort(chunk)[1] for chunk in entries.chunks()]
        return _Runs(
            np.concatenate([runs.lengths for runs in found]),
            np.concatenate([runs.tiles for runs in found]),
            np.concatenate([runs.bins for runs in found]),
        )

    def sort(self, chunk: Entries) -> tuple[Integers, _Runs]:
        """The order that sorts a chunk's entries by tile, and the runs that they then form."""
        rows, columns = np.divmod(chunk.pixels, self.shape[1])
        tiles = rows // self.height * self.across + columns // TILE_COLUMNS
        order = _stable_order(tiles)
        tiles, bins = tiles[order], chunk.bins[order]
        firsts = np.flatnonzero(np.concatenate([[True], (tiles[1:] != tiles[:-1]) | (bins[1:] != bins[:-1])]))
        longest = min(_MAX_RUN_SEGMENTS, self.lanes) * SEGMENT
        pieces = -(-np.diff(firsts, append=len(order)) // longest)
        firsts = np.repeat(firsts, pieces) + _ranks(pieces) * longest
        return order, _Runs(np.diff(firsts, append=len(order)), tiles[firsts], bins[firsts])

    def offsets(self, pixels: Integers) -> Integers:
        rows, columns = np.divmod(pixels, self.shape[1])
        return np.asarray(rows % self.height * PITCH + columns % TILE_COLUMNS)

    def patches(self, run_tiles: Integers, run_starts: Integers) -> NDArray[np.void]:
        first_runs = _first_runs(run_tiles, run_starts, self.lanes)
        patches = np.empty(len(first_runs) - 1, PATCH)
        tile_rows, tile_columns = np.divmod(run_tiles[first_runs[:-1]], self.across)
        top, left = tile_rows * self.height, tile_columns * TILE_COLUMNS
        patches["origin"] = top * self.shape[1] + left
        patches["rows"] = np.minimum(self.height, self.shape[0] - top)
        patches["columns"] = np.minimum(TILE_COLUMNS, self.shape[1] - left)
        patches["first_run"], patches["end_run"] = first_runs[:-1], first_runs[1:]
        return patches


def tile_matrix(entries: Entries, bin_count: int, shape: Shape, lanes: int) -> TiledMatrix:
    """Tile a sparse matrix, into patches of at most `lanes` segments."""
    grid, runs = _choose_grid(entries, shape, lanes)
    by_tile = _stable_order(runs.tiles)
    run_starts = _starts(runs.segments[by_tile])
    first_segments = np.empty_like(by_tile)
    first_segments[by_tile] = run_starts[:-1]

    offsets = np.full((run_starts[-1], SEGMENT), max_tile_rows(lanes) * PITCH, np.uint16)
    weights = np.zeros(offsets.shape, np.float32)
    for chunk in entries.chunks():
        order, chunk_runs = grid.sort(chunk)
        chunk_segments, first_segments = np.split(first_segments, [len(chunk_runs.lengths)])
        places = _places(chunk_runs, chunk_segments)
        offsets.ravel()[places] = grid.offsets(chunk.pixels[order])
        weights.ravel()[places] = chunk.weights[order]
    return TiledMatrix(
        grid.patches(runs.tiles[by_tile], run_starts),
        run_starts.astype(np.uint32),
        offsets,
        weights,
        _starts(np.bincount(runs.bins, minlength=bin_count)).astype(np.uint32),
        _stable_order(runs.bins[by_tile]).astype(np.uint32),
    )


def _choose_grid(entries: Entries, shape: Shape, lanes: int) -> tuple[_Grid, _Runs]:
    """Choose the tiles' height.

    A tile with more segments than one patch holds is read once for each of its patches, and lower tiles avoid
    that. But they also cut the runs shorter, and with fine bins a segment would then be mostly padding.
    """
    tall = _Grid(shape, max_tile_rows(lanes), lanes)
    tall_runs = tall.runs(entries)
    loads = np.bincount(tall_runs.tiles, tall_runs.segments)
    if (crowded := np.quantile(loads[loads > 0], 0.9)) > lanes:
        low = _Grid(shape, max(1, int(0.95 * tall.height * lanes / crowded)), lanes)
        segments = sum(low.sort(chunk)[1].segments.sum() for chunk in entries.chunks())
        if segments <= _MAX_GROWTH * loads.sum():
            return low, low.runs(entries)
    return tall, tall_runs


def _stable_order(keys: Integers) -> Integers:
    # Narrow the keys, because NumPy sorts keys of up to 16 bits in linear time.
    return np.argsort(keys.astype(np.min_scalar_type(int(keys.max()))), kind="stable")


def _starts(lengths: Integers) -> Integers:
    return np.concatenate([[0], np.cumsum(lengths)])


def _ranks(lengths: Integers) -> Integers:
    """The ranges from 0 to each length, concatenated: [2, 3] gives [0, 1, 0, 1, 2]."""
    starts = _starts(lengths)
    return np.arange(starts[-1], dtype=np.int32) - np.repeat(starts[:-1].astype(np.int32), lengths)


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


def _places(runs: _Runs, first_segments: Integers) -> Integers:
    """Each entry's flat index in the segments.

    A run's entries go to its segments round-robin, so that neighbouring work-items read neighbouring pixels.
    """
    slots, segments = np.divmod(_ranks(runs.lengths), np.repeat(runs.segments.astype(np.int32), runs.lengths))
    return np.asarray((np.repeat(first_segments, runs.lengths) + segments) * SEGMENT + slots)
