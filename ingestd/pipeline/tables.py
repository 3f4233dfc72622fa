"""Keeps frames in their slots until their series is decided, and carries out commands on a Processor."""

import itertools
import logging
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from ingestd.device.frame_group import DEVICE, FrameGroup, Location
from ingestd.formats.events import Frames, Kind
from ingestd.pipeline.accounts import Command, Discarded, Named, Reconfigured, Shed
from ingestd.pipeline.chains import ChainCache
from ingestd.pipeline.processor import Processor
from ingestd.pipeline.progress import TakeSnapshots
from ingestd.receive.ring import Lease, Leases, Slot
from ingestd.receive.span import Span
from ingestd.series.decisions import Assigned, Closed, Joined, Opened, Released, Table
from ingestd.util.logs import RateLimitedLog

TRACKER = "tracker"
"""The holder of the leases on frames whose series is not decided yet."""

log = RateLimitedLog(logging.getLogger(__name__))


class FrameSink(Protocol):
    """Gets the same frames as the Processor, to write them to files."""

    def open(self, opened: Opened) -> None: ...
    def name(self, named: Named) -> None: ...
    def add(self, series_uid: str, group: FrameGroup, span: Span | None, chains: ChainCache) -> None: ...


class PendingTables:
    def __init__(self, processor: Processor, sink: FrameSink | None = None) -> None:
        self._processor = processor
        self._sink = sink
        self._tokens = itertools.count()
        self._pending: dict[int, tuple[Kind, Lease, float, Span | None]] = {}

    def register(self, frames: Frames, slot: Slot, arrived_at: float, span: Span | None = None) -> Table:
        """Lease the frames' slot, and return the event that stands for them in the tracker."""
        token = next(self._tokens)
        self._pending[token] = frames.kind, slot.lease(TRACKER), arrived_at, span
        # Pixels that were joined from pieces stay here, since the tracker may be on another host.
        frames.joined = None
        return Table(token, frames)

    def note_arrival(self, only: Span | None) -> None:
        """Spans have come, and are not parsed yet. `only` is None if there are several."""
        location = None
        if only and only.headers and len(only.message_ends) == 1 and only.slot.index is not None:
            run, words = only.headers.runs.get(0), only.headers.row_words
            location = (
                Location(only.slot, words.item(2), words.item(3)) if run and run.channels == 1 else None
            )
        if not self._processor.is_abandoned:
            self._processor.device_queues.note_arrival(location)

    def carry_out(self, commands: Iterable[Command]) -> None:
        processor, sink = self._processor, self._sink
        for command in commands:
            match command:
                case Assigned(uid, token, _, rows):
                    kind, lease, arrived_at, span = self._pending[token]
                    self._add(uid, FrameGroup(Frames(kind, rows), lease.share(DEVICE), arrived_at), span)
                case Joined(uid, frames):
                    self._add(uid, self._joined_group(frames), None)
                case Released(token):
                    self._pending.pop(token)[1].release()
                case Opened(series, config):
                    processor.open(series, config)
                    if sink:
                        sink.open(command)
                case Named() if sink:
                    sink.name(command)
                case Discarded(serial):
                    processor.discard(serial)
                case Closed(uid):
                    processor.close(uid)
                case Reconfigured(serial):
                    processor.reconfigure(serial)
                case TakeSnapshots(uid, names):
                    processor.take_snapshots(uid, names)
                case Shed() if processor.drop_closed_series():
                    log.warn(
                        "crowded",
                        "too many series wait for the device, so frames are dropped from analysis "
                        "(input.when_full is drop)",
                    )

    def _add(self, series_uid: str, group: FrameGroup, span: Span | None) -> None:
        if self._sink:
            self._sink.add(series_uid, group, span, self._processor.chains_of(series_uid))
        self._processor.add(series_uid, group)

    def _joined_group(self, frames: Frames) -> FrameGroup:
        """Replace the tokens in the frames' `places` with positions among the group's slots."""
        places, slots, arrivals = frames.rows["places"][..., 0], dict[Slot, int](), []
        tokens, positions = places.ravel().tolist(), {-1: -1}
        for token in set(tokens) - {-1}:
            _, lease, arrived_at, _ = self._pending[token]
            positions[token] = slots.setdefault(lease.slot, len(slots))
            arrivals.append(arrived_at)
        places[:] = np.reshape([positions[token] for token in tokens], places.shape)
        return FrameGroup(frames, Leases(list(slots), DEVICE), min(arrivals))
