"""Find the group that describes the frames' detector in an HDF5 or NeXus file, and read its masks."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.hdf5.links import AbsentError, identity, lookup, members
from ingestd.calibration.hdf5.nexus import class_of, holds_images, is_pixel_mask, rejecting_bits
from ingestd.calibration.hdf5.storage import check_storage
from ingestd.files.frames.hdf5_chunks import decode, decode_whole
from ingestd.files.frames.hdf5_contents import ChannelAxis

_DECTRIS_PLACE = "/entry/instrument/detector"
_REMEDY = "give the mask as corrections.mask"


class Detector(NamedTuple):
    """A detector's group, as a file and a path in it.

    h5py's own `name` and `parent` would not do: behind an external link they lead into the other file.
    """

    file: h5py.File
    path: PurePosixPath

    def group_of(self, channel: str) -> PurePosixPath:
        return self.path / f"{channel}_channel"


def find_detectors(file: h5py.File, frames: str, warnings: list[str]) -> list[Detector]:
    """The groups that may describe the dataset at the path `frames`: just one, if the file says which."""
    dataset = file[frames]
    # A scan's file often links to frames in the detector's own file, which then has the description.
    for root, path in ((file, frames), (dataset.file, dataset.name)):
        try:
            if found := _detectors_near(root, PurePosixPath(path), dataset):
                return [Detector(root, one) for one in found]
        except AbsentError as error:
            warnings.append(f"The detector's description, with its mask, is not read: {error}.")
            break
    return []


def _detectors_near(file: h5py.File, path: PurePosixPath, frames: h5py.Dataset) -> list[PurePosixPath]:
    for parent in path.parents:
        if class_of(file[str(parent)]) == "NXdetector":
            return [parent]
        if detectors := list(_detectors_in(file, parent)):
            data = {one: file.get(str(one / "data")) for one in detectors}
            return (
                [
                    one
                    for one, item in data.items()
                    if item is not None and identity(item) == identity(frames)
                ][:1]
                or [one for one in detectors if one.name == path.parent.name]
                or [one for one in detectors if _may_describe(file[str(one)], frames)]
            )
        if class_of(file[str(parent)]) == "NXentry":
            return []
    return [PurePosixPath(_DECTRIS_PLACE)] if isinstance(file.get(_DECTRIS_PLACE), h5py.Group) else []


def _detectors_in(file: h5py.File, entry: PurePosixPath) -> Iterator[PurePosixPath]:
    """DECTRIS's names count with or without a class."""
    for instrument in _groups(file, entry, "NXinstrument", "instrument"):
        yield from _groups(file, instrument, "NXdetector", "detector")


def _groups(
    file: h5py.File, parent: PurePosixPath, nx_class: str, usual_name: str
) -> Iterator[PurePosixPath]:
    group = file[str(parent)]
    if class_of(group) == "NXdata":  # it may link to thousands of data files
        return
    for name, item in members(group):
        if name == usual_name and isinstance(item, AbsentError):
            raise item
        if class_of(item) == nx_class or (name == usual_name and isinstance(item, h5py.Group)):
            yield parent / name


def _may_describe(detector: h5py.Group, frames: h5py.Dataset) -> bool:
    """False if the detector's own data shows that it is another one, such as a counter."""
    data, mask = (getattr(detector.get(name), "shape", None) for name in ("data", "pixel_mask"))
    return data is None or frames.shape[-2:] in (data[-2:], mask and mask[-2:])


def mask_paths(detector: Detector, channel: str | None = None) -> list[str]:
    """The masks that hold for all channels or, with `channel`, those of that one alone."""
    groups = [detector.group_of(channel)] if channel else [detector.path, detector.path / "detectorSpecific"]
    paths = []
    for path in groups:
        try:
            group = lookup(detector.file, str(path))
        except AbsentError:
            paths.append(str(path / "pixel_mask"))  # reading it names the link
            continue
        if isinstance(group, h5py.Group):
            paths += [str(path / name) for name in group if isinstance(name, str) and is_pixel_mask(name)]
    return paths


def read_masks(
    detector: Detector, frames: h5py.Dataset, channels: ChannelAxis | None, warnings: list[str]
) -> list[NDArray[np.uint16] | None]:
    """For each channel, the bits that reject a pixel in any of its masks. Without channels, one entry."""
    names = channels.names if channels else ("",)
    masks: list[NDArray[np.uint16] | None] = [None] * len(names)
    owners = dict.fromkeys(mask_paths(detector), range(len(names)))
    for index, name in enumerate(channels.names if channels else ()):
        owners |= dict.fromkeys(mask_paths(detector, name), range(index, index + 1))
    for path, indices in owners.items():
        with _unless_absent(path, warnings):
            mask = lookup(detector.file, path)
            if not holds_images(mask) or mask.shape[-2:] != frames.shape[-2:] or not mask.size:
                warnings.append(
                    f"The file's mask {path} is not applied, since it has shape "
                    f"{getattr(mask, 'shape', None)} and a frame has {frames.shape[-2:]}: {_REMEDY}."
                )
                continue
            warnings += check_storage(mask)
            axis = _channel_axis(mask, frames, channels) if len(indices) > 1 else None
            if axis is None:
                found = dict.fromkeys(indices, _union(mask, {}, path, warnings))
            else:
                found = {index: _union(mask, {axis: index}, path, warnings) for index in indices}
            for index, bits in found.items():
                masks[index] = bits if (before := masks[index]) is None else before | bits
    return masks


@contextlib.contextmanager
def _unless_absent(path: str, warnings: list[str]) -> Iterator[None]:
    try:
        yield
    except AbsentError as error:
        warnings.append(f"The file's mask {path} is not applied: {error}. Or {_REMEDY}.")


def _channel_axis(mask: h5py.Dataset, frames: h5py.Dataset, channels: ChannelAxis | None) -> int | None:
    """The axis along which a mask for all channels has a plane for each."""
    if channels is None:
        return None
    axis = channels.axis if mask.ndim == frames.ndim else 0
    return axis if mask.ndim > 2 and mask.shape[axis] == len(channels.names) else None


def _union(mask: h5py.Dataset, fixed: dict[int, int], path: str, warnings: list[str]) -> NDArray[np.uint16]:
    """Join a mask's planes, which NXmx allows to be one a frame. `fixed` gives the index on some axes."""
    if mask.size == mask.shape[-2] * mask.shape[-1]:
        return rejecting_bits(decode_whole(mask))
    axes = [[fixed[axis]] if axis in fixed else range(size) for axis, size in enumerate(mask.shape[:-2])]
    anywhere, everywhere = np.zeros(mask.shape[-2:], np.uint16), np.ones(mask.shape[-2:], np.bool_)
    for selection in itertools.product(*axes):
        bits = rejecting_bits(decode(mask, selection))
        anywhere |= bits
        everywhere &= bits != 0
    if varying := np.count_nonzero(anywhere) - np.count_nonzero(everywhere):
        warnings.append(
            f"The file's mask {path} changes from frame to frame, and a series has one mask: the {varying} "
            "pixels that it rejects in only some frames are masked in all."
        )
    return anywhere
