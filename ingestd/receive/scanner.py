"""The compiled reader of image headers."""

import ctypes
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.receive.library import library
from ingestd.receive.table import Headers, take_table

_NAMED_ROOTS = {"appendix": False, "user_data": False, "header": True}


class Scanner:
    """For one thread at a time. `field_paths` are those of `input.frame_fields`."""

    def __init__(self, field_paths: Iterable[str]) -> None:
        field_steps = [path.split(".") for path in field_paths]
        paths = []
        keys: list[str] = []
        for field, steps in enumerate(field_steps):
            # The user's data comes first, then the header, and last what the first step names.
            named = [(_NAMED_ROOTS[steps[0]], steps[1:])] if steps[0] in _NAMED_ROOTS else []
            for is_in_header, own in [(False, steps), (True, steps), *named]:
                if own or not is_in_header:
                    paths.append((field, is_in_header, len(keys), len(own)))
                    keys += own
        # The library keeps pointers into these.
        self._keys = [ctypes.create_string_buffer(key.encode(errors="replace")) for key in keys]
        self._paths = np.array(paths, np.int64)
        self._steps = np.array(list(map(_step, keys, self._keys)), np.int64)
        self.address: int = library().scanner_new(
            len(field_steps), self._paths.ctypes.data, len(paths), self._steps.ctypes.data
        )
        weakref.finalize(self, library().scanner_free, self.address).atexit = False

    def scan(
        self, view: memoryview, starts: NDArray[np.int64], ends: NDArray[np.int64], bounds: NDArray[np.int64]
    ) -> Headers:
        """Read messages that were framed elsewhere. Raises ValueError if a part lies outside `view`."""
        memory = np.frombuffer(view, np.uint8)
        places, bounds = np.array([starts, ends], np.int64), np.ascontiguousarray(bounds, np.int64)
        starts_at = places.ctypes.data
        address = library().scanner_scan(
            self.address,
            *(memory.ctypes.data, memory.size),
            *(starts_at, starts_at + places.strides[0], len(starts)),
            *(bounds.ctypes.data, len(bounds) - 1),
        )
        if not address:
            raise ValueError("a part lies outside the buffer")
        return take_table(address).headers


def _step(key: str, encoded: Any) -> tuple[int, int, int]:
    begin = ctypes.addressof(encoded)
    return begin, begin + len(encoded) - 1, int(key) if key.isdecimal() and len(key) < 10 else -1
