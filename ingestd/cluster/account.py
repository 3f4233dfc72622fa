"""What each worker still owes of one series."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from ingestd.cluster.gathering import Gathering
from ingestd.cluster.member import Member
from ingestd.pipeline.outcomes import Source
from ingestd.series.series import Series

_BATCHES_BETWEEN_SIFTINGS = 64


class Held:
    """The frames of one channel that a worker was granted, and has not answered for."""

    def __init__(self) -> None:
        self._granted: list[NDArray[np.int64]] = []
        self._settled: list[NDArray[np.int64]] = []
        self._count = 0

    def grant(self, frames: NDArray[np.int64]) -> None:
        self._granted.append(frames)
        self._count += len(frames)

    def settle(self, frames: NDArray[np.int64]) -> None:
        """Which ones remain matters only if the worker dies, so that is seldom worked out."""
        self._settled.append(frames)
        self._count -= len(frames)
        if not self._count:
            self._granted, self._settled = [], []
        elif len(self._settled) >= _BATCHES_BETWEEN_SIFTINGS:
            self._granted, self._settled = [self.remaining()], []

    def remaining(self) -> NDArray[np.int64]:
        none = np.empty(0, np.int64)
        granted = np.concatenate([none, *self._granted])
        return granted[np.isin(granted, np.concatenate([none, *self._settled]), invert=True)]


class Account:
    def __init__(self, series: Series) -> None:
        self.series = series
        self.held: dict[Member, defaultdict[str, Held]] = {}
        """For each worker that knows of the series and is not done with it, by channel."""
        self.gatherings: dict[tuple[int, Source], Gathering] = {}
        """By the recipe's generation, and the source."""
        self.end_may_be_with: set[int] = set()
        """Workers that have died, and have had no frame of the series since."""
        self.lanes: defaultdict[str, set[object]] = defaultdict(set)
        """The recipes, shapes and types that each channel has had."""

    @property
    def holds_shares(self) -> bool:
        return any(gathering.has_shares for gathering in self.gatherings.values())

    def involve(self, member: Member) -> None:
        self.held[member] = defaultdict(Held)

    def write_off(self, member: Member) -> int:
        """Take what a dead worker held out of the ledgers. Returns how many frames that were."""
        count = 0
        for channel, held in self.held.pop(member, {}).items():
            frames = held.remaining()
            self.series.ledgers[channel].forget(frames)
            count += len(frames)
        return count
