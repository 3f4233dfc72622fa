"""JSON headers, and numbers picked out of headers of any format."""

import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from ingestd.formats.events import FormatError

MAX_JSON_BYTES = 16 << 20
MAX_DEPTH = 64

FieldPath = tuple[str | int, ...]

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


class FrameFields:
    """`input.frame_fields`: dotted paths, looked up in a frame's appendix or user data, then its header."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._paths = [path.split(".") for path in paths.values()]

    def __bool__(self) -> bool:
        return bool(self._paths)

    def read(self, header: Any, extra: Any = None) -> tuple[float, ...]:
        """Each field's value, or NaN where it is missing. `extra` is the appendix or user data."""
        return tuple(as_number(value) for value, _ in self.locate(header, extra))

    def locate(self, header: Any, extra: Any) -> list[tuple[Any, FieldPath | None]]:
        """Each value with the path at which it was found, starting with `extra` or `header`."""
        if isinstance(extra, str):
            extra = read_appendix(memoryview(extra.encode("utf-8", "replace")))
        roots = {"extra": extra, "header": header}
        return [self._find(roots, path) for path in self._paths]

    @staticmethod
    def _find(roots: dict[str, Any], path: list[str]) -> tuple[Any, FieldPath | None]:
        named_root = {"appendix": "extra", "user_data": "extra", "header": "header"}.get(path[0])
        candidates = [["extra", *path], ["header", *path]] + ([[named_root, *path[1:]]] if named_root else [])
        for candidate in candidates:
            node: Any = roots
            taken: list[str | int] = []
            for step in candidate:
                if isinstance(node, list) and step.isdecimal() and int(step) < len(node):
                    taken.append(int(step))
                elif isinstance(node, dict) and step in node:
                    taken.append(step)
                else:
                    break
                node = node[taken[-1]]  # type: ignore[index,call-overload,unused-ignore]
            else:
                return node, tuple(taken)
        return None, None


def as_number(value: Any) -> float:
    """`value` as a float, or NaN. Text is converted too, since slsReceiver's user header holds only text."""
    try:
        return float(value) if isinstance(value, int | float | str) else math.nan
    except (ValueError, OverflowError):
        return math.nan
