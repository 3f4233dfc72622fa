"""NXazint1d and NXazint2d."""

from pathlib import Path
from typing import Any

import h5py

from ingestd.errors import UserError
from ingestd.files.export.axis import UNITS, Axis
from ingestd.files.export.destination import Written, new_file
from ingestd.files.export.nexus_parts import add_field, add_group, describe_root, now, provenance
from ingestd.files.export.saved import Saved
from ingestd.files.nexus.nodes import write_fields

_KEV_ANGSTROM = 12.398419843
_REFERENCE = "pyFAI, which makes the integration matrix: doi:10.1107/S1600576715004306"
_ARBITRARY = "arbitrary units"


def write_nxazint(curves: Saved, axis: Axis, path: Path) -> Written:
    """Bins without a value stay NaN, since all rows share one axis."""
    settings, source = curves.settings, curves.series.path
    if axis.unit not in UNITS:
        raise UserError(f"NXazint holds q or 2theta, not {axis.unit}: integrate with such a `unit`")
    if not settings:
        raise UserError(
            f"NXazint states the corrections, and {source} was saved without its settings: "
            "write .dat, or run `ingestd process` on the frames"
        )
    if (wavelength := axis.wavelength_angstrom) is None:
        raise UserError(f"NXazint states the wavelength, which {source} does not have: add --wavelength")
    definition = "NXazint2d" if "azimuth" in curves.group else "NXazint1d"
    with new_file(path) as hidden, h5py.File(hidden, "x") as file:
        describe_root(file, "entry")
        entry = add_group(
            file,
            "entry",
            "NXentry",
            definition=definition,
            solid_angle_applied=settings["solid_angle"],
            polarization_applied=settings["polarization"] is not None,
            normalization_applied=True,  # this means the division by each bin's pixels
            monitor_applied=bool(settings.get("normalize")),
        )
        entry.attrs["default"] = "data"
        if sample := curves.series.sample:
            add_group(entry, "sample", "NXsample", name=sample)
        _write_instrument(entry, curves.series.data.metadata, wavelength)
        reduction = add_group(
            entry,
            "reduction",
            "NXprocess",
            program="ingestd",
            version=curves.series.data.versions.get("ingestd", curves.group.file.attrs["creator_version"]),
            date=now(),
            reference=_REFERENCE,
            note=provenance(curves),
        )
        given = {key: value for key, value in settings.items() if value != []}
        write_fields(add_group(reduction, "input", "NXparameters"), given)
        count = _write_data(add_group(entry, "data", "NXdata"), curves, axis)
    what = f"{count} frames" if curves.is_per_frame else f"the average of {curves.header('averaged')} frames"
    return Written(f"{path}: {what} as {definition}, against {axis.label}", [])


def _write_instrument(entry: h5py.Group, metadata: dict[str, Any], wavelength_angstrom: float) -> None:
    def announced(key: str, default: str = "unknown") -> str:
        return str(metadata.get(key) or default)

    instrument = add_group(entry, "instrument", "NXinstrument", name=announced("instrument_name"))
    monochromator = add_group(instrument, "monochromator", "NXmonochromator")
    add_field(monochromator, "wavelength", wavelength_angstrom, units="angstrom")
    add_field(monochromator, "energy", _KEV_ANGSTROM / wavelength_angstrom, units="keV")
    kind = announced("source_type", "Synchrotron X-ray Source")
    add_group(instrument, "source", "NXsource", name=announced("source_name"), type=kind, probe="x-ray")


def _write_data(data: h5py.Group, curves: Saved, axis: Axis) -> int:
    """Gives the number of rows."""
    unit, shape = UNITS[axis.unit], curves.group["intensity"].shape
    shape = shape if curves.is_per_frame else (1, *shape)
    add_field(data, "radial_axis", axis.values, long_name=unit.quantity, units=unit.nexus_name)
    if "azimuth" in curves.group:
        azimuth = curves.read("azimuth")
        add_field(data, "azimuthal_axis", azimuth, long_name="azimuthal bin center", units="degrees")
        data.attrs.update(axes=[".", "azimuthal_axis", "radial_axis"], interpretation="image")
    else:
        data.attrs.update(axes=[".", "radial_axis"], interpretation="spectrum")
    data.attrs["signal"] = "I"
    for name, long_name in (("I", "intensity"), ("I_errors", "estimated intensity error")):
        data.create_dataset(name, shape, "float32").attrs.update(long_name=long_name, units=_ARBITRARY)
    if curves.is_per_frame:
        data.create_dataset("frame", shape[:1], "int64")
    count = 0
    for frames, intensity, sigma in curves.blocks():
        rows = slice(count, count := count + len(intensity))
        data["I"][rows], data["I_errors"][rows] = intensity, sigma
        if frames:
            data["frame"][rows] = frames
    return count
