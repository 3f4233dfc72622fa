"""Decides when the running summaries are published as they stand, on the topic `progress/NAME/`."""

import time
from collections.abc import Callable
from typing import NamedTuple

INTERVAL_S = 1.0
# Large summaries take long to make, and are made less often so that they take at most this share of a thread.
MAX_SHARE = 0.05


class TakeSnapshots(NamedTuple):
    """A command for the Processor, which answers with one `Snapshots`."""

    series_uid: str
    names: frozenset[str]


class ProgressTimer:
    def __init__(self) -> None:
        self.is_wanted: Callable[[str], bool] = lambda _: False
        """Whether anybody follows the analysis of this name."""
        self.awaited: set[str] = set()
        """The series whose `Snapshots` have been asked for, and have not come."""
        self._began_at = self._cost_s = 0.0

    def is_due(self) -> bool:
        """If so, the next interval begins."""
        now = time.monotonic()
        if self.awaited or now - self._began_at < max(INTERVAL_S, self._cost_s / MAX_SHARE):
            return False
        self._began_at, self._cost_s = now, 0.0
        return True

    def charge(self, cpu_s: float) -> None:
        self._cost_s += cpu_s
