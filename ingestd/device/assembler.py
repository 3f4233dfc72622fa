"""Launches the kernel that puts the payloads of a detector's ports together. It stands in for the decoder."""

import math
from typing import Any

import numpy as np
import pyopencl as cl

from ingestd.calibration.assembly import NO_PIXEL, Assembly
from ingestd.device.context import Device, kernel_source
from ingestd.device.feed import frame_stride

_SOURCE_BITS = 28
_PIXEL_TYPES = {1: "uchar", 2: "ushort", 4: "uint"}


class Assembler:
    """The constructor compiles and waits. Not thread-safe."""

    def __init__(self, device: Device, assembly: Assembly) -> None:
        module, sources = assembly.module, assembly.sources
        pixel_bytes = 1 << ((module.bits - 1) // 8).bit_length()
        self._places = math.prod(assembly.shape)
        self._stride = frame_stride(self._places * pixel_bytes) // pixel_bytes
        divides = assembly.shares is not None and not module.has_gain_bits
        defines = {"pixel_t": _PIXEL_TYPES[pixel_bytes], "BITS": module.bits, "DIVIDES": divides}
        sizes = {"PORTS": len(assembly.ports), "PORT_PIXELS": math.prod(module.port_shape)}
        self._kernel = cl.Kernel(device.build(kernel_source("assemble.cl"), defines | sizes), "assemble")
        self._kernel.set_scalar_arg_dtypes([None] * 5 + [np.uint32] * 2)
        limit = self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.cl)
        self._group = min(256, limit)
        _, counts, ranks = assembly.pixel_map
        shares = (ranks | counts // 2 << 2).astype(np.uint32) << _SOURCE_BITS
        self._map = device.upload(np.where(sources == NO_PIXEL, 0xFFFFFFFF, sources.view(np.uint32) | shares))
        # Drivers finish compiling at the first launch. A table of zeros says that no port has a payload.
        table, status = device.allocate(16 * sizes["PORTS"]), device.allocate(4)
        frame = device.allocate(self._stride * pixel_bytes)
        device.wait(self.enqueue(device.side_queue, 1, table, table, status, frame))

    def enqueue(
        self,
        queue: cl.CommandQueue,
        count: int,
        wire: Any,
        payloads: cl.Buffer,
        status: cl.Buffer,
        frames: cl.Buffer,
        wait_for: list[cl.Event] | None = None,
    ) -> cl.Event:
        items = -(-self._places // self._group) * self._group, count
        buffers = wire, payloads, status, frames, self._map
        return self._kernel(
            queue, items, (self._group, 1), *buffers, self._places, self._stride, wait_for=wait_for
        )
