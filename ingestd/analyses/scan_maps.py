"""Puts per-frame results at their positions in a scan. Host stages build their maps with this."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.host_stage import Columns, StageSummary
from ingestd.config.quantities import format_size
from ingestd.config.scan import MAX_MAP_BYTES, Scan
from ingestd.results.encoding import Array

NO_SCAN_WARNING = "makes no maps, since the series has no scan. Set `scan`, or prepare the series with one."


class Maps(NamedTuple):
    """The maps as they are at one moment. Later frames do not change them."""

    scan: Scan
    images: list[NDArray[Any]]
    """For each array that was added, (rows, columns, ...). Without a frame: NaN, or 0 in integers."""
    measured: NDArray[np.bool_]
    beyond_count: int
    origin: tuple[float, ...]
    step: tuple[float, ...]
    warnings: list[str]

    def summary(self, arrays: list[Array]) -> StageSummary:
        """`arrays`, with what every summary of maps has besides."""
        common = [
            Array("measured", self.measured, per_frame=False),
            Array("beyond_scan", np.array(self.beyond_count, np.int64), per_frame=False, unit="frames"),
        ]
        grid = {"origin": self.origin, "step": self.step, "unit": self.scan.unit}
        return StageSummary(arrays + common, {"scan": self.scan.model_dump() | grid}, self.warnings)


class ScanMaps(ABC):
    @abstractmethod
    def add(self, columns: Columns, arrays: list[NDArray[Any]]) -> None:
        """Each array has a row for each frame. They are kept or copied, and never modified."""

    @abstractmethod
    def now(self) -> Maps:
        """Only after a first `add`."""


def begin_maps(scan: Scan) -> ScanMaps:
    return _RasterMaps(scan) if scan.is_raster else _FieldMaps(scan)


class _RasterMaps(ScanMaps):
    """Rows are stored by frame number, so that a batch is one copy. They are arranged only when asked for."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._has_come = np.zeros(scan.frame_count, bool)
        self._stores: list[NDArray[Any]] = []
        self._beyond_count = 0

    def add(self, columns: Columns, arrays: list[NDArray[Any]]) -> None:
        frames, count = columns["frame"], len(self._has_come)
        self._stores = self._stores or [np.zeros((count, *one.shape[1:]), one.dtype) for one in arrays]
        places: slice | NDArray[np.int64]
        rows: slice | NDArray[np.bool_]
        if len(frames) and frames[0] >= 0 and frames[-1] < count and (np.diff(frames) == 1).all():
            # Consecutive frames are the usual case, and a slice is many times quicker to copy than an index
            # array.
            places, rows = slice(frames[0], frames[-1] + 1), slice(None)
        else:
            rows = (frames >= 0) & (frames < count)
            places = frames[rows]
            self._beyond_count += len(frames) - len(places)
        self._has_come[places] = True
        for store, array in zip(self._stores, arrays, strict=True):
            store[places] = array[rows]

    def now(self) -> Maps:
        scan, measured = self._scan, self._arranged(self._has_come)
        images = [self._arranged(store) for store in self._stores]
        for image in images:
            if image.dtype.kind == "f":
                image[~measured] = np.nan
        return Maps(
            scan, images, measured, self._beyond_count, scan.origin or (0.0, 0.0), scan.step_sizes, []
        )

    def _arranged(self, by_frame: NDArray[Any]) -> NDArray[Any]:
        rows, columns = self._scan.shape
        as_taken = by_frame.reshape(rows, -1, *by_frame.shape[1:])[:, :columns]
        image = as_taken.copy()
        if self._scan.serpentine:
            image[1::2] = as_taken[1::2, ::-1]
        return image


class _FieldMaps(ScanMaps):
    """A position has the mean of the frames nearest to it.

    All rows are kept, since the grid may depend on the last of them, and so that they are added up in the
    order of their numbers, whatever the order in which they came.
    """

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._shapes: list[tuple[int, ...]] = []
        self._table = np.empty((0, 0))
        """A column for each frame: its number, y, x, and then its values."""
        self._count = self._refused_count = 0

    def add(self, columns: Columns, arrays: list[NDArray[Any]]) -> None:
        frames, self._shapes = columns["frame"], [one.shape[1:] for one in arrays]
        positions = [columns.get(name, np.full(len(frames), np.nan)) for name in self._scan.fields.values()]
        values = [one.reshape(len(frames), math.prod(one.shape[1:])).T for one in arrays]
        block = np.vstack([frames, *positions, *values], dtype=np.float64)
        stop, most = self._count + len(frames), MAX_MAP_BYTES // (8 * len(block))
        if stop > most:
            self._refused_count += len(frames)
            return
        if stop >= self._table.shape[1]:
            earlier, self._table = self._table, np.empty((len(block), min(2 * stop, most) + 1))
            self._table[: len(earlier), : self._count] = earlier[:, : self._count]
        self._table[:, self._count : stop], self._count = block, stop

    def now(self) -> Maps:
        scan, table = self._scan, self._table[:, : self._count]
        order = table[0].argsort(kind="stable")
        order = order[(np.isfinite(table[1]) & np.isfinite(table[2]))[order]]
        y, x = table[1, order], table[2, order]
        origin, step = zip(self._axis(0, y), self._axis(1, x), strict=True)
        with np.errstate(over="ignore"):
            rows, columns = np.rint((y - origin[0]) / step[0]), np.rint((x - origin[1]) / step[1])
        inside = (rows >= 0) & (rows < scan.shape[0]) & (columns >= 0) & (columns < scan.shape[1])
        places, chosen = (rows[inside] * scan.shape[1] + columns[inside]).astype(np.intp), order[inside]
        measured = np.zeros(scan.shape, bool)
        measured.flat[places] = True
        means = (_means(places, values[chosen], measured.size) for values in table[3:])
        images = [
            np.stack([next(means) for _ in range(math.prod(shape))], axis=1).reshape(*scan.shape, *shape)
            for shape in self._shapes
        ]
        warnings = self._warnings(self._count - len(order), len(order) - len(chosen))
        beyond_count = self._count + self._refused_count - len(chosen)
        return Maps(scan, images, measured, beyond_count, origin, step, warnings)

    def _axis(self, axis: int, values: NDArray[np.float64]) -> tuple[float, float]:
        """The first position along an axis, and the step."""
        scan = self._scan
        least, most = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
        if scan.step:
            return scan.origin[axis] if scan.origin else least, scan.step_sizes[axis]
        if scan.shape[axis] == 1:
            # Twice the spread, so that no frame lies at the edge of the one position.
            return (least + most) / 2, 2 * (most - least) or 1.0
        return least, (most - least) / (scan.shape[axis] - 1) or 1.0

    def _warnings(self, unknown_count: int, outside_count: int) -> list[str]:
        causes = (
            (unknown_count, f"their {self._scan.x} or {self._scan.y} is not known. Check those fields."),
            (outside_count, "they lie outside the scan. Check its shape, step and origin."),
            (
                self._refused_count,
                f"the maps have reached {format_size(MAX_MAP_BYTES)}. Build them from the results.",
            ),
        )
        return [f"leaves {count} frames out of its maps, since {cause}" for count, cause in causes if count]


def _means(places: NDArray[np.intp], values: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """By place, and without the values that are NaN."""
    is_number = ~np.isnan(values)
    counts = np.bincount(places[is_number], minlength=size)
    return np.bincount(places[is_number], values[is_number], size) / np.where(counts, counts, np.nan)
