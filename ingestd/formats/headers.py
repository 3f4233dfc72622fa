"""JSON in start messages, end messages and outlines."""

import json
import math
from typing import Any

import msgspec

from ingestd.formats.events import FormatError

MAX_JSON_BYTES = 16 << 20
MAX_DEPTH = 64

_TOO_DEEP = f"a header is nested more than {MAX_DEPTH} deep"

_decode_json = msgspec.json.Decoder().decode


def read_json(part: memoryview) -> Any:
    if len(part) > MAX_JSON_BYTES:
        raise FormatError(f"a header of {len(part)} bytes is over the limit of 16 MiB")
    text = bytes(part)
    try:
        try:
            value = _decode_json(text)
        except (msgspec.DecodeError, ValueError):
            # Accept what Python and C senders write though strict JSON forbids it: NaN, Latin-1, a closing
            # NUL.
            value = json.loads(text.rstrip(b"\0").decode("utf-8-sig", "replace"))
    except ValueError as error:
        raise FormatError(f"a header is not JSON: {error}") from None
    except RecursionError:
        raise FormatError(_TOO_DEEP) from None
    # Limit the nesting. A value that only just decodes here could overflow the stack later, when it is
    # printed or compared.
    if len(text) > 2 * MAX_DEPTH and text.count(b"[") + text.count(b"{") > MAX_DEPTH and _is_too_deep(value):
        raise FormatError(_TOO_DEEP)
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
    return bool(level)


def json_object(part: memoryview) -> dict[str, Any] | None:
    """The part as a JSON object, or None if it is anything else, such as pixels or free text."""
    if bytes(part[:64]).lstrip(b" \t\r\n\xef\xbb\xbf")[:1] != b"{":
        return None
    try:
        found = read_json(part)
    except FormatError:
        return None
    return found if isinstance(found, dict) else None


def read_appendix(part: memoryview) -> Any:
    """An appendix, decoded if it is JSON and otherwise as text."""
    try:
        return read_json(part)
    except FormatError:
        return bytes(part[:MAX_JSON_BYTES]).decode("utf-8", "replace")


def plain(value: Any) -> Any:
    """Convert `value` for strict JSON. What JSON cannot hold, such as NaN or a pixel array, becomes None."""
    if isinstance(value, dict):
        return {plain(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-8", "replace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) and -(2**63) <= value < 2**64 else None
