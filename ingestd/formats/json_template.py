"""The fast path for many small JSON headers: NumPy compares them with an example of the same length.

A header matches if it differs from the example only in the digits of named numbers and in its `hash`.
"""

import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.formats.headers import json_object
from ingestd.formats.template import gather

_MAX_HEADER_BYTES = 1024
_MAX_TEMPLATES = 32
_MAX_LENGTHS_AT_ONCE = 4
_BACKSLASH = ord("\\")
# Up to 18 digits fit into an int64.
_NUMBER = rb"(0|[1-9]\d{0,17})[\s,}]"
_HASH = rb'"([0-9a-f]+)"'


class _Template:
    """An example header, as the range of values that each byte of a matching header may have."""

    def __init__(self, text: bytes, varying: tuple[str, ...], meaning: Hashable) -> None:
        self.meaning = meaning
        self.digits: dict[str, slice] = {}
        self._lowest = np.frombuffer(text, np.uint8).copy()
        self._spread = np.zeros(len(text), np.uint8)
        for name in varying:
            key = b'"%s"' % name.encode()
            found = re.search(key + rb"\s*:\s*" + (_HASH if name == "hash" else _NUMBER), text)
            if not found or text.count(key) > 1:
                continue
            hole = slice(*found.span(1))
            self._lowest[hole], self._spread[hole] = (
                ord("0"),
                ord("z" if name == "hash" else "9") - ord("0"),
            )
            if name != "hash":
                self.digits[name] = hole
                if len(found[1]) > 1:
                    self._lowest[hole.start], self._spread[hole.start] = ord("1"), 8

    def misfits(self, rows: NDArray[np.uint8]) -> NDArray[np.intp]:
        wrong = (rows - self._lowest > self._spread) | (rows == _BACKSLASH)
        return np.flatnonzero(wrong.any(axis=1) if wrong.any() else [])

    def numbers(self, rows: NDArray[np.uint8], name: str) -> NDArray[np.int64]:
        digits = rows[:, self.digits[name]] - np.int64(ord("0"))
        values: NDArray[np.int64] = digits @ 10 ** np.arange(digits.shape[1] - 1, -1, -1)
        return values


class JsonColumn:
    """Reads the integer under the key `wanted` from many headers that are otherwise alike.

    The values of `others` may vary too, and are not read. `interpret` turns an example header into the
    meaning that all matching headers share, or into None if the header needs the full parser.
    """

    def __init__(
        self, wanted: str, others: tuple[str, ...], interpret: Callable[[dict[str, Any], bytes], Hashable]
    ) -> None:
        self._wanted = wanted
        self._varying = (wanted, *others)
        self._interpret = interpret
        self._templates: dict[int, _Template] = {}

    def read(
        self, view: memoryview, starts: NDArray[np.int64], ends: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], Any]:
        """The numbers of the leading headers that mean the same as the first, and that shared meaning."""
        lengths, numbers, meaning = ends - starts, np.zeros(len(starts), np.int64), None
        unread, count = np.ones(len(starts), np.bool_), len(starts)
        for attempt in range(_MAX_LENGTHS_AT_ONCE + 1):
            if not unread[:count].any():
                break
            first = int(unread.argmax())
            size = int(lengths[first])
            if attempt == _MAX_LENGTHS_AT_ONCE or not 0 < size <= _MAX_HEADER_BYTES:
                return numbers[:first], meaning
            alike = np.flatnonzero(lengths[:count] == size)
            rows = gather(view, starts[alike], f"V{size}").view(np.uint8).reshape(-1, size)
            template = self._template_for(rows[:1])
            if template is None or (first and template.meaning != meaning):
                return numbers[:first], meaning
            meaning = template.meaning
            if len(misfits := template.misfits(rows)):
                count = int(alike[misfits[0]])
            numbers[alike], unread[alike] = template.numbers(rows, self._wanted), False
        return numbers[:count], meaning

    def _template_for(self, example: NDArray[np.uint8]) -> _Template | None:
        known = self._templates.get(example.size)
        if known is not None and not len(known.misfits(example)):
            return known
        text = example.tobytes()
        header = json_object(memoryview(text))
        # The template finds keys by searching the text. That is safe only without escapes: a quoted name that
        # occurs once must then be the key itself.
        if header is None or b"\\" in text or self._wanted not in header:
            return None
        template = _Template(text, self._varying, self._interpret(header, text))
        if template.meaning is None or self._wanted not in template.digits:
            return None
        if len(self._templates) == _MAX_TEMPLATES:
            self._templates.clear()
        self._templates[example.size] = template
        return template
