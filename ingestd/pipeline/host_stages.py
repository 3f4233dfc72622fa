"""Runs the analyses' host stages for one series. See analyses/host_stage.py."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from ingestd.analyses.host_stage import HasHostStage, HostStage, StageContext, StageSummary
from ingestd.pipeline.failures import failure_cause
from ingestd.pipeline.outcomes import Label, Rows, Source, Summarised
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.reports import BatchReport, SummaryReport
from ingestd.pipeline.series_work import is_unchanged
from ingestd.series.series import Series


@dataclass
class _Running:
    label: Label
    config: ProcessingConfig
    """That of its last rows."""
    stage: HostStage | None = None
    frames: int = 0
    has_failed: bool = False


class HostStages:
    def __init__(self, series: Series) -> None:
        self._series = series
        self._running: dict[tuple[Source, str, int], _Running] = {}
        """By kind of frame, analysis, and the configuration since which that analysis is unchanged."""

    def process(self, report: BatchReport) -> BatchReport:
        """The report with the stages' arrays. Rows that a stage has failed on are left out."""
        results = [done for rows in report.batch.results if (done := self._process(report, rows))]
        return report._replace(batch=report.batch._replace(results=results))

    def finish(self, going_on: ProcessingConfig | None = None) -> list[SummaryReport]:
        """End the stages that the settings `going_on` have changed. With None, the series is over."""
        reports, series = [], self._series
        for key in list(self._running):
            source, name, _ = key
            if going_on and is_unchanged(key, going_on.unchanged_since):
                continue
            running = self._running.pop(key)
            if summary := self._summary(running):
                for text in summary.warnings:
                    self._warn(name, text)
                partial = going_on is not None or running.frames != series.ledgers[source.channel].processed
                outcome = self._outcome(source, running, summary, partial=partial)
                reports.append(SummaryReport(series, running.config, outcome))
        return reports

    def snapshots(self, names: Collection[str]) -> list[Summarised]:
        """What the stages of these analyses have gathered so far."""
        return [
            self._outcome(source, running, summary, partial=True)
            for (source, name, _), running in self._running.items()
            if name in names and (summary := self._summary(running))
        ]

    def _summary(self, running: _Running) -> StageSummary | None:
        try:
            return running.stage.summary() if running.stage else None
        except Exception as error:
            self._series.mark_analysis_failed(running.label.name, failure_cause(error))
            running.stage, running.has_failed = None, True
            return None

    def _outcome(
        self, source: Source, running: _Running, summary: StageSummary, *, partial: bool
    ) -> Summarised:
        label = running.label._replace(header=running.label.header | summary.header)
        serial = running.config.serial
        return Summarised(self._series.uid, serial, label, source, summary.arrays, running.frames, partial)

    def _process(self, report: BatchReport, rows: Rows) -> Rows | None:
        series, config, batch = report
        if not isinstance(analysis := config.analyses.get(name := rows.label.name), HasHostStage):
            return rows
        running = self._running.get(key := (batch.source, name, config.unchanged_since[name]))
        try:
            if running is None:
                running = self._running[key] = _Running(rows.label, config)
                running.stage = analysis._begin_host_stage(self._context(name, batch.source, config))
            if running.stage is None:
                return None if running.has_failed else rows
            arrays = running.stage.process({one.name: one.values for one in rows.columns}, rows.arrays)
        except Exception as error:
            series.mark_analysis_failed(name, failure_cause(error))
            self._running[key] = _Running(rows.label, config, has_failed=True)
            return None
        running.config = config
        running.frames += batch.sound_count
        return rows._replace(arrays=arrays) if arrays else None

    def _context(self, name: str, source: Source, config: ProcessingConfig) -> StageContext:
        series = self._series
        warn, scan = functools.partial(self._warn, name), config.scan_for(name, series.prepared_scan)
        return StageContext(source.channel, source.shape, series.expected, series.metadata, warn, scan)

    def _warn(self, name: str, text: str) -> None:
        self._series.warn("analysis", f"analyses.{name} {text}")
