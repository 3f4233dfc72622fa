"""The device by itself, on its own clock: the decoder, each analysis, and the overlap of the three queues."""

import itertools
import shutil
import subprocess

import numpy as np

from benchmarks.workloads import Workload, encoded, frames_of
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_base_config
from ingestd.device.feed import frame_stride
from ingestd.device.frame_group import DEVICE, FrameGroup
from ingestd.device.memory import pinned_ring
from ingestd.device.queues import MAX_BATCH_FRAMES, STAGES, DeviceQueues
from ingestd.formats.chunks import open_chunk
from ingestd.formats.events import Codec, Family, Frames, Kind, SeriesKey, make_layout
from ingestd.pipeline.chains import FrameSpec
from ingestd.pipeline.outcomes import Processed
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.processor import Processor
from ingestd.pipeline.resources import usual_batch_bytes
from ingestd.receive.ring import Ring
from ingestd.series.series import SeriesInfo
from testbed.processing import GivenPayloads, workspace

SERIES = SeriesInfo("benchmark", SeriesKey(Family("benchmark"), 1), None)


def shared_device():
    return workspace().device


def processing_for(sections):
    return ProcessingConfig(load_base_config(sections, SETTINGS_BY_TYPE))


def time_batches(payloads, layout, processing, count, batches, *, overlap=False, batch_bytes=None):
    """Send one batch, which lies in a pinned slot, through a Processor again and again. Gives their timings.

    It has `count` frames, or as many as the Processor takes at once.
    """
    device = shared_device()
    batch_bytes = batch_bytes or usual_batch_bytes(device)
    count = min(count, MAX_BATCH_FRAMES, batch_bytes // frame_stride(layout.frame_bytes))
    payloads = list(itertools.islice(itertools.cycle(payloads), count))
    memory = pinned_ring(device.side_queue, 2, sum(len(payload) + 16 for payload in payloads))
    slot = Ring(memory.arrays).join("benchmark").take(0).slot
    [(_, numbers, offsets, sizes)] = GivenPayloads(payloads, layout).read(slot.array, 0)
    frames = Frames.of_columns(Kind(SERIES.key, "0", layout), numbers, 0.0, offsets, sizes)

    queues = DeviceQueues(device, memory, batch_bytes)
    processor = Processor(queues, processing, expected=FrameSpec.of(SERIES, "0", layout))
    processor.open(SERIES)

    def run(frames, times):
        while times or processor.is_busy:
            # Only when it can start at once, or the Processor would join it to the next.
            if (
                times
                and not processor.has_backlog
                and (queues.has_room if overlap else not processor.is_busy)
            ):
                processor.add(SERIES.uid, FrameGroup(frames, slot.lease(DEVICE)))
                times -= 1
            assert all(isinstance(outcome, Processed) and not outcome.corrupt for outcome in processor.poll())
        queues.note_timings()

    try:
        run(frames, 1)
        frames = frames.cut(0, queues.timings[0].frames)
        queues.timings.clear()
        run(frames, batches)
    finally:
        processor.shut_down()
        queues.close()
    assert [timing.frames for timing in queues.timings] == [len(frames)] * batches
    return list(queues.timings)


def _time_workload(workload, count, batches, *, overlap=False, extra_analyses=None):
    chunks, sections = encoded(workload.source), workload.sections([])
    del sections["input"]
    sections["analyses"] |= extra_analyses or {}
    layout = make_layout(chunks.shape, chunks.dtype, Codec.BSLZ4 if chunks.encoding == "bslz4" else Codec.RAW)
    layout = open_chunk(memoryview(chunks.payloads[0]), layout)
    return time_batches(chunks.payloads, layout, processing_for(sections), count, batches, overlap=overlap)


def compute_time(workload, count):
    """Decoding and the workload's analyses, for one batch at a time. With no analyses, the decoder alone."""
    idle = {"none": {"type": "stats", "channels": ["no such channel"]}} if not workload.analyses else None
    timings = _time_workload(workload, count, 12, extra_analyses=idle)[2:]
    seconds, count = [timing.seconds("compute") for timing in timings], timings[0].frames
    pixel_bytes = count * frame_stride(frames_of(workload.source)[0].nbytes)
    return {
        "batch": count,
        "ms": np.median(seconds) * 1e3,
        "frames_per_s": count / np.median(seconds),
        "pixel_gb_per_s": [
            pixel_bytes / value / 1e9 for value in (max(seconds), np.median(seconds), min(seconds))
        ],
    }


def timeline():
    """Event times under a backlog. One image a batch gives the download queue something to carry."""
    image = {"image": {"type": "image", "every": 96}}
    timings = _time_workload(Workload("4M", ("stats",)), 96, 16, overlap=True, extra_analyses=image)[8:]
    origin = timings[0].stages[0][0]
    spans = {
        stage: [[(ns - origin) / 1e6 for ns in timing.stages[index]] for timing in timings]
        for index, stage in enumerate(STAGES)
    }

    def share(stage, other):
        both = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in spans[stage][:-1] for b in spans[other])
        return both / sum(end - start for start, end in spans[stage][:-1])

    return {
        "batch": timings[0].frames,
        "spans_ms": spans,
        "compute_beside_upload": share("compute", "upload"),
        "download_beside_upload": share("download", "upload"),
        "download_beside_compute": share("download", "compute"),
    }


def ring_device_memory():
    """How much of an NVIDIA card's memory a 1 GiB ring takes, once it has been uploaded from."""
    import pyopencl as cl

    def used_mib():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return sum(map(int, subprocess.check_output(query).split()))

    if not shutil.which("nvidia-smi"):
        return None
    device = shared_device()
    target = device.allocate(64 << 20)
    before = used_mib()
    ring = pinned_ring(device.side_queue, 16, 64 << 20)
    for slot in ring.arrays:
        cl.enqueue_copy(device.side_queue, target, slot)
    return {"ring_mib": 1024, "device_mib": used_mib() - before}
