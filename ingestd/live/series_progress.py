"""Snapshots of the open series' progress, taken on the thread that keeps the ledgers."""

import time
from typing import Any, NamedTuple

from ingestd.series.tracker import Tracker

# A step scan can have dozens of series open, and a snapshot is asked for several times for each. With more
# than a few open, it is therefore renewed only now and then.
_FEW_SERIES = 2
_RENEW_S = 0.1


class SeriesProgress(NamedTuple):
    progress: dict[str, Any]
    """From `Series.progress`. Its metadata is shared with the series, and must not be modified."""
    heard_at: float


class ProgressSnapshots:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._latest: tuple[SeriesProgress, ...] = ()
        self._taken_at = 0.0

    def take(self) -> tuple[SeriesProgress, ...]:
        now, open_series = time.monotonic(), self._tracker.open
        if len(open_series) <= _FEW_SERIES or now - self._taken_at >= _RENEW_S:
            self._latest = tuple([SeriesProgress(one.progress(), one.heard_at) for one in open_series])
            self._taken_at = now
        return self._latest
