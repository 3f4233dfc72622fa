"""Runs the analyses' host stages for one series. See analyses/host_stage.py."""

import functools
from dataclasses import dataclass

from ingestd.analyses.host_stage import HasHostStage, HostStage, StageContext
from ingestd.pipeline.failures import failure_cause
from ingestd.pipeline.outcomes import Label, Rows, Source, Summarised
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.reports import BatchReport, SummaryReport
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
            source, name, since = key
            if going_on and going_on.unchanged_since.get(name, since + 1) <= since:
                continue
            running = self._running.pop(key)
            try:
                summary = running.stage and running.stage.summary()
            except Exception as error:
                series.mark_analysis_failed(name, failure_cause(error))
                continue
            if summary:
                for text in summary.warnings:
                    self._warn(name, text)
                label = running.label._replace(header=running.label.header | summary.header)
                partial = going_on is not None or running.frames != series.ledgers[source.channel].processed
                outcome = Summarised(
                    series.uid, running.config.serial, label, source, summary.arrays, running.frames, partial
                )
                reports.append(SummaryReport(series, running.config, outcome))
        return reports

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
