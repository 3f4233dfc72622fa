"""Keeps the ledgers: gives commands for Processors, and turns their outcomes into reports."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ingestd.pipeline.checks import check_frames, check_whole_series
from ingestd.pipeline.outcomes import (
    AnalysisFailed,
    Dropped,
    Finished,
    Outcome,
    Processed,
    Retired,
    Source,
    Summarised,
    Warned,
)
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.reports import BatchReport, EndReport, Report, StartReport, SummaryReport
from ingestd.series.decisions import Decision, Opened
from ingestd.series.notices import require_mask
from ingestd.series.series import Counters, Series
from ingestd.series.tracker import Rules, Tracker


class Reconfigured(NamedTuple):
    """The open series, and all later ones, get the settings with this serial number."""

    serial: int


class Shed(NamedTuple):
    """The waiting frames of closed series are to be dropped, so that further series can open."""


Command = Decision | Reconfigured | Shed


@dataclass
class _Settings:
    """What one unfinished series has been processed with."""

    configs: dict[int, ProcessingConfig]
    """By their serial numbers, without those that are retired."""
    reloads: list[dict[str, Any]] = field(default_factory=list)
    checked: set[tuple[int, Source]] = field(default_factory=set)


class Accounts:
    """One for a daemon, a whole cluster, or a call of `ingestd.process`. Events go into its `tracker`."""

    def __init__(self, rules: Rules, config: ProcessingConfig) -> None:
        self.config = config
        """The settings that a series gets when it opens."""
        self.counters = Counters()
        self.tracker = Tracker(rules, self.counters)
        self._settings: dict[str, _Settings] = {}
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
            settings = self._settings[series.uid]
            settings.configs[config.serial] = config
            settings.reloads.append(config.description)
            if config.corrections.stream_mask:
                require_mask(series)
        self._commands.append(Reconfigured(config.serial))

    def config_of(self, series_uid: str, serial: int) -> ProcessingConfig:
        """A summary that has outlasted a reload may name retired settings, and gets the oldest kept."""
        configs = self._settings[series_uid].configs
        return configs.get(serial) or configs[min(configs)]

    def record(self, outcome: Outcome) -> None:
        series, settings = self.tracker.series[outcome.series_uid], self._settings[outcome.series_uid]
        configs = settings.configs
        match outcome:
            case Processed():
                series.settle(outcome.source.channel, outcome.frames, outcome.corrupt)
                self._reports.append(BatchReport(series, configs[outcome.config], outcome))
                if (kind := (outcome.config, outcome.source)) not in settings.checked:
                    settings.checked.add(kind)
                    for text in check_frames(series, configs[outcome.config], outcome.source):
                        series.warn("settings", text)
            case Warned():
                series.warn("frames", outcome.text)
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
                settings.configs = {key: one for key, one in configs.items() if key >= outcome.config}
            case Finished():
                config = configs[max(configs)]
                for text in check_whole_series(series, config):
                    series.warn("settings", text)
                self._reports.append(EndReport(series, config, series.report(), settings.reloads))
                self.tracker.forget(series)
                del self._settings[series.uid]

    def take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def take_reports(self) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports

    def _note(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            if isinstance(decision, Opened):
                series = self.tracker.series[decision.series.uid]
                self._settings[series.uid] = _Settings({self.config.serial: self.config})
                self._reports.append(StartReport(series, self.config))
                if self.config.corrections.stream_mask:
                    require_mask(series)
        self._commands += decisions
