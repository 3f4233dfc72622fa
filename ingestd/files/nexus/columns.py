"""HDF5 datasets that grow by rows."""

import math
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

_CHUNK_BYTES = 256 << 10
_MOST_CHUNK_ROWS = 1024
_BUFFER_BYTES = 4 << 20
_BLOCK_BYTES = 16 << 20


def column_layout(like: NDArray[Any]) -> dict[str, Any]:
    """The options that create an empty dataset for rows such as those of `like`."""
    row_shape = like.shape[1:]
    chunk_rows = min(max(_CHUNK_BYTES // _row_bytes(like), 1), _MOST_CHUNK_ROWS)
    return {
        "shape": (0, *row_shape),
        "dtype": like.dtype,
        "maxshape": (None, *(size or None for size in row_shape)),
        "chunks": (chunk_rows, *(size or 1 for size in row_shape)),
    }


def _row_bytes(rows: NDArray[Any] | h5py.Dataset) -> int:
    return max(int(rows.dtype.itemsize * math.prod(rows.shape[1:])), 1)


class Column:
    """A dataset to append to. Rows are buffered, because each call into HDF5 is slow."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.dataset = dataset
        self._row_bytes = _row_bytes(dataset)
        self._waiting: list[NDArray[Any]] = []
        self._waiting_rows = 0

    def append(self, rows: NDArray[Any]) -> None:
        self._waiting.append(rows)
        self._waiting_rows += len(rows)
        if self._waiting_rows * self._row_bytes >= _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._waiting_rows:
            first = len(self.dataset)
            self.dataset.resize(first + self._waiting_rows, axis=0)
            self.dataset[first:] = (
                self._waiting[0] if len(self._waiting) == 1 else np.concatenate(self._waiting)
            )
        self._waiting, self._waiting_rows = [], 0

    def permute(self, order: NDArray[np.intp]) -> None:
        """Do `dataset[:] = dataset[order]`, holding only a block and the rows that it displaces in memory."""
        dataset, destination = self.dataset, np.argsort(order)
        held_at, held = order[:0], dataset[:0]
        step = max(_BLOCK_BYTES // self._row_bytes, 1)
        for first in range(0, len(order), step):
            wanted = order[first : first + step]
            stop = first + len(wanted)
            here = np.arange(first, stop)
            if np.array_equal(wanted, here):
                continue
            ahead = np.sort(wanted[wanted >= stop])
            runs = np.split(ahead, np.flatnonzero(np.diff(ahead) > 1) + 1) if ahead.size else []
            rows_at = np.concatenate([held_at, here, ahead])
            rows = np.concatenate(
                [held, dataset[first:stop], *(dataset[run[0] : run[-1] + 1] for run in runs)]
            )
            dataset[first:stop] = rows[np.searchsorted(rows_at, wanted)]
            displaced = (rows_at < stop) & (destination[rows_at] >= stop)
            held_at, held = rows_at[displaced], rows[displaced]
