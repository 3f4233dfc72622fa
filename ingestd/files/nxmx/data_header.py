"""The start of a data file: an empty dataset that HDF5 itself has made, and the places of its numbers.

With `libver="earliest"` no structure has a checksum, so each number can be changed by one small write.
"""

import functools
import io
import struct
from typing import NamedTuple

import h5py
import numpy as np

from ingestd.files.nxmx.chunk_index import UNDEFINED
from ingestd.files.nxmx.storage import Storage, fill_value

DATASET = "/entry/data/data"
_END_OF_FILE_AT = 40
_NUMBERS = ("rows", "image_nr_low", "image_nr_high", "complete")
# Values that occur nowhere else, by which those numbers are found.
_MARKS = {name: 0x1E57D00D00 + index for index, name in enumerate(_NUMBERS)}
# No plug-in has this number. The real one would put values of its own before ours if it were loaded.
_UNKNOWN_FILTER = 0x7D57


class DataHeader(NamedTuple):
    content: bytes
    places: dict[str, int]
    """The offsets of 64-bit numbers: `end` of the file, the index's `root`, `rows`, and the attributes."""


@functools.lru_cache(32)
def data_header(storage: Storage) -> DataHeader:
    memory, chunk = io.BytesIO(), (1, *storage.shape)
    with h5py.File(memory, "w", libver=("earliest", "v108")) as file:
        file.create_group("entry").attrs["NX_class"] = "NXentry"
        file.create_group("entry/data").attrs.update(NX_class="NXdata", signal="data")
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_chunk(chunk)
        creation.set_fill_value(fill_value(storage.dtype))
        creation.set_obj_track_times(False)
        if storage.filter_id:
            creation.set_filter(_UNKNOWN_FILTER, h5py.h5z.FLAG_OPTIONAL, storage.filter_values)
        space = h5py.h5s.create_simple((_MARKS["rows"], *storage.shape), (h5py.h5s.UNLIMITED, *storage.shape))
        stored_type = h5py.h5t.py_create(storage.dtype)
        h5py.h5d.create(file.id, DATASET.encode(), stored_type, space, creation)
        file[DATASET].attrs.update({name: np.uint64(_MARKS[name]) for name in _NUMBERS[1:]})
    content = bytearray(memory.getvalue())
    places = {name: _place_of(struct.pack("<Q", mark), content) for name, mark in _MARKS.items()}
    for place in places.values():
        content[place : place + 8] = bytes(8)
    layout = struct.pack("<Q4I", UNDEFINED, *chunk, storage.dtype.itemsize)
    places |= {"end": _END_OF_FILE_AT, "root": _place_of(layout, content)}
    if storage.filter_id:
        # A filter's number, the length of its name, its flags, and the count of its values.
        described = struct.pack("<4H", _UNKNOWN_FILTER, 0, h5py.h5z.FLAG_OPTIONAL, len(storage.filter_values))
        struct.pack_into("<H", content, _place_of(described, content), storage.filter_id)
    return DataHeader(bytes(content), places)


def _place_of(wanted: bytes, content: bytearray) -> int:
    if content.count(wanted) != 1:
        raise OSError(f"HDF5 {h5py.version.hdf5_version} lays out a file in a way that ingestd does not know")
    return content.index(wanted)
