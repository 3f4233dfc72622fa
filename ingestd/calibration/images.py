"""Masks, darks, flats and weights, in the formats that beamlines keep them in.

Each format's library is imported when it is first needed, since together they take most of a second.
"""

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

from ingestd.config.fields import split_dataset
from ingestd.errors import ConfigError

FORMATS = ".npy, TIFF, EDF, CBF, Fit2D .msk, Dioptas .mask and HDF5"
SWISSFEL_MASK = "/pixel_mask"
"""A SwissFEL pedestal file's bad pixels, which apply whichever of its datasets is named."""

_NPY_MAGIC = b"\x93NUMPY"
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nxs")  # a user block can come before the magic
_CBF_MAGIC = b"###CBF"
_CBF_PIXELS_MARK = b"\x0c\x1a\x04\xd5"
_TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # either byte order, classic and BigTIFF
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open}
_CUT_SHORT = "it is cut short or damaged"


def read_array(path: Path) -> NDArray[Any]:
    """A file's numbers in their own type and shape, contiguous and in native byte order.

    The format is told from the content. An HDF5 file needs no `::/path` if it has a NeXus signal, or holds
    one image. A Dioptas mask is turned the way up that frames are.
    """
    return _read(path)


def read_image(path: Path) -> NDArray[Any]:
    """`read_array` for exactly one image, as (rows, columns). A stack of one counts as its image."""
    return _read(path, one_image=True)


def read_mask(path: Path) -> NDArray[np.bool_]:
    """One image, as True where a pixel is bad: non-zero or, in a NeXus `pixel_mask`, rejected by NXmx."""
    return _read(path, one_image=True, as_mask=True).astype(np.bool_)


def is_hdf5(file: Path) -> bool:
    return _magic(file) == _HDF5_MAGIC or file.suffix.lower() in HDF5_SUFFIXES


def is_dioptas_mask(file: Path) -> bool:
    """Dioptas turns images upside down as it loads them, and saves a `.mask` that way, as TIFF or text."""
    if file.suffix.lower() != ".mask":
        return False
    magic = _magic(file)
    return magic[:4] in _TIFF_MAGICS or magic[:1] in (b"0", b"1")


def has_dataset(file: Path, dataset: str) -> bool:
    """Whether `file` is an HDF5 file with that path in it. A link there that leads nowhere is an error."""
    with _reading(file):
        if not is_hdf5(file):
            return False
        from ingestd.calibration.hdf5 import calibration_file

        return calibration_file.has(file, dataset)


def linked_files(path: Path) -> list[Path]:
    """The places of the other files that HDF5 would read for `path`, whether or not they exist.

    A file that cannot be read has none. Whoever reads its values reports why.
    """
    file, dataset = split_dataset(path)
    with contextlib.suppress(ConfigError), _reading(file):
        if is_hdf5(file):
            from ingestd.calibration.hdf5 import calibration_file

            return calibration_file.linked_files(file, [dataset, SWISSFEL_MASK] if dataset else ["/"])
    return []


def extract_hdf5(file: Path, dataset: str | None) -> bytes:
    """A small HDF5 file, without links, that can stand in for `file::dataset`."""
    from ingestd.calibration.hdf5 import calibration_file

    with _reading(file):
        return calibration_file.extract(file, dataset, beside=SWISSFEL_MASK)


def _read(path: Path, *, one_image: bool = False, as_mask: bool = False) -> NDArray[Any]:
    file, dataset = split_dataset(path)
    with _reading(path):
        if is_hdf5(file):
            from ingestd.calibration.hdf5 import calibration_file

            array = calibration_file.read(file, dataset, one_image=one_image, as_mask=as_mask)
        elif dataset is not None:
            raise ValueError("it is not an HDF5 file, so leave out the :: and what follows")
        elif _magic(file).startswith(_NPY_MAGIC):
            array = np.load(file, allow_pickle=False)
        elif is_dioptas_mask(file):
            tiff = _tiff_content(file)
            array = np.flip(np.loadtxt(file, ndmin=2) if tiff is None else _read_tiff(tiff), axis=-2)
        elif (tiff := _tiff_content(file)) is not None:
            array = _read_tiff(tiff)
        else:
            array = _read_with_fabio(file)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"it holds values of type {array.dtype}, not real numbers")
        if array.size == 0:
            raise ValueError(f"its array of shape {array.shape} is empty")
    if one_image:
        if array.ndim < 2 or array.size != array.shape[-2] * array.shape[-1]:
            raise ConfigError(f"{path} has shape {array.shape}; one image of (rows, columns) is needed")
        array = array.reshape(array.shape[-2:])
    return np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")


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
                stored = [(one.asarray(), one) for one in tiff.series if not one.keyframe.is_reduced]
                pixels_end = max(page.dataoffsets[-1] + page.databytecounts[-1] for page in tiff.pages)
        except Exception as error:
            raise ValueError(f"{_CUT_SHORT} ({error})") from None
    # tifffile does not raise for missing pages, but logs an error that names TiffPages. The other errors that
    # it logs are about odd tags, and do no harm.
    if not stored or pixels_end > len(content) or any("TiffPages" in error for error in errors):
        raise ValueError(_CUT_SHORT)
    images = [_without_colour(values, series) for values, series in stored]
    return images[0] if len(images) == 1 else np.stack(images)


def _without_colour(values: NDArray[Any], series: Any) -> NDArray[Any]:
    """Image editors save grey images as RGB, or with an alpha channel. Those still have one value a pixel."""
    page = series.keyframe
    # An array that tifffile wrote keeps its shape, though a stack of three images is stored as RGB.
    if "S" not in series.axes or series.kind == "shaped":
        return values
    samples = np.moveaxis(values, series.axes.index("S"), 0)
    colours, extras = np.split(samples, [len(samples) - len(page.extrasamples)])
    if np.any(colours != colours[0]) or np.any(extras != extras[..., :1, :1]):
        raise ValueError("it is in colour or partly transparent; save it as a greyscale image")
    return np.asarray(colours[0])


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
