"""The device side alone, in this process: payloads through the pipeline, with batches cut as asked.

INGESTD_TEST_FORM=parallel or serial runs the kernels in their GPU or CPU form, whatever the device.
"""

import functools
import os
from pathlib import Path

import numpy as np
import yaml

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_config
from ingestd.device.choice import choose_device
from ingestd.device.context import Device
from ingestd.device.memory import pinned_ring
from ingestd.device.queues import Job, Pipeline
from ingestd.formats.chunks import open_chunk
from ingestd.formats.events import Codec, Frames, Kind, Mask, make_layout
from ingestd.pipeline.chains import Preparer, Request
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.receive.ring import Ring
from ingestd.series.series import Run
from tests.harness import DEVICE

# Oclgrind's race detector keeps a hundred bytes for each byte of every buffer.
BATCH_BYTES = 512 << 10 if "OCLGRIND_DATA_RACES" in os.environ else 80 << 20


@functools.cache
def shared_device():
    parallel = {"parallel": True, "serial": False}.get(os.environ.get("INGESTD_TEST_FORM"))
    return Device(choose_device(DEVICE), timeout_s=600, parallel_form=parallel)


@functools.cache
def shared_pipeline(batch_bytes=BATCH_BYTES):
    device = shared_device()
    memory = pinned_ring(device.side_queue, 2, batch_bytes + batch_bytes // 8)
    return Pipeline(device, memory, batch_bytes), Ring(memory.arrays).join()


def lay_out(slot, channel, layout, payloads):
    """Put payloads into a slot at odd offsets, as headers between them would."""
    sizes = np.array([len(payload) for payload in payloads])
    offsets = np.cumsum(sizes + 3) - sizes - 2
    for offset, payload in zip(offsets, payloads, strict=True):
        slot.view[offset : offset + len(payload)] = payload
    return Run(Frames.of_columns(Kind(None, channel, layout), 0, 0.0, offsets, sizes), slot)


class Rig:
    """`sections` are those of a configuration; relative file names start at `folder`."""

    def __init__(self, folder, batch_bytes=BATCH_BYTES, **sections):
        file = Path(folder) / "rig.yaml"
        sockets = {"input": {"endpoints": "ipc://@rig-in"}, "output": {"publish": "ipc://@rig-out"}}
        file.write_text(yaml.safe_dump(sockets | sections, sort_keys=False))
        self.pipeline, self.claim = shared_pipeline(batch_bytes)
        self.preparer = Preparer(
            self.pipeline.device, ProcessingConfig(load_config(file, SETTINGS_BY_TYPE)), batch_bytes
        )

    def process(self, frames, *, lost=(), **options):
        """Uncompressed frames. Those at the positions in `lost` fail on the device, as corrupt ones do."""
        layout = make_layout(frames.shape[1:], frames.dtype, Codec.RAW)
        payloads = [b"" if index in lost else frame.tobytes() for index, frame in enumerate(frames)]
        return self.process_payloads(payloads, layout, **options)

    def process_chunks(self, chunks, shape, dtype, codec=Codec.BSLZ4, element_bytes=0, **options):
        """Chunks with their 12-byte headers, all like the first one's."""
        layout = make_layout(shape, np.dtype(dtype), codec, element_bytes)
        layout, skipped = open_chunk(memoryview(chunks[0]), layout)
        return self.process_payloads([chunk[skipped:] for chunk in chunks], layout, **options)

    def process_payloads(
        self, payloads, layout, *, batch=None, numbers=None, channel="0", mask=None, flagged=True
    ):
        """One series, at most `batch` frames a launch. Returns `{analysis: {array: values}}`.

        Afterwards `summaries` has the same form, `corrupt` lists frame numbers, and `timings` the batches.
        """
        request = Request(
            channel, layout.shape, layout.dtype, flagged, None, None if mask is None else Mask.of(mask)
        )
        setup = self.preparer.setup(request)
        self.pipeline.reserve(setup.prepared)
        numbers = np.array(range(len(payloads)) if numbers is None else numbers, np.int64)
        limit = min(batch or len(payloads), setup.prepared.max_frames, self.pipeline.max_frames(layout))
        self.corrupt, self.timings, gathered, done = [], [], {}, 0
        while done < len(payloads):
            count = setup.prepared.frames_that_fit(numbers[done : done + limit])
            job = self._run(
                setup, layout, channel, payloads[done : done + count], numbers[done : done + count]
            )
            done += count
            self.corrupt += sorted(int(job.frames[position]) for position in job.corrupt)
            for stage, positions, rows in job.results:
                frames = job.frames if positions is None else job.frames[positions]
                arrays = stage.plan.arrays(rows)
                if summary := setup.summaries.get(stage.name):
                    summary.add(frames, arrays)
                columns = gathered.setdefault(stage.name, {"frame": []})
                columns["frame"].append(frames)
                for array in arrays:
                    earlier = columns.get(array.name, []) if array.per_frame or array.ragged else []
                    columns[array.name] = [*earlier, array.values]
        self.summaries = {
            name: {array.name: array.values for array in summary.finish()}
            for name, summary in setup.summaries.items()
        }
        return {
            name: {key: np.concatenate(parts) for key, parts in columns.items()}
            for name, columns in gathered.items()
        }

    def _run(self, setup, layout, channel, payloads, numbers):
        slot = self.claim.take(0)
        job = Job(setup, [lay_out(slot, channel, layout, payloads)], numbers)
        self.pipeline.submit(job)
        while self.pipeline.jobs:
            self.pipeline.device.download_queue.finish()
            self.pipeline.collect(lambda _: None)
        self.timings.append(self.pipeline.timings[-1])
        return job
