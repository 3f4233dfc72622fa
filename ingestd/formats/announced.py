"""What a DECTRIS start message, or a file's detector group, says about the detector.

Stream V1, Stream V2 and Jungfraujoch have different names for the same facts. Detectors send zero for what
the beamline has not set.
"""

from collections.abc import Mapping
from typing import Any

from ingestd.calibration.geometry import Dimensions
from ingestd.calibration.validity import SenderFlags
from ingestd.formats.events import PACKED_BITS, Family, Layout

_ANGSTROM_M = 1e-10
EV_ANGSTROM = 12398.42


def sender_flags(family: Family, metadata: dict[str, Any], layout: Layout) -> SenderFlags:
    """How a sender marks the pixels that are no measurement."""
    if not family.follows_dectris:
        bits = PACKED_BITS.get(layout.codec)
        return SenderFlags(family.flags_invalid_pixels, bits=bits, is_assembled=layout.assembly is not None)
    error_value = metadata.get("error_value")
    return SenderFlags(
        marks_extremes=True,
        marks_bad_pixels=True,
        saturation_value=positive_number(metadata, "saturation_value", "countrate_correction_count_cutoff"),
        error_value=error_value if type(error_value) in (int, float) else None,
    )


def announced_dimensions(family: Family, metadata: dict[str, Any]) -> Dimensions:
    return dimensions_in(metadata) if family.follows_dectris else Dimensions()


def dimensions_in(metadata: Mapping[str, Any]) -> Dimensions:
    distance = positive_number(metadata, "detector_distance")
    match metadata.get("detector_translation"):
        case [_, _, int() | float() as along_beam] if distance is None:
            distance = abs(along_beam) or None
    wavelength = positive_number(metadata, "incident_wavelength", "wavelength")
    if wavelength is None and (energy := positive_number(metadata, "incident_energy", "photon_energy")):
        wavelength = EV_ANGSTROM / energy
    return Dimensions(
        distance,
        wavelength and wavelength * _ANGSTROM_M,
        positive_number(metadata, "pixel_size_y", "y_pixel_size"),
        positive_number(metadata, "pixel_size_x", "x_pixel_size"),
    )


def positive_number(metadata: Mapping[str, Any], *names: str) -> float | None:
    for name in names:
        value: float = metadata.get(name, 0)
        if type(value) in (int, float) and 1e-30 < value < 1e30:
            return value
    return None
