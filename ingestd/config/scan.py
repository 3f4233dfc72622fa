"""The keys of `scan`: where on the sample each frame was taken."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, FiniteFloat, WithJsonSchema, model_validator

from ingestd.config.fields import AnalysisSettings, Count, Section, SettingError
from ingestd.config.quantities import format_size

MAX_MAP_BYTES = 4 << 30

_LENGTH = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d]*)")
_UNITS = {unit: unit for unit in ("", "pm", "nm", "um", "mm", "cm", "m", "angstrom")} | {
    "a": "angstrom",
    "\N{LATIN SMALL LETTER A WITH RING ABOVE}": "angstrom",
    "\N{GREEK SMALL LETTER MU}m": "um",
}


def _shape(given: object) -> object:
    shape = re.split(r"\s*[xX\N{MULTIPLICATION SIGN}]\s*", given.strip()) if isinstance(given, str) else given
    if not isinstance(shape, list | tuple) or len(shape) != 2:
        raise ValueError(f"expected rows and columns, as in [256, 256] or 256x256, not {given!r}")
    return shape


def _length(given: object) -> tuple[float, str]:
    match = _LENGTH.fullmatch(str(given).strip())
    if match is None or not 0 < float(match[1]) < math.inf:
        raise ValueError(f"expected a length above 0, such as 0.2 nm, not {given!r}")
    if (unit := _UNITS.get(match[2].casefold())) is None:
        raise ValueError(f"{given!r} has an unknown unit; use pm, angstrom, nm, um, mm, cm or m")
    return float(match[1]), unit


def _steps(given: object) -> list[str]:
    lengths = [_length(one) for one in (given if isinstance(given, list | tuple) else (given, given))]
    if len(lengths) != 2 or lengths[0][1] != lengths[1][1]:
        raise ValueError(f"expected one length, or two in one unit as in [2 um, 5 um], not {given!r}")
    return [f"{size!r} {unit}".strip() for size, unit in lengths]


_Extent = Annotated[Count, Field(ge=1, lt=2**31)]
ScanShape = Annotated[tuple[_Extent, _Extent], BeforeValidator(_shape)]
_Steps = Annotated[
    tuple[str, str], BeforeValidator(_steps), WithJsonSchema({"type": ["string", "number", "array"]})
]


class Scan(Section):
    """A raster in which a frame's number gives its position, or a grid in which two of its fields do."""

    shape: ScanShape
    """`[rows, columns]` or `ROWSxCOLUMNS`, without flyback."""
    flyback: Annotated[Count, Field(ge=0, lt=2**31)] = 0
    """How many frames after each row belong to no position. The last row may lack them."""
    serpentine: bool = False
    """The second row, and every other one from there, runs backwards."""
    step: _Steps | None = None
    """The distance between positions, such as `0.2 nm`, or `[between rows, between columns]`. The unit is
    `pm`, `angstrom`, `nm`, `um`, `mm`, `cm` or `m`. Left out, a raster's axes count positions.
    """
    x: str | None = None
    """The field of the frames that gives each one's column, in the place of its number."""
    y: str | None = None
    """The field that gives each frame's row."""
    origin: tuple[FiniteFloat, FiniteFloat] | None = None
    """`[y, x]` of the first position, in the unit of `step`. Left out, a raster begins at `[0, 0]`."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.x is None) != (self.y is None):
            raise SettingError("is missing; positions need both x and y", "y" if self.y is None else "x")
        for key in ("flyback", "serpentine"):
            if getattr(self, key) and not self.is_raster:
                raise SettingError("has no meaning where x and y give the positions; leave it out", key)
        if self.step and self.is_raster and not self.unit:
            raise SettingError(f"needs a unit, as in {self.step[0]} nm", "step")
        if self.origin and not self.step:
            raise SettingError("is missing, and origin needs it", "step")
        return self

    @property
    def is_raster(self) -> bool:
        return self.x is None

    @property
    def fields(self) -> dict[str, str]:
        """Those that give the positions, by their keys, with y first."""
        return {} if self.x is None or self.y is None else {"y": self.y, "x": self.x}

    @property
    def frames_per_row(self) -> int:
        return self.shape[1] + self.flyback

    @property
    def frame_count(self) -> int:
        """That of a whole raster, with its flyback."""
        return self.shape[0] * self.frames_per_row

    @property
    def step_sizes(self) -> tuple[float, float]:
        """Between rows and between columns, in `unit`."""
        return (_length(self.step[0])[0], _length(self.step[1])[0]) if self.step else (1.0, 1.0)

    @property
    def unit(self) -> str | None:
        return (self.step and _length(self.step[0])[1]) or None


def as_scan(given: Any) -> Any:
    """Let a bare shape stand for a scan."""
    return given if given is None or isinstance(given, dict | Scan) else {"shape": given}


class MakesMaps:
    """A mixin for the settings of an analysis that can make maps over a scan."""

    def _bytes_per_position(self) -> int:
        """What its maps take. 0 if these settings ask for none."""
        raise NotImplementedError


def own_scan(settings: AnalysisSettings) -> Scan | None:
    """That of the key `scan` of `regions`, which takes the place of the top-level section."""
    shape = getattr(settings, "scan", None) if isinstance(settings, MakesMaps) else None
    return Scan(shape=shape) if shape else None


def makes_maps(settings: AnalysisSettings) -> bool:
    return isinstance(settings, MakesMaps) and settings._bytes_per_position() > 0


def check_map_size(scan: Scan, settings: AnalysisSettings, subject: str) -> None:
    """Raises SettingError, whose message calls the maps `subject`."""
    size_bytes = scan.frame_count * settings._bytes_per_position() if isinstance(settings, MakesMaps) else 0
    if size_bytes > MAX_MAP_BYTES:
        raise SettingError(
            f"{subject} would take {format_size(size_bytes)}, and the limit is "
            f"{format_size(MAX_MAP_BYTES)}; ask for fewer maps, or build them from the results",
            "scan",
        )
