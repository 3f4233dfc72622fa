"""Frames on their way to the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.formats.events import Frames
from ingestd.receive.ring import Lease, Leases, Slot

DEVICE = "device"
"""The holder of a frame group's lease."""


class Location(NamedTuple):
    """Where a payload lies."""

    slot: Slot
    offset: int
    size: int


@dataclass(slots=True)
class FrameGroup:
    """A table of frames, with a lease on the slot that their bytes lie in.

    Assembled frames lie in several, and their `places` have positions in the lease's `slots`.
    """

    frames: Frames
    lease: Lease | Leases
    arrived_at: float = 0.0
    """When its first frame was complete in the ring, on the monotonic clock."""
    order: int = 0
    """Its place among all the groups that wait for the device."""

    @property
    def source(self) -> NDArray[np.uint8]:
        """What the table's offsets point into."""
        joined = self.frames.joined
        return self.lease.slots[0].array if joined is None else np.frombuffer(joined, np.uint8)

    @property
    def first_location(self) -> Location | None:
        """None if its payload is not in the slot."""
        frames = self.frames
        if frames.joined is not None:
            return None
        return Location(self.lease.slots[0], frames.offsets.item(0), frames.sizes.item(0))

    def split(self, count: int) -> FrameGroup:
        """Take the first `count` frames off as a group of their own."""
        head = FrameGroup(self.frames.cut(0, count), self.lease.share(DEVICE), self.arrived_at, self.order)
        self.frames = self.frames.cut(count)
        return head
