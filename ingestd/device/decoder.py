"""Launches the kernels that turn payloads into frames."""

from typing import Any

import numpy as np
import pyopencl as cl

from ingestd.device.context import Device, kernel_source
from ingestd.device.feed import frame_stride
from ingestd.formats.events import Codec, Layout

STATUS_CAUSES = {
    1: "the payload ends before its last block",
    2: "the payload does not end where its blocks do",
    3: "a compressed block is damaged",
}
MAX_BLOCK_BYTES = 1 << 17
# The index of block starts is sized for a full batch of blocks this large. With smaller blocks, `max_frames`
# allows fewer frames in a batch.
INDEXED_BLOCK_BYTES = 64

_MANY_BLOCKS = 128
_MOST_WALKERS = 1024
_LZ4_SLACK = 64
# Local memory that is left unused, because some drivers keep kernel arguments there.
_LOCAL_HEADROOM = 1024
_COPY_TILE_BYTES = 1 << 16
_U32 = np.uint32


def block_count(layout: Layout) -> int:
    total = layout.frame_bytes
    blocked = total - total % (8 * layout.element_bytes) if layout.codec is Codec.BSLZ4 else total
    return -(-blocked // layout.block_bytes)


class Decoder:
    """Decodes batches on the device. The constructor compiles every variant. Not thread-safe."""

    def __init__(self, device: Device, batch_bytes: int) -> None:
        self._device = device
        self._group = 32 if device.group_size >= 32 else 1
        self._max_block_bytes = min(MAX_BLOCK_BYTES, device.cl.local_mem_size - _LZ4_SLACK - _LOCAL_HEADROOM)
        self._index_entries = max(1 << 16, batch_bytes // INDEXED_BLOCK_BYTES)
        self._starts = device.allocate(4 * self._index_entries)
        self._decode: dict[int, cl.Kernel] = {}
        self._find: dict[int, cl.Kernel] = {}
        self._find_many: dict[int, cl.Kernel] = {}
        self._walkers = min(_MOST_WALKERS, 1 << (device.cl.max_work_group_size.bit_length() - 1))
        sizes = {"GROUP": self._group, "WALKERS": self._walkers}
        for element in (0, 1, 2, 4):
            program = device.build(kernel_source("decode.cl"), sizes | {"ELEMENT": element})
            self._find[element] = _kernel(program, "find_blocks", 4, 3)
            if self._group > 1:
                self._find_many[element] = _kernel(program, "find_many_blocks", 4, 3)
            self._decode[element] = _kernel(program, "decode_blocks", 6, 4)
        program = device.build(
            kernel_source("raw.cl"), {"GROUP": device.group_size, "TILE": _COPY_TILE_BYTES}
        )
        self._copy = _kernel(program, "copy_payloads", 4, 2)
        self._swap = _kernel(program, "swap_bytes", 1, 3)

    def host_decode_reason(self, layout: Layout) -> str | None:
        """Why frames of this layout must be decoded on the host, or None if the device can decode them."""
        if layout.column_major:
            return "column-major frames"
        if layout.codec is Codec.RAW or layout.assembly:
            return None
        if layout.codec not in (Codec.BSLZ4, Codec.LZ4_BLOCKS):
            return f"frames in {layout.codec}"
        if layout.codec is Codec.BSLZ4 and layout.element_bytes not in self._decode:
            return f"frames shuffled in elements of {layout.element_bytes} bytes"
        if layout.block_bytes > self._max_block_bytes:
            return f"{layout.codec} blocks of more than {self._max_block_bytes} bytes"
        if block_count(layout) >= self._index_entries:
            return f"frames of {self._index_entries} blocks or more"
        return None

    def max_frames(self, layout: Layout) -> int:
        return self._index_entries // (block_count(layout) + 1 if layout.block_bytes else 1)

    def enqueue(
        self,
        layout: Layout,
        count: int,
        wire: Any,
        payloads: cl.Buffer,
        status: cl.Buffer,
        frames: cl.Buffer,
        wait_for: list[cl.Event],
    ) -> tuple[cl.Event, cl.Event]:
        """Enqueue the kernels that decode `count` payloads into `frames`.

        Returns the first and last event.
        """
        queue, size = self._device.compute_queue, layout.frame_bytes
        stride, width = frame_stride(size), self._device.group_size
        tiles = (-(-size // _COPY_TILE_BYTES) * width, count), (width, 1)
        if layout.codec is Codec.RAW:
            first = last = self._copy(
                queue, *tiles, wire, payloads, status, frames, size, stride, wait_for=wait_for
            )
        else:
            element, blocks = layout.element_bytes if layout.codec is Codec.BSLZ4 else 0, block_count(layout)
            buffers = (wire, payloads, self._starts, status)
            if self._find_many and blocks >= _MANY_BLOCKS:
                find, group, extra = self._find_many[element], self._walkers, layout.block_bytes
                items = count * group
            else:
                find, group, extra = self._find[element], self._group, count
                items = -(-count // group) * group
            first = find(queue, (items,), (group,), *buffers, size, blocks, extra, wait_for=wait_for)
            block: Any = cl.LocalMemory(-(-layout.block_bytes // 16) * 16 + _LZ4_SLACK)
            last = self._decode[element](
                queue,
                (max(1, blocks) * self._group, count),
                (self._group, 1),
                *buffers,
                frames,
                block,
                size,
                stride,
                layout.block_bytes,
                blocks,
            )
        if layout.big_endian:
            last = self._swap(queue, *tiles, frames, size, stride, layout.dtype.itemsize)
        return first, last


def _kernel(program: cl.Program, name: str, buffers: int, numbers: int) -> cl.Kernel:
    kernel = cl.Kernel(program, name)
    kernel.set_scalar_arg_dtypes([None] * buffers + [_U32] * numbers)
    return kernel
