"""Keeps the ledgers: gives commands for Processors, and turns their outcomes into reports."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ingestd.pipeline.checks import check_frames, check_whole_series
from ingestd.pipeline.function_calls import Ending
from ingestd.pipeline.held_reports import HeldReports, Retiring
from ingestd.pipeline.outcomes import (
    AnalysisFailed,
    Dropped,
    Finished,
    Outcome,
    Processed,
    Retired,
    Snapshots,
    Source,
    Summarised,
    Warned,
)
from ingestd.pipeline.preparation import Preparation, Preparations
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.progress import ProgressTimer, TakeSnapshots
from ingestd.pipeline.reports import (
    BatchReport,
    ProgressReport,
    Report,
    StartReport,
    SummaryReport,
    UndecodableReport,
)
from ingestd.pipeline.series_work import is_unchanged
from ingestd.series.assembled import new_tracker
from ingestd.series.decisions import Decision, Opened, Rejected
from ingestd.series.notices import require_mask
from ingestd.series.series import Counters, Series
from ingestd.series.tracker import Rules


class Reconfigured(NamedTuple):
    """The open series, and all later ones, get the settings with this serial number."""

    serial: int


class Shed(NamedTuple):
    """The waiting frames of closed series are to be dropped, so that further series can open."""


class Discarded(NamedTuple):
    """No further series will open with the settings of this serial number."""

    serial: int


class Named(NamedTuple):
    """Where a series' files go, or why they go nowhere."""

    series_uid: str
    stem: Path | None
    channels: tuple[str, ...]
    """Those that were due when it opened."""
    failure: str | None = None


Command = Decision | Reconfigured | Shed | Discarded | Named | TakeSnapshots


@dataclass
class _Settings:
    """What one unfinished series has been processed with."""

    configs: dict[int, ProcessingConfig]
    """By their serial numbers, without those that are retired."""
    preparation: Preparation | None = None
    is_own: bool = False
    """They are the preparation's, so a reload does not change them."""
    reloads: list[dict[str, Any]] = field(default_factory=list)
    checked: set[tuple[int, Source]] = field(default_factory=set)


class Accounts:
    """One for a daemon, a whole cluster, or a call of `ingestd.process`. Events go into its `tracker`."""

    def __init__(self, rules: Rules, config: ProcessingConfig) -> None:
        self.config = config
        """The settings that a series gets when it opens."""
        self.counters = Counters()
        self.tracker = new_tracker(rules, self.counters, config.detector)
        self.preparations = Preparations()
        self.progress = ProgressTimer()
        self._held: set[ProcessingConfig] = set()
        self._last_prepared: Series | None = None
        self._settings: dict[str, _Settings] = {}
        self._commands: list[Command] = []
        self._reports: list[Report] = []
        """Those that never wait. The keeper of the files needs a series' start before it can take a frame."""
        self._held_reports = HeldReports(config, rules.every)
        self.streams = self._held_reports.joins
        self.functions = self._held_reports.functions
        self._keep_functions_running()

    @property
    def has_waiting_reports(self) -> bool:
        """Whether `take_reports` may give more as time passes. The tracker no longer counts their series."""
        return bool(self._held_reports)

    def advance(self, elapsed_s: float, *, may_place: bool = True, may_shed: bool = False) -> None:
        """Advance the tracker. With `may_shed`, frames are dropped if too many series wait for the device."""
        self._note(self.tracker.advance(elapsed_s, may_place=may_place))
        for stream in self.streams:
            stream.advance(elapsed_s)
        if may_shed and self.tracker.is_crowded:
            self._commands.append(Shed())
        if self.progress.is_due():
            for series in self.tracker.open:
                self._ask_for_progress(series)

    def give_up_end(self, series: Series) -> None:
        self._note(self.tracker.give_up_end(series))

    def close_all(self) -> None:
        self._note(self.tracker.close_all())
        self._held_reports.stop_waiting()

    def reconfigure(self, config: ProcessingConfig) -> None:
        earlier, self.config = self.config, config
        self._keep_functions_running()
        for series in self.tracker.open:
            if (settings := self._settings[series.uid]).is_own:
                continue
            settings.configs[config.serial] = config
            settings.reloads.append(config.description)
            if config.corrections.stream_mask:
                require_mask(series)
        self._commands.append(Reconfigured(config.serial))
        if earlier not in self._held:
            self._commands.append(Discarded(earlier.serial))

    def withdraw(self, preparation: Preparation) -> str | None:
        """Give it to no further series, and close the first that took it.

        Returns `prepared` if none had taken it, `running` if that one was open, and else None.
        """
        if self.preparations.withdraw(preparation):
            return "prepared"
        running = [one for one in self.tracker.open if one.uid == preparation.series_uid]
        for series in running:
            self._note(self.tracker.abort(series))
        return "running" if running else None

    def hold(self, config: ProcessingConfig) -> None:
        """Keep settings for prepared series, whether or not they are in force, until `release`."""
        self._held.add(config)
        self._keep_functions_running()

    def release(self, config: ProcessingConfig) -> None:
        self._held.remove(config)
        self._keep_functions_running()
        if config is not self.config:
            self._commands.append(Discarded(config.serial))

    def take_notice(self, notice: Named | Warned) -> None:
        """From the keeper of the files, which outlasts a series' ledger."""
        if isinstance(notice, Named):
            self._commands.append(notice)
        elif series := self.tracker.series.get(uid := notice.series_uid) or self._held_reports.ending_series(
            uid
        ):
            series.warn("files", notice.text)

    def config_of(self, series_uid: str, serial: int) -> ProcessingConfig:
        """A summary that has outlasted a reload may name retired settings, and gets the oldest kept."""
        configs = self._settings[series_uid].configs
        return configs.get(serial) or configs[min(configs)]

    def latest_config_of(self, series_uid: str) -> ProcessingConfig:
        configs = self._settings[series_uid].configs
        return configs[max(configs)]

    def record(self, outcome: Outcome) -> None:
        series, settings = self.tracker.series[outcome.series_uid], self._settings[outcome.series_uid]
        configs = settings.configs
        match outcome:
            case Processed():
                series.settle(outcome.source.channel, outcome.frames, outcome.corrupt)
                self._held_reports.put(BatchReport(series, configs[outcome.config], outcome))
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
                self._held_reports.put(
                    SummaryReport(series, self.config_of(series.uid, outcome.config), outcome)
                )
            case Snapshots():
                self.progress.awaited.discard(series.uid)
                self.progress.charge(outcome.cpu_s)
                self._report_progress(series, outcome.summaries)
            case Retired():
                self._held_reports.put(Retiring(series, self.config_of(series.uid, outcome.config)))
                # Settings hold their calibration, so a long series must not keep all that it has had.
                settings.configs = {key: one for key, one in configs.items() if key >= outcome.config}
            case Finished():
                self.progress.awaited.discard(series.uid)
                config = self.latest_config_of(series.uid)
                for text in check_whole_series(series, config):
                    series.warn("settings", text)
                self._held_reports.put(Ending(series, config, settings.reloads))
                self.tracker.forget(series)
                del self._settings[series.uid]

    def take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def take_reports(self, *, outputs_have_room: bool = True) -> list[Report]:
        reports, self._reports = self._reports, []
        return reports + self._held_reports.take(outputs_have_room)

    def _ask_for_progress(self, series: Series) -> None:
        if names := frozenset(filter(self.progress.is_wanted, self.latest_config_of(series.uid).analyses)):
            began = time.thread_time()
            self._report_progress(series, self._held_reports.stages[series].snapshots(names))
            self.progress.charge(time.thread_time() - began)
            self.progress.awaited.add(series.uid)
            self._commands.append(TakeSnapshots(series.uid, names))

    def _report_progress(self, series: Series, summaries: list[Summarised]) -> None:
        """Leaves out those that a reload has ended, whose last summary may have been published already."""
        config = self.latest_config_of(series.uid)
        for summary in summaries:
            if is_unchanged((summary.source, summary.label.name, summary.config), config.unchanged_since):
                self._reports.append(ProgressReport(series, config, summary))

    def _keep_functions_running(self) -> None:
        self.functions.keep_running([self.config, *self._held])

    def _note(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            if isinstance(decision, Opened):
                self._commands.append(self._open(self.tracker.series[decision.series.uid]))
            elif isinstance(decision, Rejected):
                series = self.tracker.series[decision.series_uid]
                self._reports.append(UndecodableReport(series, self.config, decision.messages))
            else:
                self._commands.append(decision)

    def _open(self, series: Series) -> Opened:
        # A series without its start began before anyone could prepare it, or comes from a damaged header.
        preparation = self.preparations.take() if series.start or not series.key.family.has_start else None
        own = preparation.config if preparation else None
        config = own or self.config
        frames = (preparation and preparation.frames) or self.config.kept_frames
        if preparation:
            series.metadata = series.metadata | preparation.metadata
            series.prepared_scan = preparation.scan
        if preparation and preparation.series_uid is None:
            preparation.series_uid = series.uid
            self._warn_of_mix_up(series)
        self._held_reports.open(series)
        self.functions.open(config)
        tables = {}
        if series.start:
            tables, series.start.tables = series.start.tables, {}
        self._settings[series.uid] = _Settings({config.serial: config}, preparation, own is not None)
        self._reports.append(StartReport(series, config, preparation, frames, tables))
        if config.corrections.stream_mask:
            require_mask(series)
        return Opened(series.info, own.serial if own else None, frames)

    def _warn_of_mix_up(self, series: Series) -> None:
        """Preparations go by the order in which series open, which is not always that of the sender."""
        earlier, self._last_prepared = self._last_prepared, series
        if earlier and self.tracker.may_have_overtaken(earlier, series):
            for one in (earlier, series):
                one.warn(
                    "prepared",
                    f"The start of {earlier} came before that of {series}, so each may have the other's name "
                    "and settings. With several connections, wait for a series before preparing the next.",
                )
        elif earlier and earlier.reason == "timeout" and series.continues(earlier):
            series.warn(
                "prepared",
                "Its frame numbers go on from those of the series before, which closed after a silence. If "
                "it is its rest, it has the next one's name and settings: raise input.idle_timeout.",
            )
