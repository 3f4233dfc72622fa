"""What a master file says of beam, detector and sample: from the start message, or else from the settings.

Detectors send zero for what the beamline has not set. What nobody has said is NaN.
"""

import contextlib
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.geometry import Geometry
from ingestd.config.files import Files
from ingestd.formats.announced import EV_ANGSTROM, dimensions_in, positive_number

AXES = ("omega", "phi", "chi", "kappa")
# A field of NXdetector, its unit, and its names in Stream V2 and V1.
_NUMBERS = {
    "count_time": ("s", "count_time"),
    "frame_time": ("s", "frame_time"),
    "saturation_value": (None, "saturation_value", "countrate_correction_count_cutoff"),
    "threshold_energy": ("eV", "threshold_energy"),
    "sensor_thickness": ("m", "sensor_thickness"),
}
_OTHERS = {
    "description": (str, "detector_description", "description"),
    "serial_number": (str, "detector_serial_number", "detector_number"),
    "sensor_material": (str, "sensor_material"),
    "pixel_mask_applied": (bool, "pixel_mask_enabled", "pixel_mask_applied"),
    "flatfield_applied": (bool, "flatfield_enabled", "flatfield_correction_applied"),
    "countrate_correction_applied": (bool, "countrate_correction_enabled", "countrate_correction_applied"),
    "virtual_pixel_interpolation_applied": (
        bool,
        "virtual_pixel_interpolation_enabled",
        "virtual_pixel_correction_applied",
    ),
}
_PYFAI_USUAL_ORIENTATION = 3

Vector = NDArray[np.float64]


class Placement(NamedTuple):
    """The detector in NeXus's axes, in metres: z along the beam, y up, and x to the left."""

    corner: Vector
    """The outer corner of the first pixel."""
    fast: Vector
    slow: Vector
    """Unit vectors from one column, and from one row, to the next."""
    pixel_width: float
    pixel_height: float

    @property
    def beam(self) -> tuple[float, float, float]:
        """Where the beam meets it: x and y in pixels from that corner, and the distance."""
        along = np.column_stack([-self.fast, -self.slow, [0, 0, 1]])
        x, y, distance = np.linalg.solve(along, np.nan_to_num(self.corner)).tolist()
        known = np.where(np.isnan(self.corner), math.nan, 1).tolist()
        return known[0] * x / self.pixel_width, known[1] * y / self.pixel_height, known[2] * distance


class Rotation(NamedTuple):
    name: str
    start: float
    increment: float


class Experiment(NamedTuple):
    placement: Placement
    wavelength: float
    """In ångström."""
    detector: dict[str, tuple[Any, str | None]]
    """Fields of NXdetector, with their units."""
    start_time: datetime | None
    rotation: Rotation | None
    is_swung: bool
    """The detector is on a two-theta arm, whose axis nobody has said."""

    @property
    def unknown(self) -> list[str]:
        """The names of what a crystallography program needs, and nobody has said."""
        x, y, distance = self.placement.beam
        values = {
            "wavelength": self.wavelength,
            "distance": distance,
            "beam_center": x + y,
            "pixel_size": self.placement.pixel_width + self.placement.pixel_height,
            "sensor_thickness": self.detector["sensor_thickness"][0],
            "two_theta": math.nan if self.is_swung else 0,
        }
        return [name for name, value in values.items() if math.isnan(value)]


def describe_experiment(
    metadata: Mapping[str, Any], channel: str, poni: Geometry | None, settings: Files
) -> Experiment:
    """`metadata` has the names and units of a DECTRIS start message."""
    said = dimensions_in(metadata)
    wavelength = said.wavelength or (poni and poni.integrator.wavelength) or math.nan
    return Experiment(
        _placement(metadata, _calibrated(poni) if poni else None),
        wavelength * 1e10,
        _detector(metadata, channel, settings),
        _start_time(metadata),
        rotation_in(metadata),
        abs(_axis(metadata, "two_theta")[0]) > 0,
    )


def photon_energy(experiment: Experiment) -> float:
    return EV_ANGSTROM / experiment.wavelength


def _placement(metadata: Mapping[str, Any], calibrated: Placement | None) -> Placement:
    said = dimensions_in(metadata)
    centre = [_number(metadata.get(f"beam_center_{axis}")) for axis in "xy"]
    has_centre = any(centre) and not math.isnan(sum(centre))
    if calibrated and not (has_centre or said.distance):
        return calibrated
    x, y, distance = calibrated.beam if calibrated else (math.nan,) * 3
    x, y = centre if has_centre else (x, y)
    width = said.pixel_width or (calibrated.pixel_width if calibrated else math.nan)
    height = said.pixel_height or (calibrated.pixel_height if calibrated else math.nan)
    corner = np.array([x * width, y * height, said.distance or distance])
    return Placement(corner, np.array([-1.0, 0, 0]), np.array([0, -1.0, 0]), width, height)


def _calibrated(poni: Geometry) -> Placement:
    """The plane of pyFAI's geometry. A spline's distortion is left out."""
    integrator, detector = poni.integrator, poni.integrator.detector
    rows, columns = poni.shape or detector.shape or (0, 0)
    orientation = int(detector.orientation) or _PYFAI_USUAL_ORIENTATION
    # pyFAI's first axis points up and its second to the right. Other orientations count against them.
    up, right = (-1 if orientation in (1, 2) else 1), (-1 if orientation in (1, 4) else 1)
    corner = [
        (up < 0) * rows * detector.pixel1 - integrator.poni1,
        (right < 0) * columns * detector.pixel2 - integrator.poni2,
        integrator.dist,
    ]
    # Most calibrations leave the orientation as it is, and their first row is then at the top.
    to_nexus = np.array([[0, -1, 0], [-1 if orientation == _PYFAI_USUAL_ORIENTATION else 1, 0, 0], [0, 0, 1]])
    turn = to_nexus @ integrator.rotation_matrix()
    return Placement(turn @ corner, turn @ [0, right, 0], turn @ [up, 0, 0], detector.pixel2, detector.pixel1)


def _detector(
    metadata: Mapping[str, Any], channel: str, settings: Files
) -> dict[str, tuple[Any, str | None]]:
    fields: dict[str, tuple[Any, str | None]] = {
        "sensor_material": (settings.sensor_material or "unknown", None),
        "sensor_thickness": (settings.sensor_thickness or math.nan, "m"),
    }
    if isinstance(thresholds := metadata.get("threshold_energy"), dict):
        metadata = {**metadata, "threshold_energy": thresholds.get(channel)}
    for field, (unit, *names) in _NUMBERS.items():
        if value := positive_number(metadata, *map(str, names)):
            fields[field] = (float(value), unit) if unit else (int(min(value, 2**32)), None)
    for field, (kind, *keys) in _OTHERS.items():
        for found in (metadata.get(str(key)) for key in keys):
            if type(found) is kind and found != "":
                fields[field] = found, None
    return fields


def _start_time(metadata: Mapping[str, Any]) -> datetime | None:
    """Old firmware names no time zone, so its time is not taken."""
    for key in ("arm_date", "data_collection_date"):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if (time := datetime.fromisoformat(metadata.get(key, ""))).tzinfo and time.year < 9000:
                return time.astimezone(UTC)
    return None


def rotation_in(metadata: Mapping[str, Any]) -> Rotation | None:
    """The goniometer's axis that turns from frame to frame, if one does."""
    for name in AXES:
        start, increment = _axis(metadata, name)
        if increment and not math.isnan(start + increment):
            return Rotation(name, start, increment)
    return None


def _axis(metadata: Mapping[str, Any], name: str) -> tuple[float, float]:
    """An axis's start and increment, as Stream V2 or V1 gives them."""
    axes = metadata.get("goniometer")
    if isinstance(axes, dict) and isinstance(axis := axes.get(name), dict):
        return _number(axis.get("start")), _number(axis.get("increment"))
    return _number(metadata.get(f"{name}_start")), _number(metadata.get(f"{name}_increment"))


def _number(value: Any) -> float:
    return float(value) if type(value) in (int, float) and abs(value) < 1e30 else math.nan
