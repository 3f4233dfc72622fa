"""A worker's engine talks to these two in the place of a tracker and the outputs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.base import Summary
from ingestd.cluster import protocol
from ingestd.cluster.bundle import UnpackedConfig
from ingestd.cluster.link import Link
from ingestd.formats.events import Frames, Kind, Start
from ingestd.live.engine import Engine
from ingestd.pipeline.outcomes import Processed, Summarised
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.receive.ring import Slot
from ingestd.receive.span import Connection
from ingestd.series.series import Counters, Run, Series
from ingestd.series.tracker import Item
from ingestd.util.limits import UPLINK_BYTES

_CLOCK_STEP_S = 0.04


class Uplink:
    """A `Sink`."""

    def __init__(self, link: Link, recipe: ProcessingConfig) -> None:
        self.recipe = recipe
        self.hold = protocol.Hold(is_full=False, is_overfull=False)
        self._link = link

    @property
    def fullness(self) -> float:
        return max(self.hold.is_full, self._link.queued_bytes / UPLINK_BYTES)

    @property
    def is_full(self) -> bool:
        return self.fullness >= 1

    @property
    def is_overfull(self) -> bool:
        return self.hold.is_overfull or self.fullness >= 2

    def start(self, series: Series) -> None:
        """It was the coordinator that opened it."""

    def batch(
        self, series: Series, recipe: ProcessingConfig, batch: Processed, summaries: Mapping[str, Summary]
    ) -> None:
        self._link.send([protocol.Batch(series.uid, cast(UnpackedConfig, recipe).generation, batch)])

    def summary(self, series: Series, recipe: ProcessingConfig, summary: Summarised) -> None:
        self._link.send([protocol.Share(series.uid, cast(UnpackedConfig, recipe).generation, summary)])

    def end(self, series: Series) -> None:
        self._link.send([protocol.Done(series.uid)])


class _RemoteSeries(Series):
    """Its ledgers are with the coordinator."""

    def __init__(self, order: protocol.Open, counters: Counters, link: Link) -> None:
        super().__init__(order.key, order.start, counters, 0)
        self.uid = order.series_uid
        self._link = link

    def settle(self, channel: str, frames: NDArray[np.int64], corrupt: dict[int, str]) -> None:
        self._counters.processed += len(frames) - len(corrupt)
        self._counters.corrupt += len(corrupt)

    def mark_dropped(self, channel: str, frames: Sequence[int]) -> None:
        self._counters.dropped += len(frames)
        self._link.send([protocol.Dropped(self.uid, channel, np.array(frames, np.int64))])


class _Waiting(NamedTuple):
    kind: Kind
    slot: Slot
    arrived_at: float


class RemoteTracker:
    """Reports what has come, and keeps the frames in the ring until the coordinator has placed them."""

    def __init__(self, link: Link, engine: Engine) -> None:
        self.now = 0.0
        self.open: list[Series] = []
        self._link = link
        self._engine = engine
        self._by_uid: dict[str, Series] = {}
        self._events: list[Any] = []
        self._reported_at = 0.0
        self._tickets = itertools.count()
        self._waiting: dict[int, _Waiting] = {}
        self._is_drained = self._is_dismissed = False

    @property
    def has_timers(self) -> bool:
        return bool(self.open or self._waiting) or (self._is_drained and not self._is_dismissed)

    def start(self, start: Start, connection: Connection) -> None:
        self._events.append((connection.number, start))

    def add(self, item: Item, connection: Connection) -> None:
        if not isinstance(item, Run):
            self._events.append((connection.number, item))
            return
        ticket, kind = next(self._tickets), item.frames.kind
        self._waiting[ticket] = _Waiting(kind, item.slot, item.arrived_at)
        self._events.append(
            (connection.number, protocol.Table(ticket, kind._replace(joined=None), item.frames.rows))
        )

    def tick(self) -> None:
        if self._events or self.now - self._reported_at >= _CLOCK_STEP_S:
            connections = [(one.peers, one.connects) for one in self._engine.connections]
            self._link.send([protocol.Report(self.now - self._reported_at, connections, self._events)])
            self._events, self._reported_at = [], self.now

    def close_all(self) -> None:
        self.tick()
        self._is_drained = True
        self._link.send([protocol.Drained()])

    def obey(self, order: protocol.Order) -> None:
        engine = self._engine
        match order:
            case protocol.Grant(uid, ticket, rows):
                kind, slot, arrived_at = self._waiting[ticket]
                slot.hold()
                engine.counters.received += len(rows)
                engine.on_frames(self._by_uid[uid], Run(Frames(kind, rows), slot, arrived_at))
            case protocol.Release(ticket):
                self._waiting.pop(ticket).slot.release()
            case protocol.Open():
                series = self._by_uid[order.series_uid] = _RemoteSeries(order, engine.counters, self._link)
                self.open.append(series)
                engine.on_open(series)
            case protocol.Close(uid, reason):
                closed = self._by_uid.pop(uid)
                closed.reason = reason
                self.open.remove(closed)
                engine.on_close(closed)
            case protocol.Dismiss():
                self._is_dismissed = True
