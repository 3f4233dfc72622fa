"""The frames of an HDF5 or NeXus file, or of an EIGER master file and its data files."""

import bisect
import contextlib
import importlib
import itertools
import math
import os
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.files.frames import hdf5_contents
from ingestd.files.frames.hdf5_chunks import ChunkIndex, ParallelReader, stored_codec
from ingestd.files.frames.hdf5_virtual import stored_datasets
from ingestd.files.frames.source import FrameSource, UnreadableFrameError
from ingestd.formats.chunks import FRAMED_CODECS
from ingestd.formats.events import Codec, FormatError, Layout, make_layout
from ingestd.formats.host_decode import decode_chunk

# A chunk that holds several frames is decompressed only once if it fits in HDF5's cache.
_CHUNK_CACHE_BYTES = 64 << 20
# What h5py raises for a damaged file.
_HDF5_ERRORS = (OSError, RuntimeError, KeyError)


class Hdf5Frames(FrameSource):
    """The frames of `FILE` or `FILE::/dataset`. The last two axes are the frame, and others are run through.

    `read` leaves a frame compressed where it is one chunk in an encoding that the device takes.

    Attributes
    ----------
    stored_dtype
        The pixels' type and byte order in the file.
    codecs
        For each dataset (a master file has several), the codec of its chunks, or None if HDF5 decodes them.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        path, _, dataset = os.fspath(location).partition("::")
        try:
            # Chunks are read through this driver's descriptor, so HDF5_DRIVER must not choose another.
            self._file = h5py.File(path, "r", driver="sec2", rdcc_nbytes=_CHUNK_CACHE_BYTES)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise UserError(f"cannot open {path} as HDF5: {cause}") from error
        self._reader = ParallelReader()
        # Only one dataset is open at a time: a master file can have more data files than a process may open.
        self._current: tuple[int, h5py.Dataset, ChunkIndex | None] | None = None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._survey(path, dataset)
            except _HDF5_ERRORS as error:
                raise UserError(f"cannot read {path}: {error}") from error
            on_failure.pop_all()

    def stored_pixels(self, number: int) -> NDArray[Any]:
        """One frame as HDF5 decodes it, in `stored_dtype`."""
        try:
            return self._pixels(number, number + 1).reshape(self.shape)
        except ValueError as error:
            raise UnreadableFrameError(number, f"frame {number} of {self.name}: {error}") from None

    def close(self) -> None:
        self._current = None
        self._reader.close()
        self._file.close()

    def _survey(self, path: str, named: str) -> None:
        self._names, warnings = hdf5_contents.find_frames(self._file, named)
        self.codecs: list[Codec | None] = []
        counts, kinds = [], set()
        for name in self._names:
            dataset = self._file[name]
            kinds.add((dataset.shape[-2:], dataset.dtype))
            counts.append(math.prod(dataset.shape[:-2]))
            self.codecs.append(stored_codec(dataset))
            warnings += [warning for stored in stored_datasets(dataset) for warning in _unwritten(stored)]
        if len(kinds) > 1:
            raise UserError(f"the data files of {path} differ in shape or type: take them one by one")
        shape, self.stored_dtype = kinds.pop()
        self._firsts = [0, *itertools.accumulate(counts)]
        super().__init__(path, self._firsts[-1], shape, self.stored_dtype)
        self.warnings = warnings
        self.metadata = hdf5_contents.read_metadata(self._file)
        self.has_detector_group = hdf5_contents.has_detector_group(self._file, self._names[0])
        if (mask := hdf5_contents.find_mask(self._file, self.shape)) is not None:
            self.warnings += [warning for stored in stored_datasets(mask) for warning in _unwritten(stored)]
            try:
                self.mask = _read_mask(mask)
            except (ValueError, FormatError) as error:
                raise UserError(f"cannot read the pixel mask of {path}: {error}") from None

    def _locate(self, number: int) -> tuple[h5py.Dataset, ChunkIndex | None, int]:
        """The dataset that holds a frame, its chunk index if it has one, and the frame's number within it."""
        which = bisect.bisect_right(self._firsts, number) - 1
        if self._current is None or self._current[0] != which:
            try:
                dataset = self._file[self._names[which]]
                codec = stored_codec(dataset)
                self._current = which, dataset, ChunkIndex(dataset, codec) if codec else None
            except (*_HDF5_ERRORS, OverflowError) as error:
                raise UserError(f"cannot read {self._names[which]} of {self.name}: {error}") from error
        return self._current[1], self._current[2], number - self._firsts[which]

    def _read_run(
        self, memory: NDArray[np.uint8], first: int, stop: int, *, must_fit: bool
    ) -> tuple[Layout, NDArray[np.int64]]:
        dataset, index, within = self._locate(first)
        count = min(stop - first, math.prod(dataset.shape[:-2]) - within, len(memory))
        if index:
            codec, places, sizes = index.run(within, within + count, len(memory))
            if codec and len(sizes):
                sizes = self._read_chunks(index, places, sizes, memory, first)
                return make_layout(self.shape, self.stored_dtype, codec), sizes
            if codec and not must_fit:
                return self.layout, sizes
            # These frames have no chunks, or noise has made the one chunk larger than the whole buffer.
            count = max(len(sizes), 1)
        if dataset.ndim > 2:  # one selection cannot go on into the next row of a scan
            count = min(count, dataset.shape[-3] - within % dataset.shape[-3])
        return super()._read_run(memory, first, first + count, must_fit=must_fit)

    def _read_chunks(
        self,
        index: ChunkIndex,
        places: NDArray[np.int64],
        sizes: NDArray[np.int64],
        memory: NDArray[np.uint8],
        first: int,
    ) -> NDArray[np.int64]:
        """Give the sizes of the chunks that were read. After an error, fewer are tried."""
        while True:
            try:
                self._reader.read(index.descriptor, places, sizes, memory)
            except OSError as error:
                if len(sizes) == 1:
                    raise UnreadableFrameError(first, f"frame {first} of {self.name}: {error}") from None
                places, sizes = places[: len(sizes) // 2], sizes[: len(sizes) // 2]
            else:
                return sizes

    def _pixels(self, first: int, stop: int) -> NDArray[Any]:
        dataset, _, within = self._locate(first)
        if dataset.ndim == 2:
            return _decode(dataset, ())[None]
        *outer, inner = map(int, np.unravel_index(within, dataset.shape[:-2]))
        return _decode(dataset, (*outer, slice(inner, inner + stop - first)))


def _decode(dataset: h5py.Dataset, selection: tuple[int | slice, ...]) -> NDArray[Any]:
    """Read through HDF5, or raise a ValueError. hdf5plugin is loaded only if its filters are needed."""
    # Trying is the only sure test: a virtual dataset does not show the filters of its sources.
    with contextlib.suppress(OSError):
        return np.asarray(dataset[selection])
    try:
        importlib.import_module("hdf5plugin")
        return np.asarray(dataset[selection])
    except ImportError:
        raise ValueError(
            "it is damaged, or its compression needs the package hdf5plugin: install that"
        ) from None
    except OSError as error:
        raise ValueError(
            f"{dataset.file.filename} is damaged or has an unknown compression ({error})"
        ) from None


def _read_mask(mask: h5py.Dataset) -> NDArray[Any]:
    """A mask that is compressed as the frames are is decoded here, so that it needs no hdf5plugin either."""
    if (codec := stored_codec(mask)) in FRAMED_CODECS and codec and mask.id.get_num_chunks():
        skipped_filters, chunk = mask.id.read_direct_chunk((0, 0))
        if not skipped_filters:
            return decode_chunk(memoryview(chunk), make_layout(mask.shape, mask.dtype, codec))
    return _decode(mask, ())


def _unwritten(dataset: h5py.Dataset) -> list[str]:
    """A warning if the dataset has chunks that were never written, as after an aborted acquisition."""
    if dataset.chunks is None:
        return []
    due = math.prod(-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
    if (absent := due - dataset.id.get_num_chunks()) <= 0:
        return []
    return [
        f"{absent} of the {due} chunks of {dataset.file.filename}::{dataset.name} were never written: "
        f"their pixels are read as {dataset.fillvalue}."
    ]
