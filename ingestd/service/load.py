"""Rates from the daemon's running totals, and which stage is the limit when it falls behind."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ingestd.service.tap import Tap

if TYPE_CHECKING:
    from ingestd.daemon import Daemon

LIMITS = ("receive", "engine", "prepare", "upload", "compute", "download", "push", "forward")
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
    busy_s: dict[str, float] = field(default_factory=dict)
    held_back_s: dict[int, float] = field(default_factory=dict)
    """By connection."""
    receiving_s: dict[int, float] = field(default_factory=dict)
    """CPU time, by thread."""
    ring_share: float = 0.0
    push_share: float = 0.0
    unforwarded: int = 0
    unprocessed: int = 0
    batches_under_way: int = 0
    has_backlog: bool = False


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
    return Load(
        (now.processed - before.processed) / span_s,
        (now.dropped - before.dropped) / span_s,
        (now.bytes_received - before.bytes_received) / span_s,
        latency_s,
        held_back,
        shares,
        _limit(before, now, shares, held_back, latency_s),
    )


def _limit(
    before: Reading, now: Reading, shares: dict[str, float], held_back: float, latency_s: float | None
) -> str | None:
    # With `when_full: drop` a full ring makes room at once, so the input is held back only for moments.
    ring_was_full = held_back > _HELD_BACK_SHARE or (held_back > 0 and now.dropped > before.dropped)
    busiest = max(now.busy_s, key=shares.__getitem__)
    if now.push_share >= (0.5 if ring_was_full else 1):
        return "push"
    if not ring_was_full:
        # Batches grow with the rate, so a stage that is never idle may well keep up. Then no frame is late.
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
    # A hold-up that has cleared is not worth naming a stage for that was mostly idle.
    return busiest if now.has_backlog else None


class LoadMeter:
    def __init__(self, daemon: Daemon, tap: Tap) -> None:
        self.load = Load()
        """Over the last few seconds."""
        self.history: deque[tuple[float, float, float]] = deque(maxlen=HISTORY)
        """Frames processed and dropped a second, and the ring's use, for each interval."""
        self._daemon = daemon
        self._tap = tap
        self._readings = deque([self._read()], maxlen=_WINDOW_READINGS)

    def measure(self) -> None:
        now = self._read()
        latest = load_between(self._readings[-1], now)
        self.history.append((latest.frames_per_s, latest.dropped_per_s, now.ring_share))
        self._readings.append(now)
        self.load = load_between(self._readings[0], now)

    def _read(self) -> Reading:
        daemon, tap = self._daemon, self._tap
        counters, connections, push = daemon.engine.counters, daemon.intake.connections, daemon.results.push
        settled = counters.processed + counters.dropped + counters.corrupt + counters.duplicate
        return Reading(
            at=time.monotonic(),
            processed=counters.processed,
            dropped=counters.dropped,
            bytes_received=sum(connection.bytes_received for connection in connections),
            batches=tap.batches,
            latency_s=tap.latency_s.total,
            busy_s=busy_seconds(daemon),
            held_back_s={connection.number: connection.held_back_s for connection in connections},
            receiving_s=_receiving_cpu_seconds(),
            ring_share=daemon.ring.slots_in_use / daemon.ring.slot_count,
            push_share=push.queued_bytes / daemon.config.output.queue_size if push else 0,
            unforwarded=daemon.forwarder.unforwarded,
            unprocessed=counters.received - settled,
            batches_under_way=counters.batches - tap.batches,
            has_backlog=daemon.engine.scheduler.has_backlog,
        )


def busy_seconds(daemon: Daemon) -> dict[str, float]:
    return {"engine": daemon.engine.busy_s} | daemon.assembly.pipeline.busy_s


def _receiving_cpu_seconds() -> dict[int, float]:
    seconds = {}
    for thread in threading.enumerate():
        if thread.name.startswith("receive-") and thread.native_id:
            # Linux's clock for a thread's id. pthread_getcpuclockid may crash on one that has just ended.
            with contextlib.suppress(OSError):
                seconds[thread.native_id] = time.clock_gettime(~thread.native_id << 3 | 6)
    return seconds
