"""Units as NeXus wants them. pyFAI's names, such as `q_nm^-1`, hold the quantity too."""

import re

import h5py

# The attribute that keeps a unit as the messages give it, where `units` differs.
ORIGINAL_UNIT = "ingestd_unit"

# `A` would be read as the ampere. An empty string is how NeXus says that a number has no unit.
_NEXUS_UNITS = {
    "A": "angstrom",
    "A^-1": "1/angstrom",
    "A^-2": "1/angstrom^2",
    "nm^-1": "1/nm",
    "nm^-2": "1/nm^2",
    "None": "",
} | {unit: unit for unit in ("m", "mm", "nm", "deg", "rad")}
_PYFAI_UNIT = re.compile(f"(.+)_({'|'.join(map(re.escape, _NEXUS_UNITS))})")


def write_unit(field: h5py.Dataset, unit: str) -> None:
    if match := _PYFAI_UNIT.fullmatch(unit):
        quantity, units = match[1].replace("2th", "2theta"), _NEXUS_UNITS[match[2]]
        long_name = f"{quantity} ({units})" if units else quantity
        field.attrs.update({"units": units, "long_name": long_name, ORIGINAL_UNIT: unit})
    else:
        field.attrs["units"] = unit
