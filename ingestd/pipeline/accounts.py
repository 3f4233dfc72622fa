"""Keeps the ledgers: gives commands for Processors, and turns their outcomes into reports."""

from typing import Any, NamedTuple

from ingestd.pipeline.outcomes import (
    AnalysisFailed,
    Dropped,
    Finished,
    Outcome,
    Processed,
    Retired,
    Summarised,
)
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.reports import BatchReport, EndReport, Report, StartReport, SummaryReport
from ingestd.series.decisions import Decision, Opened
from ingestd.series.series import Counters, Series
from ingestd.series.tracker import Rules, Tracker


class Reconfigured(NamedTuple):
    """The open series, and all later ones, get the settings with this serial number."""

    serial: int


class Shed(NamedTuple):
    """The waiting frames of closed series are to be dropped, so that further series can open."""


Command = Decision | Reconfigured | Shed


class Accounts:
    """One for a daemon, a whole cluster, or a call of `ingestd.process`. Events go into its `tracker`."""

    def __init__(self, rules: Rules, config: ProcessingConfig) -> None:
        self.config = config
        """The settings that a series gets when it opens."""
        self.counters = Counters()
        self.tracker = Tracker(rules, self.counters)
        # For each unfinished series, the settings that it has had by their serial numbers, the latest last.
        self._configs: dict[str, dict[int, ProcessingConfig]] = {}
        self._reloads: dict[str, list[dict[str, Any]]] = {}
        self._commands: list[Command] = []
        self._reports: list[Report] = []

    def advance(self, elapsed_s: float, *, may_place: bool = True, may_shed: bool = False) -> None:
        """Advance the tracker. With `may_shed`, frames are dropped if too many series wait for the device."""
        self._note(self.tracker.advance(elapsed_s, may_place=may_place))
        if may_shed and self.tracker.is_crowded:
            self._commands.append(Shed())

    def give_up_end(self, series: Series) -> None:
        self._note(self.tracker.give_up_end(series))

    def close_all(self) -> None:
        self._note(self.tracker.close_all())

    def reconfigure(self, config: ProcessingConfig) -> None:
        self.config = config
        for series in self.tracker.open:
            self._configs[series.uid][config.serial] = config
            self._reloads.setdefault(series.uid, []).append(config.description)
        self._commands.append(Reconfigured(config.serial))

    def config_of(self, series_uid: str, serial: int) -> ProcessingConfig:
        """A summary that has outlasted a reload may name retired settings, and gets the oldest kept."""
        configs = self._configs[series_uid]
        return configs.get(serial) or configs[min(configs)]

    def record(self, outcome: Outcome) -> None:
        series, configs = self.tracker.series[outcome.series_uid], self._configs[outcome.series_uid]
        match outcome:
            case Processed():
                series.settle(outcome.source.channel, outcome.frames, outcome.corrupt)
                self._reports.append(BatchReport(series, configs[outcome.config], outcome))
            case Dropped():
                series.mark_dropped(outcome.channel, outcome.frames.tolist())
            case AnalysisFailed():
                series.mark_analysis_failed(outcome.name, outcome.cause)
            case Summarised():
                self._reports.append(
                    SummaryReport(series, self.config_of(series.uid, outcome.config), outcome)
                )
            case Retired():
                # Settings hold their calibration, so a long series must not keep all that it has had.
                self._configs[series.uid] = {
                    key: one for key, one in configs.items() if key >= outcome.config
                }
            case Finished():
                reloads = self._reloads.pop(series.uid, [])
                self._reports.append(EndReport(series, configs[max(configs)], series.report(), reloads))
                self.tracker.forget(series)
                del self._configs[series.uid]

    def take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def _note(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            if isinstance(decision, Opened):
                self._configs[decision.series.uid] = {self.config.serial: self.config}
                self._reports.append(StartReport(self.tracker.series[decision.series.uid], self.config))
        self._commands += decisions
