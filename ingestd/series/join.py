"""Matches the ports' parts of each frame by number, and decides when a frame has waited long enough."""

import heapq
from collections import deque
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

T = TypeVar("T")

_NO_FRAME = -1


class Join(Generic[T]):
    """A frame is ready once each port has sent its part, has sent a later one, or is absent.

    A port becomes absent when it has kept a frame waiting for `wait_s`, so it delays the others only once.
    """

    def __init__(self, wait_s: float, is_new: Callable[[int], bool]) -> None:
        """`is_new` says whether a frame has not been returned by `take_ready` before."""
        self.waiting: dict[int, tuple[float, dict[str, T]]] = {}
        """By frame, the oldest first: since when it waits, and its parts by port."""
        self._wait_s = wait_s
        self._is_new = is_new
        self._numbers: list[int] = []
        self._last: dict[str, int] = {}
        self._absent: set[str] = set()
        self._highest_taken = _NO_FRAME
        self._recent: deque[tuple[float, int]] = deque()

    def add(self, port: str, number: int, part: T, now: float) -> bool:
        """Returns False if the part comes too late."""
        self._last[port] = number
        if (entry := self.waiting.get(number)) is None:
            if number <= self._highest_taken and not self._is_new(number):
                # Nobody waits for an absent port, so one that is back may always be a moment too late.
                if (recent := self._taken_since(now - self._wait_s / 2)) and number >= recent[0][1]:
                    self._absent.discard(port)
                return False
            entry = self.waiting[number] = now, {}
            heapq.heappush(self._numbers, number)
        self._absent.discard(port)
        entry[1][port] = part
        return True

    def take_ready(self, ports: Collection[str], now: float) -> list[tuple[int, dict[str, T]]]:
        """The frames that need wait no longer, in ascending order. With no `ports`, that is all."""
        if not self.waiting:
            return []
        overdue = _NO_FRAME
        for number, (since, parts) in self.waiting.items():
            if now - since < self._wait_s:
                break
            behind = {port for port in ports if self._last.get(port, _NO_FRAME) < number} - parts.keys()
            self._absent |= behind
            overdue = max(overdue, number)
        present = [self._last.get(port, _NO_FRAME) for port in ports if port not in self._absent]
        passed = max(overdue, min(present) if present else max(self._numbers))
        ready = []
        while self._numbers and (
            (number := self._numbers[0]) <= passed or len(self.waiting[number][1]) == len(ports)
        ):
            ready.append((number, self.waiting.pop(heapq.heappop(self._numbers))[1]))
        if ready:
            self._highest_taken = max(self._highest_taken, ready[-1][0])
            self._taken_since(now - self._wait_s / 2).append((now, ready[0][0]))
        return ready

    def _taken_since(self, time: float) -> deque[tuple[float, int]]:
        while self._recent and self._recent[0][0] < time:
            self._recent.popleft()
        return self._recent
