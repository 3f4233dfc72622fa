"""How fast host memory reaches a device."""

import time
from dataclasses import dataclass

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ingestd.device.memory import allocate_pinned

UPLOAD_BYTES = 64 * 2**20  # a default slot, and more than a CPU's cache holds
_REPEATS = 5


@dataclass(frozen=True)
class UploadRates:
    pinned_bytes_per_s: float
    pageable_bytes_per_s: float


def measure_upload(device: cl.Device) -> UploadRates:
    context = cl.Context([device])  # held here: on Intel's runtime a queue does not keep it alive
    queue = cl.CommandQueue(context)
    size_bytes = min(UPLOAD_BYTES, device.max_mem_alloc_size)
    target = cl.Buffer(context, cl.mem_flags.READ_ONLY, size_bytes)
    pinned = allocate_pinned(queue, size_bytes)
    return UploadRates(
        _best_rate(queue, target, pinned.array), _best_rate(queue, target, np.ones(size_bytes, np.uint8))
    )


def _best_rate(queue: cl.CommandQueue, target: cl.Buffer, source: NDArray[np.uint8]) -> float:
    # Time on the host, because OpenCL's event times leave out the driver's staging copy of pageable memory.
    seconds = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        cl.enqueue_copy(queue, target, source)
        queue.finish()
        seconds.append(time.perf_counter() - started)
    return source.nbytes / min(seconds)
