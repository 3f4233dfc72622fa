"""NeXus's conventions: which dataset is the signal, and what the bits of a pixel mask mean."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.hdf5.links import AbsentError, identity, lookup, members

_CLASSES_WITH_SIGNALS = ("NXentry", "NXsubentry", "NXdata")
_USUAL_GROUPS = ("entry", "data")  # many writers leave out the class


def text(value: object) -> str:
    """An attribute's or a field's text in any of the ways that it is stored, or "" if it is no text."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return value.strip("\0 ") if isinstance(value, str) else ""


def class_of(item: object) -> str:
    return text(item.attrs.get("NX_class")) if isinstance(item, h5py.Group) else ""


def holds_images(item: object) -> bool:
    return isinstance(item, h5py.Dataset) and item.ndim >= 2 and item.dtype.kind in "biuf"


def is_pixel_mask(path: str) -> bool:
    """NXmx allows further masks beside `pixel_mask`, named `pixel_mask_2` and so on."""
    return bool(re.fullmatch(r"pixel_mask(_\d+)?", PurePosixPath(path).name))


def rejecting_bits(mask: NDArray[Any]) -> NDArray[np.uint16]:
    """A pixel mask's low 16 bits. In NXmx the others are tags, such as 31 for a virtual pixel."""
    return (mask != 0 if mask.dtype.kind == "f" else mask).astype(np.uint16)


def find_signal(file: h5py.File, start: str) -> tuple[str | None, list[str]]:
    """The path of the images that the group at `start` declares as its signal, if any, and warnings.

    That is the signal which `default` attributes lead to, or else the only one that holds images.
    """
    path, seen = PurePosixPath("/", start), set()
    while isinstance(item := lookup(file, str(path)), h5py.Group) and identity(item) not in seen:
        seen.add(identity(item))
        path /= _signal_name(item) or text(item.attrs.get("default"))
    if _is_image_signal(item):
        return str(path), []

    signals: dict[object, str] = {}
    absent: list[AbsentError] = []
    for name in _signal_paths(file[start], PurePosixPath("/", start), depth=3):
        try:
            if _is_image_signal(item := lookup(file, name)):
                signals.setdefault(identity(item), name)
        except AbsentError as error:
            absent.append(error)
    if absent and not signals:
        raise absent[0]
    return (signals.popitem()[1], unsearched(absent)) if len(signals) == 1 else (None, [])


def unsearched(absent: list[AbsentError]) -> list[str]:
    """A warning that the images were chosen without knowing what lies behind these links."""
    if not absent:
        return []
    return [f"Not all of the file could be searched for images, so name the dataset to be sure: {absent[0]}."]


def _is_image_signal(item: Any) -> bool:
    # A scan of spectra has two dimensions as well.
    return holds_images(item) and text(item.attrs.get("interpretation")) not in ("spectrum", "scalar")


def _signal_name(group: h5py.Group) -> str:
    if name := text(group.attrs.get("signal")):
        return name
    if class_of(group) == "NXdata":  # before 2014 the dataset itself had the attribute, with the value 1
        for name, item in members(group):
            mark = item.attrs.get("signal", 0) if isinstance(item, h5py.Dataset) else 0
            if text(mark) == "1" or np.array_equal(np.ravel(mark), [1]):
                return name
    return ""


def _signal_paths(group: h5py.Group, path: PurePosixPath, depth: int) -> Iterator[str]:
    if name := _signal_name(group):
        yield str(path / name)
    elif depth and class_of(group) != "NXdata":
        for name, item in members(group):
            if class_of(item) in _CLASSES_WITH_SIGNALS or (
                name in _USUAL_GROUPS and isinstance(item, h5py.Group)
            ):
                yield from _signal_paths(item, path / name, depth - 1)
