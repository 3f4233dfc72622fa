"""The result format: `[topic, JSON header, array, ...]`."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

RESULT_VERSION = 1

_encode_json = msgspec.json.Encoder().encode


@dataclass(slots=True)
class Array:
    """One named part of a result or summary."""

    name: str
    values: NDArray[Any]
    per_frame: bool = True
    unit: str | None = None
    ragged: bool = False
    """Flat entries of all frames, one frame after the other, with their numbers in the array `count`."""

    def describe(self) -> dict[str, Any]:
        description = {
            "name": self.name,
            "dtype": self.values.dtype.str,
            "shape": self.values.shape,
            "per_frame": self.per_frame and not self.ragged,
            "unit": self.unit,
        }
        if self.ragged:
            description["ragged"] = True
        return description


def encode_message(
    topic: str, header: dict[str, Any], arrays: list[Array] | None
) -> list[bytes | memoryview]:
    """The parts of a message. They borrow the arrays' memory. NaN in a header becomes null."""
    if arrays is None:
        return [topic.encode(), _encode_json(header)]
    header["arrays"] = [array.describe() for array in arrays]
    bodies = [np.ascontiguousarray(array.values).reshape(-1).view(np.uint8).data for array in arrays]
    return [topic.encode(), _encode_json(header), *bodies]
