"""The daemon with one idea taken away: `python -m benchmarks.ablated IDEA run CONFIG`."""

import sys

import numpy as np

from ingestd.cli.main import main
from ingestd.device.loader import prepare_opencl_environment


def take_away(idea):
    prepare_opencl_environment()
    from ingestd.device import memory
    from ingestd.pipeline import resources

    if idea == "pinned":
        resources.allocate_ring = lambda _device, _kind, slots, slot_bytes: memory.RingMemory(
            "pageable", [np.ones(slot_bytes, np.uint8) for _ in range(slots)]
        )
    elif idea == "second-set":
        queues = resources.DeviceQueues
        resources.DeviceQueues = lambda *arguments, **_: queues(*arguments, depth=1)
    elif idea == "batches":
        resources.DeviceQueues.max_frames = lambda *_: 1
    else:
        sys.exit(f"unknown idea {idea}")


if __name__ == "__main__":
    take_away(sys.argv.pop(1))
    main()
