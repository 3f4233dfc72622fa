"""`dpc`: differential phase contrast, from each frame's centre of mass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import FiniteFloat

from ingestd.analyses.base import Analysis, Plan
from ingestd.analyses.host_stage import Columns, HasHostStage, HostStage, StageContext, StageSummary
from ingestd.analyses.region_runs import annulus_runs, rect_runs
from ingestd.analyses.regions import Coordinate, Radius, RegionsPlan
from ingestd.analyses.scan_maps import NO_SCAN_WARNING, begin_maps
from ingestd.config.fields import AnalysisSettings
from ingestd.config.scan import MakesMaps, Scan
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    from ingestd.device.feed import Feed

# An annulus leaves out the pixels that lie exactly on its radius, and LiberTEM's disk has them.
_RIM_PIXELS = 1e-9


class DpcSettings(AnalysisSettings, MakesMaps):
    center: tuple[Coordinate, Coordinate] | None = None
    """`[row, column]` of the undeflected beam. Left out, it is half the frame's shape, rounded down."""
    radius: Radius | None = None
    """Use only the pixels this near to the centre, or nearer. Left out, the whole frame counts."""
    rotation: FiniteFloat = 0.0
    """Degrees from the detector's axes to the scan's. This is LiberTEM's `scan_rotation`, and py4DSTEM
    reports its negative.
    """
    flip_y: bool = False
    """Reverse the detector's rows, before the rotation."""

    def _bytes_per_position(self) -> int:
        # The field, and the Fourier transforms that make the phase.
        return 64


class Dpc(Analysis[DpcSettings], HasHostStage):
    """Differential phase contrast: how far the sample deflects the beam over a scan, and the phase."""

    Settings = DpcSettings

    def prepare(self, feed: Feed) -> Plan:
        return _DpcPlan(feed, self.settings)

    def _begin_host_stage(self, context: StageContext) -> HostStage | None:
        if context.scan is None:
            context.warn(NO_SCAN_WARNING)
            return None
        return _PhaseStage(context.scan)


class _DpcPlan(RegionsPlan):
    def __init__(self, feed: Feed, settings: DpcSettings) -> None:
        rows, columns = feed.shape
        self._center = settings.center or (rows // 2, columns // 2)
        self._settings = settings
        if settings.radius is None:
            runs = rect_runs((0, rows), (0, columns), feed.shape)
        else:
            runs = annulus_runs(self._center, 0, settings.radius + _RIM_PIXELS, feed.shape)
        super().__init__(feed, {"within radius": runs}, center_of_mass=True)
        self.header = {"center": list(self._center)}

    def arrays(self, rows: Mapping[str, NDArray[Any]]) -> list[Array]:
        sums, centers = super().arrays(rows)
        total, center_of_mass = sums.values[:, 0], centers.values[:, 0]
        center_of_mass[total < 0] = np.nan  # what a dark leaves of an empty frame
        y, x = (center_of_mass[:, axis] - self._center[axis] for axis in (0, 1))
        if self._settings.flip_y:
            y = -y
        angle = math.radians(self._settings.rotation)
        cos, sin = math.cos(angle), math.sin(angle)
        return [
            Array("sum", total, unit=sums.unit),
            Array("center_of_mass", center_of_mass, unit="pixels"),
            Array("field", np.column_stack([y * cos + x * sin, x * cos - y * sin]), unit="pixels"),
        ]


class _PhaseStage(HostStage):
    def __init__(self, scan: Scan) -> None:
        self._maps = begin_maps(scan)

    def process(self, columns: Columns, arrays: list[Array]) -> list[Array]:
        self._maps.add(columns, [array.values for array in arrays if array.name == "field"])
        return arrays

    def summary(self) -> StageSummary:
        maps = self._maps.now()
        [field] = maps.images
        is_known = np.isfinite(field[:, :, 0]) & np.isfinite(field[:, :, 1])
        phase = _integrated(_filled(field, is_known), maps.step[0] / maps.step[1])
        phase[~is_known] = np.nan
        if hole_count := np.count_nonzero(~is_known):
            maps.warnings.append(
                f"has no centre of mass at {hole_count} of {is_known.size} positions, whose frames are "
                "absent or empty. The phase is NaN there, and elsewhere rests on a guess of their field."
            )
        own = {"field": field, "phase": phase}
        return maps.summary([Array(name, one, per_frame=False, unit="pixels") for name, one in own.items()])


def _filled(field: NDArray[np.float64], is_known: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Give each hole the mean of its known neighbours, or else that of the whole field."""
    if is_known.all():
        return field

    def around(image: NDArray[Any]) -> NDArray[Any]:
        padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
        return np.asarray(padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:])

    weights = is_known[:, :, None].astype(np.uint8)
    known = np.where(weights, field, 0)
    neighbours, mean = around(weights), known.sum(axis=(0, 1)) / max(1, np.count_nonzero(is_known))
    return np.where(weights, field, np.where(neighbours, around(known) / np.maximum(neighbours, 1), mean))


def _integrated(field: NDArray[np.float64], row_step: float) -> NDArray[np.float64]:
    """The periodic image of mean 0 whose gradient is nearest to the field. Lengths are in column steps."""
    rows, columns = field.shape[:2]
    ky, kx = np.fft.fftfreq(rows, row_step)[:, None], np.fft.rfftfreq(columns)
    squares = ky**2 + kx**2
    squares[0, 0] = 1  # the divergence is 0 there
    # A wave of two samples a period has no slope at its samples.
    if rows % 2 == 0:
        ky[rows // 2] = 0
    if columns % 2 == 0:
        kx[-1] = 0
    divergence = ky * np.fft.rfft2(field[:, :, 0]) + kx * np.fft.rfft2(field[:, :, 1])
    return np.fft.irfft2(divergence / (2j * np.pi * squares), (rows, columns))
