"""The ring's slots, and the leases that keep a slot from being reused. No asyncio and no OpenCL.

A connection takes a free slot and fills it with wire bytes. Whoever still needs those bytes (the parser,
the device, forwarding) takes a lease on the slot. It is free again when its last lease is released.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ingestd.util.limits import SLOTS_PER_CONNECTION


class Lease:
    """One holder's right to read a slot. Release it exactly once, from any thread."""

    __slots__ = ("_is_released", "holder", "slot")

    def __init__(self, slot: Slot, holder: str) -> None:
        """Needs the ring's lock. Get leases from `Slot.lease` or `Claim.take`, which hold it."""
        self.slot = slot
        self.holder = holder
        self._is_released = False
        slot._leases[holder] = slot._leases.get(holder, 0) + 1

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.slot,)

    def share(self, holder: str) -> Lease:
        return self.slot.lease(holder)

    def release(self) -> None:
        slot = self.slot
        with slot._ring._lock:
            if self._is_released:
                raise RuntimeError(f"{self.holder} has released this lease before")
            self._is_released = True
            if count := slot._leases.pop(self.holder) - 1:
                slot._leases[self.holder] = count
            elif not slot._leases:
                slot._ring._take_back(slot)


class Leases:
    """Like a `Lease`, for the several slots that the parts of assembled frames lie in."""

    def __init__(self, slots: Sequence[Slot], holder: str) -> None:
        self.slots = slots
        self._leases = [slot.lease(holder) for slot in slots]

    def share(self, holder: str) -> Leases:
        return Leases(self.slots, holder)

    def release(self) -> None:
        for lease in self._leases:
            lease.release()


class Slot:
    """An entry of the ring or, with `index` None, ordinary memory for a message that no entry can hold."""

    def __init__(self, ring: Ring, array: NDArray[np.uint8], index: int | None) -> None:
        self.array = array
        self.view = array.data
        self.index = index
        self._ring = ring
        self._leases: dict[str, int] = {}

    def lease(self, holder: str) -> Lease:
        """Take another lease. The caller must be sure that the slot is still leased, or it may be reused."""
        with self._ring._lock:
            if not self._leases:
                raise RuntimeError("a free slot cannot be leased")
            return Lease(self, holder)

    @property
    def holders(self) -> set[str]:
        with self._ring._lock:
            return set(self._leases)


class Claim:
    """One connection's right to take slots."""

    def __init__(self, ring: Ring, holder: str) -> None:
        self._ring = ring
        self._holder = holder
        self._overflowing = False
        self._slots_held = 0
        self._waits_for: Callable[[], bool] | None = None

    @property
    def is_keeping_up(self) -> bool:
        """Whether the connection's consumers hold so few slots that it can afford to leave its own early."""
        return self._slots_held < 2 * SLOTS_PER_CONNECTION

    def take(self, timeout_s: float) -> Lease | None:
        """Lease a free slot, or return None after `timeout_s`.

        After a timeout the claim still counts as waiting, until a later call succeeds or `stop_waiting`.
        """
        with self._ring._lock:
            return self._take_free() if self._wait(self._may_take, timeout_s) else None

    def take_overflow(self, size_bytes: int, timeout_s: float) -> Lease | None:
        """Lease ordinary memory for a message larger than a slot, or return None after `timeout_s`.

        A claim can have one such buffer at a time. Only the pages that are written take up memory.
        """
        with self._ring._lock:
            if not self._wait(self._may_overflow, timeout_s):
                return None
            pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            self._overflowing = True
            self._ring._overflows += 1
            return self._lease(Slot(self._ring, np.frombuffer(pages, np.uint8), None))

    def stop_waiting(self) -> None:
        with self._ring._lock:
            self._waits_for = None

    def take_spare(self) -> Lease | None:
        """Lease a slot for later, if one is free. Unlike `take`, a failure does not count as waiting."""
        with self._ring._lock:
            return self._take_free() if self._may_take() else None

    def leave(self) -> None:
        with self._ring._lock:
            self._ring._claims.remove(self)
            self._ring._freed.notify_all()

    def _wait(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        if not condition():
            self._waits_for = condition
            self._ring.on_full()
            if not self._ring._freed.wait_for(condition, timeout_s):
                return False
        self._waits_for = None
        return True

    def _may_overflow(self) -> bool:
        # The ring has a limit too, because an overflow buffer can outlive its connection: senders that keep
        # reconnecting could otherwise pile up buffers.
        return not self._overflowing and self._ring._overflows < self._ring.slot_count // SLOTS_PER_CONNECTION

    def _may_take(self) -> bool:
        free = len(self._ring._free)
        if self._slots_held < SLOTS_PER_CONNECTION:
            return free > 0
        # Take more than the guaranteed slots only if enough stay free for every other claim's guarantee.
        return free > sum(max(0, SLOTS_PER_CONNECTION - claim._slots_held) for claim in self._ring._claims)

    def _take_free(self) -> Lease:
        self._slots_held += 1
        # The slot freed last is the one most likely to be in the processor's cache.
        return self._lease(self._ring._free.pop())

    def _lease(self, slot: Slot) -> Lease:
        self._ring._taken_by[slot] = self
        return Lease(slot, self._holder)


class Ring:
    def __init__(self, arrays: Sequence[NDArray[np.uint8]]) -> None:
        self.slot_count = len(arrays)
        self.slot_bytes = arrays[0].size
        self.on_full: Callable[[], None] = lambda: None
        """Called when a claim finds no slot. It runs under the ring's lock, so it may only wake a thread."""
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)
        self._free = [Slot(self, array, index) for index, array in enumerate(arrays)][::-1]
        self._taken_by: dict[Slot, Claim] = {}
        self._overflows = 0
        self._claims: list[Claim] = []

    def join(self, holder: str) -> Claim | None:
        """Make a claim for a new connection, with leases in the name of `holder`.

        Returns None if the ring has too few slots for another connection.
        """
        with self._lock:
            if (len(self._claims) + 1) * SLOTS_PER_CONNECTION > self.slot_count:
                return None
            self._claims.append(Claim(self, holder))
            return self._claims[-1]

    @property
    def slots_in_use(self) -> int:
        return self.slot_count - len(self._free)

    def has_holders_besides(self, holders: frozenset[str]) -> bool:
        with self._lock:
            return not all(holders.issuperset(slot._leases) for slot in self._taken_by)

    def slots_held_by(self, holder: str) -> list[Slot]:
        """The one that was taken first comes first."""
        with self._lock:
            return [slot for slot in self._taken_by if holder in slot._leases]

    @property
    def holding_back(self) -> bool:
        """Whether a connection is not being read for want of a slot."""
        with self._lock:
            return any(claim._waits_for for claim in self._claims)

    @property
    def is_full(self) -> bool:
        """Like `holding_back`, but false as soon as a slot is free, before the connection has woken up."""
        with self._lock:
            return any(claim._waits_for and not claim._waits_for() for claim in self._claims)

    def close(self) -> None:
        """Let go of the slots. They refer back to the ring, and would wait for a garbage collection."""
        with self._lock:
            self._free.clear()
            self._taken_by.clear()

    def _take_back(self, slot: Slot) -> None:
        if (claim := self._taken_by.pop(slot, None)) is None:
            return  # the ring is closed
        if slot.index is None:
            claim._overflowing = False
            self._overflows -= 1
        else:
            claim._slots_held -= 1
            self._free.append(slot)
        self._freed.notify_all()
