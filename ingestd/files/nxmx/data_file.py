"""A data file, which is whole at every moment, however its writer ends.

Chunks and then their index are appended, and only then does the header point at them.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ingestd.files.new_files import claim_name, hidden_beside
from ingestd.files.nxmx.chunk_index import ENTRY, ChunkIndex, leaf_bytes, read_leaves
from ingestd.files.nxmx.data_header import data_header
from ingestd.files.nxmx.storage import Chunks, Storage

_MOST_PIECES = os.sysconf("SC_IOV_MAX")
_CLOSED = -1


class DataFile:
    """For one thread at a time. It takes the first of `paths` that is free. Methods raise OSError."""

    def __init__(self, paths: Iterable[Path], storage: Storage) -> None:
        self.storage = storage
        self.chunk_count = 0
        self._header = data_header(storage)
        self._index = ChunkIndex()
        self._leaves_at = self._rows = 0
        self._end = self._committed_end = self._size = len(self._header.content)
        wanted = next(paths := iter(paths))
        hidden = hidden_beside(wanted, "new")
        self._descriptor = os.open(hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            self._write([self._header.content], 0)
            self.path = claim_name(hidden, wanted, lambda: next(paths))
            self._inode = os.fstat(self._descriptor).st_ino
        except BaseException:
            self.abandon()
            hidden.unlink(missing_ok=True)
            raise

    def append(self, chunks: Chunks, rows: NDArray[np.int64]) -> None:
        """Write a chunk for each row. Readers see them after `commit`."""
        self._reopen()
        entries, ends = np.zeros(len(rows), ENTRY), self._end + chunks.sizes.cumsum()
        entries["row"], entries["size"], entries["skipped"] = rows, chunks.sizes, chunks.skipped
        entries["address"] = ends - chunks.sizes
        self._end = self._write(chunks.pieces, self._end)
        self._index.add(entries)
        self.chunk_count += len(rows)
        self._rows = max(self._rows, int(rows.max()) + 1)

    def remove(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Have these rows read as lost frames, after `commit`. Returns those that had a chunk."""
        self._reopen()
        removed = self._index.remove(rows)
        self.chunk_count -= len(removed)
        return removed

    def commit(self, first_frame: int, last_frame: int, *, is_last: bool, is_complete: bool) -> None:
        self._reopen()
        nodes, root = self._index.build(self._end, whole=is_last)
        self._leaves_at, self._end = self._end, self._write([nodes], self._end)
        # A reader takes the file's size, then its stated end, and later the index. Each must cover the next,
        # although a commit may come in between. So both run ahead while the file grows, by a hole.
        margin = 0 if is_last else 2 * (self._end - self._committed_end)
        size = self._end + 2 * margin
        if not is_last and size > self._size:
            os.ftruncate(self._descriptor, size)
        stated_end = self._end if is_last else max(self._size, self._end + margin)
        self._size, self._committed_end = size if is_last else max(size, self._size), self._end
        self._set(end=stated_end, root=root, rows=self._rows)
        self._set(image_nr_low=max(first_frame, 0) + 1, image_nr_high=last_frame + 1, complete=is_complete)
        if is_last:
            os.ftruncate(self._descriptor, size)
        # Writes to a file that has been deleted go on without an error.
        if self.path.stat().st_ino != self._inode:
            raise OSError(errno.ENOENT, "it has been replaced", str(self.path))

    def detach(self) -> int:
        """After the last commit, give the descriptor to the caller. Further changes open the file again."""
        descriptor, self._descriptor, self._index = self._descriptor, _CLOSED, ChunkIndex()
        return descriptor

    def abandon(self) -> None:
        """Leave the file as it was last committed."""
        if (descriptor := self.detach()) != _CLOSED:
            with contextlib.suppress(OSError):  # NFS reports a failed write again here
                os.close(descriptor)

    def _reopen(self) -> None:
        if self._descriptor == _CLOSED:
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_NOFOLLOW)
            if os.fstat(self._descriptor).st_ino != self._inode:
                self.abandon()
                raise OSError(errno.ENOENT, "it has been replaced", str(self.path))
            leaves = os.pread(self._descriptor, leaf_bytes(self.chunk_count), self._leaves_at)
            self._index = ChunkIndex(read_leaves(leaves, self.chunk_count) if self.chunk_count else None)
            self._set(complete=False)

    def _set(self, **numbers: int) -> None:
        for name, number in numbers.items():
            self._write([struct.pack("<Q", number)], self._header.places[name])

    def _write(self, pieces: Sequence[bytes | memoryview], offset: int) -> int:
        """Returns the offset behind them."""
        for first in range(0, len(pieces), _MOST_PIECES):
            rest = list(pieces[first : first + _MOST_PIECES])
            end = offset + sum(map(len, rest))
            while (offset := offset + (count := os.pwritev(self._descriptor, rest, offset))) < end:
                while count >= len(rest[0]):
                    count -= len(rest.pop(0))
                rest[0] = memoryview(rest[0])[count:]
        return offset
