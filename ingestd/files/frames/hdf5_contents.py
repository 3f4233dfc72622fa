"""Find the frames in an HDF5 or NeXus file, and the names of their channels."""

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import h5py
import numpy as np

from ingestd.calibration.hdf5.links import AbsentError, identity, lookup, members
from ingestd.calibration.hdf5.nexus import class_of, holds_images, is_pixel_mask, text
from ingestd.calibration.hdf5.search import Contents, Found, find_dataset
from ingestd.errors import UserError
from ingestd.formats.events import MAX_CHANNELS

_USUAL_PLACES = ("/entry/data/data", "/entry/instrument/detector/data")
_DATA_FILE = re.compile(r"data_\d{6}")
# What a detector's description holds that has two or more dimensions, beside its masks.
_TABLES = re.compile(r"flat_?field(_errors?)?|countrate_correction(_lookup)?_table")


class ChannelAxis(NamedTuple):
    names: tuple[str, ...]
    axis: int


def find_frames(file: h5py.File, named: str) -> tuple[list[str], list[str]]:
    """The paths of the datasets that hold the frames, in order, and any warnings. `named` may be empty."""
    path, warnings = find_dataset(file, named, _guess)
    dataset = file[path]
    if not holds_images(dataset):
        raise UserError(f"it has no images at {path}, but {dataset.dtype} of shape {dataset.shape}")
    if named and isinstance(file[named], h5py.Dataset):
        return [path], warnings
    if not named and text(file.attrs.get("default")) and (others := _other_entries(file, path)):
        warnings.append(
            f"Only the file's default entry is read, with {path}, and not the {len(others)} other ones. "
            f"For those, name each, as in {Path(file.filename).name}::/{others[0]}."
        )
    if _DATA_FILE.fullmatch(PurePosixPath(path).name):
        return _data_files(file, PurePosixPath(path).parent)
    if dataset.ndim == 2 and (stacks := _stacks(Contents.of(file, named or "/"))):
        warnings.append(
            f"The file's NeXus signal, {path}, is one image, and is taken. For its stack of images, "
            f"name {Path(file.filename).name}::{stacks[0]}."
        )
    return [path], warnings


def _other_entries(file: h5py.File, path: str) -> list[str]:
    """BLISS keeps each scan of a dataset in an entry of its own."""
    own = identity(file[PurePosixPath(path).parts[1]])
    return [name for name, item in members(file) if class_of(item) == "NXentry" and identity(item) != own]


def find_channels(file: h5py.File, path: str) -> ChannelAxis | None:
    """The axis that NXdata calls `channel`, as in DECTRIS's format of 2024, if the frames have one."""
    dataset, place = file[path], PurePosixPath(path)
    # The frames may have been named by their link in the detector's group.
    for group_path in (place.parent, *(parent / "data" for parent in place.parents)):
        group = file.get(str(group_path))
        if not isinstance(group, h5py.Group) or (axis := _channel_axis(group, dataset.ndim)) is None:
            continue
        signal = group.get(text(group.attrs.get("signal")) or "data")
        if group_path == place.parent or (signal is not None and identity(signal) == identity(dataset)):
            return ChannelAxis(_channel_names(group, dataset.shape[axis]), axis)
    return None


def _channel_axis(group: h5py.Group, dimensions: int) -> int | None:
    """`axes` is a list of names or, in old files, one text with colons or commas between them."""
    axes = ",".join(map(text, np.ravel(group.attrs.get("axes", ""))))
    names = re.split(r"\s*[:,]\s*", axes)
    indices = (
        [names.index("channel")] if "channel" in names else np.ravel(group.attrs.get("channel_indices", ()))
    )
    return int(indices[0]) if len(indices) == 1 and indices[0] in range(dimensions - 2) else None


def _channel_names(group: h5py.Group, count: int) -> tuple[str, ...]:
    field = lookup(group, "channel")
    values = field[...].ravel().tolist() if isinstance(field, h5py.Dataset) else range(count)
    names = tuple(text(value) if isinstance(value, str | bytes) else str(value) for value in values)
    if len(set(names) - {""}) != count or len(names) != count or count > MAX_CHANNELS:
        raise UserError(
            f"its frames have {count} channels, which {group.name}/channel does not name one by one"
        )
    return names


def _guess(file: h5py.File, start: str) -> Found:
    """For a file without a NeXus signal: its data files, the usual places, or else its only images."""
    for folder in (start, str(PurePosixPath(start, "data")), str(PurePosixPath(start, "entry/data"))):
        if isinstance(group := lookup(file, folder), h5py.Group) and (names := _data_file_names(group)):
            lookup(group, names[0])
            return Found(str(PurePosixPath(folder, names[0])), [])
    usual = [place for place in _USUAL_PLACES if PurePosixPath(place).is_relative_to(start)]
    for place in usual:
        if holds_images(item := lookup(file, place)) and item.ndim > 2:
            return Found(place, [])
    contents = Contents.of(file, start)
    if stacks := _stacks(contents):
        return contents.only(file, stacks, "stacks of images")
    images = [place for place in usual if holds_images(lookup(file, place))][:1]
    return contents.only(file, images or list(filter(_may_be_frames, contents.shapes)))


def _may_be_frames(path: str) -> bool:
    return not (is_pixel_mask(path) or _TABLES.fullmatch(PurePosixPath(path).name))


def _stacks(contents: Contents) -> list[str]:
    return [path for path, shape in contents.shapes.items() if len(shape) > 2 and _may_be_frames(path)]


def _data_file_names(group: h5py.Group) -> list[str]:
    return sorted(name for name in group if isinstance(name, str) and _DATA_FILE.fullmatch(name))


def _data_files(file: h5py.File, folder: PurePosixPath) -> tuple[list[str], list[str]]:
    """The datasets that an EIGER master file links to. After an abort, the last of them do not exist."""
    paths = [str(folder / name) for name in _data_file_names(file[str(folder)])]
    present: list[str] = []
    first_absent = None
    for path in paths:
        try:
            if not holds_images(lookup(file, path)):
                raise UserError(f"it has no images at {path}")
        except AbsentError as error:
            first_absent = first_absent or error
            continue
        if first_absent:
            raise first_absent
        present.append(path)
    if first_absent:
        return present, [
            f"Only the first {len(present)} of {len(paths)} data files are read: {first_absent}."
        ]
    return present, []
