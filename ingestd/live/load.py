"""Rates from the daemon's running totals, and which stage is the limit when it falls behind."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

LIMITS = ("receive", "engine", "prepare", "upload", "compute", "download", "push", "forward", "files")
INTERVAL_S = 1.0
HISTORY = 180
_WINDOW_READINGS = 3
_HELD_BACK_SHARE = 0.02
_BUSY_SHARE = 0.7
_SATURATED_SHARE = 0.85
_LATE_S = 0.5


@dataclass(frozen=True)
class Reading:
    """Running totals, and the state of the queues, at one moment."""

    at: float
    processed: int = 0
    dropped: int = 0
    bytes_received: int = 0
    batches: int = 0
    latency_s: float = 0.0
    """The sum of all batches' latencies."""
    busy_s: dict[str, float] = field(default_factory=dict)
    held_back_s: dict[int, float] = field(default_factory=dict)
    """By connection."""
    receiving_s: dict[int, float] = field(default_factory=dict)
    """CPU time, by thread."""
    ring_share: float = 0.0
    push_share: float = 0.0
    is_disk_behind: bool = False
    """Results or series have to wait for the disk."""
    files_share: float = 0.0
    """How many of the slots in use have frames that wait for the disk."""
    unforwarded: int = 0
    unprocessed: int = 0
    batches_under_way: int = 0
    has_backlog: bool = False
    workers: list[Load] | None = None
    """In a cluster, the load that each worker has computed from its own readings."""


@dataclass(frozen=True)
class Load:
    frames_per_s: float = 0.0
    dropped_per_s: float = 0.0
    bytes_per_s: float = 0.0
    latency_s: float | None = None
    held_back: float = 0.0
    shares: dict[str, float] = field(default_factory=dict)
    """How much of the time each stage was busy. For `receive`, the busiest thread."""
    limit: str | None = None
    """The stage that keeps the daemon from keeping up, or None if it does keep up."""


def load_between(before: Reading, now: Reading) -> Load:
    span_s = now.at - before.at

    def share(earlier: dict[int, float], later: dict[int, float]) -> float:
        largest_s = max((total - earlier.get(key, 0) for key, total in later.items()), default=0)
        return min(1, largest_s / span_s)

    shares = {"receive": share(before.receiving_s, now.receiving_s)}
    shares |= {name: min(1, (total - before.busy_s[name]) / span_s) for name, total in now.busy_s.items()}
    batches = now.batches - before.batches
    latency_s = (now.latency_s - before.latency_s) / batches if batches else None
    held_back = share(before.held_back_s, now.held_back_s)
    load = Load(
        (now.processed - before.processed) / span_s,
        (now.dropped - before.dropped) / span_s,
        (now.bytes_received - before.bytes_received) / span_s,
        latency_s,
        held_back,
        shares,
    )
    if now.workers is not None:
        return _with_workers(load, now.workers, now.push_share)
    return replace(load, limit=_limit(before, now, shares, held_back, latency_s))


def _with_workers(own: Load, workers: list[Load], push_share: float) -> Load:
    """A cluster's load: `own` rates, with each stage's share taken from the worker where it is busiest."""
    shares = {"coordinator": own.shares["coordinator"]}
    for worker in workers:
        shares |= {name: max(share, shares.get(name, 0)) for name, share in worker.shares.items()}
    limit = next((worker.limit for worker in workers if worker.limit), None)
    # A worker reports "push" both for a full output and for a coordinator that falls behind. The real output
    # queue tells the two apart.
    if push_share >= (0.5 if limit == "push" else 1):
        limit = "push"
    elif limit == "push" or shares["coordinator"] >= _SATURATED_SHARE:
        limit = "coordinator"
    held_back = max((worker.held_back for worker in workers), default=0)
    return replace(own, held_back=held_back, shares=shares, limit=limit)


def _limit(
    before: Reading, now: Reading, shares: dict[str, float], held_back: float, latency_s: float | None
) -> str | None:
    # With `when_full: drop` a full ring makes room at once, so the input is held back only for moments.
    ring_was_full = held_back > _HELD_BACK_SHARE or (held_back > 0 and now.dropped > before.dropped)
    busiest = max(now.busy_s, key=shares.__getitem__)
    if now.is_disk_behind or (ring_was_full and now.files_share >= 0.5):
        return "files"
    if now.push_share >= (0.5 if ring_was_full else 1):
        return "push"
    if not ring_was_full:
        # Batches grow with the rate, so a stage that is never idle may still keep up. It is the limit only if
        # frames also wait and results come late.
        if shares[busiest] >= _SATURATED_SHARE and now.has_backlog and (latency_s or 0) > _LATE_S:
            return busiest
        return "receive" if shares["receive"] >= _SATURATED_SHARE else None
    if shares[busiest] >= _BUSY_SHARE:
        return busiest
    if now.unforwarded > now.unprocessed:
        return "forward"
    if latency_s is None and now.batches_under_way:
        return "compute"
    if latency_s is None:
        return "prepare" if now.has_backlog else None
    # Even the busiest stage was idle much of the time, so name it only if frames are still waiting.
    return busiest if now.has_backlog else None


class LoadMeter:
    def __init__(self, read: Callable[[], Reading]) -> None:
        self.load = Load()
        """Over the last few seconds."""
        self.history: deque[tuple[float, float, float]] = deque(maxlen=HISTORY)
        """Frames processed and dropped a second, and the ring's use, for each interval."""
        self._read = read
        self._readings = deque([read()], maxlen=_WINDOW_READINGS)

    async def keep_measuring(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            self.measure()

    def measure(self) -> None:
        now = self._read()
        latest = load_between(self._readings[-1], now)
        self.history.append((latest.frames_per_s, latest.dropped_per_s, now.ring_share))
        self._readings.append(now)
        self.load = load_between(self._readings[0], now)


def receiving_cpu_seconds() -> dict[int, float]:
    seconds = {}
    for thread in threading.enumerate():
        if thread.name.startswith("receive-") and thread.native_id:
            # Compute Linux's CPU clock id from the thread id, because pthread_getcpuclockid may crash on a
            # thread that has just ended.
            with contextlib.suppress(OSError):
                seconds[thread.native_id] = time.clock_gettime(~thread.native_id << 3 | 6)
    return seconds
