"""CBOR outlines, which the scanner has checked, as plain values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cbor2

from ingestd.formats.events import FormatError

# The two kinds of date, and "self-described CBOR".
_IGNORED_TAGS = (0, 1, 55799)


# A dataclass, because a NamedTuple would match the sequence patterns meant for CBOR arrays.
@dataclass(slots=True)
class Tag:
    number: int
    value: Any


class _TagDecoders(dict[int, Callable[[Any, bool], Any]]):
    """Has an entry for every tag, so that cbor2 makes no dates, patterns or shared references of any."""

    def __missing__(self, tag: int) -> Callable[[Any, bool], Any]:
        return lambda value, _: value if tag in _IGNORED_TAGS else Tag(tag, value)


_TAG_DECODERS = _TagDecoders()


def read_cbor(outline: bytes) -> dict[Any, Any]:
    try:
        message: dict[Any, Any] = cbor2.loads(
            outline, semantic_decoders=_TAG_DECODERS, object_hook=_with_text_keys, str_errors="replace"
        )
    except cbor2.CBORDecodeError as error:
        raise FormatError(f"the CBOR message is malformed: {error}") from None
    return message


def _with_text_keys(entries: Any, _: bool) -> Any:
    if bytes not in map(type, entries):
        return entries
    return {
        key.decode(errors="replace") if type(key) is bytes else key: item for key, item in entries.items()
    }
