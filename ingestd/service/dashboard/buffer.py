"""What the engine thread leaves for the HTTP thread: a few counts, and references to recent results.

Only the engine writes here, and it neither copies an array nor takes a lock. A reader takes a container
with `.copy()`, which the GIL makes one step.
"""

import bisect
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.base import Summary
from ingestd.analyses.preview import PREVIEW
from ingestd.pipeline.outcomes import Origin, Processed
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.results.encoding import Array
from ingestd.series.ledger import COUNTS
from ingestd.series.series import Series

KEPT_BATCHES = 256
KEPT_BYTES = 16 << 20
KEPT_SERIES = 30
MAX_CHANNELS = 64
_KEPT_RANGES = 6
_MAX_TEXT_LENGTH = 120


class Histogram:
    def __init__(self, *bounds: float) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


class Sample(NamedTuple):
    """One batch."""

    serial: int
    origin: Origin
    at: float
    series_uid: str
    series_number: int | None
    channel: str
    config: str
    settings: dict[str, Any]
    shape: tuple[int, int]
    unit: str
    frames: NDArray[np.int64]
    corrupt: dict[int, str]
    results: dict[str, tuple[list[Array], list[Array]]]
    """For each analysis, the columns that name its frames, and its own arrays."""
    size_bytes: int


class Picture(NamedTuple):
    """A binned frame, with the batch whose results belong to it."""

    sample: Sample
    frame: int
    image: NDArray[np.float32]


class DashboardBuffer:
    def __init__(self) -> None:
        self.batch_frames = Histogram(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
        self.latency_s = Histogram(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
        self.series_by_completeness: Counter[bool] = Counter()
        self.missing_frames = 0
        self.batches = 0
        self.samples: deque[Sample] = deque()
        self.last: Sample | None = None
        self.channels: dict[str, None] = {}
        self.pictures: dict[str, Picture] = {}
        self.summaries: dict[str, dict[str, Summary]] = {}
        """The scan maps of the latest series, by channel and analysis."""
        self._open: dict[Series, dict[str, Any]] = {}
        self._closed: deque[dict[str, Any]] = deque(maxlen=KEPT_SERIES)
        self._kept_bytes = 0

    def start(self, series: Series) -> None:
        metadata = series.start.metadata if series.start else {}
        detector = metadata.get("detector_description") or metadata.get("description")
        self._open[series] = {
            "uid": series.uid,
            "number": None if series.key.number is None else str(series.key.number),
            "began": time.time(),
            "detector": detector[:_MAX_TEXT_LENGTH] if isinstance(detector, str) else None,
        }

    def batch(
        self, series: Series, recipe: ProcessingConfig, batch: Processed, summaries: Mapping[str, Summary]
    ) -> None:
        channel = batch.source.channel
        self.batch_frames.observe(len(batch.frames))
        self.latency_s.observe(batch.latency_s)
        if channel not in self.channels:
            self._admit(channel)
        if self.last and self.last.series_uid != series.uid:
            self.summaries = {}

        results, size_bytes, preview = {}, 0, None
        for label, columns, arrays in batch.results:
            if label.name == PREVIEW:
                preview = columns[0].values.item(0), arrays[0].values[0]
            elif label.type_name != "image":
                results[label.name] = columns, arrays
                for array in arrays:
                    size_bytes += array.values.nbytes
                if label.type_name == "regions" and (maps := summaries.get(label.name)):
                    self.summaries.setdefault(channel, {})[label.name] = maps
        sample = Sample(
            self.batches + 1,
            batch.origin,
            time.monotonic(),
            series.uid,
            series.key.number,
            channel,
            recipe.name,
            recipe.settings,
            batch.source.shape,
            batch.unit,
            batch.frames,
            batch.corrupt,
            results,
            size_bytes + 32 * len(batch.frames),
        )
        self._keep(sample)
        if preview:
            self.pictures[channel] = Picture(sample, *preview)
        self.last = sample
        self.batches += 1

    def end(self, series: Series, ledger: dict[str, Any]) -> None:
        self.series_by_completeness[bool(ledger["complete"])] += 1
        self.missing_frames += ledger["missing_count"]
        shown = (*COUNTS, "expected", "missing_count", "complete", "started", "reason")
        ranges = {name: ledger[name][:_KEPT_RANGES] for name in ("missing", "failed")}
        ranges["has_more_ranges"] = max(len(ledger["missing"]), len(ledger["failed"])) > _KEPT_RANGES
        self._closed.append(self._open[series] | {name: ledger[name] for name in shown} | ranges)
        del self._open[series]

    def recent_series(self) -> list[dict[str, Any]]:
        """Ledgers in brief, the newest first. One that is still open has no `reason`."""
        entries = {entry["uid"]: entry | _counts_so_far(one) for one, entry in self._open.copy().items()}
        entries |= {entry["uid"]: entry for entry in self._closed.copy()}
        return sorted(entries.values(), key=lambda entry: -entry["began"])[:KEPT_SERIES]

    def _admit(self, channel: str) -> None:
        if len(self.channels) == MAX_CHANNELS:
            oldest = next(iter(self.channels))
            for by_channel in (self.channels, self.pictures, self.summaries):
                by_channel.pop(oldest, None)
        self.channels[channel] = None

    def _keep(self, sample: Sample) -> None:
        samples = self.samples
        samples.append(sample)
        self._kept_bytes += sample.size_bytes
        while len(samples) > KEPT_BATCHES or (self._kept_bytes > KEPT_BYTES and len(samples) > 1):
            self._kept_bytes -= samples.popleft().size_bytes


def _counts_so_far(series: Series) -> dict[str, Any]:
    ledgers = series.ledgers.copy().values()
    expected = None if series.expected is None else series.expected * max(1, len(ledgers))
    return {name: sum(getattr(ledger, name) for ledger in ledgers) for name in COUNTS} | {
        "expected": expected
    }
