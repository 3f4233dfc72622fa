"""Frames that stay in the ring until the device has said whether they are corrupt, or hits."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.files.nxmx.rows import Numbers
from ingestd.formats.events import Frames
from ingestd.pipeline.chains import ChainCache
from ingestd.receive.ring import Lease, Leases
from ingestd.receive.span import Span

VERDICT = "verdict"
"""The holder of their leases."""


class Held(NamedTuple):
    frames: Frames
    lease: Lease | Leases
    span: Span | None
    """The messages that they came in. Stored and assembled frames have none."""
    chains: ChainCache
    """Those of the settings that they are processed with."""

    def chosen(self, flags: NDArray[np.bool_]) -> Frames:
        return Frames(self.frames.kind, self.frames.rows[flags])

    def messages_of(self, flags: NDArray[np.bool_]) -> list[list[bytes]]:
        """Copies of the messages that the flagged frames came in."""
        if self.span is None or self.frames.joined is not None:
            return []
        return [self.span.message_at(offset) for offset in self.frames.offsets[flags].tolist()]


class AwaitingVerdict:
    """Those of one channel of a series, the oldest first."""

    def __init__(self) -> None:
        self._held: deque[Held] = deque()

    def add(self, held: Held) -> None:
        self._held.append(held)

    def take(self, frames: Numbers) -> Iterator[tuple[Held, slice | NDArray[np.intp]]]:
        """Yield those that are among `frames`, with their positions there. Each is then released."""
        done = 0
        # Batches take the oldest frames in order, unless some are dropped or have another shape.
        while self._held and done < len(frames):
            oldest = self._held[0]
            count = min(len(oldest.frames), len(frames) - done)
            if not np.array_equal(oldest.frames.numbers[:count], frames[done : done + count]):
                yield from self._take_any(frames)
                return
            yield oldest._replace(frames=oldest.frames.cut(0, count)), slice(done, done := done + count)
            if count < len(oldest.frames):
                self._held[0] = oldest._replace(frames=oldest.frames.cut(count))
            else:
                self._held.popleft().lease.release()

    def take_where(self, is_wanted: Callable[[Held], bool]) -> Iterator[Held]:
        for _ in range(len(self._held)):
            if is_wanted(held := self._held.popleft()):
                yield held
                held.lease.release()
            else:
                self._held.append(held)

    def _take_any(self, frames: Numbers) -> Iterator[tuple[Held, NDArray[np.intp]]]:
        order = frames.argsort()
        ascending = frames[order]
        for _ in range(len(self._held)):
            held = self._held.popleft()
            places = ascending.searchsorted(held.frames.numbers).clip(max=len(frames) - 1)
            if (found := ascending[places] == held.frames.numbers).any():
                yield held._replace(frames=held.chosen(found)), order[places[found]]
            if found.all():
                held.lease.release()
            else:
                self._held.append(held._replace(frames=held.chosen(~found)))
