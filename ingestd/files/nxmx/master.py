"""A master file, which is whole at every moment and grows with its data files."""

import contextlib
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.config.files import Files
from ingestd.config.scan import Scan
from ingestd.files.nexus.nodes import require_group, write_fields, write_note
from ingestd.files.nexus.snapshots import SnapshotFile
from ingestd.files.nxmx.crystfel import Peaks, PeakTable
from ingestd.files.nxmx.description import create_sample_axis, write_description, write_tables
from ingestd.files.nxmx.experiment import Experiment
from ingestd.files.nxmx.rows import Numbers, Rows
from ingestd.files.nxmx.scan_view import create_scan_view
from ingestd.files.nxmx.virtual import Contents, create_virtual
from ingestd.util.version import installed_version

FORMAT_VERSION = 1
VERSION_ATTRIBUTE = "ingestd_nxmx_version"
_CHUNK_ROWS = 4096
_BLOCK_ROWS = 1 << 18
_LONGEST_SERIES_S = 366 * 86400


class Heading(NamedTuple):
    """All that a master says before it has a frame."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    experiment: Experiment
    sample: str
    mask: NDArray[np.uint32] | None
    flat: NDArray[Any] | None
    opened_at: datetime
    expected: int | None
    facts: Mapping[str, Any]
    """Fields for `/entry/ingestd`."""
    metadata: Mapping[str, Any]
    has_peaks: bool
    scan: Scan | None = None


class MasterFile:
    """Changes are visible after `publish` or `close`. After an exception from a method, call `abandon`."""

    def __init__(self, path: Path, heading: Heading, settings: Files, every: int | None) -> None:
        """With `every`, lost frames keep their rows. If `path` is taken, a number is added to its name."""
        self._shape, self._dtype, self._rotation = heading.shape, heading.dtype, heading.experiment.rotation
        self._rows = Rows(every)
        # Where only some frames have rows, each would need a mapping of its own.
        self._raster = heading.scan if heading.scan and heading.scan.is_raster and every == 1 else None
        self._files: dict[str, Contents] = {}
        self._marks: list[tuple[Numbers, bool]] = []
        self._peaks: list[Peaks] = []
        self._storage = SnapshotFile(path)
        try:
            # The oldest superblock has no "open for writing" flag, and HDF5 1.10 reads all the rest.
            self._file = h5py.File(self._storage, "w", libver=("earliest", "v110"))
            self._write_heading(heading, settings)
        except BaseException:
            self.abandon()
            raise

    @property
    def path(self) -> Path:
        """Where the file is. That is settled when it is first published."""
        return self._storage.path

    @property
    def is_visible(self) -> bool:
        return self._storage.is_visible

    def add_frames(self, data_file: str, first_frame: int | None, frames: Numbers) -> None:
        """See `Contents` for `first_frame`."""
        self._files.setdefault(data_file, Contents(first_frame)).add(frames)
        self._marks.append((frames, True))

    def mark_absent(self, frames: Numbers) -> None:
        self._marks.append((frames, False))

    def add_peaks(self, peaks: Peaks) -> None:
        """They wait in memory until their frames have rows."""
        self._peaks.append(peaks)

    def publish(self, span: tuple[int, int] | None = None) -> None:
        """`span` has the first and last frame that are known to have existed."""
        self._update(span)
        self._file.flush()
        self._storage.publish()

    def close(self, span: tuple[int, int], ended_at: datetime, facts: Mapping[str, Any]) -> None:
        self._update(span)
        write_fields(self._file["entry"], {"end_time": _iso(ended_at), "ingestd": facts})
        if self._raster:
            # The oldest format lists every block of a regular selection: 7 MB for a serpentine of 512 x 512.
            self._file.close()
            self._file = h5py.File(self._storage, "r+", libver=("v110", "v110"))
            create_scan_view(
                self._file["entry/ingestd"], self._file["entry/data/data"], self._rows, self._raster
            )
        self._file.close()
        self._storage.publish(last=True)
        self._storage.close()

    def abandon(self) -> None:
        """Leave the file as it was last published."""
        self._storage.abandon()
        with contextlib.suppress(Exception):  # on a full disk, HDF5 fails to read back what it wrote
            self._file.close()
        with contextlib.suppress(OSError):  # NFS reports a failed write again here
            self._storage.close()

    def _write_heading(self, heading: Heading, settings: Files) -> None:
        file, experiment = self._file, heading.experiment
        file.attrs.update(NX_class="NXroot", default="entry", creator="ingestd")
        file.attrs.update({"creator_version": installed_version(), VERSION_ATTRIBUTE: FORMAT_VERSION})
        entry = require_group(file, "entry", "NXentry")
        entry.attrs["default"] = "data"
        require_group(entry, "data", "NXdata").attrs["signal"] = "data"
        began = experiment.start_time or heading.opened_at
        duration_s = (heading.expected or 0) * experiment.detector.get("frame_time", (0,))[0]
        ends = began + timedelta(seconds=min(duration_s, _LONGEST_SERIES_S))
        write_fields(
            entry, {"definition": "NXmx", "start_time": _iso(began), "end_time_estimated": _iso(ends)}
        )
        write_description(
            entry, experiment, heading.sample, heading.shape, 8 * heading.dtype.itemsize, settings
        )
        write_tables(entry, heading.mask, heading.flat)
        self._angles = create_sample_axis(entry, experiment, settings)
        own = require_group(entry, "ingestd")
        write_fields(own, {**heading.facts, "complete": False, "unknown": experiment.unknown or None})
        write_note(own, "metadata", heading.metadata)
        growing = {"maxshape": (None,), "chunks": (_CHUNK_ROWS,), "compression": 1}
        self._frame = own.create_dataset("frame", (0,), "i8", shuffle=True, **growing)
        self._present = own.create_dataset("present", (0,), bool, **growing)
        self._table = PeakTable(file) if heading.has_peaks else None

    def _update(self, span: tuple[int, int] | None) -> None:
        marks, self._marks = self._marks, []
        arrived, absent = (
            np.concatenate([np.empty(0, np.int64), *(frames for frames, one in marks if one is wanted)])
            for wanted in (True, False)
        )
        self._insert_rows(self._rows.add(arrived, span))
        self._mark(self._rows.of(arrived), is_present=True)
        self._mark(self._rows.of(absent), is_present=False)
        if self._table and self._peaks:
            peaks = Peaks.joined(self._peaks)
            has_row = (rows := self._rows.of(peaks.frames)) >= 0
            self._peaks = [] if has_row.all() else [peaks.chosen(~has_row)]
            if has_row.any():
                self._table.write(rows[has_row], peaks.chosen(has_row))
        group = self._file["entry/data"]
        if "data" in group:
            del group["data"]
        create_virtual(group, self._shape, self._dtype, self._rows, self._files)
        self._storage.check()

    def _insert_rows(self, first: int) -> None:
        """Give every column the rows that there are now. Those before `first` have not changed."""
        count, moved_to = len(self._rows), self._rows.of(self._frame[first:]) - first
        for column in (self._present, *(self._table.columns if self._table else ())):
            moved = column[first:]
            column.resize(count, axis=0)
            if len(moved):
                values = np.zeros((moved_to[-1] + 1, *moved.shape[1:]), moved.dtype)
                values[moved_to] = moved
                column[first : first + len(values)] = values
        for column in filter(None, (self._frame, self._angles)):
            column.resize(count, axis=0)
        for start in range(first, count, _BLOCK_ROWS):
            frames = self._rows.frames_from(start, stop := min(count, start + _BLOCK_ROWS))
            self._frame[start:stop] = frames
            if self._angles is not None and self._rotation:
                self._angles[start:stop] = self._rotation.start + self._rotation.increment * frames

    def _mark(self, rows: Numbers, *, is_present: bool) -> None:
        if len(rows := rows[rows >= 0]):
            first = int(rows.min())
            flags = self._present[first : int(rows.max()) + 1]
            flags[rows - first] = is_present
            self._present[first : first + len(flags)] = flags


def _iso(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
