"""The result format: `[topic, JSON header, array, ...]`."""

import time
import uuid
from collections import Counter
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


class Envelopes:
    """The header keys that every message has. One sender's messages are numbered within each topic."""

    def __init__(self) -> None:
        self.instance = uuid.uuid4().hex
        self._sent: Counter[str] = Counter()

    def next(self, topic: str) -> dict[str, Any]:
        self._sent[topic] += 1
        return {
            "version": RESULT_VERSION,
            "instance": self.instance,
            "sent": time.time(),
            "seq": self._sent[topic] - 1,
        }


def encode_message(
    topic: str, header: dict[str, Any], arrays: list[Array] | None
) -> list[bytes | memoryview]:
    """The parts of a message. They borrow the arrays' memory. NaN in a header becomes null."""
    if arrays is None:
        return [topic.encode(), _encode_json(header)]
    header["arrays"] = [array.describe() for array in arrays]
    bodies = [array.values.ravel().view(np.uint8).data for array in arrays]
    return [topic.encode(), _encode_json(header), *bodies]


def check_arrays(
    arrays: list[Array], frames: int | None = None, header: dict[str, Any] | None = None
) -> list[Array]:
    """Return what an analysis has made, or raise if no message could carry it.

    `frames` is the number of rows that a per-frame array must have. A summary has no such number.
    """
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"expected a list of Array, not {type(arrays).__name__}")
    for array in arrays:
        if not isinstance(array, Array) or not isinstance(array.values, np.ndarray | np.generic):
            raise TypeError(f"expected an Array that holds a NumPy array, not {array!r:.80}")
        if array.values.dtype.hasobject:
            raise TypeError(f"the array {array.name!r} holds Python objects, not numbers")
        if (
            frames is not None
            and array.per_frame
            and not array.ragged
            and array.values.shape[:1] != (frames,)
        ):
            raise ValueError(f"the array {array.name!r} has shape {array.values.shape} for {frames} frames")
    _encode_json([header, [array.describe() for array in arrays]])
    return list(arrays)
