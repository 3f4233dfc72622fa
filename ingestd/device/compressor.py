"""Compresses frames on the device into bitshuffle-LZ4, and brings them back."""

from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ingestd.device.context import Device, kernel_source
from ingestd.device.decoder import block_count
from ingestd.device.feed import frame_stride
from ingestd.formats.events import Codec, Layout

_BLOCK_BYTES = 8192
_SLOT_BYTES = _BLOCK_BYTES + 64
_PIXEL_TYPES = {1: "uchar", 2: "ushort", 4: "uint"}


class WaitingQueue:
    """A command queue for a thread that waits for its work, beside the batches."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.cl = cl.CommandQueue(device.context)
        # Deleting the event of an unfinished copy blocks, with the GIL held.
        self._copies: list[cl.Event] = []

    def copy(self, target: Any, source: Any, **options: Any) -> None:
        """Between a buffer and an array, which must stay unchanged until `wait` has returned."""
        self._copies.append(cl.enqueue_copy(self.cl, target, source, is_blocking=False, **options))

    def wait(self) -> None:
        self.device.wait(cl.enqueue_marker(self.cl))
        self._copies.clear()


class Compressor:
    """Not thread-safe. Every method waits for the device."""

    def __init__(
        self, queue: WaitingQueue, shape: tuple[int, int], dtype: np.dtype[Any], max_frames: int
    ) -> None:
        self.layout = Layout(shape, dtype, Codec.BSLZ4, dtype.itemsize, block_bytes=_BLOCK_BYTES)
        """That of its payloads, which have no header."""
        self._queue, device = queue, queue.device
        self._blocks = block_count(self.layout)
        entries = max_frames * (self._blocks + 1)
        self._shuffled = device.allocate(max_frames * frame_stride(self.layout.frame_bytes))
        self._slots, self._packed = (device.allocate(entries * _SLOT_BYTES) for _ in range(2))
        self._table = device.allocate(4 * (entries + 1))
        defines = {"pixel_t": _PIXEL_TYPES[dtype.itemsize], "BLOCK": _BLOCK_BYTES, "SLOT": _SLOT_BYTES}
        program = device.build(kernel_source("compress.cl"), defines)
        self._shuffle, self._compress, self._pack = (
            cl.Kernel(program, name) for name in ("shuffle_bits", "compress_blocks", "pack_blocks")
        )

    def compress(self, frames: cl.Buffer, count: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """The payloads, end to end, and their sizes."""
        queue, (rows, columns), size = self._queue, self.layout.shape, self.layout.frame_bytes
        eights, stride, entries = rows * columns // 8, frame_stride(size), self._blocks + 1
        self._over(self._shuffle, eights, count, frames, self._shuffled, *map(np.uint32, (eights, stride)))
        buffers = frames, self._shuffled, self._slots, self._table
        self._over(self._compress, entries, count, *buffers, *map(np.uint32, (size, stride, self._blocks)))
        table = np.zeros(count * entries + 1, np.uint32)
        queue.copy(table[1:], self._table)
        queue.wait()
        starts = table.cumsum(dtype=np.uint32)
        queue.copy(self._table, starts)
        group = min(64, queue.device.group_size)
        self._pack(queue.cl, (count * entries * group,), (group,), self._slots, self._table, self._packed)
        queue.copy(payloads := np.empty(starts.item(-1), np.uint8), self._packed)
        queue.wait()
        return payloads, np.diff(starts[::entries]).astype(np.int64)

    def _over(self, kernel: cl.Kernel, width: int, count: int, *arguments: Any) -> None:
        group = min(32, self._queue.device.cl.max_work_group_size)
        kernel(self._queue.cl, (max(1, -(-width // group)) * group, count), (group, 1), *arguments)
