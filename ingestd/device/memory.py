"""Host memory that a device can reach: pinned buffers, and the ring's memory, pinned or shared."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

_CL_MEM_LOCATION_HOST_NV = 1


@dataclass
class PinnedBuffer:
    """An ALLOC_HOST_PTR buffer that stays mapped. Copy from and to `array`, never `buffer` itself."""

    buffer: cl.Buffer
    array: NDArray[np.uint8]


def allocate_pinned(queue: cl.CommandQueue, size_bytes: int) -> PinnedBuffer:
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
    buffer = _host_only_buffer(queue, flags, size_bytes) or cl.Buffer(queue.context, flags, size_bytes)
    access = cast(Any, cl.map_flags.READ | cl.map_flags.WRITE)
    array, _ = cast(Any, cl.enqueue_map_buffer(queue, buffer, access, 0, (size_bytes,), np.dtype(np.uint8)))
    # Touch every page now, so that the first frames do not pay for the page faults.
    array[::4096] = 0
    return PinnedBuffer(buffer, array)


def _host_only_buffer(queue: cl.CommandQueue, flags: int, size_bytes: int) -> cl.Buffer | None:
    """A pinned buffer from clCreateBufferNV, or None where that extension is missing or fails.

    NVIDIA backs an ordinary ALLOC_HOST_PTR buffer with as much device memory again. The extension does not.
    """
    if "cl_nv_create_buffer" not in queue.device.extensions:
        return None
    create = _nvidia_create_buffer(queue.device.platform.int_ptr)
    if create is None:
        return None
    error = ctypes.c_int32()
    handle = create(
        queue.context.int_ptr, flags, _CL_MEM_LOCATION_HOST_NV, size_bytes, None, ctypes.byref(error)
    )
    return (
        cast(cl.Buffer, cl.Buffer.from_int_ptr(handle, retain=False)) if handle and not error.value else None
    )


@functools.cache
def _nvidia_create_buffer(platform_handle: int) -> Callable[..., Any] | None:
    # PyOpenCL has no binding for this function. Its address must come from the same ICD loader that PyOpenCL
    # uses, so find that library among the mapped files.
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    loaders = sorted(
        (path for path in mapped if "/libOpenCL" in path), key=lambda path: "pyopencl" not in path
    )
    if not loaders:
        return None
    look_up = ctypes.CDLL(loaders[0]).clGetExtensionFunctionAddressForPlatform
    look_up.restype, look_up.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p]
    address = look_up(platform_handle, b"clCreateBufferNV")
    pointer, flags = ctypes.c_void_p, ctypes.c_uint64
    prototype = ctypes.CFUNCTYPE(pointer, pointer, flags, flags, ctypes.c_size_t, pointer, pointer)
    return prototype(address) if address else None


@dataclass
class RingMemory:
    """The slots' arrays. With `shared` set, kernels read them in place, slot `i` at `i * slot_bytes`."""

    kind: str
    arrays: list[NDArray[np.uint8]]
    shared: cl.SVM[Any] | None = None
    _pinned: list[PinnedBuffer] | None = None


def pinned_ring(queue: cl.CommandQueue, slots: int, slot_bytes: int) -> RingMemory:
    buffers = [allocate_pinned(queue, slot_bytes) for _ in range(slots)]
    return RingMemory("pinned", [buffer.array for buffer in buffers], _pinned=buffers)


def supports_shared_ring(device: cl.Device, ring_bytes: int) -> bool:
    try:
        fine_grained = device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER
    except (cl.Error, AttributeError):
        return False
    return bool(fine_grained and device.host_unified_memory and ring_bytes <= device.max_mem_alloc_size)


def shared_ring(queue: cl.CommandQueue, slots: int, slot_bytes: int) -> RingMemory:
    whole = cl.fsvm_empty(queue.context, slots * slot_bytes, np.dtype(np.uint8), alignment=128)
    whole[::4096] = 0
    return RingMemory("shared", list(whole.reshape(slots, slot_bytes)), cl.SVM(whole))
