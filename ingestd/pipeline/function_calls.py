"""Hands the pixels of `python` analyses to their processes, and turns what comes back into reports.

It stands beside the ledgers, behind the side streams and host stages, and never waits. The only report that
it holds back is the end of a series whose rows are still to come.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ingestd.analyses.python.analysis import PythonFunction
from ingestd.analyses.python.runner import Answer, Caller, Job, Runner
from ingestd.pipeline.outcomes import Label, Rows, Source
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.reports import BatchReport, EndReport, FunctionReport, Report
from ingestd.series.series import Series
from ingestd.util.limits import MAX_CLOSING_SERIES

# In units of `timeout`: enough to find out that a call hangs, and to serve the series that waited behind it.
_END_WAIT = 2
_REMEDY = "make the function quicker, or raise `every` or `bin`"
# The log cuts long warnings short, so a cause of this length would lose the end of its traceback.
_LONG_CAUSE = 350

logger = logging.getLogger(__name__)


class Ending(NamedTuple):
    """An `EndReport` whose ledger is still to be made."""

    series: Series
    config: ProcessingConfig
    reloads: list[dict[str, Any]]


@dataclass(eq=False, kw_only=True)
class _Calls(Caller):
    series: Series
    runner: Runner
    owed: int = 0
    """Frames that have been submitted, and not answered."""
    skipped: int = 0
    has_failed: bool = False
    layouts: dict[tuple[Source, str], list[str]] = field(default_factory=dict)
    """The arrays of the first answer, for each kind of frame and hash of the analysis."""

    def fail(self, cause: str) -> None:
        name, series = self.runner.code.analysis, self.series
        if name in series.failed_analyses:
            series.warn("analysis", f"The analysis {name!r} lacks further results: {cause}")
        else:
            series.mark_analysis_failed(name, cause)
        if len(cause) > _LONG_CAUSE:
            logger.warning("%s: the failure of analyses.%s in full: %r", series, name, cause)


class FunctionCalls:
    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Called from another thread when `take` has more to give."""
        self.give_up_at = math.inf
        """Set when the daemon stops. No end waits beyond it."""
        self.ending: dict[str, tuple[Ending, float]] = {}
        """By uid, the series that wait for rows, and since when."""
        self._claimed: set[Runner] = set()
        self._calls: dict[Series, dict[Runner, _Calls]] = {}
        self._owed: Counter[Runner] = Counter()
        self._blocked_at = -math.inf

    def __bool__(self) -> bool:
        return bool(self._owed or self.ending)

    @property
    def has_room(self) -> bool:
        """Stored frames are never skipped, so no batch of them may start without this."""
        return all(runner.has_room for runner in self._owed)

    def keep_running(self, configs: Iterable[ProcessingConfig]) -> None:
        """Keep the processes of these settings. Others end once they have done their batches."""
        wanted = {runner for config in configs for runner in _runners_of(config)}
        for runner in self._claimed - wanted:
            runner.release()
        for runner in wanted - self._claimed:
            runner.claim()
        self._claimed = wanted

    def open(self, config: ProcessingConfig) -> None:
        """A series opens, so replace the processes that have crashed."""
        if self._claimed:
            for runner in _runners_of(config):
                runner.warm_up()

    def close(self) -> None:
        for by_runner in self._calls.values():
            for runner, calls in by_runner.items():
                runner.cancel(calls)
        for runner in self._claimed:
            runner.close()

    def divert(self, report: BatchReport) -> BatchReport:
        """Submit a batch's pixels, and return the report without them."""
        results = report.batch.results
        others = [rows for rows in results if rows.label.type_name != "python"]
        if len(others) == len(results):
            return report
        for rows in results:
            if rows.label.type_name == "python":
                self._submit(report, rows)
        return report._replace(batch=report.batch._replace(results=others))

    def end(self, ending: Ending) -> list[Report]:
        """The series' end, unless it has to wait. Then it comes from `take`."""
        if any(calls.owed for calls in self._calls.get(ending.series, {}).values()):
            self.ending[ending.series.uid] = ending, time.monotonic()
            return []
        return [self._conclude(ending)]

    def take(self, outputs_have_room: bool) -> list[Report]:
        """Rows wait while the outputs are full, and that time does not count against the function."""
        if not self:
            return []
        now, reports = time.monotonic(), list[Report]()
        if outputs_have_room or now >= self.give_up_at or len(self.ending) > MAX_CLOSING_SERIES:
            for runner in list(self._owed):
                reports += filter(None, map(self._report_of, runner.take_answers()))
        else:
            self._blocked_at = now
        for uid, (ending, since) in list(self.ending.items()):
            must_end = now >= self.give_up_at or len(self.ending) > MAX_CLOSING_SERIES
            waited_s = now - max(since, self._blocked_at) if ending.config.is_live else 0
            if must_end or not any(
                calls.owed and waited_s < _END_WAIT * runner.code.timeout_s
                for runner, calls in self._calls[ending.series].items()
            ):
                del self.ending[uid]
                reports.append(self._conclude(ending))
        return reports

    def _submit(self, report: BatchReport, rows: Rows) -> None:
        series, config, batch = report
        analysis = config.analyses[rows.label.name]
        assert isinstance(analysis, PythonFunction)
        runner, by_runner, pixels = analysis.runner, self._calls.setdefault(series, {}), rows.arrays[0].values
        if (calls := by_runner.get(runner)) is None:
            calls = by_runner[runner] = _Calls(series=series, runner=runner)
            runner.wake = self.wake
        if calls.is_closed:
            return
        if config.is_live and not runner.has_room:
            if not calls.skipped:
                calls.fail(f"it is too slow for the stream, so it skips frames; {_REMEDY}")
            calls.skipped += len(pixels)
            return
        if isinstance(pixels.base, np.ndarray) and pixels.base.nbytes > pixels.nbytes:
            # Short series share a batch. A view would keep all of it alive, beyond the queue's bound.
            pixels = pixels.copy()
        self._owe(calls, len(pixels))
        runner.submit(Job(calls, (config, rows.label, batch.source), rows.columns, pixels))

    def _owe(self, calls: _Calls, count: int) -> None:
        calls.owed += count
        self._owed[calls.runner] += count
        if not self._owed[calls.runner]:
            del self._owed[calls.runner]

    def _report_of(self, answer: Answer) -> FunctionReport | None:
        calls = answer.caller
        assert isinstance(calls, _Calls)
        config, label, source = answer.context
        self._owe(calls, -calls.owed if answer.is_last else -len(answer.columns[0].values))
        if not (cause := answer.cause or _change_of_layout(calls, answer, config, label, source)):
            rows = Rows(label, answer.columns, answer.arrays)
            return FunctionReport(calls.series, config, source.channel, rows)
        # Causes may differ from batch to batch, and would crowd out the series' other warnings.
        if answer.is_last or not calls.has_failed:
            calls.has_failed = True
            calls.fail(cause)
        return None

    def _conclude(self, ending: Ending) -> EndReport:
        series = ending.series
        for runner, calls in self._calls.pop(series, {}).items():
            if calls.skipped:
                series.warn("analysis", f"analyses.{runner.code.analysis} skipped {calls.skipped} frames.")
            if calls.owed:
                calls.fail(f"the series' end could not wait longer for {calls.owed} of its rows; {_REMEDY}")
                runner.cancel(calls)
                self._owe(calls, -calls.owed)
        return EndReport(series, ending.config, series.report(), ending.reloads)


def _runners_of(config: ProcessingConfig) -> list[Runner]:
    return [one.runner for one in config.analyses.values() if isinstance(one, PythonFunction)]


def _change_of_layout(
    calls: _Calls, answer: Answer, config: ProcessingConfig, label: Label, source: Source
) -> str | None:
    """Rows that differ from the series' first could not be joined with them."""
    layout = [
        f"{one.name} {one.values.dtype.str[1:]}{list(one.values.shape[1:]) or ''}" for one in answer.arrays
    ]
    first = calls.layouts.setdefault((source, config.analysis_hashes[label.name]), layout)
    if layout == first:
        return None
    return (
        f"its rows were {', '.join(first):.150} and then {', '.join(layout):.150}; "
        "return the same names in the same order, with the same types and shapes, from every call"
    )
