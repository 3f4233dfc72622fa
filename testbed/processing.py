"""The layer just beneath `ingestd.process`, for frames that no array or file can stand for.

INGESTD_TEST_FORM=parallel or serial runs the kernels in their GPU or CPU form, whatever the device.
"""

import contextlib
import functools
import os

import numpy as np

from ingestd.device.choice import choose_device
from ingestd.device.context import Device
from ingestd.device.feed import frame_stride
from ingestd.files.frames.source import FrameSource, Payloads
from ingestd.files.processing.series import collect_series
from ingestd.files.processing.settings import Settings
from ingestd.files.processing.workspace import Workspace
from ingestd.formats.chunks import open_chunk
from ingestd.formats.events import Codec, make_layout
from ingestd.pipeline.chains import ChainCache
from testbed.daemon import DEVICE

FORM = os.environ.get("INGESTD_TEST_FORM")
TIMEOUT_S = 600
_GAP_BYTES = 3


@functools.cache
def workspace(form=FORM):
    parallel = {"parallel": True, "serial": False, None: None}[form]
    return Workspace(Device(choose_device(DEVICE), TIMEOUT_S, parallel_form=parallel))


class GivenPayloads(FrameSource):
    """Payloads at odd offsets, as headers between them would leave them. Damaged ones reach the device."""

    def __init__(self, payloads, layout, numbers=None, mask=None, flagged=True):
        super().__init__("the payloads", len(payloads), layout.shape, layout.dtype)
        self.mask, self.has_detector_group = mask, flagged
        self._payloads, self._payload_layout = payloads, layout
        self._numbers = np.array(range(len(payloads)) if numbers is None else numbers, np.int64)

    def read(self, buffer, first, stop=None):
        sizes = np.array([len(payload) for payload in self._payloads[first:stop]])
        ends = np.cumsum(sizes + _GAP_BYTES)
        count = ends.searchsorted(len(buffer), "right")
        assert count, "a payload is larger than a slot"
        sizes, offsets = sizes[:count], (ends - sizes)[:count]
        for offset, payload in zip(offsets, self._payloads[first:], strict=False):
            buffer[offset : offset + len(payload)] = np.frombuffer(payload, np.uint8)
        return [Payloads(self._payload_layout, self._numbers[first : first + count], offsets, sizes)]

    def open_payloads(self, frames, buffer):
        return [frames]

    def _pixels(self, first, stop):
        raise NotImplementedError


class Analyser:
    """`sections` are those of a configuration, whose relative file names start at `folder`."""

    def __init__(self, folder, form=FORM, **sections):
        self.workspace = workspace(form)
        # So that what a test sees of preparing does not depend on the test before it.
        self.workspace.steps.clear()
        with contextlib.chdir(folder):
            self.settings = Settings(sections | {"device_timeout": TIMEOUT_S}, channel="0")

    def process(self, frames, *, lost=(), **options):
        """Uncompressed frames. Those at the positions in `lost` fail on the device, as corrupt ones do."""
        layout = make_layout(frames.shape[1:], frames.dtype, Codec.RAW)
        payloads = [b"" if index in lost else frame.tobytes() for index, frame in enumerate(frames)]
        return self._process(payloads, layout, **options)

    def process_chunks(self, chunks, shape, dtype, codec=Codec.BSLZ4, element_bytes=0, **options):
        """Chunks with their 12-byte headers, all like the first one's."""
        layout = make_layout(shape, np.dtype(dtype), codec, element_bytes)
        return self._process(chunks, open_chunk(memoryview(chunks[0]), layout), **options)

    def chains(self, batch_bytes=4 << 20):
        """What a daemon prepares its analyses with."""
        device = self.workspace.device
        return ChainCache(device, self.settings.processing, batch_bytes, steps={}, reserve=lambda *_: None)

    def _process(self, payloads, layout, *, batch=None, channel="0", **options):
        """One series, as a SeriesData. No launch takes more than `batch` frames."""
        config = self.settings.config
        # A copy is not validated, so a batch of tiny frames can be below the least `ring.batch_size`.
        ring = config.ring.model_copy(
            update={"batch_size": batch and batch * frame_stride(layout.frame_bytes)}
        )
        self.settings.config, self.settings.channel = config.model_copy(update={"ring": ring}), channel
        data = collect_series(GivenPayloads(payloads, layout, **options), self.settings, self.workspace)
        assert data.ledger["failed_analyses"] == [], data.warnings
        assert data.ledger["processed"] + data.ledger["corrupt"] == len(payloads)
        return data
