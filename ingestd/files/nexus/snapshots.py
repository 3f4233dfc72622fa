"""A file that is whole at every moment, however its writer ends.

HDF5 changes its structures in place, in many writes. If it is killed among them, the file may never open
again (under SWMR, only after repair). So HDF5 writes to a hidden twin of the file. `publish` renames the twin
over the visible file, which is atomic. The old visible file becomes the twin, and is brought up to date,
unless a reader still has it open.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ingestd.files.new_files import claim_name, free_name, hidden_beside

_COPY_BYTES = 8 << 20
_CLOSED = -1


class SnapshotFile:
    """The file object that h5py writes to. It takes `path`, or if that exists a name with a number added."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_visible = False
        self._twin_path = hidden_beside(path, "twin")
        self._spare_path = self._twin_path.with_suffix(".spare")
        self._twin = self._new_twin()
        self._published: tuple[int, ...] | None = None
        self._changed: list[tuple[int, int]] = []
        self._position = 0
        self._failure: OSError | None = None

    def check(self) -> None:
        """Raise the error of a failed write. HDF5 is not told of it, since it could then crash on closing."""
        if self._failure:
            raise self._failure

    def publish(self, *, last: bool = False) -> None:
        """Show what has been written. HDF5 must have flushed or closed the file."""
        self.check()
        reuse_visible = not last and self._keep_visible()
        if not self.is_visible:
            wanted = self.path
            self.path, self.is_visible = claim_name(self._twin_path, wanted, lambda: free_name(wanted)), True
        else:
            self._twin_path.replace(self.path)
        if last:
            return
        visible, status = self._twin, os.fstat(self._twin)
        self._published, self._twin = _fingerprint(status), _CLOSED
        try:
            if reuse_visible and _is_unread(self._spare_path):
                self._spare_path.replace(self._twin_path)
                self.resume()
            else:
                self._spare_path.unlink(missing_ok=True)
                self._twin, self._changed = self._new_twin(), [(0, status.st_size)]
            for start, stop in _merged(self._changed):
                for offset in range(start, min(stop, status.st_size), _COPY_BYTES):
                    _write_all(self._twin, os.pread(visible, min(_COPY_BYTES, stop - offset), offset), offset)
        finally:
            os.close(visible)
        os.ftruncate(self._twin, status.st_size)
        self._changed.clear()

    def suspend(self) -> None:
        """Close the descriptor. The twin stays on disk for `resume`."""
        descriptor, self._twin = self._twin, _CLOSED
        if descriptor != _CLOSED:
            os.close(descriptor)

    def resume(self) -> None:
        self._twin = os.open(self._twin_path, os.O_RDWR)

    def abandon(self) -> None:
        """Ignore further writes. After a failed `publish`, they could reach the visible file."""
        self._failure = self._failure or OSError("the file was abandoned")

    def close(self) -> None:
        """Forget whatever has not been published."""
        for hidden in (self._twin_path, self._spare_path):
            with contextlib.suppress(OSError):  # the folder may have become read-only
                hidden.unlink()
        self.suspend()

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
        """Give the visible file a second name, so that it can be the next twin.

        That fails if someone has moved or changed it, or the file system has no hard links.
        """
        with contextlib.suppress(OSError):
            if self._published is not None and self._published == _fingerprint(self.path.stat()):
                os.link(self.path, self._spare_path)
                return True
        return False


def _fingerprint(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _is_unread(path: Path) -> bool:
    """HDF5 locks a file while it has it open, unless a reader has turned that off."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # any other is from a file system without locks
    return True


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
