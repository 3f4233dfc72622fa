"""Chooses and allocates the ring's memory."""

import logging
import re
import statistics
import time
from pathlib import Path

import numpy as np
import pyopencl as cl

from ingestd.config.quantities import format_size
from ingestd.device.context import Device, kernel_source
from ingestd.device.memory import RingMemory, pinned_ring, shared_ring, supports_shared_ring
from ingestd.errors import DeviceError

_TRIAL_BYTES = 8 << 20
_TRIAL_TILE = 1 << 16

logger = logging.getLogger(__name__)


def allocate_ring(device: Device, kind: str, slots: int, slot_bytes: int) -> RingMemory:
    total = slots * slot_bytes
    remedy = "lower ring.slots or ring.slot_size"
    failure = f"cannot allocate a ring of {slots} x {format_size(slot_bytes)}"
    # Linux would promise the memory, and kill the process when it touches it.
    if total > (available := _available_bytes()):
        raise DeviceError(f"{failure}: only {available >> 20} MiB of memory are available; {remedy}")
    can_share = supports_shared_ring(device.cl, total)
    if kind == "shared" and not can_share:
        raise DeviceError(
            f"ring.memory is shared, but {device.name} cannot read {format_size(total)} of the host's memory "
            "in place (fine-grained SVM); use pinned or auto"
        )
    try:
        if kind == "shared" or (kind == "auto" and can_share and _sharing_is_faster(device)):
            return shared_ring(device.side_queue, slots, slot_bytes)
        return pinned_ring(device.side_queue, slots, slot_bytes)
    except (cl.Error, MemoryError) as error:
        raise DeviceError(f"{failure}: {error}; {remedy}") from error


def _available_bytes() -> int:
    found = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    available = int(found[1]) << 10 if found else 1 << 62
    try:
        group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
        return min(available, int(Path(f"/sys/fs/cgroup{group}/memory.max").read_text()))
    except (OSError, ValueError):
        return available


def _sharing_is_faster(device: Device) -> bool:
    """Time a kernel that reads the host's memory in place against an upload and the same kernel."""
    queue, width = device.side_queue, device.group_size
    program = device.build(kernel_source("raw.cl"), {"GROUP": width, "TILE": _TRIAL_TILE})
    kernel = cl.Kernel(program, "copy_payloads")
    shared, pinned = shared_ring(queue, 1, _TRIAL_BYTES), pinned_ring(queue, 1, _TRIAL_BYTES)
    wire, frames, status = device.allocate(_TRIAL_BYTES), device.allocate(_TRIAL_BYTES), device.allocate(4)
    table, size = device.upload(np.array([0, _TRIAL_BYTES], np.uint64)), np.uint32(_TRIAL_BYTES)

    def seconds(memory: RingMemory) -> float:
        began = time.perf_counter()
        if memory.shared is None:
            cl.enqueue_copy(queue, wire, memory.arrays[0])
        source = wire if memory.shared is None else memory.shared
        grid = (_TRIAL_BYTES // _TRIAL_TILE * width, 1)
        kernel(queue, grid, (width, 1), source, table, status, frames, size, size).wait()
        return time.perf_counter() - began

    in_place, uploaded = map(
        statistics.median, zip(*((seconds(shared), seconds(pinned)) for _ in range(7)), strict=True)
    )
    logger.debug("8 MiB take %.2f ms in place and %.2f ms uploaded", in_place * 1e3, uploaded * 1e3)
    return bool(in_place < uploaded)
