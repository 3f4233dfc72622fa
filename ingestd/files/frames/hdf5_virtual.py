"""Find where a virtual dataset's frames are stored, so that their chunks can be read without decoding."""

import math
from typing import NamedTuple

import h5py

from ingestd.calibration.hdf5.storage import Source, mappings, open_source
from ingestd.files.frames.hdf5_chunks import stored_codec
from ingestd.formats.events import Codec


class Part(NamedTuple):
    """Consecutive images of a series that are consecutive in one dataset."""

    path: str
    source: Source | None
    """Which source of the virtual dataset at `path` holds them. None if they are read from `path` itself."""
    skipped: int
    """How many images come before them in their dataset."""
    images: int
    codec: Codec | None
    """That of their chunks, or None if HDF5 decodes them."""


def parts_of(dataset: h5py.Dataset, path: str) -> list[Part]:
    """One part, or one for each source of a virtual dataset that only puts its sources end to end."""
    whole = Part(path, None, 0, math.prod(dataset.shape[:-2]), stored_codec(dataset))
    if not dataset.is_virtual or dataset.ndim < 3:
        return [whole]
    per_row = math.prod(dataset.shape[1:-2])
    parts: dict[Source, tuple[range, Part]] = {}
    for source, selection, source_selection in mappings(dataset):
        # A source that comes up again would have its chunks listed again each time.
        if selection is None or source in parts or (rows := _rows(selection, dataset.shape)) is None:
            return [whole]
        with open_source(dataset, source) as stored:
            codec, shape = stored_codec(stored), stored.shape
            if not codec or (stored.dtype, shape[1:]) != (dataset.dtype, dataset.shape[1:]):
                return [whole]
        taken = range(shape[0]) if source_selection is None else _rows(source_selection, shape)
        if taken is None or len(taken) != len(rows):
            return [whole]
        parts[source] = rows, Part(path, source, taken.start * per_row, len(rows) * per_row, codec)
    ordered = sorted(parts.values(), key=lambda entry: entry[0].start)
    starts, stops = [rows.start for rows, _ in ordered], [rows.stop for rows, _ in ordered]
    return [part for _, part in ordered] if [*starts, len(dataset)] == [0, *stops] else [whole]


def _rows(selection: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> range | None:
    """The range on the first axis, if the selection is that and all of the other axes."""
    first, last = selection.get_select_bounds()
    rows = range(first[0], last[0] + 1)
    return rows if selection.get_select_npoints() == len(rows) * math.prod(shape[1:]) else None
