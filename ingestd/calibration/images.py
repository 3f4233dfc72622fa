"""Masks, darks, flats and weights, in the formats that beamlines keep them in."""

import bz2
import contextlib
import gzip
import io
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.config.fields import split_dataset, suggest
from ingestd.errors import ConfigError

FORMATS = ".npy, TIFF, EDF, CBF, Fit2D .msk and HDF5"

_NPY_MAGIC = b"\x93NUMPY"
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nxs")  # a user block can come before the magic
_CBF_MAGIC = b"###CBF"
_CBF_PIXELS_MARK = b"\x0c\x1a\x04\xd5"
_TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # either byte order, classic and BigTIFF
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open}
_MAX_DATASETS_LISTED = 12
_CUT_SHORT = "it is cut short or damaged"


def read_array(path: Path) -> NDArray[Any]:
    """A file's numbers in their own type and shape, contiguous and in native byte order.

    The format is told from the content. An HDF5 file that holds one image needs no `::/path`.
    """
    file, dataset = split_dataset(path)
    with _reading(path):
        if is_hdf5(file):
            array = _read_hdf5(file, dataset)
        elif dataset is not None:
            raise ValueError("it is not an HDF5 file, so leave out the :: and what follows")
        elif _magic(file).startswith(_NPY_MAGIC):
            array = np.load(file, allow_pickle=False)
        elif (tiff := _tiff_content(file)) is not None:
            array = _read_tiff(tiff)
        else:
            array = _read_with_fabio(file)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"it holds values of type {array.dtype}, not real numbers")
        if array.size == 0:
            raise ValueError(f"its array of shape {array.shape} is empty")
        return np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")


def read_image(path: Path) -> NDArray[Any]:
    """`read_array` for exactly one image, as (rows, columns). A stack of one counts as its image."""
    array = read_array(path)
    if array.ndim < 2 or array.size != array.shape[-2] * array.shape[-1]:
        raise ConfigError(f"{path} has shape {array.shape}; one image of (rows, columns) is needed")
    return array.reshape(array.shape[-2:])


def is_hdf5(file: Path) -> bool:
    return _magic(file) == _HDF5_MAGIC or file.suffix.lower() in HDF5_SUFFIXES


def has_dataset(file: Path, dataset: str) -> bool:
    """Whether `file` is an HDF5 file with that path in it."""
    with _reading(file):
        if not is_hdf5(file):
            return False
        with _open_hdf5(file) as root:
            return dataset in root


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can make these libraries raise any type of exception
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise ConfigError(f"cannot read {path}: {cause or 'it is damaged'}") from None


def _magic(file: Path) -> bytes:
    with file.open("rb") as stream:
        magic = stream.read(len(_HDF5_MAGIC))
    if not magic:
        raise ValueError("the file is empty")
    return magic


def _open_hdf5(file: Path) -> Any:
    import h5py
    import hdf5plugin  # noqa: F401  (registers bitshuffle, LZ4 and other filters)

    # Locks fail on many network file systems, and while the file is open in a viewer.
    return h5py.File(file, "r", locking=False)


def _read_hdf5(file: Path, dataset: str | None) -> NDArray[Any]:
    import h5py

    with _open_hdf5(file) as root:
        found = root.get(dataset or "/")
        if isinstance(found, h5py.Dataset):
            return np.asarray(found[()])
        images = _image_paths(root if found is None else found)
        if found is not None and len(images) == 1:
            return np.asarray(root[images[0]][()])
    if not images:
        raise ValueError("it holds no image there")
    if found is None:
        raise ValueError(f"it has no {dataset}; {suggest(str(dataset), images[:_MAX_DATASETS_LISTED])}")
    raise ValueError(
        f"it holds {len(images)} images ({', '.join(images[:_MAX_DATASETS_LISTED])}); "
        f"name one, as in {file.name}::{images[0]}"
    )


def _image_paths(group: Any) -> list[str]:
    paths = []

    def note(_name: str, item: Any) -> None:
        if getattr(item, "ndim", 0) >= 2:
            paths.append(item.name)

    group.visititems(note)
    return paths


class _ErrorCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def _errors_logged_by(library: str) -> Iterator[list[str]]:
    """Collect the errors that a library logs, and keep all that it logs from the user's terminal."""
    logger, handler = logging.getLogger(library), _ErrorCollector()
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield handler.messages
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated


def _tiff_content(file: Path) -> bytes | None:
    """The bytes of a TIFF file, unpacked if it is in gzip or bzip2 form. None for any other format."""
    try:
        with _OPENERS.get(_magic(file)[:2], open)(file, "rb") as stream:
            magic = stream.read(4)
            return magic + stream.read() if magic in _TIFF_MAGICS else None
    except EOFError:
        raise ValueError(_CUT_SHORT) from None


def _read_tiff(content: bytes) -> NDArray[Any]:
    """The stored values of all pages but thumbnails. No palette is applied, and nothing is inverted."""
    import tifffile

    with _errors_logged_by("tifffile") as errors:
        try:
            with tifffile.TiffFile(io.BytesIO(content)) as tiff:
                images = [series.asarray() for series in tiff.series if not series.keyframe.is_reduced]
                pixels_end = max(page.dataoffsets[-1] + page.databytecounts[-1] for page in tiff.pages)
        except Exception as error:
            raise ValueError(f"{_CUT_SHORT} ({error})") from None
    # tifffile does not raise for missing pages, but logs an error that names TiffPages. The other errors that
    # it logs are about odd tags, and do no harm.
    if not images or pixels_end > len(content) or any("TiffPages" in error for error in errors):
        raise ValueError(_CUT_SHORT)
    return images[0] if len(images) == 1 else np.stack(images)


def _read_with_fabio(file: Path) -> NDArray[Any]:
    import fabio

    # fabio would loop for ever on a CBF file that lacks the marker in front of its pixels.
    is_cbf = _magic(file).startswith(_CBF_MAGIC) or file.suffix.lower() == ".cbf"
    if is_cbf and _CBF_PIXELS_MARK not in file.read_bytes():
        raise ValueError("it is cut short before its pixels, or is not a CBF image")
    with _errors_logged_by("fabio") as errors:
        try:
            with fabio.open(str(file)) as image:
                frames = [image.data] if image.nframes == 1 else [frame.data for frame in image.frames()]
                incomplete = image.incomplete_file
        except Exception:  # fabio's own words ("index out of range") would not help
            raise ValueError(f"it is damaged, or not one of {FORMATS}") from None
    # fabio pads a short file with zeros, and only logs that it did.
    if incomplete or errors or not frames or any(frame is None for frame in frames):
        raise ValueError(_CUT_SHORT + (f" ({errors[0]})" if errors else ""))
    return np.asarray(frames[0]) if len(frames) == 1 else np.stack(frames)
