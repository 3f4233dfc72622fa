"""`regions`: sums and centres of mass over rectangles, annuli and weight files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, model_validator

from ingestd.analyses.base import Analysis, Output, Plan
from ingestd.analyses.host_stage import Columns, HasHostStage, HostStage, StageContext, StageSummary
from ingestd.analyses.region_runs import RUN_LANES, Runs, annulus_runs, rect_runs, tabulate, weighted_runs
from ingestd.analyses.scan_maps import begin_maps
from ingestd.calibration.corrections import Shape, check_shape
from ingestd.calibration.images import read_image
from ingestd.config.fields import AnalysisSettings, Count, PerChannelFile, Section, SettingError, file_for
from ingestd.config.scan import MakesMaps, Scan, ScanShape, check_map_size, own_scan
from ingestd.errors import ConfigError, UserError
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.feed import Batch, Feed

_MAX_COORDINATE = 10_000_000
_MAX_GROUP = 128


def _not_empty(span: tuple[int, int]) -> tuple[int, int]:
    if span[0] >= span[1]:
        raise ValueError(f"{list(span)} holds no pixel; it is [first, one past the last]")
    return span


_Index = Annotated[Count, Field(ge=0, le=_MAX_COORDINATE)]
_Span = Annotated[tuple[_Index, _Index], AfterValidator(_not_empty)]
Coordinate = Annotated[float, Field(ge=-_MAX_COORDINATE, le=_MAX_COORDINATE)]
Radius = Annotated[float, Field(ge=0, le=_MAX_COORDINATE)]


class Rect(Section):
    """A rectangle of whole pixels."""

    rows: _Span
    """`[first, one past the last]`."""
    columns: _Span
    """`[first, one past the last]`."""


class Annulus(Section):
    """The pixels with `inner` <= distance < `outer`."""

    center: tuple[Coordinate, Coordinate]
    """`[row, column]`, where the first pixel's centre is `[0, 0]`. It may lie off the frame."""
    inner: Radius = 0
    """The inner radius, in pixels."""
    outer: Radius
    """The outer radius, in pixels."""

    @model_validator(mode="after")
    def _check_radii(self) -> Self:
        if self.outer <= self.inner:
            raise SettingError(f"must be more than inner, which is {self.inner:g}", "outer")
        return self


class Region(Section):
    """Exactly one of these kinds. A rectangle or an annulus is cut off at the frame's edge."""

    rect: Rect | None = None
    annulus: Annulus | None = None
    weights: PerChannelFile | None = None
    """An image of the frames' shape, by which each pixel is multiplied. Weights may be negative."""

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.rect, self.annulus, self.weights)) != 1:
            raise ValueError("needs exactly one of rect, annulus and weights")
        return self


class RegionsSettings(AnalysisSettings, MakesMaps):
    regions: dict[str, Region]
    """The regions by name, in the order of the results. They may overlap."""
    center_of_mass: bool = False
    """Also compute each region's centre of mass."""
    scan: ScanShape | None = None
    """`[rows, columns]` or `ROWSxCOLUMNS` of a plain raster, in the place of the top-level `scan`."""

    def _bytes_per_position(self) -> int:
        return len(self.regions) * (24 if self.center_of_mass else 8)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not self.regions:
            raise SettingError(
                "is empty; name one, as in corner: {rect: {rows: [0, 8], columns: [0, 8]}}", "regions"
            )
        if scan := own_scan(self):
            check_map_size(scan, self, "its maps")
        return self


class Regions(Analysis[RegionsSettings], HasHostStage):
    """Sums and centres of mass over parts of each frame: ROI counters and virtual detectors."""

    Settings = RegionsSettings

    def __init__(self, settings: RegionsSettings) -> None:
        super().__init__(settings)
        self._weights: dict[Path, tuple[Shape, Runs]] = {}
        for region in settings.regions.values():
            files = region.weights.values() if isinstance(region.weights, dict) else [region.weights]
            for file in files:
                if file is not None and file not in self._weights:
                    self._weights[file] = _read_weights(file)

    def frame_shape(self, channel: str) -> Shape | None:
        files = [file_for(region.weights, channel) for region in self.settings.regions.values()]
        shapes = {self._weights[file][0]: file for file in files if file}
        if len(shapes) > 1:
            listed = ", ".join(f"{file} is {rows} x {columns}" for (rows, columns), file in shapes.items())
            raise ConfigError(f"weight files differ in shape: {listed}")
        return next(iter(shapes), None)

    def prepare(self, feed: Feed) -> Plan:
        regions = {name: self._runs(name, region, feed) for name, region in self.settings.regions.items()}
        return RegionsPlan(feed, regions, center_of_mass=self.settings.center_of_mass)

    def _begin_host_stage(self, context: StageContext) -> HostStage | None:
        return _MapStage(context.scan) if context.scan else None

    def _runs(self, name: str, region: Region, feed: Feed) -> Runs:
        if rect := region.rect:
            return rect_runs(rect.rows, rect.columns, feed.shape)
        if annulus := region.annulus:
            return annulus_runs(annulus.center, annulus.inner, annulus.outer, feed.shape)
        if (file := file_for(region.weights, feed.channel)) is None:
            raise UserError(
                f"regions.{name}.weights has no file for this channel; add one, or set `channels`"
            )
        shape, runs = self._weights[file]
        check_shape(f"regions.{name}.weights ({file})", shape, feed.shape)
        return runs


def _read_weights(file: Path) -> tuple[Shape, Runs]:
    with np.errstate(over="ignore"):
        weights = read_image(file).astype(np.float32)
    if bad := np.count_nonzero(~np.isfinite(weights)):
        raise ConfigError(f"{file} has {bad} weights that are NaN or infinite; use 0 to leave a pixel out")
    return (weights.shape[0], weights.shape[1]), weighted_runs(weights)


class _MapStage(HostStage):
    def __init__(self, scan: Scan) -> None:
        self._maps = begin_maps(scan)
        self._units: dict[str, str | None] = {}

    def process(self, columns: Columns, arrays: list[Array]) -> list[Array]:
        self._units = self._units or {array.name: array.unit for array in arrays}
        self._maps.add(columns, [array.values for array in arrays])
        return arrays

    def summary(self) -> StageSummary:
        maps = self._maps.now()
        return maps.summary(
            [
                Array(name, np.ascontiguousarray(np.moveaxis(image, 2, 0)), per_frame=False, unit=unit)
                for (name, unit), image in zip(self._units.items(), maps.images, strict=True)
            ]
        )


class RegionsPlan(Plan):
    def __init__(self, feed: Feed, regions: dict[str, Runs], *, center_of_mass: bool) -> None:
        tables = tabulate(list(regions.values()), feed.shape)
        self._integer = feed.exact and all(runs.weights is None for runs in regions.values())
        terms = 3 if center_of_mass else 1
        shape = (tables.tile_count, terms)
        tiles = Output(np.int64, shape) if self._integer else Output(np.float32, (*shape, 2))
        super().__init__({"tiles": tiles}, {"regions": list(regions)})
        self._center_of_mass = center_of_mass
        self._unit = feed.unit
        self._empty = [
            f"The region {name!r} has no pixel in frames of {feed.shape[0]} x {feed.shape[1]}, "
            "so its sum is 0. Move it; rows come before columns."
            for name, runs in regions.items()
            if not len(runs.rows)
        ]
        self._first_tiles = tables.first_tiles
        self._tables = [feed.device.upload(t) for t in (tables.runs, tables.tile_starts, tables.weights)]
        self._group = min(feed.device.group_size, _MAX_GROUP)
        self._width = tables.tile_count * self._group
        self._kernel = feed.kernel(
            "regions.cl",
            "sum_tiles",
            INTEGER=self._integer,
            TERMS=terms,
            GROUP=self._group,
            LANES=min(self._group, RUN_LANES),
        )

    @property
    def _warnings(self) -> list[str]:
        return self._empty

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        self._kernel(batch, (self._width, batch.count), (self._group, 1), *self._tables, outputs["tiles"])

    def arrays(self, rows: Mapping[str, NDArray[Any]]) -> list[Array]:
        tiles = rows["tiles"]
        with np.errstate(invalid="ignore"):
            total = self._per_region(tiles[:, :, 0], np.int64 if self._integer else np.float64)
            arrays = [Array("sum", total, unit=self._unit)]
            if self._center_of_mass:
                divisor = total.astype(np.float64)
                divisor[total == 0] = np.nan
                centers = np.empty((*total.shape, 2))
                for axis in (0, 1):
                    # A whole region's moment may outgrow int64.
                    moment = self._per_region(tiles[:, :, 1 + axis], np.float64)
                    np.divide(moment, divisor, out=centers[:, :, axis])
                arrays.append(Array("center_of_mass", centers, unit="pixels"))
        return arrays

    def _per_region(self, term: NDArray[Any], dtype: type[np.generic]) -> NDArray[Any]:
        if self._integer:
            values = term.astype(dtype)
        else:
            values = term[:, :, 0].astype(dtype)
            np.add(values, term[:, :, 1], out=values, where=np.isfinite(values))
        if values.shape[1] == len(self._first_tiles):
            return values
        return np.add.reduceat(values, self._first_tiles, axis=1)
