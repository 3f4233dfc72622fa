"""What each worker still owes of one series."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from ingestd.cluster.gathering import Gathering
from ingestd.cluster.member import Member
from ingestd.cluster.snapshots import SnapshotGathering
from ingestd.pipeline.series_work import SummaryKey
from ingestd.series.decisions import Opened
from ingestd.series.series import Series

_BATCHES_BETWEEN_UPDATES = 64


class Outstanding:
    """The frames of one channel that were assigned to a worker, and that it has not answered for."""

    def __init__(self) -> None:
        self._assigned: list[NDArray[np.int64]] = []
        self._settled: list[NDArray[np.int64]] = []
        self._count = 0

    def assign(self, frames: NDArray[np.int64]) -> None:
        self._assigned.append(frames)
        self._count += len(frames)

    def settle(self, frames: NDArray[np.int64]) -> None:
        """Which frames remain matters only if the worker dies, so that is worked out only now and then."""
        self._settled.append(frames)
        self._count -= len(frames)
        if not self._count:
            self._assigned, self._settled = [], []
        elif len(self._settled) >= _BATCHES_BETWEEN_UPDATES:
            self._assigned, self._settled = [self.remaining()], []

    def remaining(self) -> NDArray[np.int64]:
        none = np.empty(0, np.int64)
        assigned = np.concatenate([none, *self._assigned])
        return assigned[np.isin(assigned, np.concatenate([none, *self._settled]), invert=True)]


class Account:
    def __init__(self, series: Series, opened: Opened, config: int) -> None:
        self.series = series
        self.opened = opened
        self.retired_before = config
        """Every worker is done with the configurations before this one."""
        self.outstanding: dict[Member, defaultdict[str, Outstanding]] = {}
        """By channel, for each worker that knows of the series and has not finished it."""
        self.oldest_config: dict[Member, int] = {}
        """For the same workers, the earliest configuration that each may still send something of."""
        self.gatherings: dict[SummaryKey, Gathering] = {}
        self.snapshots: SnapshotGathering | None = None
        self.end_may_be_with: set[int] = set()
        """Workers that have died, and have had no frame of the series since."""

    def involve(self, member: Member, config: int) -> None:
        self.outstanding[member] = defaultdict(Outstanding)
        self.oldest_config[member] = config

    def write_off(self, member: Member) -> int:
        """A worker will send no more. Take its outstanding frames out of the ledgers, and count them."""
        self.oldest_config.pop(member, None)
        if self.snapshots:
            self.snapshots.awaited.discard(member)
        count = 0
        for channel, outstanding in self.outstanding.pop(member, {}).items():
            if len(frames := outstanding.remaining()):
                self.series.ledgers[channel].forget(frames)
                count += len(frames)
        return count
