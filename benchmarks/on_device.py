"""The device by itself, on its own clock: the decoder, each analysis, and the overlap of the three queues."""

import itertools
import shutil
import subprocess
import tempfile

import numpy as np

from benchmarks.workloads import Workload, encoded, frames_of
from ingestd.device.feed import frame_stride
from ingestd.device.memory import pinned_ring
from ingestd.device.queues import STAGES, Job
from ingestd.formats.chunks import open_chunk
from ingestd.formats.events import Codec, make_layout
from ingestd.pipeline.assembly import usual_batch_bytes
from ingestd.pipeline.chains import Request
from tests.rig import Rig, lay_out, shared_device


class _Resident:
    """A batch that lies in a pinned slot, to be sent through the pipeline again and again."""

    def __init__(self, workload, count, extra_analyses=None):
        chunks = encoded(workload.source)
        sections = workload.sections([])
        del sections["input"]
        sections["analyses"] |= extra_analyses or {}
        with tempfile.TemporaryDirectory() as folder:
            self.rig = Rig(folder, usual_batch_bytes(shared_device()), **sections)
        self.pipeline = self.rig.pipeline
        layout = make_layout(
            chunks.shape, chunks.dtype, Codec.BSLZ4 if chunks.encoding == "bslz4" else Codec.RAW
        )
        self.layout, skipped = open_chunk(memoryview(chunks.payloads[0]), layout)
        self.setup = self.rig.preparer.setup(Request("0", layout.shape, layout.dtype))
        self.pipeline.reserve(self.setup.prepared)
        prepared = self.setup.prepared
        self.count = prepared.frames_that_fit(np.arange(min(count, prepared.max_frames)))
        payloads = itertools.islice(itertools.cycle(chunks.payloads), self.count)
        self._slot = self.rig.claim.take(0)
        self._run = lay_out(
            self._slot, "0", self.layout, [memoryview(payload)[skipped:] for payload in payloads]
        )

    def run(self, batches, overlap):
        pipeline, done, submitted = self.pipeline, [], 0
        while len(done) < batches:
            if submitted < batches and pipeline.has_room and (overlap or submitted == len(done)):
                self._slot.hold()
                pipeline.submit(Job(self.setup, [self._run], np.arange(self.count)))
                submitted += 1
            else:
                pipeline.collect(lambda job: done.append(not job.corrupt))
        assert all(done)
        self._slot.release()
        return list(pipeline.timings)[-batches:]


def compute_time(workload, count):
    """Decoding and the workload's analyses, for one batch at a time. With no analyses, the decoder alone."""
    idle = {"none": {"type": "stats", "channels": ["no such channel"]}} if not workload.analyses else None
    resident = _Resident(workload, count, idle)
    seconds = [
        (timing.stages[1][1] - timing.stages[1][0]) / 1e9 for timing in resident.run(12, overlap=False)[2:]
    ]
    pixel_bytes = resident.count * frame_stride(frames_of(workload.source)[0].nbytes)
    return {
        "batch": resident.count,
        "ms": np.median(seconds) * 1e3,
        "frames_per_s": resident.count / np.median(seconds),
        "pixel_gb_per_s": [
            pixel_bytes / value / 1e9 for value in (max(seconds), np.median(seconds), min(seconds))
        ],
    }


def timeline():
    """Event times under a backlog. One image a batch gives the download queue something to carry."""
    resident = _Resident(Workload("4M", ("stats",)), 96, {"image": {"type": "image", "every": 96}})
    timings = resident.run(16, overlap=True)[8:]
    origin = timings[0].stages[0][0]
    spans = {
        stage: [[(ns - origin) / 1e6 for ns in timing.stages[index]] for timing in timings]
        for index, stage in enumerate(STAGES)
    }

    def share(stage, other):
        both = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in spans[stage][:-1] for b in spans[other])
        return both / sum(end - start for start, end in spans[stage][:-1])

    return {
        "batch": resident.count,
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
