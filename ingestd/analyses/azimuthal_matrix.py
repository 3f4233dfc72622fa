"""The settings of `azimuthal`, and the matrix that pyFAI builds from them."""

from __future__ import annotations

import copy
import hashlib
import json
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from ingestd.analyses import tiling
from ingestd.analyses.array_cache import Arrays, cached
from ingestd.calibration.corrections import Shape
from ingestd.calibration.geometry import Dimensions, Geometry
from ingestd.calibration.poni import quiet_pyfai
from ingestd.config.fields import AnalysisSettings, Count, PerChannelFile, SettingError, as_list, suggest
from ingestd.errors import ConfigError, UserError

MAX_BINS = 1 << 22
# Increase this when a change makes the same inputs give different arrays, so that stale cache files are not
# used.
_CACHE_VERSION = 4
_MATRIX_SETTINGS = {
    *("bins", "sectors", "unit", "split"),
    *("radial_range", "azimuth_range", "solid_angle", "polarization"),
}

logger = logging.getLogger(__name__)


def _pair(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2 or None in value:
        raise ValueError("expected two numbers, [lowest, highest]")
    return value


Range = Annotated[tuple[FiniteFloat, FiniteFloat], BeforeValidator(_pair)]


class AzimuthalSettings(AnalysisSettings):
    poni: PerChannelFile
    """pyFAI's geometry file."""
    from_stream: Annotated[list[Literal["distance", "wavelength"]], BeforeValidator(as_list)] = Field(
        default_factory=list
    )
    """A list of `distance`, `wavelength` or both, to take from each series' start message and not from the
    geometry file.
    """
    bins: Annotated[Count, Field(ge=1, le=MAX_BINS)] = 1000
    """Points along the radial axis."""
    unit: str = "q_nm^-1"
    """A radial unit in pyFAI's spelling, such as `q_A^-1`, `2th_deg` or `r_mm`."""
    split: Literal["no", "bbox", "pseudo", "full"] = "bbox"
    """How a pixel is shared between bins. `pseudo` means `full`, since pyFAI has no sparse form of it."""
    radial_range: Range | None = None
    """`[lowest, highest]` in `unit`. Left out, it is all that the unmasked pixels cover."""
    azimuth_range: Range | None = None
    """Rising limits in degrees, within [-180, 180] or within [0, 360]. `[150, 210]` crosses pyFAI's usual cut
    at 180, and moves the cut to 0. Left out, it is the whole circle.
    """
    solid_angle: bool = True
    """Correct for each pixel's solid angle."""
    polarization: Annotated[FiniteFloat, Field(ge=-1, le=1)] | None = None
    """pyFAI's polarisation factor: 1 is horizontal, -1 vertical and 0 unpolarised. Left out, there is no
    correction.
    """
    errors: Literal["poisson", "counts"] = "poisson"
    """A pixel's variance is its counts, but at least 1 with `poisson`, as in pyFAI, and at least 0 with
    `counts`. Use `counts` for sparse frames: at 0.02 counts a pixel, `poisson` overstates the error 7 times.
    """
    sectors: Annotated[Count, Field(ge=1, le=MAX_BINS)] | None = None
    """Azimuthal bins, for a result in two dimensions. The limit also holds for `bins` times `sectors`."""

    @property
    def csr_split(self) -> str:
        """The splitting to ask pyFAI for. For a sparse matrix it uses full splitting in place of `pseudo`."""
        return "full" if self.split == "pseudo" else self.split

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.radial_range and self.radial_range[0] >= self.radial_range[1]:
            raise SettingError("the first limit must be below the second", "radial_range")
        low, high = self.azimuth_range or (0, 1)
        if not (-180 <= low < high <= 180 or 0 <= low < high <= 360):
            raise SettingError(
                "give rising limits within [-180, 180] or within [0, 360], such as [150, 210]",
                "azimuth_range",
            )
        if self.bins * (self.sectors or 1) > MAX_BINS:
            raise SettingError(f"bins times sectors may be at most {MAX_BINS}", "sectors")
        return self


@dataclass(frozen=True)
class Matrix:
    tiled: tiling.TiledMatrix
    normalization: NDArray[np.float32]
    """Each pixel's solid angle times its polarisation."""
    radial: NDArray[np.float64]
    azimuth: NDArray[np.float64]
    """Empty without sectors."""


class MatrixBuilder:
    """Builds the matrices for one .poni file.

    The constructor reads the file, and raises ConfigError if the settings do not suit it.
    """

    def __init__(self, path: Path, settings: AzimuthalSettings) -> None:
        self.path = path
        self._settings = settings
        self.geometry = geometry = Geometry(path, settings.from_stream)
        self._integrator = integrator = geometry.integrator
        self._unit = _radial_unit(settings.unit)
        if not integrator.wavelength and not (self._unit.space in ("r", "2th") or "angle" in settings.unit):
            raise ConfigError(
                f"{path} has no Wavelength, which {settings.unit} needs; add it, or use 2th_deg"
            )
        if settings.azimuth_range and settings.azimuth_range[1] > 180:
            # Move pyFAI's azimuthal discontinuity from 180 to 0 degrees, or it would leave out all pixels
            # beyond 180.
            integrator.setChiDiscAtZero()
        self._identity = [
            integrator.get_config(),
            geometry.shape,
            [hashlib.sha256(file.read_bytes()).hexdigest() for file in geometry.referenced_files],
            settings.model_dump(include=_MATRIX_SETTINGS),
        ]

    def moved(self, to: Dimensions) -> MatrixBuilder:
        """The builder for the distance and wavelength that a series announces."""
        if not any(to):
            return self
        moved = copy.copy(self)
        moved.geometry = self.geometry.moved(to)
        moved._integrator, moved._identity = moved.geometry.integrator, [*self._identity, to]
        return moved

    def matrix(self, shape: Shape, mask: NDArray[np.bool_] | None, lanes: int) -> Matrix:
        """The matrix for frames of `shape`, with `lanes` segments a patch, from the disk cache if possible.

        The gaps of pyFAI's detector model are left out, with a `mask` or without.
        """
        import pyFAI

        layout = [
            _CACHE_VERSION,
            tiling.SEGMENT,
            tiling.TILE_COLUMNS,
            tiling.PITCH,
            tiling.max_tile_rows(lanes),
        ]
        mask_digest = None if mask is None else hashlib.sha256(np.packbits(mask).tobytes()).hexdigest()
        inputs = [pyFAI.version, self._identity, shape, mask_digest, lanes, layout]
        key = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()
        arrays = cached(key, lambda: self._build(shape, mask, lanes))
        normalization, radial, azimuth = (arrays.pop(name) for name in ("normalization", "radial", "azimuth"))
        return Matrix(tiling.TiledMatrix(**arrays), normalization, radial, azimuth)

    def _build(self, shape: Shape, mask: NDArray[np.bool_] | None, lanes: int) -> Arrays:
        settings, began = self._settings, time.monotonic()
        self.geometry.adopt(shape)
        try:
            with quiet_pyfai():
                (weights, pixels, starts), arrays = self._ask_pyfai(shape, mask)
        except MemoryError:
            raise UserError("there is not enough memory to build the matrix; use fewer bins") from None
        except Exception as error:
            raise UserError(f"pyFAI cannot integrate {self.path} in {settings.unit}: {error}") from error
        finally:
            self._integrator.reset(collect_garbage=False)  # its caches are many times a frame's size

        # pyFAI orders its rows by bin and then sector; results go by sector and then bin.
        places = np.arange(len(starts) - 1, dtype=np.int32).reshape(-1, settings.bins).T.ravel()
        bins = np.repeat(places, np.diff(starts))
        used = weights != 0
        if (gaps := self.geometry.gaps) is not None:
            # Only now, so that the automatic range is the one that pyFAI gives for `mask`.
            used &= ~gaps.ravel()[pixels]
        if not used.any():
            raise UserError(
                f"no unmasked pixel of {self.path} lies within "
                f"radial_range (in {settings.unit}) and azimuth_range (in degrees)"
            )
        if not (np.isfinite(arrays["radial"]).all() and np.isfinite(weights).all()):
            raise UserError(f"{settings.unit} is not finite over the whole detector; mask the beam centre")
        # One at a time, so that each array is freed before the next is copied.
        bins = bins[used]
        pixels = pixels[used]
        weights = weights[used]
        tiled = tiling.tile_matrix(tiling.Entries(bins, pixels, weights), len(places), shape, lanes)
        logger.debug("built the matrix for %s in %.1f s", self.path, time.monotonic() - began)
        return vars(tiled) | arrays

    def _ask_pyfai(self, shape: Shape, mask: NDArray[np.bool_] | None) -> tuple[Any, Arrays]:
        """Get the CSR matrix, normalisation and axes, by the steps of pyFAI's integrate1d and integrate2d."""
        from pyFAI.units import CHI_DEG

        integrator, settings, unit = self._integrator, self._settings, self._unit
        radial_range = settings.radial_range and tuple(limit / unit.scale for limit in settings.radial_range)
        engine = integrator.setup_sparse_integrator(
            shape,
            (settings.bins, settings.sectors) if settings.sectors else settings.bins,
            integrator.mask if mask is None else mask,
            radial_range,
            integrator.normalize_azimuth_range(settings.azimuth_range),
            unit=(unit, CHI_DEG) if settings.sectors else unit,
            split=settings.csr_split,
            algo="CSR",
            scale=False,
        )
        if settings.sectors and settings.csr_split == "full":
            _fix_first_pixel(integrator, engine, shape, (unit, CHI_DEG))
        normalization = np.ones(shape, np.float32)
        if settings.solid_angle:
            normalization *= integrator.solidAngleArray(shape)
        if settings.polarization is not None:
            normalization *= integrator.polarization(shape, settings.polarization)
        return engine.lut, {
            "normalization": normalization,
            "radial": (engine.bin_centers0 if settings.sectors else engine.bin_centers) * unit.scale,
            "azimuth": engine.bin_centers1 * CHI_DEG.scale if settings.sectors else np.empty(0),
        }


def dark_adds_variance(settings: AzimuthalSettings) -> bool:
    """Whether pyFAI's Poisson model counts the dark's own noise, as it does for some of its 2D methods."""
    from pyFAI.method_registry import IntegrationMethod

    dimensions = 2 if settings.sectors else 1
    method = IntegrationMethod.select_method(dimensions, settings.csr_split, "csr", "cython")[0]
    return settings.errors == "poisson" and not method.manage_variance


def _fix_first_pixel(integrator: Any, engine: Any, shape: Shape, units: tuple[Any, Any]) -> None:
    """Repair the weights of the first pixel in `engine`'s matrix, to work around a fault in pyFAI.

    With full splitting in 2D, pyFAI adds uninitialised memory to the weights of the first pixel that it
    splits. So let it split two copies of that pixel, and take the weights of the second copy.
    """
    weights, pixels, starts = engine.lut
    if not len(pixels):
        return
    first = pixels.min()
    corners = integrator.array_from_unit(shape, "corner", units, scale=False)[divmod(first, shape[1])]
    methods = {"array_from_unit": lambda *_, **__: np.array([[corners, corners]])}
    twins = type("Twins", (type(integrator),), methods)(detector=integrator.detector)
    twins.chiDiscAtPi = integrator.chiDiscAtPi
    ranges = (engine.pos0_min, engine.pos0_maxin), (engine.pos1_min, engine.pos1_maxin)
    twin_weights, twin, twin_starts = twins.setup_sparse_integrator(
        (1, 2), engine.bins, None, *ranges, unit=units, split="full", algo="CSR", scale=False
    ).lut
    second, spoilt = np.flatnonzero(twin == 1), np.flatnonzero(pixels == first)
    by_bin = np.zeros(len(starts), np.float32)
    by_bin[np.searchsorted(twin_starts, second, side="right")] = twin_weights[second]
    weights[spoilt] = by_bin[np.searchsorted(starts, spoilt, side="right")]


def _radial_unit(name: str) -> Any:
    from pyFAI.units import RADIAL_UNITS

    if name not in RADIAL_UNITS:
        raise ConfigError(f"pyFAI has no radial unit {name!r}; {suggest(name, RADIAL_UNITS)}")
    return RADIAL_UNITS[name]
