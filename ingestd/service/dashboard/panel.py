"""The page's wire format: records of a length, a JSON header and float32 arrays, each aligned to 4 bytes."""

import secrets
import struct
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray


def pack(header: dict[str, Any], arrays: Mapping[str, NDArray[Any]]) -> bytes:
    text = msgspec.json.encode(header | {"shapes": [(name, array.shape) for name, array in arrays.items()]})
    text += b" " * (-len(text) % 4)
    with np.errstate(over="ignore"):
        bodies = [np.ascontiguousarray(array, "<f4").data for array in arrays.values()]
    return b"".join([struct.pack("<I", len(text)), text, *bodies])


class Panel:
    """One plot's data, packed for the page. `name` is its analysis, and `at` the time of its newest data."""

    def __init__(
        self,
        kind: str,
        name: str,
        series_number: int | None,
        at: float,
        header: dict[str, Any],
        arrays: Mapping[str, NDArray[Any]],
    ) -> None:
        self.kind = kind
        self.key = f"{kind}:{name}"
        # The revision is random, because a counter could match a panel that a page still holds from an
        # earlier daemon.
        self.revision = secrets.token_hex(4)
        # Send the series number as text, since JavaScript's numbers are exact only up to 2**53.
        series = None if series_number is None else str(series_number)
        shared = {"kind": kind, "name": name, "revision": self.revision, "series": series, "at": at}
        self.body = pack(header | shared, arrays)
