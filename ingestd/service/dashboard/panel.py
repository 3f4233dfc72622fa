"""The page's wire format: records of a length, a JSON header and float32 arrays, each aligned to 4 bytes."""

import secrets
import struct
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ingestd.service.dashboard.buffer import Sample


def pack(header: dict[str, Any], arrays: Mapping[str, NDArray[Any]]) -> bytes:
    text = msgspec.json.encode(header | {"shapes": [(name, array.shape) for name, array in arrays.items()]})
    text += b" " * (-len(text) % 4)
    with np.errstate(over="ignore"):
        bodies = [np.ascontiguousarray(array, "<f4").data for array in arrays.values()]
    return b"".join([struct.pack("<I", len(text)), text, *bodies])


class Panel:
    """One thing to draw, of the batch `sample`. `name` is that of its analysis."""

    def __init__(
        self, kind: str, name: str, sample: Sample, header: dict[str, Any], arrays: Mapping[str, NDArray[Any]]
    ) -> None:
        # Unlike a count, it cannot match what a page holds of an earlier daemon.
        self.revision = secrets.token_hex(4)
        # As text, since JavaScript's numbers end at 2**53.
        series = None if sample.series_number is None else str(sample.series_number)
        shared = {"kind": kind, "name": name, "revision": self.revision, "series": series, "at": sample.at}
        self.body = pack(header | shared, arrays)
