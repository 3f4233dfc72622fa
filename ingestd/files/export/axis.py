"""The radial axis, in the unit that the next program wants."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.files.export.saved import Saved


class Unit(NamedTuple):
    quantity: str
    nexus_name: str
    size: float
    """In 1/angstrom or in radians."""


UNITS = {
    "q_nm^-1": Unit("q", "1/nm", 0.1),
    "q_A^-1": Unit("q", "1/angstrom", 1.0),
    "2th_deg": Unit("2theta", "degrees", math.pi / 180),
    "2th_rad": Unit("2theta", "rad", 1.0),
}
_LONGEST_WAVELENGTH_ANGSTROM = 1e5
_SHORTEST_WAVELENGTH_ANGSTROM = 1e-3


class Axis(NamedTuple):
    values: NDArray[np.float64]
    """NaN where a q is beyond what the wavelength can reach. Such a bin has no pixels."""
    unit: str
    wavelength_angstrom: float | None

    @property
    def label(self) -> str:
        unit = UNITS.get(self.unit)
        return f"{unit.quantity} in {unit.nexus_name}" if unit else self.unit


def radial_axis(curves: Saved, unit: str, given_angstrom: float | None) -> Axis:
    """Only positions change. An intensity is a mean over its bin's pixels, so it needs no Jacobian."""
    values, wavelength = curves.read("radial"), _wavelength(curves, given_angstrom)
    if unit == curves.unit:
        return Axis(values, unit, wavelength)
    if unit not in UNITS:
        raise UserError(f"unknown unit {unit!r}: choose from {', '.join(UNITS)}")
    if curves.unit not in UNITS:
        raise UserError(
            f"the curves are in {curves.unit}, which cannot be converted to {unit}: integrate with "
            f"`unit: {unit}`, or write text with --unit {curves.unit}"
        )
    old, new = UNITS[curves.unit], UNITS[unit]
    values = values * old.size
    if old.quantity != new.quantity:
        if wavelength is None:
            raise UserError(
                f"{curves.series.path} does not have the wavelength that turns {old.quantity} into "
                f"{new.quantity}: give the .poni file's with --wavelength, or write text with "
                f"--unit {curves.unit}"
            )
        backscatter_q = 4 * math.pi / wavelength
        with np.errstate(invalid="ignore"):
            is_to_q = new.quantity == "q"
            values = backscatter_q * np.sin(values / 2) if is_to_q else 2 * np.arcsin(values / backscatter_q)
    return Axis(values / new.size, unit, wavelength)


def _wavelength(curves: Saved, given: float | None) -> float | None:
    if given is not None and not _SHORTEST_WAVELENGTH_ANGSTROM < given < _LONGEST_WAVELENGTH_ANGSTROM:
        raise UserError(f"--wavelength {given:g} is no wavelength in angstroms: write it as in 1.54")
    if (used_m := curves.wavelength_m) is None:
        return given
    if given is not None and not math.isclose(given, used_m * 1e10, rel_tol=1e-6):
        raise UserError(
            f"the curves were integrated at {used_m * 1e10:.7g} angstrom, not {given:g}: leave out "
            "--wavelength, or correct the .poni file and process the frames again"
        )
    return used_m * 1e10
