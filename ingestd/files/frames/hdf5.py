"""The frames of an HDF5 or NeXus file, or of an EIGER master file and its data files."""

import bisect
import contextlib
import itertools
import math
import os
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.hdf5.storage import check_storage, open_source
from ingestd.errors import UserError
from ingestd.files.frames.cutoff import check_cutoff
from ingestd.files.frames.hdf5_chunks import ChunkIndex, ParallelReader, decode, stored_codec
from ingestd.files.frames.hdf5_contents import ChannelAxis, find_channels, find_frames
from ingestd.files.frames.hdf5_detector import find_detectors, mask_paths, read_masks
from ingestd.files.frames.hdf5_metadata import read_metadata
from ingestd.files.frames.hdf5_virtual import Part, parts_of
from ingestd.files.frames.source import FrameSource, convert_into
from ingestd.formats.events import FormatError, Layout, make_layout

# A chunk that holds several frames is decompressed only once if it fits in HDF5's cache.
_CHUNK_CACHE_BYTES = 64 << 20
# What h5py raises for a damaged file.
_HDF5_ERRORS = (OSError, RuntimeError, KeyError)


class Hdf5Frames(FrameSource):
    """The frames of `FILE` or `FILE::/dataset`. The last two axes are the frame, and others are run through.

    An axis that NXdata calls `channel` gives the series its channels.

    `read` leaves a frame compressed where it is one chunk in an encoding that the device takes.

    Attributes
    ----------
    stored_dtype
        The pixels' type and byte order in the file.
    codecs
        For each stored dataset, the codec of its chunks, or None if HDF5 decodes them.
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
        self._current_file = contextlib.ExitStack()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                warnings, paths, channels = self._survey(path, dataset)
            except (*_HDF5_ERRORS, UserError) as error:
                raise UserError(f"cannot read {path}: {error}") from error
            super().__init__(path, self._firsts[-1], self._stored_shape[-2:], self.stored_dtype)
            self.warnings, self.metadata = warnings, {"source_file": Path(path).name}
            if channels:
                self.channels = channels.names
                self._channel_stride = math.prod(self._stored_shape[channels.axis + 1 : -2])
            try:
                self._read_description(paths[0], channels)
            except (*_HDF5_ERRORS, ValueError, FormatError) as error:
                raise UserError(f"cannot read the mask or the metadata in {path}: {error}") from error
            check_cutoff(self)
            self.warnings += self.cutoff_warnings
            on_failure.pop_all()

    def pixels(self, number: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """One image as HDF5 decodes it, converted to `dtype`."""
        out = np.empty((1, *self.shape), dtype)
        try:
            convert_into(out, self._pixels(number, number + 1))
        except ValueError as error:
            raise self._unreadable(number, error) from None
        return out.reshape(self.shape)

    def close(self) -> None:
        self._current = None
        self._current_file.close()
        self._reader.close()
        self._file.close()

    def _survey(self, path: str, named: str) -> tuple[list[str], list[str], ChannelAxis | None]:
        """Find the frames. Returns the warnings, the datasets' paths, and the channels."""
        paths, warnings = find_frames(self._file, named)
        channels = find_channels(self._file, paths[0])
        self._parts: list[Part] = []
        kinds = set()
        for name in paths:
            dataset = self._file[name]
            self._stored_shape, self.stored_dtype = dataset.shape, dataset.dtype
            kinds.add((dataset.shape[channels.axis if channels else -2 :], dataset.dtype))
            warnings += check_storage(dataset)
            self._parts += parts_of(dataset, name)
        if len(kinds) > 1:
            raise UserError("its data files differ in shape or type: take them one by one")
        if len(self._stored_shape) == 4 and not channels and re.search(r"_data_\d{6}\.h5$", path):
            warnings.append(
                "This looks like a data file in DECTRIS's format of 2024. Its channels are taken as "
                "consecutive frames, without their masks: name its master file instead."
            )
        self.codecs = [part.codec for part in self._parts]
        self._firsts = [0, *itertools.accumulate(part.images for part in self._parts)]
        return warnings, paths, channels

    def _read_description(self, frames: str, channels: ChannelAxis | None) -> None:
        detectors = find_detectors(self._file, frames, self.warnings)
        self.has_detector_group = bool(detectors)
        if len(detectors) == 1:
            masks = read_masks(detectors[0], self._file[frames], channels, self.mask_warnings)
            if channels:
                self.channel_masks = dict(zip(channels.names, masks, strict=True))
            else:
                self.mask = masks[0]
        elif paths := [path for detector in detectors for path in mask_paths(detector)]:
            self.mask_warnings.append(
                f"The file has several detectors, and does not say which took {frames}, so no mask is "
                f"applied: give it as corrections.mask, as in {Path(self.name).name}::{paths[0]}."
            )
        self.warnings += self.mask_warnings
        if len(detectors) == 1:
            self.metadata |= read_metadata(detectors[0], self.channels, self.warnings)

    def _locate(self, number: int) -> tuple[h5py.Dataset, ChunkIndex | None, int, int]:
        """An image's dataset, its chunk index if any, its number there, and how many follow from it on."""
        which = bisect.bisect_right(self._firsts, number) - 1
        part = self._parts[which]
        if self._current is None or self._current[0] != which:
            self._current = None
            self._current_file.close()
            try:
                dataset = self._file[part.path]
                if part.source:
                    dataset = self._current_file.enter_context(open_source(dataset, part.source))
                codec = stored_codec(dataset)
                self._current = which, dataset, ChunkIndex(dataset, codec) if codec else None
            except (*_HDF5_ERRORS, OverflowError) as error:
                raise UserError(f"cannot read {part.path} of {self.name}: {error}") from error
        within = part.skipped + number - self._firsts[which]
        return self._current[1], self._current[2], within, self._firsts[which + 1] - number

    def _read_run(
        self, memory: NDArray[np.uint8], first: int, stop: int, *, must_fit: bool
    ) -> tuple[Layout, NDArray[np.int64]]:
        dataset, index, within, left = self._locate(first)
        count = min(stop - first, left, len(memory))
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
                    raise self._unreadable(first, error) from None
                places, sizes = places[: len(sizes) // 2], sizes[: len(sizes) // 2]
            else:
                return sizes

    def _pixels(self, first: int, stop: int) -> NDArray[Any]:
        dataset, _, within, _ = self._locate(first)
        if dataset.ndim == 2:
            return decode(dataset, ())[None]
        *outer, inner = map(int, np.unravel_index(within, dataset.shape[:-2]))
        return decode(dataset, (*outer, slice(inner, inner + stop - first)))
