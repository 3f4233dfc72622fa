"""Chooses and allocates the ring's memory."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

import pyopencl as cl

from ingestd.config.quantities import format_size
from ingestd.device.context import Device
from ingestd.device.memory import RingMemory, pinned_ring, shared_ring, supports_shared_ring
from ingestd.errors import DeviceError


def allocate_ring(device: Device, kind: str, slots: int, slot_bytes: int) -> RingMemory:
    """`kind` is the value of `ring.memory`. `auto` is shared wherever the device supports it."""
    total = slots * slot_bytes
    remedy = "lower ring.slots or ring.slot_size"
    failure = f"cannot allocate a ring of {slots} x {format_size(slot_bytes)}"
    # Linux lets too large an allocation succeed, and then kills the process when it touches the pages.
    if total > (available := available_bytes()):
        raise DeviceError(f"{failure}: only {available >> 20} MiB of memory are available; {remedy}")
    can_share = supports_shared_ring(device.cl, total)
    if kind == "shared" and not can_share:
        raise DeviceError(
            f"ring.memory is shared, but {device.name} cannot read {format_size(total)} of the host's memory "
            "in place (fine-grained SVM); use pinned or auto"
        )
    try:
        if can_share and kind != "pinned":
            return shared_ring(device.side_queue, slots, slot_bytes)
        return pinned_ring(device.side_queue, slots, slot_bytes)
    except (cl.Error, MemoryError) as error:
        raise DeviceError(f"{failure}: {error}; {remedy}") from error


def available_bytes(root: Path = Path("/")) -> int:
    """The host's available memory, or the lowest cgroup limit on this process if that is less."""
    found = re.search(r"MemAvailable:\s*(\d+)", (root / "proc/meminfo").read_text())
    available = int(found[1]) << 10 if found else 1 << 62
    for file in _limit_files(root):
        # A group without a limit has no such file, or one that says "max".
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(file.read_text()))
    return available


def _limit_files(root: Path) -> Iterator[Path]:
    """The files that may hold a memory limit for this process's cgroup or for one of its ancestors."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # The last parent is the mount itself, which is where a container sees its own group.
        group = PurePath(path.lstrip("/"))
        yield from (mount / folder / name for folder in (group, *group.parents))
