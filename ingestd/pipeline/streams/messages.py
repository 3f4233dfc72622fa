"""A side stream's JSON messages, checked and turned into blocks of values."""

import itertools
import json
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

PAGE_FRAMES = 1024
_NAN = struct.pack("d", math.nan)


class Message(NamedTuple):
    series: int | None
    frames: bytes
    """As int64."""
    fields: list[bytes]
    """As float64, with NaN for a value that it lacks."""


class Block(NamedTuple):
    """Rising frames of one page, so that storing any block takes about the same time."""

    series: int | None
    frames: NDArray[np.int64]
    values: NDArray[np.float64]
    """A row for each field."""


def parse_message(data: bytes, fields: Sequence[str]) -> Message:
    """Raises ValueError with the cause."""
    given = _decode(data)
    if not isinstance(given, dict) or "frame" not in given:
        raise ValueError("it is not a JSON object with `frame`")
    if not any(name in given for name in fields):
        raise ValueError(f"it has none of {', '.join(fields)}")
    frames = _pack_frames(_listed(given["frame"]))
    count = len(frames) // 8
    packed = [_pack_values(name, given.get(name), count) for name in fields]
    return Message(_series_number(given.get("series")), frames, packed)


def blocks_of(messages: Iterable[Message]) -> Iterator[Block]:
    """Join consecutive messages, and cut them where the frame number does not rise or a page ends."""
    for series, group in itertools.groupby(messages, lambda message: message.series):
        alike = list(group)
        frames = np.frombuffer(b"".join([message.frames for message in alike]), np.int64)
        if not len(frames):
            continue
        by_field = zip(*(message.fields for message in alike), strict=True)
        values = np.frombuffer(b"".join(itertools.chain(*by_field))).reshape(-1, len(frames))
        pages = frames // PAGE_FRAMES
        cuts = np.flatnonzero((frames[1:] <= frames[:-1]) | (pages[1:] != pages[:-1])) + 1
        for first, stop in itertools.pairwise(itertools.chain([0], cuts, [len(frames)])):
            # Copies, or each waiting block would keep its whole message in memory.
            yield Block(series, frames[first:stop].copy(), values[:, first:stop].copy())


def _decode(data: bytes) -> Any:
    try:
        try:
            return msgspec.json.decode(data)
        except msgspec.DecodeError:
            # Python's json writes NaN and Infinity, which strict JSON does not have.
            return json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _series_number(given: Any) -> int | None:
    try:
        return None if given is None else msgspec.convert(given, int, strict=False)
    except msgspec.ValidationError:
        raise ValueError("`series` is not a whole number") from None


def _pack_frames(frames: list[Any]) -> bytes:
    # `struct` converts a list several times faster than NumPy, and refuses text.
    try:
        try:
            packed = struct.pack(f"{len(frames)}q", *frames)
        except struct.error:
            packed = struct.pack(f"{len(frames)}q", *msgspec.convert(frames, list[int], strict=False))
    except (struct.error, msgspec.ValidationError):
        raise ValueError("`frame` is not a whole number, or a list of them") from None
    if frames and np.frombuffer(packed, np.int64).min() < 0:
        raise ValueError("`frame` is negative")
    return packed


def _pack_values(name: str, given: Any, count: int) -> bytes:
    if given is None:
        return _NAN * count
    if len(values := _listed(given)) != count:
        raise ValueError(f"`{name}` has {len(values)} values, and `frame` has {count}")
    try:
        try:
            return struct.pack(f"{count}d", *values)
        except struct.error:
            return struct.pack(f"{count}d", *[math.nan if value is None else value for value in values])
    except (struct.error, OverflowError):
        raise ValueError(f"`{name}` is not a number, or a list of numbers") from None
