"""A lone frame's status and results in one device buffer, so that one copy brings them all back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike, NDArray

from ingestd.device.context import Device

RowTypes = Mapping[str, tuple[DTypeLike, tuple[int, ...]]]
"""The type and shape of one row of each output."""


class LoneBuffer:
    """Each OpenCL call adds to a lone frame's latency. A batch's outputs lie too far apart for one copy."""

    def __init__(self, device: Device, tasks: Mapping[str, RowTypes]) -> None:
        alignment = device.cl.mem_base_addr_align // 8
        self.size_bytes = alignment
        self._places: dict[str, dict[str, tuple[tuple[int, ...], DTypeLike, int, int]]] = {}
        for task, types in tasks.items():
            self._places[task] = {}
            for name, (dtype, shape) in types.items():
                size_bytes = -(-max(1, np.empty(shape, dtype).nbytes) // alignment) * alignment
                self._places[task][name] = (1, *shape), dtype, self.size_bytes, size_bytes
                self.size_bytes += size_bytes
        self.whole = device.allocate(self.size_bytes)
        self.status = self.whole.get_sub_region(0, alignment)
        self.outputs: dict[str, dict[str, cl.Buffer]] = {
            task: {name: self.whole.get_sub_region(*place[2:]) for name, place in places.items()}
            for task, places in self._places.items()
        }

    def status_in(self, downloaded: NDArray[np.uint8]) -> NDArray[np.int32]:
        return np.ndarray(1, np.int32, downloaded)

    def rows_in(self, downloaded: NDArray[np.uint8], task: str) -> dict[str, NDArray[Any]]:
        """Views of a copy of `whole`. There are none for a task that it does not hold."""
        return {
            name: np.ndarray(shape, dtype, downloaded, offset)
            for name, (shape, dtype, offset, _) in self._places.get(task, {}).items()
        }
