"""Opens the device, and allocates and compiles all that a configuration needs of it."""

from dataclasses import dataclass

import pyopencl as cl

from ingestd.config.schema import Config
from ingestd.device.choice import choose_device
from ingestd.device.context import Device
from ingestd.device.memory import RingMemory
from ingestd.device.queues import Pipeline
from ingestd.device.ring_memory import allocate_ring
from ingestd.errors import DeviceError
from ingestd.pipeline.chains import Preparer
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.util.limits import BUFFER_SETS, PIPELINE_DEPTH

# A GPU needs dozens of large frames in a launch to be busy. A CPU gains little beyond a few.
GPU_BATCH_BYTES = 1 << 30
CPU_BATCH_BYTES = 80 << 20


@dataclass
class Assembly:
    device: Device
    memory: RingMemory
    pipeline: Pipeline
    preparer: Preparer


def usual_batch_bytes(device: Device) -> int:
    usual = min(GPU_BATCH_BYTES, device.cl.global_mem_size // 16) if device.is_gpu else CPU_BATCH_BYTES
    return min(usual, device.cl.max_mem_alloc_size)


def assemble(config: Config, recipe: ProcessingConfig) -> Assembly:
    device = Device(choose_device(config.device), config.device_timeout)
    # Where a slow device must not hold the input back, no slot may wait for a kernel: neither to be read
    # in place, nor behind a batch that is queued for a buffer set.
    never_waits = config.input.when_full == "drop"
    kind = "pinned" if never_waits and config.ring.memory == "auto" else config.ring.memory
    memory = allocate_ring(device, kind, config.slot_count, config.ring.slot_size)
    size = config.ring.batch_size or usual_batch_bytes(device)
    try:
        pipeline = Pipeline(device, memory, size, depth=BUFFER_SETS if never_waits else PIPELINE_DEPTH)
        preparer = Preparer(device, recipe, size)
        for prepared in preparer.warm_up():
            pipeline.reserve(prepared)
    except (cl.MemoryError, MemoryError) as error:
        raise DeviceError(f"{device.name} is out of memory: {error}; lower ring.batch_size") from error
    return Assembly(device, memory, pipeline, preparer)
