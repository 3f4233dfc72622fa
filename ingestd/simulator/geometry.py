"""The simulated experiment: LaB6 in front of a flat detector made of modules."""

import json
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, int]

PIXEL_SIZE_M = 75e-6
WAVELENGTH_M = 1e-10
PHOTON_ENERGY_KEV = 12.398

_LATTICE_NM = 0.415689
#: Where the powder rings lie, in nm^-1. No three squares sum to 7, so that ring is absent.
RING_Q = tuple(2 * math.pi * math.sqrt(squares) / _LATTICE_NM for squares in (1, 2, 3, 4, 5, 6, 8, 9, 10))

# An EIGER2's layout, as (module, gap) in pixels.
_MODULE_ROWS = (512, 38)
_MODULE_COLUMNS = (1028, 12)
_SMALLEST_SIDE_WITH_GAP = 16


@dataclass(frozen=True)
class Geometry:
    """Where a detector of this shape stands. Smaller ones stand nearer, so all see the same rings."""

    shape: Shape
    small_angle: bool = False
    """Twenty times as far away, so that the edges are at about 2.2 nm^-1."""

    @property
    def distance_m(self) -> float:
        return (14 if self.small_angle else 0.7) * max(self.shape) * PIXEL_SIZE_M

    @property
    def beam_center(self) -> tuple[float, float]:
        """(row, column) in pixels from the detector's corner. Off-centre, so that a flip shows."""
        return 0.46 * self.shape[0], 0.53 * self.shape[1]

    def q(self) -> NDArray[np.float32]:
        """The scattering vector's length at each pixel's centre, in nm^-1."""
        rows, columns = (
            np.arange(size, dtype=np.float32) + (0.5 - center)
            for size, center in zip(self.shape, self.beam_center, strict=True)
        )
        radius = np.sqrt(rows[:, None] ** 2 + columns**2)
        two_theta = np.arctan(radius * (PIXEL_SIZE_M / self.distance_m))
        return np.asarray(np.sin(two_theta / 2) * (4e-9 * math.pi / WAVELENGTH_M), np.float32)


def poni_text(shape: Shape, small_angle: bool = False) -> str:
    """The pyFAI .poni file that describes simulated frames of this shape."""
    geometry = Geometry(shape, small_angle)
    detector = {"pixel1": PIXEL_SIZE_M, "pixel2": PIXEL_SIZE_M, "max_shape": list(shape)}
    row, column = geometry.beam_center
    return (
        "# The geometry of ingestd's simulated detector\n"
        "poni_version: 2\n"
        "Detector: Detector\n"
        f"Detector_config: {json.dumps(detector)}\n"
        f"Distance: {geometry.distance_m:.9g}\n"
        f"Poni1: {row * PIXEL_SIZE_M:.9g}\n"
        f"Poni2: {column * PIXEL_SIZE_M:.9g}\n"
        "Rot1: 0\nRot2: 0\nRot3: 0\n"
        f"Wavelength: {WAVELENGTH_M}\n"
    )


def module_gaps(shape: Shape) -> NDArray[np.bool_]:
    """True between modules."""
    return _gaps_along(shape[0], *_MODULE_ROWS)[:, None] | _gaps_along(shape[1], *_MODULE_COLUMNS)


def _gaps_along(size: int, module: int, gap: int) -> NDArray[np.bool_]:
    if _SMALLEST_SIDE_WITH_GAP <= size <= module:
        # Frames smaller than a module get a gap too, or they would never have an invalid pixel.
        module, gap = 2 * size // 3, max(1, size // 64)
    return np.arange(size) % (module + gap) >= module
