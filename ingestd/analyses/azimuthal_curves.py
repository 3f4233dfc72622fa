"""`normalize`, `scale`, `average`, `background` and `maps` of `azimuthal`. They are applied on the host."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, FiniteFloat

from ingestd.analyses.azimuthal_background import NORMALIZATION, SavedBackground, TextBackground
from ingestd.analyses.azimuthal_maps import RadialMaps, RadialRanges
from ingestd.analyses.azimuthal_matrix import AzimuthalSettings
from ingestd.analyses.host_stage import Columns, HostStage, StageContext, StageSummary
from ingestd.analyses.scan_maps import NO_SCAN_WARNING
from ingestd.config.fields import FilePath, Section, as_list
from ingestd.config.scan import MakesMaps
from ingestd.config.streams import UsesFields
from ingestd.errors import UserError
from ingestd.results.encoding import Array

BIN_SUMS = "bin sums"
"""The device's output with each frame's signal, variance and normalisation. No field can have this name."""


class Background(Section):
    """A curve to subtract."""

    file: FilePath
    """A .nxs file with an average, or columns of text."""
    scale: FiniteFloat = 1.0
    """What the curve is multiplied by first."""


def _as_background(given: Any) -> Any:
    return given if given is None or isinstance(given, dict | Background) else {"file": given}


class CurveSettings(AzimuthalSettings, UsesFields, MakesMaps):
    normalize: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Divide by this field of the frames, such as a monitor, or by the product of a list of them."""
    scale: Annotated[FiniteFloat, Field(gt=0)] = 1.0
    """Multiply by this, as for absolute units."""
    average: bool = False
    """Also publish the series' average, as a summary."""
    background: Annotated[Background | None, BeforeValidator(_as_background)] = None
    """A curve to subtract. A file's name is short for `{file: NAME}`."""
    maps: RadialRanges = Field(default_factory=dict)
    """`{NAME: [lowest, highest]}` in `unit`: the mean intensity in each range, as a map over the scan."""

    def _bytes_per_position(self) -> int:
        return 8 * len(self.maps)

    def _fields_used(self) -> dict[str, list[str]]:
        return {"normalize": self.normalize}

    @property
    def changes_curves(self) -> bool:
        return bool(self.normalize or self.scale != 1 or self.background)

    @property
    def normalization(self) -> dict[str, Any]:
        """What a background must have been made with too."""
        keys = {"unit", "azimuth_range", "solid_angle", "polarization", "scale"}
        return self.model_dump(mode="json", include=keys) | {"normalize": sorted(self.normalize)}


class CurveStage(HostStage):
    def __init__(
        self,
        settings: CurveSettings,
        background: SavedBackground | TextBackground | None,
        context: StageContext,
    ) -> None:
        self._settings = settings
        self._file = background
        self._context = context
        self._axes: list[Array] = []
        self._unit: str | None = None
        self._background: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None
        """Its scaled intensity and variance."""
        self._sums = np.empty(0)
        self._averaged = 0
        self._has_warned = False
        self._maps: RadialMaps | None = None

    def process(self, columns: Columns, arrays: list[Array]) -> list[Array]:
        settings, by_name = self._settings, {array.name: array for array in arrays}
        if not self._axes:
            self._begin(by_name, columns)
        intensity, sigma = by_name["intensity"].values, by_name["sigma"].values
        monitor = self._monitor(columns)
        if settings.average:
            self._add(by_name[BIN_SUMS].values, monitor)
        if settings.changes_curves:
            factors = (settings.scale / monitor).astype(np.float32).reshape(-1, *[1] * (intensity.ndim - 1))
            intensity, sigma = self._subtracted(intensity * factors, sigma * factors)
        if self._maps:
            self._maps.add(columns, intensity)
        return self._arrays(intensity, sigma, per_frame=True)

    def summary(self) -> StageSummary | None:
        maps = self._maps.summary(self._unit) if self._maps else None
        if not self._settings.average:
            return maps
        average = self._average()
        if maps is None:
            return average
        return StageSummary(average.arrays + maps.arrays, average.header | maps.header, maps.warnings)

    def _average(self) -> StageSummary:
        signal, variance, norm = self._sums
        factors = self._settings.scale / np.where(norm > 0, norm, np.nan)
        intensity, sigma = self._subtracted(signal * factors, np.sqrt(variance) * factors)
        arrays = self._arrays(intensity.astype(np.float32), sigma.astype(np.float32), per_frame=False)
        return StageSummary(arrays, {"averaged": self._averaged, NORMALIZATION: self._settings.normalization})

    def _begin(self, by_name: dict[str, Array], columns: Columns) -> None:
        settings = self._settings
        if absent := [name for name in settings.normalize if name not in columns]:
            raise UserError(
                f"stored frames have no field {absent[0]!r} to normalize by; "
                "give its values to `ingestd.process` as `fields`"
            )
        self._axes = [by_name[name] for name in ("radial", "azimuth") if name in by_name]
        self._sums = np.zeros((3, *by_name["intensity"].values.shape[1:]) if settings.average else 0)
        self._unit = None if settings.normalize or settings.scale != 1 else by_name["intensity"].unit
        if settings.maps and (scan := self._context.scan):
            self._maps = RadialMaps(settings.maps, by_name["radial"].values, scan, self._context.warn)
        elif settings.maps:
            self._context.warn(NO_SCAN_WARNING)
        if not (self._file and settings.background):
            return
        azimuth = by_name["azimuth"].values if settings.sectors else None
        intensity, sigma = self._file.curve(self._context.channel, by_name["radial"].values, azimuth)
        scale, file = settings.background.scale, settings.background.file.name
        if sigma is None:
            sigma = np.zeros_like(intensity)
            self._context.warn(
                f"has too small a sigma, since {file} has no errors. Add them as a third column."
            )
        self._background = scale * intensity.astype(float), (scale * sigma.astype(float)) ** 2
        is_filled = ~np.isnan(by_name["intensity"].values).all(axis=0)
        if count := (np.isnan(intensity + sigma) & is_filled).sum():
            self._context.warn(
                f"has NaN in {count} bins that {file} has no value for. Check that background."
            )

    def _monitor(self, columns: Columns) -> NDArray[np.float64]:
        """What each frame is divided by, or NaN. Each factor is checked, since two negative ones cancel."""
        monitor = np.ones(len(columns["frame"]))
        for name in self._settings.normalize:
            values = columns[name]
            monitor *= np.where((values > 0) & (values < np.inf), values, np.nan)
        if not self._has_warned and (is_bad := np.isnan(monitor)).any():
            self._has_warned = True
            self._context.warn(
                f"gives NaN for frames whose {' or '.join(self._settings.normalize)} is not a positive "
                f"number, the first being {columns['frame'][is_bad].min()}, and leaves them out of any "
                "average. Check the monitor."
            )
        return monitor

    def _add(self, sums: NDArray[np.float32], monitor: NDArray[np.float64]) -> None:
        if (is_bad := np.isnan(monitor)).any():
            sums, monitor = sums[~is_bad], monitor[~is_bad]
        # In float64, so that the way in which frames fall into batches does not show in a float32 result.
        self._sums[:2] += sums[:, :2].sum(axis=0, dtype=np.float64)
        self._sums[2] += np.einsum("f,f...->...", monitor, sums[:, 2])
        self._averaged += len(monitor)

    def _subtracted(self, intensity: NDArray[Any], sigma: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """It modifies its arguments."""
        if self._background:
            background, variance = self._background
            intensity -= background.astype(intensity.dtype)
            # A monitor in amperes or in photons can put a square beyond the range of float32.
            is_in_range = sigma.dtype == np.float64 or 1e-24 < np.fmax.reduce(variance, axis=None) < 1e24
            squares = np.square(sigma, dtype=sigma.dtype if is_in_range else np.float64)
            squares += variance.astype(squares.dtype)
            np.sqrt(squares, out=sigma)
        return intensity, sigma

    def _arrays(self, intensity: NDArray[Any], sigma: NDArray[Any], *, per_frame: bool) -> list[Array]:
        own = {"intensity": intensity, "sigma": sigma}
        return [*(Array(name, values, per_frame, self._unit) for name, values in own.items()), *self._axes]
