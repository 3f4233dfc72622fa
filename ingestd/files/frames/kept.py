"""The frames behind a master file that ingestd has written, with the numbers that they were sent with."""

import itertools
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.assembly import Assembly
from ingestd.calibration.hdf5.storage import Source, check_storage, mappings, open_source
from ingestd.errors import UserError
from ingestd.files.frames.hdf5 import Hdf5Frames
from ingestd.files.frames.hdf5_chunks import stored_codec
from ingestd.files.frames.hdf5_contents import ChannelAxis
from ingestd.files.frames.hdf5_virtual import Part
from ingestd.files.frames.source import FrameList
from ingestd.files.nexus.nodes import read_note
from ingestd.files.nxmx.data_header import DATASET
from ingestd.files.nxmx.experiment import rotation_in
from ingestd.files.nxmx.master import FORMAT_VERSION, VERSION_ATTRIBUTE

_NO_FRAME = -1


def is_kept_master(location: str) -> bool:
    path, _, dataset = location.partition("::")
    try:
        with h5py.File(path, "r") as file:
            return VERSION_ATTRIBUTE in file.attrs and dataset.strip("/") in ("", DATASET[1:])
    except (OSError, RuntimeError, KeyError):  # `Hdf5Frames` says what is wrong with it
        return False


class KeptFrames(Hdf5Frames):
    """Its images are the rows of the data files, in their order, so that chunks are read without decoding."""

    def place_of(self, images: Any) -> Any:
        """A row without a frame is of no channel."""
        numbers = self._numbers[images]
        return (np.minimum(numbers, 0), numbers) if np.ndim(images) else (min(int(numbers), 0), int(numbers))

    def _survey(self, path: str, named: str) -> tuple[list[str], list[str], ChannelAxis | None]:
        if (version := self._file.attrs[VERSION_ATTRIBUTE]) != FORMAT_VERSION:
            raise UserError(
                f"it is of version {version}, and this ingestd reads version {FORMAT_VERSION}: upgrade"
            )
        dataset, own = self._file[DATASET], self._file["entry/ingestd"]
        check_storage(dataset)
        self._stored_shape, self.stored_dtype = dataset.shape, dataset.dtype
        frames, present = own["frame"][...], own["present"][...]
        self._rows = FrameList(len(frames), frames[~present], np.array_equal(frames, np.arange(len(frames))))
        by_file = _numbers_by_file(dataset, np.where(present, frames, _NO_FRAME))
        self._parts = []
        for source, numbers in by_file.items():
            with open_source(dataset, source) as stored:
                codec = stored_codec(stored) if stored.dtype == dataset.dtype else None
            self._parts.append(Part(DATASET, source, 0, len(numbers), codec))
        self._numbers = np.concatenate([np.empty(0, np.int64), *by_file.values()])
        self.codecs = [part.codec for part in self._parts]
        self._firsts = [0, *itertools.accumulate(part.images for part in self._parts)]
        is_closed = "end_time" in self._file["entry"]
        unclosed = "The master file was never closed, so the end of its series may be lacking."
        return [] if is_closed else [unclosed], [DATASET], None

    def _read_description(self, frames: str, channels: ChannelAxis | None) -> None:
        super()._read_description(frames, channels)
        self.listed = self._rows
        if stored := self._file["entry/ingestd"].get("assembly"):
            assembly = Assembly.from_json(stored[()])
            self.assembly = assembly if assembly.shape == self._stored_shape[1:] else None
        # With hits only, the rows' angles do not show the step from one frame to the next.
        if rotation := rotation_in(read_note(self._file["entry/ingestd"], "metadata") or {}):
            name, start, increment = rotation
            self.metadata |= {f"{name}_start": start, f"{name}_increment": increment}


def _numbers_by_file(dataset: h5py.Dataset, by_row: NDArray[np.int64]) -> dict[Source, NDArray[np.int64]]:
    pairs: dict[Source, list[NDArray[np.int64]]] = {}
    for source, selection, source_selection in mappings(dataset):
        pairs.setdefault(source, []).append(np.array([_rows_in(selection), _rows_in(source_selection)]))
    by_file = {}
    for source, pieces in pairs.items():
        own, theirs = np.concatenate(pieces, axis=1)
        by_file[source] = np.full(theirs.max() + 1, _NO_FRAME)
        by_file[source][theirs] = by_row[own]
    return by_file


def _rows_in(selection: h5py.h5s.SpaceID | None) -> NDArray[np.int64]:
    if selection is None or selection.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        raise UserError("its virtual dataset has been changed by another program")
    blocks = selection.get_select_hyper_blocklist()[:, :, 0].tolist()
    return np.concatenate([np.arange(first, last + 1) for first, last in blocks])
