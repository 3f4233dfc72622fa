"""Who holds which slot. No asyncio and no OpenCL.

A connection takes a free slot and fills it with wire bytes. Each span that it passes on (to be analysed,
or forwarded) holds the slot too, and the slot is free again when the last hold ends, in any order.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ingestd.util.limits import SLOTS_PER_CONNECTION


class Slot:
    """An entry of the ring or, with `index` None, ordinary memory for a message that no entry can hold."""

    def __init__(self, ring: Ring, array: NDArray[np.uint8], index: int | None) -> None:
        self.array = array
        self.view = array.data
        self.index = index
        self._ring = ring
        self._claim: Claim | None = None
        self._holds = 0
        self.forward_holds = 0

    def hold(self, *, forward: bool = False) -> None:
        with self._ring._lock:
            if self._holds == 0:
                raise RuntimeError("a free slot cannot be held")
            self._holds += 1
            self.forward_holds += forward
            self._ring._forward_holds += forward

    def release(self, *, forward: bool = False) -> None:
        ring = self._ring
        with ring._lock:
            if self._claim is None:
                raise RuntimeError("a free slot cannot be released")
            self._holds -= 1
            self.forward_holds -= forward
            ring._forward_holds -= forward
            if self._holds:
                return
            if self.index is None:
                self._claim._overflowing = False
                ring._overflows -= 1
            else:
                self._claim.slots_held -= 1
                ring._free.append(self)
            self._claim = None
            ring._freed.notify_all()


class Claim:
    """One connection's right to take slots."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._overflowing = False
        self.slots_held = 0
        self.waiting = False

    def take(self, timeout_s: float) -> Slot | None:
        """A slot with one hold on it. After None, the claim counts as waiting until a later call succeeds."""
        ring = self._ring
        with ring._lock:
            if not self._may_take():
                self.waiting = True
                if not ring._freed.wait_for(self._may_take, timeout_s):
                    return None
            self.slots_held += 1
            # The slot freed last is the one most likely to be in the processor's cache.
            return self._hand_over(ring._free.pop())

    def take_overflow(self, size_bytes: int, timeout_s: float) -> Slot | None:
        """Ordinary memory, one message at a time. Only the pages that are written take up memory."""
        with self._ring._lock:
            self.waiting = not self._may_overflow()
            if not self._ring._freed.wait_for(self._may_overflow, timeout_s):
                return None
            pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            self._overflowing = True
            self._ring._overflows += 1
            return self._hand_over(Slot(self._ring, np.frombuffer(pages, np.uint8), None))

    @property
    def has_spare(self) -> bool:
        """Whether the connection's consumers keep up, so that it can afford to leave a slot early."""
        with self._ring._lock:
            return self.slots_held < 2 * SLOTS_PER_CONNECTION and self._may_take()

    def leave(self) -> None:
        with self._ring._lock:
            self._ring._claims.remove(self)
            self._ring._freed.notify_all()

    def _may_overflow(self) -> bool:
        # Counted for the whole ring too, since a message can outlast the connection that brought it.
        return not self._overflowing and self._ring._overflows < self._ring.slot_count // SLOTS_PER_CONNECTION

    def _may_take(self) -> bool:
        free = len(self._ring._free)
        if self.slots_held < SLOTS_PER_CONNECTION:
            return free > 0
        return free > sum(max(0, SLOTS_PER_CONNECTION - claim.slots_held) for claim in self._ring._claims)

    def _hand_over(self, slot: Slot) -> Slot:
        self.waiting = False
        slot._claim = self
        slot._holds = 1
        return slot


class Ring:
    def __init__(self, arrays: Sequence[NDArray[np.uint8]]) -> None:
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._free = [Slot(self, array, index) for index, array in enumerate(arrays)][::-1]
        self._forward_holds = self._overflows = 0
        self._claims: list[Claim] = []
        self.slot_count = len(arrays)
        self.slot_bytes = arrays[0].size

    def join(self) -> Claim | None:
        """None if the ring has too few slots for one more connection."""
        with self._lock:
            if (len(self._claims) + 1) * SLOTS_PER_CONNECTION > self.slot_count:
                return None
            self._claims.append(Claim(self))
            return self._claims[-1]

    @property
    def slots_in_use(self) -> int:
        return self.slot_count - len(self._free)

    @property
    def forwarding(self) -> bool:
        """Whether anything in the ring waits to be forwarded."""
        return self._forward_holds > 0

    @property
    def holding_back(self) -> bool:
        """Whether a connection is not being read for want of a slot."""
        with self._lock:
            return any(claim.waiting for claim in self._claims)
