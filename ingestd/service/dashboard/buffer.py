"""Recent results and ledgers, kept on the engine's thread and shown to the HTTP thread as a snapshot."""

import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from cachetools import FIFOCache
from numpy.typing import NDArray

from ingestd.analyses.preview import PREVIEW
from ingestd.pipeline.outcomes import Origin
from ingestd.pipeline.reports import BatchReport, EndReport, Report, StartReport
from ingestd.results.encoding import Array
from ingestd.series.ledger import COUNTS
from ingestd.series.series import Series
from ingestd.service.dashboard.maps import MapImages, ThinnedMaps
from ingestd.service.open_series import warnings_in_brief

KEPT_BATCHES = 256
KEPT_BYTES = 16 << 20
KEPT_SERIES = 30
MAX_CHANNELS = 64
SNAPSHOT_S = 0.1
_KEPT_RANGES = 6
_MAX_TEXT_LENGTH = 120


class Sample(NamedTuple):
    """One series' frames in one batch."""

    serial: int
    origin: Origin
    at: float
    series_uid: str
    series_number: int | None
    channel: str
    analysis_hashes: dict[str, str]
    settings: dict[str, Any]
    shape: tuple[int, int]
    unit: str
    frames: NDArray[np.int64]
    corrupt: dict[int, str]
    results: dict[str, tuple[list[Array], list[Array]]]
    """For each analysis, the arrays that identify its rows (frame numbers first), and its result arrays."""
    size_bytes: int


class Picture(NamedTuple):
    """A binned frame, with the batch whose results belong to it."""

    sample: Sample
    frame: int
    image: NDArray[np.float32]


class Snapshot(NamedTuple):
    """What the HTTP thread reads. It is never modified, so no lock is needed."""

    samples: tuple[Sample, ...]
    pictures: dict[str, Picture | None]
    """The latest preview of each channel that has had frames, or None if no preview has been made."""
    maps: dict[tuple[str, str], MapImages]
    """The scan maps of the latest series, by channel and analysis."""
    series: list[dict[str, Any]]
    """Ledgers in brief, the newest first. One that is still open has no `reason`."""
    missing_frames: int


class DashboardBuffer:
    def __init__(self) -> None:
        self.snapshot = Snapshot((), {}, {}, [], 0)
        self._snapshot_at = 0.0
        self._samples: deque[Sample] = deque()
        self._kept_bytes = self._missing_frames = 0
        self._pictures: FIFOCache[str, Picture | None] = FIFOCache(MAX_CHANNELS)
        self._maps: FIFOCache[tuple[str, str], ThinnedMaps] = FIFOCache(MAX_CHANNELS)
        self._open: dict[Series, dict[str, Any]] = {}
        self._closed: deque[dict[str, Any]] = deque(maxlen=KEPT_SERIES)

    def observe(self, reports: list[Report]) -> None:
        """Take in reports, and renew the snapshot every SNAPSHOT_S.

        It must also be called while there are no reports, or the last ones would never reach a snapshot.
        """
        for report in reports:
            if isinstance(report, StartReport):
                self._open[report.series] = _identity(report.series)
            elif isinstance(report, BatchReport):
                self._add_batch(report)
            elif isinstance(report, EndReport):
                self._missing_frames += report.ledger["missing_count"]
                identity = self._open.pop(report.series)
                self._closed.append(identity | _in_brief(report.ledger) | _warnings(report.series))
        if (now := time.monotonic()) - self._snapshot_at >= SNAPSHOT_S:
            self._snapshot_at = now
            newest = list(self._open.items())[-KEPT_SERIES:]
            series = [
                *self._closed,
                *(identity | _counts_so_far(one) | _warnings(one) for one, identity in newest),
            ]
            self.snapshot = Snapshot(
                tuple(self._samples),
                dict(self._pictures),
                {key: maps.images() for key, maps in self._maps.items()},
                sorted(series, key=lambda entry: -entry["began"])[:KEPT_SERIES],
                self._missing_frames,
            )

    def _add_batch(self, report: BatchReport) -> None:
        series, config, batch = report
        channel, last = batch.source.channel, self._samples[-1] if self._samples else None
        if last and last.series_uid != series.uid:
            self._maps.clear()
        results, size_bytes, preview = {}, 32 * len(batch.frames), None
        for label, columns, arrays in batch.results:
            if label.name == PREVIEW:
                preview = columns[0].values.item(0), arrays[0].values[0]
            elif label.type_name != "image":
                results[label.name] = columns, arrays
                size_bytes += sum(array.values.nbytes for array in arrays)
                scan = config.scan_for(label.name, series.prepared_scan)
                if label.type_name == "regions" and scan and scan.is_raster:
                    maps = self._maps.setdefault((channel, label.name), ThinnedMaps())
                    maps.add(config, label.name, scan, columns[0].values, arrays)
                else:
                    self._maps.pop((channel, label.name), None)
        sample = Sample(
            last.serial + 1 if last else 1,
            batch.origin,
            time.monotonic(),
            series.uid,
            series.key.number,
            channel,
            config.analysis_hashes,
            config.settings,
            batch.source.shape,
            batch.unit,
            batch.frames,
            batch.corrupt,
            results,
            size_bytes,
        )
        if preview or channel not in self._pictures:
            self._pictures[channel] = Picture(sample, *preview) if preview else None
        self._samples.append(sample)
        self._kept_bytes += size_bytes
        while len(self._samples) > KEPT_BATCHES or (self._kept_bytes > KEPT_BYTES and len(self._samples) > 1):
            self._kept_bytes -= self._samples.popleft().size_bytes


def _identity(series: Series) -> dict[str, Any]:
    detector = series.metadata.get("detector_description") or series.metadata.get("description")
    return {
        "uid": series.uid,
        "number": None if series.key.number is None else str(series.key.number),
        "began": time.time(),
        "detector": detector[:_MAX_TEXT_LENGTH] if isinstance(detector, str) else None,
    }


def _in_brief(ledger: dict[str, Any]) -> dict[str, Any]:
    shown = (*COUNTS, "expected", "missing_count", "complete", "started", "reason", "failed_analyses")
    brief = {name: ledger[name] for name in shown}
    brief["damaged_count"] = ledger["damaged_count"]
    ranges = {name: ledger[name] for name in ("missing", "failed", "damaged")}
    brief |= {name: listed[:_KEPT_RANGES] for name, listed in ranges.items()}
    return brief | {"has_more_ranges": max(map(len, ranges.values())) > _KEPT_RANGES}


def _warnings(series: Series) -> dict[str, Any]:
    return {"warnings": warnings_in_brief(series.warnings), "warning_count": len(series.warnings)}


def _counts_so_far(series: Series) -> dict[str, Any]:
    ledgers = series.ledgers.values()
    counts = {name: sum(getattr(ledger, name) for ledger in ledgers) for name in COUNTS}
    progress, channels = series.progress(), max(1, len(series.channels))
    counts |= {name: progress[name] for name in ("missing_count", "damaged_count")}
    return counts | {"expected": None if series.expected is None else series.expected * channels}
