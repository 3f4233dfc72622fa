"""Makes the chunks of frames that are not stored as they came: assembled ones, and photons."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ingestd.calibration.corrections import Calibration
from ingestd.device import payloads
from ingestd.device.assembler import Assembler
from ingestd.device.compressor import Compressor, WaitingQueue
from ingestd.device.context import Device
from ingestd.device.feed import RULE_BYTES, BatchKernel, Feed, frame_stride
from ingestd.device.frame_group import FrameGroup
from ingestd.formats.events import Frames, Layout

PHOTONS = np.dtype(np.int32)
# With the compressor's margin, a step's buffers stay within the 128 MiB that every device allows.
_GPU_STEP_BYTES, _CPU_STEP_BYTES = 64 << 20, 8 << 20
_MOST_FRAMES = 256


class Conversion(NamedTuple):
    """How a JUNGFRAU's words become photons."""

    feed: Feed
    rule: bytes
    """For valid values. No mask is applied, since a mistake in one would cost those pixels for good."""
    drifts: cl.Buffer | None
    """Batches change it on the compute queue."""

    @property
    def kind(self) -> tuple[bytes, bool]:
        """One `Reencoder` serves all conversions that agree in this, such as those of several ports."""
        return self.rule, bool(self.drifts)


class Reencoder:
    """For one thread, which it makes wait. It reads the ring anew, so it also serves dropped frames."""

    def __init__(self, device: Device, layout: Layout, conversion: Conversion | None) -> None:
        """`conversion` is one of the kind that `encode` will get."""
        self._queue = WaitingQueue(device)
        dtype, pixels = PHOTONS if conversion else layout.dtype, layout.shape[0] * layout.shape[1]
        stride = frame_stride(pixels * dtype.itemsize)
        step_bytes = _GPU_STEP_BYTES if device.is_gpu else _CPU_STEP_BYTES
        self._step = step = max(1, min(_MOST_FRAMES, step_bytes // stride))
        self._frames = device.allocate(step * frame_stride(layout.frame_bytes))
        self._status = device.allocate(4 * step)
        self._compressor = Compressor(self._queue, layout.shape, dtype, step)
        if assembly := layout.assembly:
            self._assembler = Assembler(device, assembly)
            self._wire = device.allocate(step * assembly.wire_bytes)
            self._table = device.allocate(16 * step * len(assembly.ports))
        if conversion:
            self._photons, self._photon_stride = device.allocate(step * stride), stride // PHOTONS.itemsize
            self._drifts = device.allocate(4 * pixels if conversion.drifts else 0)
            self._validity = device.upload(
                np.frombuffer(conversion.rule.ljust(RULE_BYTES + pixels, b"\0"), "u1")
            )
            self._kernels: WeakKeyDictionary[Calibration, BatchKernel] = WeakKeyDictionary()

    def encode(
        self, group: FrameGroup, conversion: Conversion | None
    ) -> Iterator[tuple[Frames, NDArray[np.uint8]]]:
        """Yield tables of frames with the bytes that they point into. Corrupt frames are left out."""
        for first in range(0, len(group.frames), self._step):
            frames = group.frames.cut(first, first + self._step)
            step = FrameGroup(frames, group.lease)
            corrupt = self._assemble(step) if frames.layout.assembly else self._decode(step)
            made = self._convert(frames.numbers, conversion) if conversion else self._frames
            content, sizes = self._compressor.compress(made, len(frames))
            kind = frames.kind._replace(layout=self._compressor.layout, joined=None)
            table = Frames.of_columns(
                kind, frames.numbers, frames.rows["time"], sizes.cumsum() - sizes, sizes
            )
            yield Frames(kind, np.delete(table.rows, corrupt)), content

    def _assemble(self, group: FrameGroup) -> list[int]:
        table = np.empty((group.frames.rows["places"].size // 2, 2), np.int64)
        for stretch, offset in payloads.plan_assembled_uploads([group], table):
            self._queue.copy(self._wire, stretch, dst_offset=offset)
        self._queue.copy(self._table, table)
        buffers = self._wire, self._table, self._status, self._frames
        self._assembler.enqueue(self._queue.cl, len(group.frames), *buffers)
        return []

    def _decode(self, group: FrameGroup) -> list[int]:
        """A JUNGFRAU's own stream is not compressed, so this is mostly a copy."""
        count = len(group.frames)
        pixels = np.zeros(count * frame_stride(group.frames.layout.frame_bytes), np.uint8)
        corrupt = payloads.decode_on_host([group], pixels, np.empty((count, 2), np.int64), map)
        self._queue.copy(self._frames, pixels)
        return list(corrupt)

    def _convert(self, numbers: NDArray[np.int64], conversion: Conversion) -> cl.Buffer:
        feed, device = conversion.feed, self._queue.device
        if conversion.drifts:
            device.wait(cl.enqueue_copy(device.compute_queue, self._drifts, conversion.drifts))
        batch = feed.batch(self._queue.cl, numbers, self._frames, self._status, self._validity)
        if (kernel := self._kernels.get(feed.calibration)) is None:
            kernel = self._kernels[feed.calibration] = feed.kernel(
                "photons.cl",
                "round_photons",
                arguments=[None, None, np.uint32],
                HAS_DRIFT=bool(conversion.drifts),
            )
        kernel.over(batch, feed.pixel_count, batch.count, self._drifts, self._photons, self._photon_stride)
        return self._photons
