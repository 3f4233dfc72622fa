"""A side stream's JSON messages, checked and turned into blocks of values.

core/side_stream.h reads them, without the GIL. Making a Python object of each number would halve the rate of
small frames.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.receive.library import library

PAGE_FRAMES = 1024
_MESSAGE = np.dtype([(name, np.int64) for name in ("fault", "series", "frame_count", "field", "value_count")])
_CAUSES = (
    "",
    "it is not a JSON object",
    "it has no `frame`",
    "it has none of {fields}",
    "`series` is not a whole number from 0 on",
    "`frame` is not a whole number from 0 on, or a list of them",
    "`{field}` is not a number, or a list of numbers",
    "`{field}` has {value_count} values, and `frame` has {frame_count}",
)


class Block(NamedTuple):
    """Rising frames of one page, so that storing any block takes about the same time."""

    series: int | None
    frames: NDArray[np.int64]
    values: NDArray[np.float64]
    """A row for each field, with NaN for a value that its message lacks."""


def parse_messages(texts: Sequence[bytes], fields: Sequence[str]) -> tuple[Iterator[Block], list[str]]:
    """The blocks of the sound messages, and why each of the others is left out."""
    joined, places = _end_to_end([*(name.encode(errors="replace") for name in fields), *texts])
    # A number takes at least two bytes, with its comma.
    capacity = joined.size // 2
    frames, values = np.empty(capacity, np.int64), np.empty((len(fields), capacity))
    messages = np.zeros(len(texts), _MESSAGE)
    library().side_stream_read(
        *(places.ctypes.data, len(fields), len(texts)),
        *(messages.ctypes.data, frames.ctypes.data, values.ctypes.data, capacity),
    )
    is_sound, names = messages["fault"] == 0, ", ".join(fields)
    causes = [
        _CAUSES[fault].format(fields=names, field=fields[field], value_count=given, frame_count=due)
        for fault, _, due, field, given in messages[~is_sound].tolist()
    ]
    series = messages["series"][is_sound].repeat(messages["frame_count"][is_sound])
    return _blocks(series, frames[: len(series)], values), causes


def _end_to_end(pieces: list[bytes]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The pieces joined, and the addresses at which each begins and ends there."""
    joined = np.frombuffer(b"".join(pieces), np.uint8)
    bounds = np.cumsum([joined.ctypes.data, *map(len, pieces)], dtype=np.int64)
    return joined, np.column_stack([bounds[:-1], bounds[1:]])


def _blocks(
    series: NDArray[np.int64], frames: NDArray[np.int64], values: NDArray[np.float64]
) -> Iterator[Block]:
    """Cut where the series changes, the frame number does not rise, or a page ends."""
    pages = frames // PAGE_FRAMES
    is_cut = (series[1:] != series[:-1]) | (frames[1:] <= frames[:-1]) | (pages[1:] != pages[:-1])
    for first, stop in itertools.pairwise(
        np.flatnonzero(np.concatenate([[True], is_cut, [len(frames) > 0]]))
    ):
        label = series.item(first)
        # Copies, or each waiting block would keep all these messages in memory.
        yield Block(None if label < 0 else label, frames[first:stop].copy(), values[:, first:stop].copy())
