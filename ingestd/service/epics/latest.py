"""The latest results, noted on the thread that publishes and read by the EPICS thread as a snapshot."""

import time
from typing import NamedTuple

from ingestd.pipeline.outcomes import Rows
from ingestd.pipeline.reports import BatchReport, EndReport, FunctionReport, Report, StartReport
from ingestd.service.epics.reading import as_int64

# A sender chooses the names of its channels, so their number needs a bound.
_MAX_TABLES = 1024


class SeriesFacts(NamedTuple):
    uid: str
    number: int
    sample: str | None
    due_channels: tuple[str, ...]
    prepared_analyses: tuple[str, ...]
    """Those that it was prepared with, which need not be in the configuration."""


class Table(NamedTuple):
    """The last rows of one analysis on one channel."""

    rows: Rows
    series_uid: str
    series_number: int | None
    time: float


class LastBatch(NamedTuple):
    """A channel's last batch with a sound frame."""

    worker: int
    series_uid: str
    time: float


class Snapshot(NamedTuple):
    series: SeriesFacts | None
    """The one that opened last."""
    tables: dict[tuple[str, str], Table]
    """By analysis and channel."""
    last_batches: dict[str, LastBatch]
    """By channel."""
    open_uids: frozenset[str]
    missing_frames: int
    """Of the series that have closed."""


class LatestResults:
    """`observe` only keeps references, so its cost does not depend on the size of a batch."""

    def __init__(self) -> None:
        self.snapshot = Snapshot(None, {}, {}, frozenset(), 0)
        """It is replaced and never changed, so no lock is needed."""
        self._tables: dict[tuple[str, str], Table] = {}
        self._series: SeriesFacts | None = None
        self._last_batches: dict[str, LastBatch] = {}
        self._open_uids: frozenset[str] = frozenset()
        self._missing_frames = 0

    def observe(self, reports: list[Report]) -> None:
        if not reports:
            return
        now = time.time()
        for report in reports:
            if isinstance(report, BatchReport):
                self._note_batch(report, now)
            elif isinstance(report, FunctionReport):
                self._note_rows(report, report.channel, report.rows, now)
            elif isinstance(report, StartReport):
                self._note_start(report)
            elif isinstance(report, EndReport):
                self._open_uids -= {report.series.uid}
                self._missing_frames += report.ledger["missing_count"]
        self.snapshot = Snapshot(
            self._series, dict(self._tables), dict(self._last_batches), self._open_uids, self._missing_frames
        )

    def _note_start(self, report: StartReport) -> None:
        series, preparation, analyses = report.series, report.preparation, report.config.analyses
        self._open_uids |= {series.uid}
        self._series = SeriesFacts(
            series.uid,
            as_int64(series.key.number),
            preparation.sample if preparation else None,
            tuple(series.due_channels),
            tuple(analyses) if preparation and preparation.config else (),
        )
        kept = [(key, table) for key, table in self._tables.items() if key[0] in analyses]
        if len(kept) > _MAX_TABLES:
            kept = sorted(kept, key=lambda entry: entry[1].time)[-_MAX_TABLES:]
        self._tables = dict(kept)
        if len(self._last_batches) > _MAX_TABLES:
            self._last_batches.clear()

    def _note_batch(self, report: BatchReport, now: float) -> None:
        series, _, batch = report
        for rows in batch.results:
            self._note_rows(report, batch.source.channel, rows, now)
        if batch.sound_count:
            self._last_batches[batch.source.channel] = LastBatch(batch.origin.worker, series.uid, now)

    def _note_rows(self, report: Report, channel: str, rows: Rows, now: float) -> None:
        if len(rows.columns[0].values):
            series = report.series
            self._tables[rows.label.name, channel] = Table(rows, series.uid, series.key.number, now)
