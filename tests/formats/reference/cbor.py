"""A CBOR reader that gives the place of each byte string, which cbor2 cannot."""

import struct
from dataclasses import dataclass
from typing import Any

from ingestd.formats.events import FormatError
from ingestd.formats.headers import MAX_DEPTH, MAX_JSON_BYTES

MAX_ITEMS = 200_000
SELF_DESCRIBED = 55799
_DATE_TAGS = (0, 1)
_FLOAT_CODES = {25: "e", 26: "f", 27: "d"}
_SIMPLE_VALUES = {20: False, 21: True}
_INDEFINITE = 31
_BREAK = 0xFF


# These are dataclasses, because a NamedTuple would match the sequence patterns meant for CBOR arrays.
@dataclass(slots=True)
class Bytes:
    offset: int
    size: int
    joined: bytes | None = None
    """A joined copy, if the string came in several pieces. `offset` then points into this copy."""


@dataclass(slots=True)
class Tag:
    number: int
    value: Any


class CborReader:
    """Reads the one map that a message holds. After an error, `top` has the entries that came before it."""

    def __init__(self, view: memoryview, start: int, end: int) -> None:
        self._view = view
        self._position = start
        self._end = end
        self._items = self._text_bytes = 0
        self.top: dict[Any, Any] = {}

    def read(self) -> dict[Any, Any]:
        item: object = self._item(())
        if item is not self.top:
            raise FormatError("the CBOR message is not a map")
        if self._position != self._end:
            raise FormatError(f"{self._end - self._position} bytes follow the CBOR message")
        return self.top

    def _step(self, size: int) -> int:
        start = self._position
        if size > self._end - start:
            raise FormatError("the CBOR message is cut short")
        self._position = start + size
        return start

    def _head(self) -> tuple[int, int, int]:
        """An item's major type, its additional information, and its argument."""
        self._items += 1
        if self._items > MAX_ITEMS:
            raise FormatError(f"the CBOR message has more than {MAX_ITEMS} items")
        initial = self._view[self._step(1)]
        major, info = initial >> 5, initial & 31
        if info < 24:
            return major, info, info
        if info < 28:
            start = self._step(1 << (info - 24))
            if initial == 0xF8 and self._view[start] < 32:
                raise FormatError("a simple value below 32 has no form of two bytes")
            return major, info, int.from_bytes(self._view[start : self._position], "big")
        if info == _INDEFINITE and 2 <= major <= 5:
            return major, info, -1
        raise FormatError(f"the CBOR byte {initial:#04x} is out of place")

    def _more(self, count: int, taken: int) -> bool:
        if count >= 0:
            return taken < count
        if self._view[self._step(1)] == _BREAK:
            return False
        self._position -= 1
        return True

    def _item(self, path, depth: int = 0, *, is_key: bool = False) -> Any:
        if depth > MAX_DEPTH:
            raise FormatError(f"the CBOR message is nested more than {MAX_DEPTH} deep")
        head = self._position
        major, info, argument = self._head()
        value: Any
        if major == 0:
            value = argument
        elif major == 1:
            value = -1 - argument
        elif major == 2 and not is_key:
            value = self._string(major, argument)
        elif major in (2, 3):
            text = self._string(major, argument)
            self._text_bytes += text.size
            if self._text_bytes > MAX_JSON_BYTES:
                raise FormatError("the CBOR message's text is over the limit of 16 MiB")
            value = str(text.joined or self._view[text.offset : text.offset + text.size], "utf-8", "replace")
        elif major == 7 and info in _FLOAT_CODES:
            value = struct.unpack_from(">" + _FLOAT_CODES[info], self._view, head + 1)[0]
        elif major == 7:
            value = _SIMPLE_VALUES.get(argument)
        elif is_key:
            raise FormatError("a CBOR map has a key that is no text or number")
        else:
            value = self._container(major, argument, path, depth + 1)
        return value

    def _container(self, major: int, argument: int, path, depth: int) -> Any:
        if major == 6:
            inner = self._item(path, depth)
            return inner if argument == SELF_DESCRIBED or argument in _DATE_TAGS else Tag(argument, inner)
        if major == 4:
            items: list[Any] = []
            while self._more(argument, len(items)):
                items.append(self._item((*path, len(items)), depth))
            return items
        entries = {} if path else self.top
        while len(entries) < argument or self._more(argument, len(entries)):
            key = self._item(path, depth, is_key=True)
            if key in entries:
                raise FormatError(f"a CBOR map has the key {key!r:.40} twice")
            entries[key] = self._item((*path, key), depth)
        return entries

    def _string(self, major: int, size: int) -> Bytes:
        if size >= 0:
            return Bytes(self._step(size), size)
        pieces: list[Bytes] = []
        while self._more(size, 0):
            piece_major, _, piece_size = self._head()
            if piece_major != major or piece_size < 0:
                raise FormatError("a CBOR string of indefinite length has a foreign piece")
            pieces.append(Bytes(self._step(piece_size), piece_size))
        if len(pieces) == 1:
            return pieces[0]
        joined = b"".join(self._view[piece.offset : piece.offset + piece.size] for piece in pieces)
        return Bytes(0, len(joined), joined)
