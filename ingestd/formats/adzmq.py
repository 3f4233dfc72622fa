"""Headers from areaDetector's ZeroMQ plugin that are not JSON.

The plugin prints its attributes with a C++ stream and escapes nothing. NaN becomes `nan` or `-nan`, an 8-bit
integer becomes the one byte that it is, and a text keeps its quotes and backslashes.
"""

import contextlib
import re
from typing import Any

import msgspec

from ingestd.formats.headers import MAX_JSON_BYTES

_BEGINNING = re.compile(rb'\{"htype": ?\[?"array-1\.0"')
_ATTRIBUTES = b'"ndattr":{'
# A value runs up to the next key, whatever it holds.
_MEMBER = re.compile(rb'"([^"]*)":(.+?)(?=, ?"[^"]*":|\Z)', re.DOTALL)

_decode_value = msgspec.json.Decoder(int | float | str | list[int | str]).decode


def read_header(part: memoryview) -> dict[str, Any] | None:
    """The header's keys, or None if this is no such header."""
    if len(part) > MAX_JSON_BYTES or not _BEGINNING.match(part):
        return None
    head, _, attributes = bytes(part).partition(_ATTRIBUTES)
    if not attributes.endswith(b"}}"):
        return None
    return _members(head.rstrip(b", ")) | {"ndattr": _members(attributes[:-2])}


def _members(text: bytes) -> dict[str, Any]:
    return {name.decode(errors="replace"): _value(value) for name, value in _MEMBER.findall(text)}


def _value(text: bytes) -> Any:
    if len(text) == 1 and not text.isdigit():
        # From 128 on, the value would depend on the attribute's sign, which is not sent.
        return text[0] if text[0] < 128 else None
    with contextlib.suppress(msgspec.DecodeError, ValueError):
        return _decode_value(text)
    # As text, `nan` and `inf` still give their numbers in `frame_fields`.
    return text.removeprefix(b'"').removesuffix(b'"').decode(errors="replace")
