"""A file that is whole at every moment, however its writer ends.

HDF5 changes its structures in place, in many writes, so a file that it is killed over may never open again
(and under SWMR opens only after repair). Here HDF5 writes to a hidden twin. `publish` renames the twin over
the visible file, which is atomic; the old visible file becomes the twin, and gets the bytes it lacks.
"""

import contextlib
import itertools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

_COPY_BYTES = 8 << 20


class SnapshotFile:
    """The file object that h5py writes to. It takes `path`, or if that exists a name with a number added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._twin_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.twin")
        self._spare_path = self._twin_path.with_suffix(".spare")
        self._twin = self._new_twin()
        self._visible: int | None = None
        self._changed: list[tuple[int, int]] = []
        self._position = 0
        self._failure: OSError | None = None

    def check(self) -> None:
        """Raise what a write met. HDF5 is never told: it can crash when it closes a file after a failure."""
        if self._failure:
            raise self._failure

    def publish(self, *, last: bool = False) -> None:
        """Show what has been written. HDF5 must have flushed or closed the file."""
        self.check()
        kept = not last and self._keep_visible()
        if self._visible is None:
            self._claim_name()
        else:
            self._twin_path.replace(self.path)
        if last:
            return
        size = os.fstat(self._twin).st_size
        if kept and self._visible is not None:
            self._spare_path.replace(self._twin_path)
            self._twin, self._visible = self._visible, self._twin
        else:
            outdated = self._visible
            self._twin, self._visible = self._new_twin(), self._twin
            if outdated is not None:
                os.close(outdated)
            self._changed = [(0, size)]
        for start, stop in _merged(self._changed):
            for offset in range(start, min(stop, size), _COPY_BYTES):
                _write_all(
                    self._twin, os.pread(self._visible, min(_COPY_BYTES, stop - offset), offset), offset
                )
        os.ftruncate(self._twin, size)
        self._changed.clear()

    def abandon(self) -> None:
        """Pass over further writes: the descriptor that they would reach may be the visible file's."""
        self._failure = self._failure or OSError("the file was abandoned")

    def close(self) -> None:
        """Forget whatever has not been published."""
        self._twin_path.unlink(missing_ok=True)
        self._spare_path.unlink(missing_ok=True)
        for descriptor in (self._twin, self._visible):
            if descriptor is not None:
                os.close(descriptor)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position}.get(whence)
        self._position = offset + (os.fstat(self._twin).st_size if origin is None else origin)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        content = os.pread(self._twin, size, self._position)
        self._position += len(content)
        return content

    def write(self, content: memoryview) -> int:
        start = self._position
        self._position += len(content)
        self._changed.append((start, self._position))
        if not self._failure:
            try:
                _write_all(self._twin, content, start)
            except OSError as error:
                self._failure = error
        return len(content)

    def truncate(self, size: int) -> int:
        if not self._failure:
            try:
                os.ftruncate(self._twin, size)
            except OSError as error:
                self._failure = error
        return size

    def flush(self) -> None:
        """Writes are not buffered."""

    def _new_twin(self) -> int:
        return os.open(self._twin_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)

    def _keep_visible(self) -> bool:
        """Give the visible file a second name. Fails if it was moved, or there are no hard links here."""
        with contextlib.suppress(OSError):
            if self._visible is not None and os.path.samestat(os.fstat(self._visible), self.path.stat()):
                os.link(self.path, self._spare_path)
                return True
        return False

    def _claim_name(self) -> None:
        wanted = self.path
        for number in itertools.count(2):
            try:
                os.link(self._twin_path, self.path)  # unlike a rename, this fails if the name is taken
            except OSError:
                if not os.path.lexists(self.path):  # no hard links here
                    self._twin_path.rename(self.path)
                    return
                self.path = wanted.with_stem(f"{wanted.stem}-{number}")
            else:
                self._twin_path.unlink()
                return


def _write_all(descriptor: int, content: bytes | memoryview, offset: int) -> None:
    view, written = memoryview(content), 0
    while written < len(view):
        written += os.pwrite(descriptor, view[written:], offset + written)


def _merged(spans: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    start = stop = 0
    for next_start, next_stop in sorted(spans):
        if next_start > stop:
            yield start, stop
            start = next_start
        stop = max(stop, next_stop)
    yield start, stop
