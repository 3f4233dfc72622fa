"""Regions as runs of pixels along rows, in the tables that regions.cl reads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.corrections import Shape

MAX_RUN_PIXELS = 256
# A GPU reads this many pixels of a run at once. A shorter run costs just as much, so shorter gaps between
# runs are bridged.
RUN_LANES = 16
# Small frames get large tiles, usually one a region, which leaves the host nothing to add up. Large frames
# get small tiles, because a batch may hold a single frame, which must still fill the device.
_SMALL_FRAME_PIXELS = 1 << 18
_SMALL_FRAME_TILE_PIXELS, _LARGE_FRAME_TILE_PIXELS = 32768, 8192


class Runs(NamedTuple):
    """The pixels of one region: in each of `rows`, the columns from `starts` up to `stops`."""

    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    weights: NDArray[np.float32] | None = None
    """One for each pixel, run after run."""


def rect_runs(rows: tuple[int, int], columns: tuple[int, int], shape: Shape) -> Runs:
    inside = np.arange(rows[0], min(rows[1], shape[0]))
    return _clipped(inside, np.full_like(inside, columns[0]), np.full_like(inside, columns[1]), shape)


def annulus_runs(center: tuple[float, float], inner: float, outer: float, shape: Shape) -> Runs:
    rows = np.arange(shape[0])
    start, stop = _disk_spans(rows, center, outer)
    hole_start, hole_stop = _disk_spans(rows, center, inner)
    whole = hole_start >= hole_stop
    hole_start[whole] = hole_stop[whole] = stop[whole]
    starts, stops = np.column_stack([start, hole_stop]), np.column_stack([hole_start, stop])
    return _clipped(rows.repeat(2), starts.ravel(), stops.ravel(), shape)


def weighted_runs(weights: NDArray[np.float32]) -> Runs:
    edges = np.diff(weights != 0, axis=1, prepend=False, append=False)
    rows, columns = np.nonzero(edges)
    rows, starts, stops = rows[::2], columns[::2], columns[1::2]
    if len(rows):
        apart = (rows[1:] != rows[:-1]) | (starts[1:] - stops[:-1] >= RUN_LANES)
        first, last = np.r_[True, apart], np.r_[apart, True]
        rows, starts, stops = rows[first], starts[first], stops[last]
    run, offset = _expand(stops - starts)
    return Runs(rows, starts, stops, weights[rows[run], starts[run] + offset])


@dataclass(frozen=True)
class RunTables:
    runs: NDArray[np.uint32]
    """For each run: its row, first column and length, and the index of its first weight in `weights`."""
    weights: NDArray[np.float32]
    tile_starts: NDArray[np.uint32]
    """The index of each tile's first run, followed by the total number of runs."""
    first_tiles: NDArray[np.intp]
    """The index of each region's first tile. Even an empty region has a tile."""

    @property
    def tile_count(self) -> int:
        return len(self.tile_starts) - 1


def tabulate(regions: list[Runs], shape: Shape) -> RunTables:
    small = shape[0] * shape[1] <= _SMALL_FRAME_PIXELS
    tile_pixels = _SMALL_FRAME_TILE_PIXELS if small else _LARGE_FRAME_TILE_PIXELS
    # A tile's moments must fit 63 bits, even with 32-bit pixels in a very long row.
    tile_pixels = max(MAX_RUN_PIXELS, min(tile_pixels, (1 << 30) // max(shape)))
    # `weights` begins with a stretch of 1.0, which all unweighted runs point at.
    weights: list[NDArray[np.float32]] = [np.ones(MAX_RUN_PIXELS, np.float32)]
    tables, tile_starts, first_tiles = [], [], []
    run_count, weight_count, tile_count = 0, MAX_RUN_PIXELS, 0
    for region in regions:
        run, piece = _expand(-(-(region.stops - region.starts) // MAX_RUN_PIXELS))
        starts = region.starts[run] + piece * MAX_RUN_PIXELS
        lengths = np.minimum(region.stops[run] - starts, MAX_RUN_PIXELS)
        first_weights = np.zeros_like(lengths)
        if region.weights is not None:
            first_weights = weight_count + _starts_of(lengths)
            weights.append(region.weights)
            weight_count += len(region.weights)
        tables.append(np.column_stack([region.rows[run], starts, lengths, first_weights]).astype(np.uint32))
        tile_of_run = _starts_of(-(-lengths // RUN_LANES) * RUN_LANES) // tile_pixels
        tile_starts.append(run_count + np.r_[0, np.flatnonzero(np.diff(tile_of_run)) + 1])
        first_tiles.append(tile_count)
        run_count += len(lengths)
        tile_count += len(tile_starts[-1])
    return RunTables(
        np.concatenate(tables),
        np.concatenate(weights),
        np.concatenate([*tile_starts, [run_count]]).astype(np.uint32),
        np.array(first_tiles, np.intp),
    )


def _clipped(rows: NDArray[Any], starts: NDArray[Any], stops: NDArray[Any], shape: Shape) -> Runs:
    starts, stops = np.maximum(starts, 0), np.minimum(stops, shape[1])
    kept = starts < stops
    return Runs(rows[kept], starts[kept], stops[kept])


def _disk_spans(
    rows: NDArray[Any], center: tuple[float, float], radius: float
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each row, the start and stop of the columns with distance < radius; start >= stop if none."""
    squared_height = (rows - center[0]) ** 2
    half_width = np.sqrt(np.maximum(radius**2 - squared_height, 0))
    first = np.floor(center[1] - half_width).astype(np.int64) - 1
    last = np.ceil(center[1] + half_width).astype(np.int64) + 1
    # Start outside the disk and step inward, so that a pixel on the edge is decided by its exact distance,
    # and not by rounding in `half_width`.
    for _ in range(4):
        first += np.sqrt(squared_height + (first - center[1]) ** 2) >= radius
        last -= np.sqrt(squared_height + (last - center[1]) ** 2) >= radius
    return first, last + 1


def _starts_of(lengths: NDArray[Any]) -> NDArray[np.int64]:
    starts: NDArray[np.int64] = np.cumsum(lengths) - lengths
    return starts


def _expand(counts: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each item's group and its index within the group: counts [2, 1] give [0, 0, 1] and [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - _starts_of(counts)[owners]
