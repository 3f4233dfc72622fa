"""The compiled core's tables, copied into Python. core/table.h has the same structures."""

import ctypes
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.receive.library import library

_HEAD = struct.Struct("=qQ4qd4q")
_RUN = struct.Struct("=9qQ2q2d")


class ScannedRun(NamedTuple):
    """Consecutive messages whose headers have one outline. core/scan.h says what that is."""

    format: int
    first: int
    length: int
    channels: int
    first_row: int
    outline_at: int
    outline_bytes: int
    is_irregular: int
    chunk_headers_differ: int
    fault_address: int
    first_counter: int
    last_counter: int
    progress_before_last: float
    last_progress: float


class Headers(NamedTuple):
    """What the core has read in the headers of some messages."""

    runs: dict[int, ScannedRun]
    """By their first message."""
    row_words: NDArray[np.int64]
    outlines: bytes


class Table(NamedTuple):
    slot_address: int
    is_slots_last: int
    begin: int
    copied_end: int
    has_commands: int
    arrived_at: float
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    bounds: NDArray[np.int64]
    headers: Headers


def take_table(address: int) -> Table:
    """Copy the table at `address`, and free it."""
    packed = ctypes.string_at(address, ctypes.c_int64.from_address(address).value)
    library().table_free(address)
    _, slot, is_last, begin, copied_end, has_commands, arrived_at, *counts = _HEAD.unpack_from(packed)
    messages, parts, run_count, row_words = counts
    places = np.frombuffer(packed, np.int64, 2 * parts + messages + 1, _HEAD.size)
    runs_at = _HEAD.size + places.nbytes
    rows_at = runs_at + run_count * _RUN.size
    runs = {values[1]: ScannedRun._make(values) for values in _RUN.iter_unpack(packed[runs_at:rows_at])}
    words = np.frombuffer(packed, np.int64, row_words, rows_at)
    headers = Headers(runs, words, packed[rows_at + words.nbytes :])
    starts, ends, bounds = places[:parts], places[parts : 2 * parts], places[2 * parts :]
    return Table(slot, is_last, begin, copied_end, has_commands, arrived_at, starts, ends, bounds, headers)
