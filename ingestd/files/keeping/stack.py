"""The data files that one thread writes for one kind of frame of a series."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ingestd.files.keeping.names import with_suffix
from ingestd.files.keeping.outcomes import FileOutcome, Removed, Written
from ingestd.files.nxmx.data_file import DataFile
from ingestd.files.nxmx.rows import Numbers
from ingestd.files.nxmx.storage import Storage, as_chunks
from ingestd.formats.events import MAX_FRAME_NUMBER, Frames
from ingestd.pipeline.outcomes import Source

# A file that lacks frames stays open for them, until this many later ones are open too.
_MOST_OPEN_FILES = 4


@dataclass(eq=False)
class _File:
    data: DataFile
    first_frame: int | None
    lowest: int = MAX_FRAME_NUMBER
    highest: int = 0
    row_count: int = 0
    frames: list[Numbers] = field(default_factory=list)
    """By row, in a file without `first_frame`."""
    uncommitted: list[Numbers] = field(default_factory=list)
    removed: list[Numbers] = field(default_factory=list)


@dataclass
class StackPlan:
    series_uid: str
    source: Source
    stem: Path
    frames_per_file: int
    first_frame: int | None
    """With it, each file has a range of frames. Without, frames are appended as they come."""
    numbers: Iterator[int]
    """For the names of appended files. The threads that write for one stem share it."""


class Stack:
    """Every method but `abandon` may raise OSError."""

    def __init__(
        self, plan: StackPlan, tell: Callable[[FileOutcome], None], sync: Callable[[int, str], None]
    ) -> None:
        """`sync` is given the descriptor and the name of each file that is finished, and closes it."""
        self.written = 0
        """How many frames it has told of."""
        self._plan = plan
        self._tell = tell
        self._sync = sync
        self._files: dict[int, _File] = {}
        self._open: dict[_File, None] = {}

    def write(self, frames: Frames, source: NDArray[np.uint8]) -> None:
        per_file, first = self._plan.frames_per_file, self._plan.first_frame
        while len(frames):
            if first is None:
                index = len(self._files) - 1
                index += index < 0 or self._files[index].row_count == per_file
                file = self._file(index, frames)
                count = per_file - file.row_count
            else:
                indices = (frames.numbers - first) // per_file
                file = self._file(indices.item(0), frames)
                count = int((indices != indices[0]).argmax()) or len(frames)
            self._write_to(file, frames.cut(0, count), source)
            frames = frames.cut(count)

    def remove(self, frames: Numbers) -> None:
        """Take those of these frames out that it has."""
        for file in self._files.values():
            if len(own := frames[(file.lowest <= frames) & (frames <= file.highest)]):
                if file.first_frame is None:
                    by_row = np.concatenate(file.frames)
                    removed = by_row[file.data.remove(np.flatnonzero(np.isin(by_row, own)))]
                else:
                    removed = file.data.remove(own - file.first_frame) + file.first_frame
                file.removed.append(removed)
                self._keep_open(file)

    def commit(self) -> None:
        for file in self._open:
            if file.uncommitted or file.removed:
                self._commit(file)

    def close(self) -> None:
        for file in list(self._open):
            self._finish(file)

    def abandon(self) -> None:
        """After a failure, save what can be saved. The index may fit where the failed chunk was to go."""
        for file in list(self._open):
            with contextlib.suppress(OSError):
                self._finish(file, is_complete=False)
            file.data.abandon()

    def _file(self, index: int, frames: Frames) -> _File:
        if index not in self._files:
            plan, first = self._plan, self._plan.first_frame
            numbers = plan.numbers if first is None else iter(range(max(index, 0) + 1, MAX_FRAME_NUMBER + 2))
            paths = (with_suffix(plan.stem, f"_data_{number:06}.h5") for number in numbers)
            first = None if first is None else first + index * plan.frames_per_file
            self._files[index] = _File(DataFile(paths, Storage.of(frames.layout)), first)
        self._keep_open(self._files[index])
        return self._files[index]

    def _keep_open(self, file: _File) -> None:
        self._open[file] = None
        if len(self._open) > _MOST_OPEN_FILES:
            self._finish(next(iter(self._open)))

    def _write_to(self, file: _File, frames: Frames, source: NDArray[np.uint8]) -> None:
        chunks, numbers = as_chunks(frames, source, file.data.storage), frames.numbers.copy()
        if not chunks.sizes.all():
            chunks, numbers = chunks._replace(sizes=chunks.sizes[chunks.sizes > 0]), numbers[chunks.sizes > 0]
            if not len(numbers):
                return
        if file.first_frame is None:
            file.data.append(chunks, file.row_count + np.arange(len(numbers)))
            file.frames.append(numbers)
        else:
            file.data.append(chunks, numbers - file.first_frame)
        file.row_count += len(numbers)
        file.lowest, file.highest = (
            min(file.lowest, int(numbers.min())),
            max(file.highest, int(numbers.max())),
        )
        file.uncommitted.append(numbers)
        if file.row_count == self._plan.frames_per_file:
            self._finish(file)

    def _commit(self, file: _File, *, is_last: bool = False, is_complete: bool = False) -> None:
        lowest = min(file.lowest, file.highest) if file.first_frame is None else file.first_frame
        file.data.commit(lowest, file.highest, is_last=is_last, is_complete=is_complete)
        about = self._plan.series_uid, self._plan.source, file.data.path.name
        if file.uncommitted:
            self._tell(Written(*about, file.first_frame, frames := np.concatenate(file.uncommitted)))
            self.written += len(frames)
        if file.removed:
            self._tell(Removed(*about, np.concatenate(file.removed)))
        file.uncommitted, file.removed = [], []

    def _finish(self, file: _File, *, is_complete: bool = True) -> None:
        self._commit(file, is_last=True, is_complete=is_complete)
        del self._open[file]
        file.frames = [np.concatenate(file.frames)] if file.frames else []
        self._sync(file.data.detach(), file.data.path.name)
