"""Read the frames of an HDF5 dataset as they are stored, without going through the HDF5 library.

h5py makes one call at a time, whatever the number of threads. So here HDF5 only says where the chunks lie.
"""

import contextlib
import importlib
import itertools
import math
import os
from array import array
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.formats.chunks import FRAMED_CODECS
from ingestd.formats.events import Codec, make_layout
from ingestd.formats.host_decode import decode_chunk

_BITSHUFFLE_FILTER = 32008
_LZ4_FILTER = 32004
_BITSHUFFLE_CODECS = {2: Codec.BSLZ4, 3: Codec.BSZSTD}

_UNWRITTEN, _PLAIN, _FILTERED = range(3)

_MAX_THREADS = 8
# For less than this, waking a thread takes longer than the copy.
_BYTES_FOR_A_THREAD = 1 << 20


def stored_codec(dataset: h5py.Dataset) -> Codec | None:
    """How each frame is stored, if it is in one piece, in a type and encoding that the device takes."""
    dtype = dataset.dtype
    is_device_type = (dtype.kind in "iu" and dtype.itemsize <= 4) or (
        dtype.kind == "f" and dtype.itemsize == 4
    )
    # HDF5 also has types that NumPy lacks, such as 12 bits within 16, and converts them as it reads.
    if not is_device_type or dataset.id.get_type() != h5py.h5t.py_create(dtype):
        return None
    properties = dataset.id.get_create_plist()
    if properties.get_layout() == h5py.h5d.CONTIGUOUS:
        is_stored_here = (
            not properties.get_external_count() and dataset.id.get_storage_size() == dataset.nbytes
        )
        return Codec.RAW if is_stored_here else None
    if dataset.chunks != (1,) * (dataset.ndim - 2) + dataset.shape[-2:] or properties.get_nfilters() > 1:
        return None
    if dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None:
        return None  # where just one later axis can grow, HDF5 may list chunks under the wrong coordinates
    if not properties.get_nfilters():
        return Codec.RAW
    filter_id, _, parameters, _ = properties.get_filter(0)
    if filter_id == _BITSHUFFLE_FILTER and len(parameters) > 4 and parameters[2] == dtype.itemsize:
        return _BITSHUFFLE_CODECS.get(parameters[4])
    return Codec.LZ4_BLOCKS if filter_id == _LZ4_FILTER else None


def decode(dataset: h5py.Dataset, selection: tuple[int | slice, ...]) -> NDArray[Any]:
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


def decode_whole(image: h5py.Dataset) -> NDArray[Any]:
    """A dataset of one image. If it is compressed as frames are, it needs no hdf5plugin either."""
    if (codec := stored_codec(image)) in FRAMED_CODECS and codec and image.id.get_num_chunks():
        skipped_filters, chunk = image.id.read_direct_chunk((0,) * image.ndim)
        if not skipped_filters:
            return decode_chunk(memoryview(chunk), make_layout(image.shape[-2:], image.dtype, codec))
    return decode(image, ()).reshape(image.shape[-2:])


class ChunkIndex:
    """Where in its file each frame of a dataset lies. `codec` is the dataset's `stored_codec`."""

    def __init__(self, dataset: h5py.Dataset, codec: Codec) -> None:
        self._file = dataset.file  # keeps the descriptor open
        self.descriptor: int = self._file.id.get_vfd_handle()
        self._codec = codec
        count = math.prod(dataset.shape[:-2])
        frame_bytes = dataset.nbytes // count
        if dataset.chunks is None:
            self._states = np.full(count, _PLAIN, np.int8)
            sizes = np.full(count, frame_bytes, np.int64)
            self._places = dataset.id.get_offset() + frame_bytes * np.arange(count)
        else:
            self._states = np.full(count, _UNWRITTEN, np.int8)
            self._places, sizes = np.zeros((2, count), np.int64)
            chunks = _list_chunks(dataset)
            shift = self._address_shift(dataset, chunks)
            if shift is not None:
                places, chunk_sizes, skipped_filters, *coordinates = chunks.T
                numbers = np.ravel_multi_index(coordinates, dataset.shape[:-2]) if coordinates else [0]
                self._places[numbers], sizes[numbers] = places + shift, chunk_sizes
                self._states[numbers] = np.where(
                    (skipped_filters & 1 != 0) | (codec is Codec.RAW), _PLAIN, _FILTERED
                )
        self._starts = np.concatenate([[0], sizes.cumsum()])

    def run(
        self, first: int, stop: int, room: int
    ) -> tuple[Codec | None, NDArray[np.int64], NDArray[np.int64]]:
        """The codec, places and sizes of the frames from `first` on that are stored alike and fit in `room`.

        The codec is None for frames that have no chunk, and that HDF5 itself must therefore read.
        """
        fitting = int(self._starts.searchsorted(self._starts[first] + room, "right")) - 1
        stop, state = min(stop, fitting), self._states[first]
        if len(changes := np.flatnonzero(self._states[first:stop] != state)):
            stop = first + int(changes[0])
        codec = {_UNWRITTEN: None, _PLAIN: Codec.RAW, _FILTERED: self._codec}[state]
        return codec, self._places[first:stop], np.diff(self._starts[first : stop + 1])

    def _address_shift(self, dataset: h5py.Dataset, chunks: NDArray[np.int64]) -> int | None:
        """What to add to the addresses that HDF5 gave, or None if they cannot be trusted.

        Some versions of HDF5 count from the end of the user block, and some from the start of the file. So a
        few chunks are read both ways and compared.
        """
        shifts = {0, self._file.userblock_size}
        if not len(chunks) or np.any(chunks[:, 3:] >= dataset.shape[:-2]):
            return None
        for row in {0, len(chunks) // 2, len(chunks) - 1}:
            place, size, _, *coordinates = chunks[row].tolist()
            try:
                _, chunk = dataset.id.read_direct_chunk((*coordinates, 0, 0))
            except (OSError, RuntimeError):
                return None
            shifts = {shift for shift in shifts if os.pread(self.descriptor, size, place + shift) == chunk}
        return shifts.pop() if len(shifts) == 1 else None


def _list_chunks(dataset: h5py.Dataset) -> NDArray[np.int64]:
    """A row for each chunk: its address, its size, the filters that it skipped, and its coordinates."""
    rows = array("q")

    def note(chunk: Any) -> None:
        rows.extend((chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset[:-2]))

    if hasattr(dataset.id, "chunk_iter"):
        dataset.id.chunk_iter(note)
    else:  # HDF5 before 1.12.3, which searches the index again for each chunk
        for number in range(dataset.id.get_num_chunks()):
            note(dataset.id.get_chunk_info(number))
    return np.frombuffer(rows, np.int64).reshape(-1, dataset.ndim + 1)


class ParallelReader:
    """Copies pieces of a file into memory on several threads, since one core cannot keep a GPU busy."""

    def __init__(self) -> None:
        self._threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "ingestd-read")

    def read(
        self, descriptor: int, places: NDArray[np.int64], sizes: NDArray[np.int64], memory: NDArray[np.uint8]
    ) -> None:
        """Put the pieces side by side at the start of `memory`."""
        starts, total = sizes.cumsum() - sizes, int(sizes.sum())
        threads = min(self._threads, max(total // _BYTES_FOR_A_THREAD, 1))
        shares = np.arange(threads + 1) * total // threads
        # One system call reads on until the next gap in the file, or the end of its thread's share.
        after_gap = starts[1:][places[1:] != places[:-1] + sizes[:-1]]
        cuts = np.union1d(after_gap, shares)
        piece = starts.searchsorted(cuts[:-1], "right") - 1
        calls = np.column_stack([places[piece] + cuts[:-1] - starts[piece], cuts[:-1], cuts[1:]]).tolist()
        own, *others = (calls[a:b] for a, b in itertools.pairwise(cuts.searchsorted(shares)))
        pending = [self._pool.submit(_read_all, descriptor, share, memory.data) for share in others]
        try:
            _read_all(descriptor, own, memory.data)
        finally:
            wait(pending)  # after an error too, no thread may go on writing to the caller's memory
        for future in pending:
            future.result()

    def close(self) -> None:
        self._pool.shutdown()


def _read_all(descriptor: int, calls: list[list[int]], memory: memoryview) -> None:
    for place, start, stop in calls:
        while start < stop:
            if not (count := os.preadv(descriptor, [memory[start:stop]], place)):
                raise OSError("the file ends before the frame does")
            place, start = place + count, start + count
