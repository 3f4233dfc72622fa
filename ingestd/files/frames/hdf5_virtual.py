"""Find the sources of a virtual dataset. HDF5 reads an absent one as the fill value, and does not say so."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import h5py

from ingestd.errors import UserError

_MAX_NESTING = 16


def stored_datasets(dataset: h5py.Dataset, nesting: int = 0) -> Iterator[h5py.Dataset]:
    """The datasets that hold its values, each open until the next. Raises UserError for an absent one."""
    if not dataset.is_virtual:
        yield dataset
        return
    whole = f"the virtual dataset {dataset.file.filename}::{dataset.name}"
    if nesting > _MAX_NESTING:
        raise UserError(f"{whole} is among its own sources")
    for file_name, name in _sources(dataset):
        with contextlib.ExitStack() as stack:
            file = dataset.file if file_name == "." else stack.enter_context(_open(file_name, dataset, whole))
            if not isinstance(source := file.get(name), h5py.Dataset):
                if isinstance(link := file.get(name, getlink=True), h5py.ExternalLink):
                    linked = f"{link.filename}::{link.path}"
                    raise UserError(f"cannot open {linked}, a source of {whole}: put it in the same folder")
                raise UserError(f"{file.filename} has no dataset {name}, which is a source of {whole}")
            yield from stored_datasets(source, nesting + 1)


def _sources(dataset: h5py.Dataset) -> Iterator[tuple[str, str]]:
    """Each source's file and dataset, once."""
    properties = dataset.id.get_create_plist()
    mapped = (
        (properties.get_virtual_filename(index), properties.get_virtual_dsetname(index))
        for index in range(properties.get_virtual_count())
    )
    for file_name, name in dict.fromkeys(mapped):
        # With %b the name is a pattern, and the dataset ends where the sources that exist do.
        if "%b" not in f"{file_name} {name}".replace("%%", ""):
            yield file_name.replace("%%", "%"), name.replace("%%", "%")


def _open(file_name: str, dataset: h5py.Dataset, whole: str) -> h5py.File:
    """Look for a source file where HDF5 does, in the same order."""
    written, own = Path(file_name), Path(dataset.file.filename).absolute()
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(own.parent)).split(":")
    folders = [*map(Path, filter(None, prefixes)), own.parent, Path(), own.resolve().parent]
    if written.is_absolute():
        places = [written, *(folder / written.name for folder in folders)]
    else:
        places = [folder / written for folder in folders]
    cause = "put it in the same folder, or name its folder in HDF5_VDS_PREFIX"
    for place in filter(Path.exists, places):
        try:
            return h5py.File(place, "r")
        except OSError as error:
            cause = str(error)
    raise UserError(f"cannot open {file_name}, a source of {whole}: {cause}")
