"""An `xpcs` summary as an NXxpcs entry, beside the entry that holds the whole series."""

import math
from typing import Any

import h5py

from ingestd.files.nexus.names import channel_name, free_name, nexus_name
from ingestd.files.nexus.nodes import read_note, require_group
from ingestd.files.nexus.units import write_unit
from ingestd.formats.announced import EV_ANGSTROM, dimensions_in, positive_number
from ingestd.results.messages import Summary

# That leaves room for a number within the 63 characters of a NeXus name.
_LONGEST_STEM = 56


def write_xpcs_entry(series_entry: h5py.Group, summary: Summary) -> None:
    """Add `/xpcs_NAME_CHANNEL` to the file of `series_entry`. What the detector has not announced is NaN."""
    file = series_entry.file
    stem = nexus_name(f"xpcs_{summary.name}_{channel_name(summary.channel)}")[:_LONGEST_STEM]
    entry = require_group(file, free_name(stem, file), "NXentry")
    entry.attrs["default"] = "data"
    entry["definition"] = "NXxpcs"
    for name in ("title", "entry_identifier", "start_time"):
        entry[name] = series_entry[name].asstr()[()]
    entry["scan_number"] = summary.series if summary.series and abs(summary.series) < 2**63 else 0

    data = require_group(entry, "data", "NXdata")
    data.attrs.update(signal="g2", axes=["delay_difference", "."], delay_difference_indices=0)
    for name, array in (("g2", "g2"), ("g2_derr", "sigma"), ("delay_difference", "lag")):
        _write(data, name, summary.arrays[array], "").attrs["storage_mode"] = "one_array"

    instrument = require_group(entry, "instrument", "NXinstrument")
    _write_announced(instrument, read_note(series_entry, "metadata") or {})
    regions = require_group(instrument, "regions")
    for described in summary.header["arrays"]:
        if (name := described["name"]) in ("label", "radial"):
            write_unit(regions.create_dataset(name, data=summary.arrays[name]), described["unit"] or "")


def _write_announced(instrument: h5py.Group, metadata: dict[str, Any]) -> None:
    wavelength_m = dimensions_in(metadata).wavelength or math.nan
    beam = require_group(instrument, "incident_beam", "NXbeam")
    _write(beam, "incident_energy", EV_ANGSTROM / (wavelength_m * 1e10), "eV")
    detector = require_group(instrument, "detector", "NXdetector")
    for name in ("count_time", "frame_time"):
        _write(detector, name, float(positive_number(metadata, name) or math.nan), "s")
    for name in ("beam_center_x", "beam_center_y"):
        # The beam may lie outside the detector. Zero is what a detector sends when it has not been set.
        value = metadata.get(name)
        is_known = isinstance(value, int | float) and 0 < abs(value) < 1e30
        _write(detector, name, float(metadata[name]) if is_known else math.nan, "pixel")


def _write(group: h5py.Group, name: str, value: Any, units: str) -> h5py.Dataset:
    field = group.create_dataset(name, data=value)
    field.attrs["units"] = units
    return field
