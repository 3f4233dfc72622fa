"""Find the frames, the mask and the description of the experiment in an HDF5 or NeXus file."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np

from ingestd.errors import UserError

_USUAL_PLACES = ("entry/data/data", "entry/instrument/detector/data")
_DETECTOR = "entry/instrument/detector"

# Factors that convert to Stream V1's units. "" stands for a field without a unit.
_METRES = {"": 1, "m": 1, "cm": 1e-2, "mm": 1e-3, "um": 1e-6}
_SECONDS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6}
_PIXELS = {"": 1, "pixel": 1, "pixels": 1}
_ELECTRONVOLTS = {"": 1, "eV": 1, "keV": 1e3}
_ANGSTROMS = {"": 1, "angstrom": 1, "Angstrom": 1, "A": 1, "nm": 10, "m": 1e10}
_NUMBERS: dict[str, tuple[str, dict[str, Any]]] = {
    "beam_center_x": (f"{_DETECTOR}/beam_center_x", _PIXELS),
    "beam_center_y": (f"{_DETECTOR}/beam_center_y", _PIXELS),
    "count_time": (f"{_DETECTOR}/count_time", _SECONDS),
    "detector_distance": (f"{_DETECTOR}/detector_distance", _METRES),
    "frame_time": (f"{_DETECTOR}/frame_time", _SECONDS),
    "photon_energy": (f"{_DETECTOR}/detectorSpecific/photon_energy", _ELECTRONVOLTS),
    "sensor_thickness": (f"{_DETECTOR}/sensor_thickness", _METRES),
    "threshold_energy": (f"{_DETECTOR}/threshold_energy", _ELECTRONVOLTS),
    "wavelength": ("entry/instrument/beam/incident_wavelength", _ANGSTROMS),
    "x_pixel_size": (f"{_DETECTOR}/x_pixel_size", _METRES),
    "y_pixel_size": (f"{_DETECTOR}/y_pixel_size", _METRES),
}
_TEXTS = ("description", "detector_number", "sensor_material")


def find_frames(file: h5py.File, named: str) -> tuple[list[str], list[str]]:
    """The paths of the datasets that hold the frames, in order, and any warnings. `named` may be empty."""
    if named:
        if not _is_stack(file.get(named), least_dimensions=2):
            stacks = ", ".join(_all_stacks(file)) or "none"
            raise UserError(f"{file.filename} has no images at {named}; its stacks are: {stacks}")
        return [named], []
    names, warnings = _data_files(file)
    return names or [_only_stack(file)], warnings


def find_mask(file: h5py.File, shape: tuple[int, int]) -> h5py.Dataset | None:
    for place in (f"{_DETECTOR}/pixel_mask", f"{_DETECTOR}/detectorSpecific/pixel_mask"):
        if isinstance(mask := file.get(place), h5py.Dataset) and mask.shape == shape:
            return mask
    return None


def has_detector_group(file: h5py.File, frames: str) -> bool:
    """Whether the dataset at the path `frames` lies in an NXdetector, or in an entry that has one."""
    if isinstance(file.get(_DETECTOR), h5py.Group):  # DECTRIS's place, with or without a class
        return True
    for parent in PurePosixPath("/", frames).parents:
        group = file[str(parent)]
        if _text(group.attrs.get("NX_class")) == "NXdetector":
            return True
        if any(list(_groups_of_class(one, "NXdetector")) for one in _groups_of_class(group, "NXinstrument")):
            return True
    return False


def read_metadata(file: h5py.File) -> dict[str, Any]:
    """What the file says about beam and detector. A value in a unit that is not known is left out."""
    found: dict[str, Any] = {}
    for name, (place, factors) in _NUMBERS.items():
        item = file.get(place)
        if isinstance(item, h5py.Dataset) and item.size == 1 and item.dtype.kind in "iuf":
            value = float(item[()].item()) * factors.get(_text(item.attrs.get("units")), math.nan)
            if math.isfinite(value):
                found[name] = value
    for name in _TEXTS:
        if isinstance(item := file.get(f"{_DETECTOR}/{name}"), h5py.Dataset) and (text := _text(item[()])):
            found[name] = text
    return found


def _groups_of_class(parent: h5py.Group, nx_class: str) -> Iterator[h5py.Group]:
    for item in parent.values():
        if isinstance(item, h5py.Group) and _text(item.attrs.get("NX_class")) == nx_class:
            yield item


def _is_stack(item: object, least_dimensions: int = 3) -> bool:
    return isinstance(item, h5py.Dataset) and item.ndim >= least_dimensions


def _data_files(file: h5py.File) -> tuple[list[str], list[str]]:
    """The datasets that an EIGER master file links to. After an abort, the last of them do not exist."""
    group = file.get("entry/data")
    if not isinstance(group, h5py.Group):
        return [], []
    names = sorted(name for name in group if re.fullmatch(r"data_\d{6}", name))
    present = list(itertools.takewhile(lambda name: _is_stack(group.get(name)), names))
    warnings = []
    if unread := names[len(present) :]:
        absent = getattr(group.get(unread[0], getlink=True), "filename", unread[0])
        if not present or any(_is_stack(group.get(name)) for name in unread):
            raise UserError(
                f"cannot open {absent}, which {file.filename} links to: put it in the same folder"
            )
        warnings.append(
            f"Cannot open {absent}: only the first {len(present)} of {len(names)} data files are read."
        )
    return [f"entry/data/{name}" for name in present], warnings


def _only_stack(file: h5py.File) -> str:
    for candidate in (_default_signal(file), *_USUAL_PLACES):
        if _is_stack(file.get(candidate)):
            return candidate
    stacks = _all_stacks(file)
    if len(stacks) != 1:
        found = f"several stacks ({', '.join(stacks)})" if stacks else "no stack of images"
        raise UserError(f"{file.filename} holds {found}: name a dataset, as in {file.filename}::/path")
    return stacks[0]


def _default_signal(file: h5py.File) -> str:
    """Follow NeXus's `default` attributes to a `signal`, and give the path at which they end."""
    path, seen = PurePosixPath("/"), []
    while isinstance(item := file.get(str(path)), h5py.Group) and item not in seen:
        seen.append(item)
        path /= _text(item.attrs.get("signal", item.attrs.get("default")))
    return str(path)


def _all_stacks(file: h5py.File) -> list[str]:
    names: list[str] = []
    file.visititems(lambda name, item: names.append(f"/{name}") if _is_stack(item) else None)
    return names


def _text(value: object) -> str:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""
