"""The fast way through CBOR images: one is parsed fully, and its like are read with `struct`.

A template is the message with holes: for payloads, and for numbers and texts that may change from frame
to frame. A message matches only if every other byte is the same and it ends where it must, so the full
reader would have found the same structure in it. Anything else goes to the full reader.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from ingestd.formats.cbor import Spot
from ingestd.formats.events import Messages
from ingestd.formats.headers import FieldPath

_LARGEST_TINY = 23
_MAX_FIXED_BYTES = 1 << 16


class _Segment(NamedTuple):
    """Fixed bytes and holes in turn, up to and including a payload's length or the message's end."""

    unpack_from: Callable[[memoryview, int], tuple[Any, ...]]
    fixed: tuple[bytes, ...]
    size: int
    before_payload: bool


class Template:
    """`match` gives a row a message. `column` and `payload_column` say where in a row to look."""

    def __init__(self, view: memoryview, start: int, end: int, holes: list[Spot]) -> None:
        self._segments: list[_Segment] = []
        self._columns: dict[FieldPath, tuple[int, str]] = {}
        self._tiny_columns: list[int] = []
        position, width = start, 0
        codes, fixed = ">", []
        for hole in holes:
            fixed.append(bytes(view[position : hole.offset]))
            codes += f"{hole.offset - position}s{hole.code}"
            position = hole.offset + struct.calcsize(">" + hole.code)
            self._columns[hole.path] = (width + 1, hole.kind)
            if hole.kind == "tiny":
                self._tiny_columns.append(width + 1)
            width += 2
            if hole.kind == "length":
                position += int.from_bytes(view[hole.offset : position], "big")
                self._add_segment(codes, fixed, before_payload=True)
                codes, fixed = ">", []
                width += 1
        if position < end or fixed:
            fixed.append(bytes(view[position:end]))
            self._add_segment(f"{codes}{end - position}s", fixed, before_payload=False)

    @staticmethod
    def is_worthwhile(message_bytes: int, payload_bytes: int) -> bool:
        return message_bytes - payload_bytes <= _MAX_FIXED_BYTES

    def _add_segment(self, codes: str, fixed: list[bytes], *, before_payload: bool) -> None:
        layout = struct.Struct(codes)
        self._segments.append(_Segment(layout.unpack_from, tuple(fixed), layout.size, before_payload))

    def match(self, messages: Messages, first: int) -> list[tuple[Any, ...]]:
        """Rows for the messages from `first` on, up to the first that differs."""
        view, starts, ends, bounds = messages
        segments, tiny_columns = self._segments, self._tiny_columns
        rows: list[tuple[Any, ...]] = []
        try:
            for index in range(first, len(bounds) - 1):
                part = bounds[index]
                position = starts[part]
                row: tuple[Any, ...] = ()
                for unpack_from, fixed, size, before_payload in segments:
                    values = unpack_from(view, position)
                    if values[::2] != fixed:
                        return rows
                    position += size
                    if before_payload:
                        row += (*values, position)
                        position += values[-1]
                    else:
                        row += values
                if position != ends[part] or bounds[index + 1] != part + 1:
                    return rows
                for column in tiny_columns:
                    if row[column] > _LARGEST_TINY:
                        return rows
                rows.append(row)
        except (struct.error, OverflowError):
            pass
        return rows

    def column(self, rows: list[tuple[Any, ...]], path: FieldPath | None, otherwise: Any) -> list[Any]:
        """The number at `path` in each row; `otherwise` where that is not a hole."""
        if path not in self._columns:
            return [otherwise] * len(rows)
        index, kind = self._columns[path]
        return [-1 - row[index] for row in rows] if kind == "negative" else [row[index] for row in rows]

    def payload_column(self, rows: list[tuple[Any, ...]], path: FieldPath) -> tuple[list[int], list[int]]:
        """Offsets and sizes."""
        index, _ = self._columns[path]
        return [row[index + 1] for row in rows], [row[index] for row in rows]
