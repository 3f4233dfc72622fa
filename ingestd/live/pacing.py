"""Decides when the engine parses new spans, and how it waits in between. The caller passes the time in."""

import enum
import math
from typing import NamedTuple

from ingestd.receive.ring import Ring

FAST_MESSAGES_PER_S, FAST_BYTES_PER_S = 2000, 1e9
# A round costs much the same for one frame as for ten. On a fast stream, rounds therefore begin at least
# this far apart. Without that, the engine would take a whole core at any rate.
ROUND_S = 0.002
# Longer rounds take a third of the CPU time. `copy_threads: 0` asks for that, and the threads of
# `transport: libzmq` need it, since they take the GIL for each message.
LONG_ROUND_S = 0.012
# On a slow stream the engine spins this long for a batch, since a GPU is done before a sleeping thread wakes.
SPIN_S = 0.001
# A core that has idled processes the next frame more slowly, so the engine spins between frames that are this
# close. At such a rate the core is a third busy anyway.
AWAKE_S = 0.003
MIN_POLL_S, MAX_POLL_S = 0.0002, 0.002


class WaitMode(enum.Enum):
    SPIN = enum.auto()
    SLEEP_UNTIL_WOKEN = enum.auto()
    """Sleep, but wake early when a span or other work comes."""
    SLEEP = enum.auto()


class Wait(NamedTuple):
    mode: WaitMode
    seconds: float


class Pacing:
    def __init__(self, ring: Ring, round_s: float, *, may_spin: bool) -> None:
        """`may_spin` is false for a CPU device, which needs the core that spinning would take."""
        self.next_intake_at = 0.0
        self._ring = ring
        self._round_s = round_s
        self._may_spin = may_spin
        self._is_fast = False
        self._last_intake_at = self._awake_until = -math.inf

    def note_intake(self, messages: int, size: int, now: float, *, is_behind: bool) -> None:
        """Record a round that parsed `messages` and `size` bytes."""
        ring, interval_s = self._ring, now - self._last_intake_at
        self._last_intake_at = now
        self._is_fast = messages > 2 and (
            messages > FAST_MESSAGES_PER_S * interval_s or size > FAST_BYTES_PER_S * interval_s
        )
        if self._may_spin and not self._is_fast and interval_s < AWAKE_S:
            self._awake_until = now + AWAKE_S
        if self._is_fast and not is_behind and 4 * ring.slots_in_use <= 3 * ring.slot_count:
            self.next_intake_at = now + self._round_s

    def for_batch(self, now: float, submitted_at: float) -> Wait:
        """How to wait for the batch that was submitted at `submitted_at`."""
        age_s = now - submitted_at
        if self._may_spin and not self._is_fast and age_s < SPIN_S:
            return Wait(WaitMode.SPIN, SPIN_S - age_s)
        shortest_s = 2 * MIN_POLL_S if self._is_fast else MIN_POLL_S
        return self.for_at_most(now, min(MAX_POLL_S, max(shortest_s, age_s / 4)))

    def for_input(self, now: float, timeout_s: float) -> Wait:
        """How to wait for input when the engine has nothing else to do."""
        if now < self._awake_until:
            return Wait(WaitMode.SPIN, self._awake_until - now)
        return self.for_at_most(now, timeout_s)

    def for_at_most(self, now: float, timeout_s: float) -> Wait:
        """How to wait without spinning. Until the next round is due, new spans do not end the wait."""
        if now < self.next_intake_at:
            return Wait(WaitMode.SLEEP, min(timeout_s, MAX_POLL_S, self.next_intake_at - now))
        return Wait(WaitMode.SLEEP_UNTIL_WOKEN, timeout_s)
