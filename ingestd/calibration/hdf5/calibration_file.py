"""Read a mask, dark, flat or other array from an HDF5 file."""

import io
import logging
import math
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (registers bitshuffle, LZ4 and other filters)
import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.hdf5.links import lookup
from ingestd.calibration.hdf5.nexus import is_pixel_mask, rejecting_bits
from ingestd.calibration.hdf5.search import Contents, find_dataset, only_image
from ingestd.calibration.hdf5.storage import check_storage, files_behind

logger = logging.getLogger(__name__)


def read(file: Path, named: str | None, *, one_image: bool, as_mask: bool) -> NDArray[Any]:
    """With `one_image`, a stack is refused before it is read, since it may be larger than the memory."""
    with open_file(file) as root:
        path = _checked_path(root, named, as_mask=as_mask)
        dataset = root[path]
        if as_mask and not is_pixel_mask(path) and not isinstance(root[named or "/"], h5py.Dataset):
            _refuse_exposure_as_mask(root, named or "/", path)
        if one_image and math.prod(dataset.shape[:-2]) > 1:
            raise ValueError(f"{path} has shape {dataset.shape}; one image of (rows, columns) is needed")
        values = np.asarray(dataset[()])
    return rejecting_bits(values) if as_mask and is_pixel_mask(path) else values


def has(file: Path, path: str) -> bool:
    with open_file(file) as root:
        return lookup(root, path) is not None


def linked_files(file: Path, paths: list[str]) -> list[Path]:
    with open_file(file) as root:
        return list(dict.fromkeys(place for path in paths for place in files_behind(root, path)))


def extract(file: Path, named: str | None, beside: str) -> bytes:
    """A file without links in which `named` finds the same values. The dataset `beside` is copied too."""
    content = io.BytesIO()
    with open_file(file) as root, h5py.File(content, "w") as copy:
        path = _checked_path(root, named)
        if isinstance(root[named or "/"], h5py.Dataset):
            copy[path] = root[path][()]
        else:
            # The dataset keeps its name, which decides whether it is read as an NXmx pixel mask.
            group, name = copy.require_group(named or "/"), PurePosixPath(path).name
            group[name], group.attrs["signal"] = root[path][()], name
        if beside not in copy and lookup(root, beside) is not None:
            copy[beside] = root[_checked_path(root, beside)][()]
    return content.getvalue()


def open_file(file: Path) -> h5py.File:
    # Locks fail on many network file systems, and while the file is open in a viewer.
    try:
        return h5py.File(file, "r", locking=False)
    except OSError as error:
        if "locking flag" not in str(error):
            raise
    # The caller of `ingestd.process` has the file open, and HDF5 then insists on the same options.
    return h5py.File(file, "r")


def _checked_path(root: h5py.File, named: str | None, *, as_mask: bool = False) -> str:
    path, warnings = find_dataset(root, named, partial(only_image, as_mask=as_mask))
    for warning in warnings + check_storage(root[path]):
        logger.warning("%s: %s", root.filename, warning)
    return path


def _refuse_exposure_as_mask(root: h5py.File, start: str, path: str) -> None:
    """The signal of a file that also has a pixel mask is an exposure, which would mask nearly everything."""
    if masks := [one for one in Contents.of(root, start).shapes if is_pixel_mask(one)]:
        raise ValueError(
            f"it holds both {path} and a pixel mask; name one, as in {Path(root.filename).name}::{masks[0]}"
        )
