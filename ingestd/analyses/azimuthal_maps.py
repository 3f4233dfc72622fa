"""`maps` of `azimuthal`: the mean intensity in radial ranges, over a scan."""

import re
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator

from ingestd.analyses.azimuthal_matrix import Range
from ingestd.analyses.host_stage import Columns, StageSummary
from ingestd.analyses.scan_maps import begin_maps
from ingestd.config.fields import SettingError
from ingestd.config.scan import Scan
from ingestd.results.encoding import Array

_TAKEN = ("intensity", "intensity_errors", "sigma", "radial", "azimuth", "measured", "beyond_scan")


def _check_ranges(ranges: dict[str, Any]) -> dict[str, Any]:
    for name, (low, high) in ranges.items():
        if low >= high:
            raise SettingError(f"expected [lowest, highest], not [{low:g}, {high:g}]", name)
        if name in _TAKEN:
            raise SettingError("the summary has another array of this name; choose another", name)
        if not re.fullmatch(r"[\w-][\w.-]*", name, re.ASCII):
            raise SettingError("a map's name may have only letters, digits, _, - and .", name)
    return ranges


RadialRanges = Annotated[dict[str, Range], AfterValidator(_check_ranges)]


class RadialMaps:
    def __init__(
        self, ranges: RadialRanges, radial: NDArray[np.float64], scan: Scan, warn: Callable[[str], None]
    ) -> None:
        self._maps = begin_maps(scan)
        self._bins: dict[str, slice] = {}
        for name, (low, high) in ranges.items():
            inside = np.flatnonzero((low <= radial) & (radial <= high))
            self._bins[name] = slice(inside[0], inside[-1] + 1) if len(inside) else slice(0)
            if not len(inside):
                warn(
                    f"has only NaN in its map {name!r}, since no bin has its centre from {low:g} to "
                    f"{high:g}. The {len(radial)} bins run from {radial.min():.4g} to {radial.max():.4g}."
                )

    def add(self, columns: Columns, intensity: NDArray[np.float32]) -> None:
        self._maps.add(columns, [_mean_of_each(intensity[..., bins]) for bins in self._bins.values()])

    def summary(self, unit: str | None) -> StageSummary:
        maps = self._maps.now()
        named = zip(self._bins, maps.images, strict=True)
        summary = maps.summary([Array(name, image, per_frame=False, unit=unit) for name, image in named])
        return summary._replace(header=summary.header | {"maps": list(self._bins)})


def _mean_of_each(intensity: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each frame's mean over its bins that have a value."""
    axes, is_number = tuple(range(1, intensity.ndim)), ~np.isnan(intensity)
    counts = is_number.sum(axis=axes)
    sums = np.where(is_number, intensity, 0).sum(axis=axes, dtype=np.float64)
    return np.asarray(sums / np.where(counts, counts, np.nan), np.float32)
