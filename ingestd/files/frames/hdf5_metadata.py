"""What an HDF5 or NeXus file says about beam and detector, in the names and units of DECTRIS Stream V1."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import h5py
import numpy as np

from ingestd.calibration.hdf5.links import AbsentError, lookup, members
from ingestd.calibration.hdf5.nexus import class_of, text
from ingestd.calibration.hdf5.storage import check_storage
from ingestd.files.frames.hdf5_detector import Detector
from ingestd.files.nxmx.experiment import AXES

CUTOFF = "countrate_correction_count_cutoff"

# Factors that convert to Stream V1's units, by the unit's name in lower case and without a plural's s.
_METRES = {"m": 1, "meter": 1, "metre": 1, "cm": 1e-2, "mm": 1e-3, "millimeter": 1e-3, "millimetre": 1e-3}
_METRES |= dict.fromkeys(["um", "\u00b5m", "\u03bcm", "micron", "micrometer", "micrometre"], 1e-6)
_SECONDS = {"s": 1, "sec": 1, "second": 1, "ms": 1e-3, "millisecond": 1e-3, "us": 1e-6, "microsecond": 1e-6}
_PIXELS = {"pixel": 1.0, "px": 1}
_ELECTRONVOLTS = {"ev": 1, "kev": 1e3}
_ANGSTROMS = {"angstrom": 1, "a": 1, "\u00e5": 1, "nm": 10, "pm": 0.01, "m": 1e10}
_COUNTS = {"count": 1.0, "photon": 1, "adu": 1, "bit": 1}
_MOST_VALUES = 1 << 20
_LEAST_EV = 100  # a smaller number is probably in keV


class _Number(NamedTuple):
    places: tuple[str, ...]
    """Its fields, the preferred one first. One that begins with `beam/` is in a group about the beam."""
    factors: dict[str, float]
    most_without_unit: float = math.inf
    """A field without a unit is taken to be in Stream V1's, unless it is too large or too small for that."""
    least_without_unit: float = 0


_NUMBERS = {
    "x_pixel_size": _Number(("x_pixel_size",), _METRES, 0.005),
    "y_pixel_size": _Number(("y_pixel_size",), _METRES, 0.005),
    "sensor_thickness": _Number(("sensor_thickness",), _METRES, 0.01),
    "detector_distance": _Number(("detector_distance", "distance"), _METRES, 40),
    "beam_center_x": _Number(("beam_center_x",), _PIXELS),
    "beam_center_y": _Number(("beam_center_y",), _PIXELS),
    "count_time": _Number(("count_time",), _SECONDS),
    "frame_time": _Number(("frame_time",), _SECONDS),
    "threshold_energy": _Number(("threshold_energy",), _ELECTRONVOLTS, least_without_unit=_LEAST_EV),
    "photon_energy": _Number(
        ("detectorSpecific/photon_energy", "beam/incident_energy", "beam/energy"),
        _ELECTRONVOLTS,
        least_without_unit=_LEAST_EV,
    ),
    "wavelength": _Number(
        ("beam/incident_wavelength", "beam/wavelength"), _ANGSTROMS, least_without_unit=1e-3
    ),
}
_WHOLE_NUMBERS = {
    CUTOFF: _Number(("saturation_value", f"detectorSpecific/{CUTOFF}"), _COUNTS),
    "error_value": _Number(("error_value",), _COUNTS),
    "bit_depth_image": _Number(("bit_depth_image",), _COUNTS),
    "bit_depth_readout": _Number(("bit_depth_readout",), _COUNTS),
}
_FLAGS = {
    "countrate_correction_applied": ("countrate_correction_applied",),
    "flatfield_correction_applied": ("flatfield_correction_applied", "flatfield_applied"),
    "pixel_mask_applied": ("pixel_mask_applied",),
    "virtual_pixel_correction_applied": (
        "virtual_pixel_correction_applied",
        "virtual_pixel_interpolation_applied",
    ),
}
_TEXTS = {
    "description": ("description",),
    "detector_number": ("detector_number", "serial_number"),
    "sensor_material": ("sensor_material",),
    "data_collection_date": ("detectorSpecific/data_collection_date", "entry/start_time"),
}


def read_metadata(detector: Detector, channels: Sequence[str], warnings: list[str]) -> dict[str, Any]:
    """A value in a unit that is not known is left out, and so is one that changes from frame to frame."""
    fields = _Fields(detector, warnings)
    found: dict[str, Any] = {}
    for name, number in _NUMBERS.items():
        # NXmx allows the beam centre as a length.
        if name.startswith("beam_center") and (pixel_m := found.get(f"{name[-1]}_pixel_size")):
            number = number._replace(factors=_PIXELS | {unit: m / pixel_m for unit, m in _METRES.items()})
        found[name] = fields.number(number)
    for name, number in _WHOLE_NUMBERS.items():
        found[name] = None if (value := fields.number(number)) is None else math.floor(value)
    for name, places in _FLAGS.items():
        found[name] = None if (value := fields.number(_Number(places, {}))) is None else bool(value)
    found |= {name: fields.text(places) for name, places in _TEXTS.items()}

    for axis in AXES:
        found |= fields.rotation(axis)

    def by_channel(field: str, factors: dict[str, float]) -> dict[str, float]:
        numbers = {one: _Number((f"{detector.group_of(one).name}/{field}",), factors) for one in channels}
        return {one: value for one, number in numbers.items() if (value := fields.number(number)) is not None}

    if thresholds := by_channel("threshold_energy", _ELECTRONVOLTS):
        found["threshold_energy"] = thresholds
    if limits := by_channel("saturation_value", _COUNTS):
        distinct = {limits.get(one, found[CUTOFF]) for one in channels}
        found[CUTOFF] = math.floor(distinct.pop()) if len(distinct) == 1 else None
        if found[CUTOFF] is None:
            warnings.append(
                "The file's channels differ in their saturation_value, and a series has one, so none is "
                "applied: set corrections.valid_range."
            )
    return {name: value for name, value in found.items() if value is not None}


class _Fields:
    def __init__(self, detector: Detector, warnings: list[str]) -> None:
        self._detector = detector
        self._warnings = warnings
        self._entry = detector.path.parent.parent
        self._beams = list(self._find_beams())

    def number(self, number: _Number) -> float | None:
        for field in self._at(number.places):
            if field.dtype.kind not in "biuf" or len(values := np.unique(field[...])) != 1:
                continue
            value, unit = float(values[0]), text(field.attrs.get("units")).lower()
            if unit:
                value *= number.factors.get(unit) or number.factors.get(unit.removesuffix("s"), math.nan)
            is_plausible = not value or number.least_without_unit <= abs(value) <= number.most_without_unit
            if math.isfinite(value) and (unit or is_plausible):
                return value
        return None

    def rotation(self, axis: str) -> dict[str, float]:
        """The start and the step of a goniometer's axis that turns evenly."""
        for field in self._at(
            [f"entry/sample/{group}/{axis}" for group in ("transformations", "goniometer")]
        ):
            is_angles = field.dtype.kind in "iuf" and text(field.attrs.get("units")).lower().startswith("deg")
            if is_angles and field.ndim == 1 and len(angles := field[...].astype(float)) > 1:
                step = (angles[-1] - angles[0]) / (len(angles) - 1)
                if step and np.abs(np.diff(angles) - step).max() <= 0.01 * abs(step):
                    return {f"{axis}_start": float(angles[0]), f"{axis}_increment": float(step)}
        return {}

    def text(self, places: Sequence[str]) -> str | None:
        return next(filter(None, (text(field[()]) for field in self._at(places) if field.size == 1)), None)

    def _at(self, places: Sequence[str]) -> Iterator[h5py.Dataset]:
        for place in places:
            first, _, rest = place.partition("/")
            groups = {"beam": self._beams, "entry": [self._entry]}.get(first)
            for path in [self._detector.path / place] if groups is None else [one / rest for one in groups]:
                try:
                    field = lookup(self._detector.file, str(path))
                    # A field that was made and never written reads as 0, which the file does not say.
                    if (
                        isinstance(field, h5py.Dataset)
                        and 0 < (field.size or 0) <= _MOST_VALUES
                        and not check_storage(field)
                    ):
                        yield field
                except AbsentError as error:
                    if not any(str(error) in warning for warning in self._warnings):
                        self._warnings.append(f"The file's {path} is not read: {error}.")

    def _find_beams(self) -> Iterator[PurePosixPath]:
        """NXmx has the beam in the instrument, and before 2020 had it in the sample."""
        for parent in (self._detector.path.parent, self._entry / "sample"):
            with contextlib.suppress(AbsentError):
                if isinstance(group := lookup(self._detector.file, str(parent)), h5py.Group):
                    for name, item in members(group):
                        if name in ("beam", "monochromator") or class_of(item) in (
                            "NXbeam",
                            "NXmonochromator",
                        ):
                            yield parent / name
