"""Check that a dataset's values are all stored. HDF5 silently reads any others as the fill value."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py

from ingestd.calibration.hdf5.links import (
    MAX_NESTING,
    AbsentError,
    NoteFile,
    ignore_file,
    open_linked,
    trace,
    walk,
)


class Source(NamedTuple):
    """A dataset that a virtual one takes values from. The file "." is the virtual dataset's own."""

    file_name: str
    name: str


class Mapping(NamedTuple):
    source: Source
    selection: h5py.h5s.SpaceID | None
    """Its place in the virtual dataset. None if that grows with the source."""
    source_selection: h5py.h5s.SpaceID | None
    """None for the whole source."""


def check_storage(dataset: h5py.Dataset, note: NoteFile = ignore_file, nesting: int = 0) -> list[str]:
    """Warnings about values that were never written. Raises AbsentError for an absent or short source."""
    if not dataset.is_virtual:
        return _unwritten(dataset)
    if nesting > MAX_NESTING:
        raise AbsentError(f"{_described(dataset)} is among its own sources")
    warnings: list[str] = []
    shapes: dict[Source, tuple[int, ...]] = {}
    mapped = 0
    for mapping in mappings(dataset):
        if mapping.source not in shapes:
            with open_source(dataset, mapping.source, note) as source:
                shapes[mapping.source] = source.shape
                warnings += check_storage(source, note, nesting + 1)
        mapped += _mapped_values(dataset, mapping, shapes[mapping.source])
    if mapped < dataset.size:
        warnings.append(
            f"{dataset.size - mapped} of the {dataset.size} values of {_described(dataset)} have no source, "
            f"and are read as {dataset.fillvalue}."
        )
    return warnings


def files_behind(file: h5py.File, path: str) -> list[Path]:
    """Where links and virtual sources at or below `path` are looked for, whether or not a file is there."""
    places: list[Path] = []
    with contextlib.suppress(AbsentError):
        item = trace(file, path, places.append)
        for _, one in walk(item, path, places.append) if isinstance(item, h5py.Group) else [(path, item)]:
            if isinstance(one, h5py.Dataset) and one.is_virtual:
                with contextlib.suppress(AbsentError):
                    check_storage(one, places.append)
    return list(dict.fromkeys(places))


def mappings(dataset: h5py.Dataset) -> Iterator[Mapping]:
    """What a virtual dataset is made of. A name with `%b` gives a mapping for each block of the dataset."""
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_virtual_count()):
        names = properties.get_virtual_filename(index), properties.get_virtual_dsetname(index)
        selection = properties.get_virtual_vspace(index)
        if selection.get_select_type() == h5py.h5s.SEL_NONE:
            continue
        if (blocks := _unlimited_blocks(selection, dataset.shape)) is None:
            part = properties.get_virtual_srcspace(index)
            is_whole = part.get_select_type() == h5py.h5s.SEL_ALL
            yield Mapping(_numbered(names, 0), selection, None if is_whole else part)
        else:
            for source in dict.fromkeys(_numbered(names, block) for block in range(max(blocks, 1))):
                yield Mapping(source, None, None)


@contextlib.contextmanager
def open_source(
    dataset: h5py.Dataset, source: Source, note: NoteFile = ignore_file
) -> Iterator[h5py.Dataset]:
    role = f"a source of {_described(dataset)}"
    with contextlib.ExitStack() as stack:
        file = dataset.file
        if source.file_name != ".":
            file = stack.enter_context(open_linked(source.file_name, file, "HDF5_VDS_PREFIX", role, note))
        if not isinstance(found := trace(file, source.name, note), h5py.Dataset):
            raise AbsentError(f"{file.filename} has no dataset {source.name}, which is {role}")
        yield found


def _described(dataset: h5py.Dataset) -> str:
    return f"the virtual dataset {dataset.file.filename}::{dataset.name}"


def _numbered(names: tuple[str, str], block: int) -> Source:
    return Source(
        *(re.sub("%[b%]", lambda mark: str(block) if mark[0] == "%b" else "%", one) for one in names)
    )


def _unlimited_blocks(selection: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> int | None:
    """How many blocks of a selection without an end begin within `shape`. None for any other selection."""
    if selection.get_select_type() == h5py.h5s.SEL_HYPERSLABS and selection.is_regular_hyperslab():
        for size, start, stride, count, block in zip(shape, *selection.get_regular_hyperslab(), strict=True):
            if h5py.h5s.UNLIMITED in (count, block):
                return int(-(-(size - start) // stride)) if count == h5py.h5s.UNLIMITED else 1
    return None


def _mapped_values(dataset: h5py.Dataset, mapping: Mapping, shape: tuple[int, ...]) -> int:
    """How many values a source of this shape gives. Raises AbsentError if it is too short."""
    if mapping.selection is None:
        return math.prod(shape)
    wanted = int(mapping.selection.get_select_npoints())
    if mapping.source_selection is None:
        is_short = math.prod(shape) < wanted
    else:
        _, last = mapping.source_selection.get_select_bounds()
        is_short = len(last) != len(shape) or any(at >= size for at, size in zip(last, shape, strict=True))
    if is_short:
        file_name, name = mapping.source
        raise AbsentError(
            f"{dataset.file.filename if file_name == '.' else file_name}::{name} has shape {shape}, and "
            f"lacks values that {_described(dataset)} takes from it; after an aborted acquisition, name "
            "the sources themselves"
        )
    return wanted


def _unwritten(dataset: h5py.Dataset) -> list[str]:
    """A warning if the dataset has chunks that were never written, as after an aborted acquisition."""
    whole = f"{dataset.file.filename}::{dataset.name}"
    if dataset.chunks is None:
        if dataset.size and not dataset.external and not dataset.id.get_storage_size():
            return [f"{whole} was never written: its pixels are read as {dataset.fillvalue}."]
        return []
    due = math.prod(-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
    if (absent := due - dataset.id.get_num_chunks()) <= 0:
        return []
    return [
        f"{absent} of the {due} chunks of {whole} were never written: "
        f"their pixels are read as {dataset.fillvalue}."
    ]
