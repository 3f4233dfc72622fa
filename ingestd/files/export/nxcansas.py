"""NXcanSAS, with an entry for each curve."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.files.export.axis import UNITS, Axis
from ingestd.files.export.destination import Written, new_file
from ingestd.files.export.nexus_parts import add_field, add_group, describe_root, now, provenance
from ingestd.files.export.points import Points
from ingestd.files.export.saved import Saved

Q_UNITS = [name for name, unit in UNITS.items() if unit.quantity == "q"]


def write_nxcansas(curves: Saved, axis: Axis, path: Path) -> Written:
    if axis.unit not in Q_UNITS:
        raise UserError(f"NXcanSAS holds q, not {axis.unit}: choose --unit from {', '.join(Q_UNITS)}")
    points, sample, description = Points(curves, axis), curves.series.sample, provenance(curves)
    title = sample or curves.series.path.stem
    with new_file(path) as hidden, h5py.File(hidden, "x") as file:
        for frame, table in points:
            name = "sasentry" if frame is None else f"sasentry_{frame:06}"
            if "default" not in file.attrs:
                describe_root(file, name)
            entry = _add_sas_group(
                file,
                name,
                "entry",
                definition="NXcanSAS",
                title=title if frame is None else f"{title}, frame {frame}",
                run=curves.series.data.series_uid,
            )
            entry.attrs.update(version="1.1", default="sasdata")
            _write_data(_add_sas_group(entry, "sasdata", "data"), table, axis)
            _add_sas_group(
                entry, "sasprocess", "process", name="ingestd", date=now(), description=description
            )
            if sample:
                _add_sas_group(entry, "sassample", "sample", name=sample)
            if axis.wavelength_angstrom:
                instrument = _add_sas_group(entry, "sasinstrument", "instrument")
                source = _add_sas_group(instrument, "sassource", "source", probe="x-ray")
                add_field(source, "incident_wavelength", axis.wavelength_angstrom, units="angstrom")
    return Written(f"{path}: {points.description}", points.warnings)


def _add_sas_group(parent: h5py.Group, name: str, kind: str, /, **fields: Any) -> h5py.Group:
    group = add_group(parent, name, f"NX{kind}", **fields)
    group.attrs["canSAS_class"] = f"SAS{kind}"
    return group


def _write_data(data: h5py.Group, table: NDArray[np.float64], axis: Axis) -> None:
    q, intensity, sigma = table.T
    data.attrs.update(signal="I", axes="Q", I_axes="Q", Q_indices=0, mask="Mask", Mask_indices=0)
    add_field(data, "Q", q, units=UNITS[axis.unit].nexus_name)
    add_field(data, "I", intensity, units="arbitrary", uncertainties="Idev")
    add_field(data, "Idev", sigma, units="arbitrary")
    add_field(data, "Mask", np.zeros(len(q), bool))
