"""What is kept of a device from one series to the next, so that only the first pays for setting it up."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyopencl as cl

from ingestd.analyses.drift import DRIFT
from ingestd.config.quantities import KIB, MIB
from ingestd.config.schema import Ring as RingSettings
from ingestd.device.choice import choose_device
from ingestd.device.context import Device
from ingestd.device.feed import frame_stride
from ingestd.device.queues import DeviceQueues
from ingestd.device.ring_memory import allocate_ring
from ingestd.errors import DeviceError, UserError
from ingestd.files.frames.source import FrameSource
from ingestd.files.processing.settings import Settings
from ingestd.pipeline.chains import FrameSpec, Step
from ingestd.pipeline.processor import Processor
from ingestd.pipeline.resources import usual_batch_bytes
from ingestd.receive.ring import Ring
from ingestd.util.limits import PIPELINE_DEPTH, SLOTS_PER_CONNECTION

# A slot is filled before the device sees any of it, so it should hold a batch and not much more.
_GPU_SLOT_BYTES = 64 * MIB
_CPU_SLOT_BYTES = 16 * MIB
_LEAST_BYTES = 256 * KIB
# Buffers that are larger than needed are kept up to this factor, and then given back.
_MOST_EXCESS = 16


class _Sizes(NamedTuple):
    batch_bytes: int
    slot_bytes: int
    slots: int


class _Buffers:
    """The ring and the device's queues."""

    def __init__(self, device: Device, kind: str, sizes: _Sizes) -> None:
        self.kind = kind
        self.sizes = sizes
        memory = allocate_ring(device, kind, sizes.slots, sizes.slot_bytes)
        self.ring = Ring(memory.arrays)
        self.queues = DeviceQueues(device, memory, sizes.batch_bytes)

    def close(self) -> None:
        self.queues.close()
        self.ring.close()


class Workspace:
    """A device with its compiled programs, and the buffers and plans of the last series. Not thread-safe."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.steps: dict[tuple[Any, ...], Step] = {}
        """The plans, which hold what is slow to make, such as an integration matrix."""
        self._steps_are_for: object = None
        self._buffers: _Buffers | None = None
        self._process_id = os.getpid()

    @contextlib.contextmanager
    def processor_for(
        self, source: FrameSource, specs: list[FrameSpec], settings: Settings
    ) -> Iterator[tuple[Processor, Ring]]:
        """A Processor for the channels' frames, and an empty ring. Raises UserError if they do not suit."""
        if os.getpid() != self._process_id:
            raise DeviceError(
                "OpenCL does not work in a fork of a process that has used it: "
                'start workers with multiprocessing.get_context("spawn")'
            )
        self.device.timeout_s = settings.config.device_timeout
        kinds = [(*spec[:4], spec.announced.only(settings.processing.from_stream)) for spec in specs]
        if (steps_are_for := (settings.processing.name, kinds)) != self._steps_are_for:
            self.steps.clear()
            self._steps_are_for = steps_are_for
        try:
            buffers = self._buffers_for(source, settings.config.ring)
            processor = Processor(buffers.queues, settings.processing, expected=specs[0], steps=self.steps)
            try:
                for spec in specs[1:]:
                    _check_suits(spec, settings)
                yield processor, buffers.ring
                # Until it is timed, the queues keep the last batch, and its results with it.
                buffers.queues.note_timings()
            except BaseException:
                self._give_up(processor)
                raise
            finally:
                processor.shut_down()
        except (cl.MemoryError, MemoryError) as error:
            raise DeviceError(
                f"{self.device.name} is out of memory: {error}; lower ring.batch_size"
            ) from error
        except cl.Error as error:
            raise DeviceError(f"the device failed: {error}") from error
        finally:
            # No hash covers a plug-in's own files, which may be edited before the next call. And results must
            # not depend on the pedestals' drift in an earlier call.
            self.steps = {
                key: step for key, step in self.steps.items() if not (step.is_plug_in or step.name == DRIFT)
            }

    def release(self) -> None:
        """Give back the buffers, the plans and the threads. No batch may be under way."""
        self.steps.clear()
        if buffers := self._buffers:
            self._buffers = None
            buffers.close()

    def _buffers_for(self, source: FrameSource, settings: RingSettings) -> _Buffers:
        frame_bytes = frame_stride(source.layout.frame_bytes)
        # Noise makes a chunk larger than its frame. Slots are a whole number of pages, for their alignment.
        chunk_bytes = frame_bytes + frame_bytes // 8 + 4 * KIB
        slot_limit = min(settings.slot_size, _GPU_SLOT_BYTES if self.device.is_gpu else _CPU_SLOT_BYTES)
        slot_limit = -(-max(slot_limit, chunk_bytes) // (4 * KIB)) * 4 * KIB
        limits = _Sizes(settings.batch_size or usual_batch_bytes(self.device), slot_limit, PIPELINE_DEPTH + 1)

        data_bytes = max(_LEAST_BYTES, source.count * frame_bytes, chunk_bytes)
        data_bytes = 1 << (data_bytes - 1).bit_length()
        slots = limits.slots if data_bytes > slot_limit else SLOTS_PER_CONNECTION
        wanted = _Sizes(min(data_bytes, limits.batch_bytes), min(data_bytes, slot_limit), slots)
        if self._buffers and self._buffers.kind == settings.memory:
            sizes = zip(wanted, self._buffers.sizes, limits, strict=True)
            if all(least <= size <= min(limit, _MOST_EXCESS * least) for least, size, limit in sizes):
                return self._buffers
        self.release()
        self._buffers = _Buffers(self.device, settings.memory, wanted)
        return self._buffers

    def _give_up(self, processor: Processor) -> None:
        """After an error in mid-series, the queues hold batches that nobody will collect."""
        device = self.device
        try:
            # Kernels may be reading the ring in place, so it must not be freed before they end.
            for queue in (device.upload_queue, device.compute_queue, device.download_queue):
                device.wait(cl.enqueue_marker(queue))
        except BaseException:
            # Deleting the events of a hung device blocks for ever, even at exit. So they are never deleted.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(processor))
            _workspace_on.cache_clear()
        self.release()


def _check_suits(spec: FrameSpec, settings: Settings) -> None:
    """The Processor prepares for further channels as their frames come, and drops frames that misfit."""
    if error := spec.misfit_under(settings.processing):
        raise UserError(f"channel {spec.channel}: {error}")


def shared_workspace(wanted: str) -> Workspace:
    """This process's workspace for a value of the key `device`."""
    return _workspace_on(_chosen_device(wanted))


_chosen_device = functools.cache(choose_device)


@functools.cache
def _workspace_on(device: cl.Device) -> Workspace:
    return Workspace(Device(device))
