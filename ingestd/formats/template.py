"""The fast path for CBOR images: one is parsed fully, and NumPy checks later ones against it.

A template is the message with holes: for payloads, and for numbers and texts that may change from frame
to frame. A message matches only if every other byte is the same and it ends where it must, so the full
reader would have found the same structure in it. Anything else goes to the full reader.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.formats.cbor import Spot
from ingestd.formats.events import Messages
from ingestd.formats.headers import FieldPath

_MAX_FIXED_BYTES = 1 << 14
_LARGEST_TINY = 23
# Maps the head byte of a CBOR byte string to the size of its length field, and any other head byte to 0.
_LENGTH_BYTES = np.zeros(256, np.int64)
_LENGTH_BYTES[[0x58, 0x59, 0x5A]] = 1, 2, 4


def gather(view: memoryview, offsets: NDArray[np.int64], dtype: Any) -> NDArray[Any]:
    """The item of `dtype` at each offset, whatever its alignment. Offsets too near the end are clipped."""
    count = len(view) - np.dtype(dtype).itemsize + 1
    everywhere: NDArray[Any] = np.ndarray(count, dtype, view, 0, (1,))
    found: NDArray[Any] = everywhere[np.minimum(offsets, count - 1)]
    return found


class _Segment:
    """The stretch of a template up to the next payload's head byte, or up to the end of the message."""

    def __init__(
        self, view: memoryview, start: int, end: int, holes: list[Spot], before_payload: bool
    ) -> None:
        self.size, self.before_payload = end - start, before_payload
        # Round up to 64-bit words, with 5 bytes of room for the payload's head byte and length.
        self.width = (self.size + 5 + 7) // 8 * 8
        expected, compared = np.zeros((2, self.width), np.uint8)
        expected[: self.size], compared[: self.size] = view[start:end], 0xFF
        self.numbers: dict[FieldPath, tuple[int, np.dtype[Any], str]] = {}
        for hole in holes:
            offset = hole.offset - start
            compared[offset : offset + hole.size] = 0
            if hole.kind != "text":
                dtype = np.dtype(f">{'f' if hole.kind == 'float' else 'u'}{hole.size}")
                self.numbers[hole.path] = (offset, dtype, hole.kind)
        self.tiny_offsets = [offset for offset, _, kind in self.numbers.values() if kind == "tiny"]
        self.expected, self.compared = expected.view(np.uint64), compared.view(np.uint64)
        self.compared_bits = int.from_bytes(compared[: self.size].data)
        self.expected_bits = int.from_bytes(expected[: self.size].data) & self.compared_bits


def _column(rows: NDArray[np.uint8], offset: int, dtype: Any) -> NDArray[Any]:
    field: NDArray[Any] = rows[:, offset : offset + np.dtype(dtype).itemsize].view(dtype)
    return field[:, 0]


@dataclass
class Match:
    """Consecutive messages that fit a template."""

    count: int
    payloads: list[tuple[NDArray[np.int64], NDArray[np.int64]]]
    """Offsets and sizes, for each payload in the order of the message."""
    _segments: list[tuple[_Segment, NDArray[np.uint8]]]

    def numbers(self, path: FieldPath | None) -> NDArray[Any] | None:
        """The number at `path` in each message; None where the template has no hole for one."""
        for segment, rows in self._segments:
            if path in segment.numbers:
                offset, dtype, kind = segment.numbers[path]
                values = _column(rows[: self.count], offset, dtype)
                return -1 - values.astype(object) if kind == "negative" else values
        return None


class LoneMatch(NamedTuple):
    """One message that fits a template."""

    payloads: list[tuple[int, int]]
    heads: list[tuple[_Segment, memoryview]]

    def number(self, path: FieldPath | None, otherwise: Any) -> Any:
        for segment, head in self.heads:
            if path in segment.numbers:
                offset, dtype, kind = segment.numbers[path]
                if kind == "float":
                    return struct.unpack_from(f">{dtype.char}", head, offset)[0]
                value = int.from_bytes(head[offset : offset + dtype.itemsize])
                return -1 - value if kind == "negative" else value
        return otherwise


class Template:
    def __init__(self, view: memoryview, start: int, end: int, holes: list[Spot]) -> None:
        self._segments: list[_Segment] = []
        inside: list[Spot] = []
        for hole in holes:
            if hole.kind == "length":
                self._segments.append(_Segment(view, start, hole.offset - 1, inside, before_payload=True))
                length_end = hole.offset + hole.size
                start, inside = length_end + int.from_bytes(view[hole.offset : length_end], "big"), []
            else:
                inside.append(hole)
        if start < end:
            self._segments.append(_Segment(view, start, end, inside, before_payload=False))

    @staticmethod
    def is_worthwhile(message_bytes: int, payload_bytes: int) -> bool:
        return message_bytes - payload_bytes <= _MAX_FIXED_BYTES

    def match_one(self, view: memoryview, position: int, end: int) -> LoneMatch | None:
        """`match` for a single message. It avoids NumPy, whose calls would be a tenth of the latency."""
        found = LoneMatch([], [])
        for segment in self._segments:
            head, position = view[position : position + segment.size], position + segment.size
            if position + segment.before_payload > end:
                return None
            if int.from_bytes(head) & segment.compared_bits != segment.expected_bits:
                return None
            if any(head[offset] > _LARGEST_TINY for offset in segment.tiny_offsets):
                return None
            found.heads.append((segment, head))
            if segment.before_payload:
                if not (length_bytes := _LENGTH_BYTES.item(view[position])):
                    return None
                start = position + 1 + length_bytes
                size = int.from_bytes(view[position + 1 : start])
                found.payloads.append((start, size))
                position = start + size
        return found if position == end else None

    def match(self, messages: Messages, first: int, limit: int) -> Match | None:
        """Match up to `limit` messages from `first` on, stopping at the first misfit. None if none fits."""
        view, starts, ends, _ = messages
        parts, count = messages.parts_of(first), messages.count_alike(first, limit)
        if len(parts) != 1 or len(view) < max(segment.width for segment in self._segments):
            return None
        part = parts[0]
        positions = starts[part : part + count]
        misfit = np.zeros(count + 1, np.bool_)
        misfit[count] = True
        wrong = misfit[:count]
        segments, payloads = [], []
        for segment in self._segments:
            wrong |= positions > len(view) - segment.width
            rows = gather(view, positions, f"V{segment.width}").view(np.uint8).reshape(count, -1)
            wrong |= ((rows.view(np.uint64) ^ segment.expected) & segment.compared).any(axis=1)
            if wrong[0]:
                return None
            for offset in segment.tiny_offsets:
                wrong |= rows[:, offset] > _LARGEST_TINY
            segments.append((segment, rows))
            positions = positions + segment.size
            if segment.before_payload:
                length_bytes = _LENGTH_BYTES[rows[:, segment.size]]
                wrong |= length_bytes == 0
                sizes = _column(rows, segment.size + 1, ">u4") >> (32 - 8 * length_bytes)
                payloads.append((positions + 1 + length_bytes, sizes))
                positions = payloads[-1][0] + sizes
        wrong |= positions != ends[part : part + count]
        count = int(misfit.argmax())
        return (
            Match(count, [(at[:count], size[:count]) for at, size in payloads], segments) if count else None
        )
