"""One summary of a series, made from the shares of all workers."""

import logging
from concurrent.futures import Future
from functools import partial
from typing import Any

from ingestd.analyses.base import Analysis
from ingestd.pipeline.failures import failure_cause
from ingestd.pipeline.outcomes import AnalysisFailed, Label, Outcome, Processed, Source, Summarised
from ingestd.results.encoding import check_arrays
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import Worker

log = RateLimitedLog(logging.getLogger(__name__), interval_s=600, burst=1)


class Gathering:
    """For one analysis and one kind of frame. Shares are merged as they come, on the thread `merger`."""

    def __init__(
        self, series_uid: str, label: Label, source: Source, analysis: Analysis[Any], merger: Worker
    ) -> None:
        self._empty = Summarised(series_uid, 0, label, source, [], 0, partial=True)
        self._analysis = analysis
        self._merger = merger
        self._config = self._processed = self._frames_shared = 0
        self._shares: list[Summarised] = []
        self._merges: list[Future[None]] = []

    def add_batch(self, batch: Processed) -> None:
        self._processed += batch.sound_count
        self._config = max(self._config, batch.config)

    def add_share(self, share: Summarised) -> None:
        self._frames_shared += share.frames
        self._merges.append(self._merger.submit(partial(self._merge, share)))

    def finish(self, channel_frames: int | None, *, has_failed: bool) -> list[Outcome]:
        """On `merger`, once no more can come.

        `channel_frames` is how many frames the channel has had processed, or None if the series goes on.
        `has_failed` says that the analysis has raised an exception on some worker.
        """
        blank = self._empty._replace(config=self._config, partial=self._processed != channel_frames)
        try:
            for merge in self._merges:
                merge.result()
        except Exception as error:
            return [AnalysisFailed(blank.series_uid, blank.label.name, failure_cause(error))]
        if (lost := self._processed - self._frames_shared) and has_failed:
            return []
        is_partial = blank.partial or lost > 0 or len(self._shares) > 1
        return [
            blank._replace(arrays=share.arrays, frames=share.frames, partial=is_partial, lost_frames=lost)
            for share in self._shares or [blank]
        ]

    def _merge(self, share: Summarised) -> None:
        shares, name = self._shares, share.label.name
        if shares:
            frames = shares[0].frames, share.frames
            if (merged := self._analysis.merge(shares[0].arrays, share.arrays, frames)) is not None:
                shares[0] = share._replace(arrays=check_arrays(merged), frames=sum(frames))
                return
            log.warn(name, f"analyses.{name} has no `merge`, so each worker publishes a summary of its own")
        shares.append(share)
