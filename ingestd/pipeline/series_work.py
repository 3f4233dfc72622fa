"""What the Processor keeps for one series: its settings, its waiting frames and its running summaries."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import pyopencl as cl

from ingestd.analyses.base import Summary
from ingestd.device.frame_group import FrameGroup
from ingestd.pipeline.chains import Chain, ChainCache, FrameSpec, Step
from ingestd.pipeline.failures import failure_cause
from ingestd.pipeline.outcomes import AnalysisFailed, Outcome, Snapshots, Source, Summarised, Warned
from ingestd.results.encoding import check_arrays
from ingestd.series.series import SeriesInfo
from ingestd.util.logs import RateLimitedLog

log = RateLimitedLog(logging.getLogger(__name__))

SummaryKey = tuple[Source, str, int]
"""A kind of frame, an analysis's name, and the configuration since which that analysis is unchanged."""


def is_unchanged(key: SummaryKey, unchanged_since: dict[str, int]) -> bool:
    """Whether a summary goes on under a configuration, or belongs to a later one."""
    _, name, since = key
    return unchanged_since.get(name, math.inf) <= since


@dataclass(eq=False)
class RunningSummary:
    step: Step
    summary: Summary
    frames: int = 0
    config: int | None = None
    """That of its last frames. None until a batch has gone into it."""
    has_failed: bool = False
    """It may lack frames without saying so, and is therefore not published."""


@dataclass(eq=False)
class Setup:
    """What the frames of one queue are processed with."""

    chain: Chain
    validity: cl.Buffer
    steps: list[Step]
    summaries: dict[str, RunningSummary] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """Why analyses have no step or no working summary, by their names."""

    def __post_init__(self) -> None:
        self.max_frames = min(
            [self.chain.feed.max_frames, *(step.max_rows for step in self.steps if not step.plan.selects)]
        )
        # A plug-in is promised batches of one series, and a summary on the device takes in a whole batch.
        self._is_shareable = not any(step.is_plug_in for step in self.steps) and all(
            type(running.summary).enqueue is Summary.enqueue for running in self.summaries.values()
        )

    def can_share_batch_with(self, other: Setup) -> bool:
        is_alike = self.chain is other.chain and self.validity is other.validity and self.steps == other.steps
        return is_alike and self._is_shareable and other._is_shareable


@dataclass(eq=False)
class FrameQueue:
    """The waiting frames of one series, channel, shape and type, under one configuration."""

    series: SeriesWork
    chains: ChainCache
    spec: FrameSpec
    source: Source
    groups: deque[FrameGroup] = field(default_factory=deque)
    batches_under_way: int = 0
    setting_up: Future[Setup | None] | None = None
    """Its result is None where the settings do not suit these frames, which are then dropped."""
    setup: Setup | None = None
    has_launched: bool = False
    misfit: str | None = None
    """Why the settings do not suit these frames."""

    def adopt(self, setup: Setup | None) -> None:
        self.setup = setup
        self.series.specs[self.source] = self.spec, setup is not None

    @property
    def is_drained(self) -> bool:
        return not self.groups and not self.batches_under_way

    def summary_key(self, name: str) -> SummaryKey:
        return self.source, name, self.chains.config.unchanged_since[name]


class SeriesWork:
    def __init__(self, info: SeriesInfo, chains: ChainCache, order: int) -> None:
        self.order = order
        """Rises with each series that opens."""
        self.info = info
        self.chains = chains
        """Those of the configuration that its next frames get."""
        self.queues: dict[tuple[Any, ...], FrameQueue] = {}
        """By the configuration's serial number and the kind of frame."""
        self.warnings: set[str] = set()
        """Those that have been given."""
        self.specs: dict[Source, tuple[FrameSpec, bool]] = {}
        """The kinds of frame that it has had, and whether the settings are known to suit them."""
        self.processed: Counter[str] = Counter()
        """By channel."""
        self.failed_analyses: set[str] = set()
        self.summarised_by: set[str] = set()
        """The analyses whose summaries its frames have gone into."""
        self.is_closed = False
        self.has_own_config = False
        self.is_reconfigured = False
        """It has new settings, and the summaries that only the old ones had are still to be finished."""
        self.may_have_summaries = False
        # Only the Processor's worker thread touches this dictionary.
        self._summaries: dict[SummaryKey, RunningSummary] = {}

    def warn(self, texts: Iterable[str]) -> list[Warned]:
        """The outcomes for those of the warnings that are new."""
        new = [text for text in texts if text not in self.warnings]
        self.warnings.update(new)
        return [Warned(self.info.uid, text) for text in new]

    def begin_summaries(self, queue: FrameQueue, chain: Chain, validity: cl.Buffer) -> Setup:
        """Start a queue's summaries, or go on with those that a reload left unchanged. On the worker."""
        steps, summaries, failures = [], {}, dict(chain.failures)
        for step in chain.steps:
            key = queue.summary_key(step.name)
            try:
                if key not in self._summaries and (summary := step.plan.begin_series()):
                    self._summaries[key] = RunningSummary(step, summary)
            except (MemoryError, cl.MemoryError):
                raise
            except Exception as error:
                failures[step.name] = failure_cause(error)
            if running := self._summaries.get(key):
                summaries[step.name] = running
            # A summary belongs to the plan that began it.
            steps.append(running.step if running else step)
        return Setup(chain, validity, steps, summaries, failures)

    def take_snapshots(self, wanted: Mapping[str, int]) -> list[Outcome]:
        """On the worker. `wanted` is the part of `unchanged_since` with the analyses to look at."""
        began, summaries = time.thread_time(), []
        for (source, name, since), running in self._summaries.items():
            if wanted.get(name) != since or running.config is None or running.has_failed:
                continue
            try:
                snapshot = running.summary._snapshot()
            except Exception as error:
                # A snapshot needs memory of its own. The summary is unharmed, and is published at the end.
                log.warn("snapshot", f"analyses.{name} cannot publish its progress: {failure_cause(error)}")
                continue
            if snapshot:
                label = running.step.label
                summaries.append(Summarised(self.info.uid, running.config, label, source, *snapshot, True))
        return [Snapshots(self.info.uid, summaries, time.thread_time() - began)]

    def finish_summaries(self, going_on: dict[str, int] | None) -> list[Outcome]:
        """Download and finish summaries. On the worker, since it blocks until the device is done.

        `going_on` is the `unchanged_since` of the series' new settings, whose summaries are left running.
        With None, the series is over.
        """
        outcomes: list[Outcome] = []
        for key in list(self._summaries):
            if going_on is not None and is_unchanged(key, going_on):
                continue
            running, (source, name, _) = self._summaries.pop(key), key
            if running.config is None or running.has_failed:
                continue
            try:
                arrays = check_arrays(running.summary.finish(), header=running.step.label.header)
            except Exception as error:
                outcomes.append(AnalysisFailed(self.info.uid, name, failure_cause(error)))
                continue
            subject = f"Analysis {name!r} on channel {source.channel!r}"
            outcomes += self.warn(f"{subject}: {text}" for text in running.summary._warnings)
            partial = going_on is not None or running.frames != self.processed[source.channel]
            label = running.step.label
            outcomes.append(
                Summarised(self.info.uid, running.config, label, source, arrays, running.frames, partial)
            )
        return outcomes
