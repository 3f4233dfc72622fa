"""Recent results and ledgers, kept on the engine's thread and shown to the HTTP thread as a snapshot."""

import itertools
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from cachetools import FIFOCache

from ingestd.formats.events import MAX_CHANNELS
from ingestd.pipeline.outcomes import Label, Rows, Source
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.reports import (
    BatchReport,
    EndReport,
    FunctionReport,
    ProgressReport,
    Report,
    StartReport,
    SummaryReport,
)
from ingestd.results.encoding import Array
from ingestd.series.series import Series
from ingestd.service.dashboard.region_maps import EarlierMaps, RegionMaps
from ingestd.service.dashboard.series_watch import SeriesWatch
from ingestd.util.limits import DASHBOARD_SUMMARY_BYTES

KEPT_BATCHES = 256
KEPT_BYTES = 16 << 20
KEPT_SERIES = 30
SNAPSHOT_S = 0.1
FIELDS = "<fields>"
"""The frames' own fields are kept as the results of an analysis of this name, which no other can have."""
_SUMMARISED_TYPES = ("accumulate", "azimuthal", "dpc", "regions", "xpcs")
_ENTRY_BYTES = 64 << 10

_Results = dict[str, tuple[list[Array], list[Array]]]


class Context(NamedTuple):
    """A series with one configuration, without the calibration that the configuration holds."""

    series_uid: str
    series_number: int | None
    analysis_hashes: dict[str, str]
    analyses: dict[str, dict[str, Any]]
    """Their settings."""
    with_maps: list[str]
    has_own_settings: bool


class Sample(NamedTuple):
    """Results of one series and channel that came together."""

    serial: int
    at: float
    context: Context
    channel: str
    shape: tuple[int, int]
    results: _Results
    """For each analysis, the arrays that identify its rows (frame numbers first), and its result arrays."""
    size_bytes: int


class Whereabouts(NamedTuple):
    """Which worker's device has a frame. The serial number changes with the frame."""

    serial: int
    worker: int


class ChannelState(NamedTuple):
    context: Context
    shape: tuple[int, int]
    at: float
    last_frame: Whereabouts
    last_hit: Whereabouts | None
    flags: dict[tuple[str, str], tuple[int, int]]
    """By analysis and boolean array: in how many of this series' frames it was true, and of how many."""


class KeptSummary(NamedTuple):
    context: Context
    at: float
    label: Label
    arrays: dict[str, Array]
    """Empty if they were too large to keep."""
    frames: int
    is_final: bool
    size_bytes: int
    carried: RegionMaps | None
    """For `regions`, if an earlier summary of the series had maps of some of them."""


class Snapshot(NamedTuple):
    """What the HTTP thread reads. It is never modified, so no lock is needed."""

    at: float
    samples: tuple[Sample, ...]
    channels: dict[str, ChannelState]
    summaries: dict[tuple[str, str], KeptSummary]
    """The latest, by channel and analysis."""
    series: list[dict[str, Any]]
    """Ledgers in brief, the newest first. One that is still open has no `reason`."""
    missing_frames: int


class _OpenSeries:
    def __init__(self, start: StartReport) -> None:
        self.watch = SeriesWatch(start.series)
        self.flags: dict[str, dict[tuple[str, str], tuple[int, int]]] = {}
        self.earlier_maps: dict[tuple[Source, str], EarlierMaps] = {}
        self._series = start.series
        self._has_own_settings = bool(start.preparation and start.preparation.config)
        self._context: tuple[int, Context] | None = None

    def context(self, config: ProcessingConfig) -> Context:
        if not self._context or self._context[0] != config.serial:
            series, analyses = self._series, config.settings["analyses"]
            with_maps = [name for name in analyses if config.scan_for(name, series.prepared_scan)]
            self._context = (
                config.serial,
                Context(
                    series.uid,
                    series.key.number,
                    config.analysis_hashes,
                    analyses,
                    with_maps,
                    self._has_own_settings,
                ),
            )
        return self._context[1]


class DashboardBuffer:
    def __init__(self) -> None:
        self.snapshot = Snapshot(time.monotonic(), (), {}, {}, [], 0)
        self._serials = itertools.count(1)
        self._samples: deque[Sample] = deque()
        self._kept_bytes = self._missing_frames = 0
        self._channels: FIFOCache[str, ChannelState] = FIFOCache(MAX_CHANNELS)
        self._summaries: FIFOCache[tuple[str, str], KeptSummary] = FIFOCache(
            DASHBOARD_SUMMARY_BYTES, lambda summary: summary.size_bytes
        )
        self._open: dict[Series, _OpenSeries] = {}
        self._closed: deque[dict[str, Any]] = deque(maxlen=KEPT_SERIES)

    def observe(self, reports: list[Report]) -> None:
        """Take in reports, and renew the snapshot every SNAPSHOT_S.

        It must also be called while there are no reports, or the last ones would never reach a snapshot.
        """
        now = time.monotonic()
        for report in reports:
            if isinstance(report, BatchReport):
                self._add_batch(report, now)
            elif isinstance(report, StartReport):
                self._open[report.series] = _OpenSeries(report)
            elif isinstance(report, EndReport):
                self._missing_frames += report.ledger["missing_count"]
                self._closed.append(self._open.pop(report.series).watch.closed(report.ledger, now))
            elif isinstance(report, FunctionReport):
                self._add_function_rows(report, now)
            elif isinstance(report, SummaryReport | ProgressReport):
                self._add_summary(report, now)
        if now - self.snapshot.at >= SNAPSHOT_S:
            newest = list(self._open.values())[-KEPT_SERIES:]
            series = [*self._closed, *(one.watch.so_far(now) for one in newest)]
            self.snapshot = Snapshot(
                now,
                tuple(self._samples),
                {name: state._replace(flags=dict(state.flags)) for name, state in self._channels.items()},
                dict(self._summaries),
                sorted(series, key=lambda entry: -entry["began"])[:KEPT_SERIES],
                self._missing_frames,
            )

    def _add_batch(self, report: BatchReport, now: float) -> None:
        series, config, batch = report
        own, channel, shape = self._open[series], batch.source.channel, batch.source.shape
        context, flags = own.context(config), own.flags.setdefault(channel, {})
        here = Whereabouts(next(self._serials), batch.origin.worker)
        last_hit = state.last_hit if (state := self._channels.get(channel)) else None
        results: _Results = {}
        for rows in batch.results:
            label, columns, arrays = rows
            # An analysis that selects frames has the fields of those alone.
            if len(columns) > 2 and len(columns[0].values) == batch.sound_count:
                results[FIELDS] = columns[:1], columns[2:]
            if label.type_name != "image":
                results[label.name] = columns, arrays
                if "hit" in _count_flags(rows, flags) and label.type_name == "peaks":
                    last_hit = here
        self._channels[channel] = ChannelState(context, shape, now, here, last_hit, flags)
        self._add_sample(Sample(here.serial, now, context, channel, shape, results, _size_of(results)))

    def _add_function_rows(self, report: FunctionReport, now: float) -> None:
        series, config, channel, rows = report
        if (own := self._open.get(series)) and (state := self._channels.get(channel)):
            _count_flags(rows, own.flags.setdefault(channel, {}))
            results = {rows.label.name: (rows.columns, rows.arrays)}
            serial, context = next(self._serials), own.context(config)
            self._add_sample(Sample(serial, now, context, channel, state.shape, results, _size_of(results)))

    def _add_sample(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._kept_bytes += sample.size_bytes
        while len(self._samples) > KEPT_BATCHES or (self._kept_bytes > KEPT_BYTES and len(self._samples) > 1):
            self._kept_bytes -= self._samples.popleft().size_bytes

    def _add_summary(self, report: SummaryReport | ProgressReport, now: float) -> None:
        series, config, summary = report
        label = summary.label
        if label.type_name not in _SUMMARISED_TYPES or not (own := self._open.get(series)):
            return
        arrays = {
            one.name: one for one in summary.arrays if label.type_name != "accumulate" or one.name == "mean"
        }
        size_bytes = _ENTRY_BYTES + sum(one.values.nbytes for one in arrays.values())
        if size_bytes > DASHBOARD_SUMMARY_BYTES:
            arrays, size_bytes = {}, _ENTRY_BYTES
        carried, kind = None, (summary.source, label.name)
        is_cut_short = isinstance(report, SummaryReport) and summary.partial
        if label.type_name == "regions" and arrays and (is_cut_short or kind in own.earlier_maps):
            scan = config.scan_for(label.name, series.prepared_scan)
            carried = RegionMaps.of(config, label.name, scan, own.earlier_maps.get(kind, {}))
            if is_cut_short:
                own.earlier_maps[kind] = carried.for_later(arrays)
        self._summaries[summary.source.channel, label.name] = KeptSummary(
            own.context(config),
            now,
            label,
            arrays,
            summary.frames,
            isinstance(report, SummaryReport),
            size_bytes,
            carried if carried and carried.earlier else None,
        )


def _count_flags(rows: Rows, flags: dict[tuple[str, str], tuple[int, int]]) -> list[str]:
    """Add each boolean array to its count. Returns the names of those that are true for any frame."""
    raised = []
    for array in rows.arrays:
        if (values := array.values).dtype.kind == "b" and values.ndim == 1 and array.per_frame:
            count, (earlier, frames) = (
                int(np.count_nonzero(values)),
                flags.get((rows.label.name, array.name), (0, 0)),
            )
            flags[rows.label.name, array.name] = earlier + count, frames + len(values)
            raised += [array.name] if count else []
    return raised


def _size_of(results: _Results) -> int:
    return sum(array.values.nbytes for both in results.values() for arrays in both for array in arrays)
