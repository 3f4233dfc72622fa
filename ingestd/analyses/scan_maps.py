"""The summary of `regions`: each frame's results at its place in a scan."""

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.base import Summary
from ingestd.results.encoding import Array


class ScanMaps(Summary):
    """A map of each result over a raster scan. Frame n lies at row n // columns and column n % columns."""

    def __init__(self, scan: tuple[int, int], no_rows: list[Array]) -> None:
        """`no_rows` is a result with zero rows, from which the maps take their names, types and units."""
        self.scan = scan
        self.measured = np.zeros(scan[0] * scan[1], bool)
        self._beyond = 0
        self.maps = [
            Array(like.name, np.zeros((len(self.measured), *like.values.shape[1:]), like.values.dtype))
            for like in no_rows
        ]
        self._units = [like.unit for like in no_rows]

    def add(self, frames: NDArray[np.int64], arrays: list[Array]) -> None:
        inside = (frames >= 0) & (frames < len(self.measured))
        places: slice | NDArray[np.int64]
        rows: slice | NDArray[np.bool_]
        if inside.all() and (np.diff(frames) == 1).all():
            # Consecutive frames are the usual case, and a slice is many times quicker to copy than an index
            # array.
            places, rows = slice(frames[0], frames[-1] + 1), slice(None)
        else:
            places, rows = frames[inside], inside
            self._beyond += len(frames) - len(places)
        self.measured[places] = True
        for gathered, array in zip(self.maps, arrays, strict=True):
            gathered.values[places] = array.values[rows]

    def finish(self) -> list[Array]:
        arrays = []
        for gathered, unit in zip(self.maps, self._units, strict=True):
            values = gathered.values
            if values.dtype.kind == "f":
                values[~self.measured] = np.nan
            by_region = np.moveaxis(values.reshape(*self.scan, *values.shape[1:]), 2, 0)
            arrays.append(Array(gathered.name, np.ascontiguousarray(by_region), per_frame=False, unit=unit))
        return [
            *arrays,
            Array("measured", self.measured.reshape(self.scan), per_frame=False),
            Array("beyond_scan", np.array(self._beyond, np.int64), per_frame=False, unit="frames"),
        ]
