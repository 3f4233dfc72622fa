"""`stats`: the sum, maximum and number of each frame's valid pixels, and its overloads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.base import Analysis, Output, Plan
from ingestd.config.fields import AnalysisSettings
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.feed import Batch, Feed

# The tile size is fixed, so that the order of a float sum does not depend on the batch. It is small enough
# that a tile's sum of 16-bit pixels fits into 32 bits.
TILE_PIXELS = 32768

_EXACT_TILE = np.dtype([("sum", "i8"), ("max", "i8"), ("counts", "i8")])
_FLOAT_TILE = np.dtype([("sum", "f4"), ("residue", "f4"), ("max", "f4"), ("counts", "u4")])


class Stats(Analysis[AnalysisSettings]):
    """Each frame's sum, maximum, and numbers of valid and saturated pixels."""

    def prepare(self, feed: Feed) -> Plan:
        return _StatsPlan(feed)


class _StatsPlan(Plan):
    def __init__(self, feed: Feed) -> None:
        self._tiles = -(-feed.pixel_count // TILE_PIXELS)
        super().__init__({"tiles": Output(_EXACT_TILE if feed.exact else _FLOAT_TILE, (self._tiles,))})
        self._exact = feed.exact
        self._unit = feed.unit
        self._group = feed.device.group_size
        self._kernel = feed.kernel("stats.cl", "tile_stats", TILE=TILE_PIXELS, GROUP=self._group)

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        self._kernel(batch, (self._tiles * self._group, batch.count), (self._group, 1), outputs["tiles"])

    def arrays(self, rows: Mapping[str, NDArray[Any]]) -> list[Array]:
        tiles = rows["tiles"]
        valid = np.add.reduce(tiles["counts"] & 0xFFFF, axis=1, dtype=np.int64)
        saturated = np.add.reduce(tiles["counts"] >> 16, axis=1, dtype=np.int64)
        largest = np.maximum.reduce(tiles["max"], axis=1)
        if np.count_nonzero(valid) < len(valid):
            largest[valid == 0] = 0
        if self._exact:
            total = np.add.reduce(tiles["sum"], axis=1)
        else:
            residue = np.where(np.isfinite(tiles["sum"]), tiles["residue"], 0)
            with np.errstate(invalid="ignore"):
                total = tiles["sum"].sum(axis=1, dtype=np.float64) + residue.sum(axis=1, dtype=np.float64)
            largest = largest.astype(np.float64)
        return [
            Array("sum", total, unit=self._unit),
            Array("max", largest, unit=self._unit),
            Array("valid", valid, unit="pixels"),
            Array("saturated", saturated, unit="pixels"),
        ]
