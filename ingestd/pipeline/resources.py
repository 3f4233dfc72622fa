"""Opens the device, and allocates and compiles all that a daemon's configuration needs of it."""

from typing import NamedTuple

import pyopencl as cl

from ingestd.config.schema import Config
from ingestd.device.choice import choose_device, has_unified_memory
from ingestd.device.context import Device
from ingestd.device.memory import RingMemory
from ingestd.device.queues import DeviceQueues
from ingestd.device.ring_memory import allocate_ring
from ingestd.errors import DeviceError
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.processor import Processor
from ingestd.util.limits import BUFFER_SETS, PIPELINE_DEPTH

# A GPU needs dozens of large frames in a launch to be busy. A CPU gains little beyond a few.
GPU_BATCH_BYTES = 1 << 30
CPU_BATCH_BYTES = 80 << 20


class Resources(NamedTuple):
    memory: RingMemory
    processor: Processor


def usual_batch_bytes(device: Device) -> int:
    usual = min(GPU_BATCH_BYTES, device.cl.global_mem_size // 16) if device.is_gpu else CPU_BATCH_BYTES
    return min(usual, device.cl.max_mem_alloc_size)


def allocate_resources(config: Config, processing: ProcessingConfig) -> Resources:
    device = Device(choose_device(config.device), config.device_timeout)
    kind, depth = config.ring.memory, PIPELINE_DEPTH
    if config.input.when_full == "drop":
        # A slow kernel must not hold the input back, so no slot may wait for one. Kernels therefore do not
        # read the ring in place, and a batch starts only when its upload can begin at once. That takes a
        # free buffer set and, on a device that has no copy engine, an idle device.
        kind = "pinned" if kind == "auto" else kind
        depth = BUFFER_SETS if device.is_gpu and not has_unified_memory(device.cl) else 1
    memory = allocate_ring(device, kind, config.slot_count, config.ring.slot_size)
    try:
        queues = DeviceQueues(
            device, memory, config.ring.batch_size or usual_batch_bytes(device), depth=depth
        )
        return Resources(memory, Processor(queues, processing))
    except (cl.MemoryError, MemoryError) as error:
        raise DeviceError(f"{device.name} is out of memory: {error}; lower ring.batch_size") from error
