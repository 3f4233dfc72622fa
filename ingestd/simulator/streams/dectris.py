"""What both DECTRIS formats say about the detector."""

from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.simulator.geometry import Shape

DESCRIPTION = "ingestd simulated detector"
SERIAL_NUMBER = "E-00-0000"
SENSOR_THICKNESS_M = 0.00045


def timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def saturation_value(dtype: np.dtype[Any]) -> int:
    return 2**24 if dtype.kind == "f" else int(np.iinfo(dtype).max) - 1


def pixel_mask(mask: NDArray[Any] | None, shape: Shape) -> NDArray[np.uint32]:
    return np.zeros(shape, "<u4") if mask is None else mask.astype("<u4")


def flat_field(shape: Shape) -> NDArray[np.float32]:
    """Not all ones: a receiver that applies it a second time then gets a wrong answer."""
    return np.full(shape, 1.02, "<f4")
