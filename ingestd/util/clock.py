"""Timers that do not expire just because the process was paused."""

import asyncio
import time
from collections.abc import Callable

_POLL_S = 0.005


class Stopwatch:
    """Measures time, leaving out pauses of the process (SIGSTOP, a debugger, a suspended machine).

    It must be read regularly. A gap between two readings counts for `longest_gap_s` at most.
    """

    def __init__(self, longest_gap_s: float = 0.25) -> None:
        self._longest_gap_s = longest_gap_s
        self._read_at = time.monotonic()
        self._elapsed_s = 0.0

    def read(self) -> float:
        """Seconds since the last restart."""
        now = time.monotonic()
        self._elapsed_s += min(now - self._read_at, self._longest_gap_s)
        self._read_at = now
        return self._elapsed_s

    def restart(self) -> float:
        """Reset to zero, and return the seconds measured until now."""
        elapsed_s, self._elapsed_s = self.read(), 0.0
        return elapsed_s


async def wait_while_progressing(
    is_done: Callable[[], bool], progress: Callable[[], object], deadline: float, patience_s: float
) -> bool:
    """Wait until `is_done()` is true. Returns False if the wait was given up.

    The wait is given up once `deadline` has passed and the value of `progress()` has then stayed the same for
    `patience_s`.
    """
    stalled, seen = Stopwatch(), progress()
    while not is_done():
        if (current := progress()) != seen or time.monotonic() < deadline:
            seen = current
            stalled.restart()
        elif stalled.read() >= patience_s:
            return False
        await asyncio.sleep(_POLL_S)
    return True
