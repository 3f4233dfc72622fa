"""What both transports share: taking ring slots, passing spans on, and the signal to stop."""

import asyncio
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ingestd.config.endpoint import Endpoint, channel_names
from ingestd.config.schema import Config
from ingestd.receive.receiver import MAX_UNPARSED_MESSAGES, Receiver
from ingestd.receive.ring import Claim, Lease, Ring
from ingestd.receive.span import Connection, Span
from ingestd.receive.zmtp import MAX_PARTS
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import Wakeup

RECEIVE = "receive"
"""The holder of the lease on a slot that a connection is filling."""
# How often a waiting thread wakes, to send heartbeats and to notice the signal to stop.
TICK_S = 0.1
RECONNECT_AFTER_REFUSAL_S = 1.0

logger = logging.getLogger("ingestd.receive")


class Stopped(Exception):
    """Ends a connection's reading because the daemon is stopping."""


@dataclass
class Intake:
    """The state that all input connections share."""

    config: Config
    ring: Ring
    deliver: Callable[[Span], None]
    """Gets each connection's spans in order, on any thread. To keep the bytes, take a lease."""
    all_endpoints: list[Endpoint]
    """The input endpoints of all workers of a cluster.

    The channels' names depend on the whole list, so it must be the same on every worker.
    """
    connections: list[Connection] = field(default_factory=list)
    receivers: list[Receiver] = field(default_factory=list)
    """Those of the direct transport. Their messages are delivered when someone calls `collect`."""
    wakeup: Wakeup = field(default_factory=Wakeup)
    """Woken when there is something to collect."""
    stop_at: float = math.inf
    """Infinite until `stop`. From then on a connection ends when it falls silent, or at this time."""
    log: RateLimitedLog = field(default_factory=lambda: RateLimitedLog(logger))
    stop_requested: asyncio.Event = field(default_factory=asyncio.Event)
    _adding: threading.Lock = field(default_factory=threading.Lock)

    def stop(self, at_the_latest: float) -> None:
        self.stop_at = at_the_latest
        self.stop_requested.set()

    @property
    def stopping(self) -> bool:
        return self.stop_at != math.inf

    @property
    def has_uncollected(self) -> bool:
        return any(receiver.has_tables for receiver in self.receivers[:])

    def collect(self) -> None:
        for receiver in self.receivers[:]:
            if receiver.has_tables:
                receiver.collect()

    def add_connection(self, endpoint: Endpoint, first: Connection | None = None) -> Connection:
        """For a further sender on a bound endpoint, `first` is that endpoint's first connection."""
        channel = channel_names(self.all_endpoints)[self.all_endpoints.index(endpoint)]
        with self._adding:
            number = len(self.connections)
            connection = Connection(number, str(endpoint), channel, first.forward_index if first else number)
            self.connections.append(connection)
        return connection


class RingSink:
    """Takes slots for one connection, waiting while the ring is full or the parser is behind."""

    def __init__(self, intake: Intake, connection: Connection, claim: Claim) -> None:
        self._intake = intake
        self._connection = connection
        self._claim = claim

    def pin_thread(self, copy_thread: int = 0) -> None:
        config = self._intake.config
        if cpus := config.input.cpus:
            cpu = cpus[(self._connection.number + copy_thread * config.connection_count) % len(cpus)]
            try:
                os.sched_setaffinity(0, {cpu})
            except OSError as error:
                self._intake.log.warn("affinity", f"input.cpus: cannot run on CPU {cpu}: {error.strerror}")

    def take_slot(self) -> Lease:
        return self._wait_for(self._claim.take)

    def take_overflow(self, size_bytes: int) -> Lease:
        return self._wait_for(lambda timeout_s: self._claim.take_overflow(size_bytes, timeout_s))

    def wait_for_parser(self) -> None:
        connection = self._connection
        while connection.messages - connection.messages_parsed > MAX_UNPARSED_MESSAGES:
            self.while_held_back()
            if (began := time.monotonic()) >= self._intake.stop_at:
                return
            time.sleep(0.002)
            connection.held_back_s += time.monotonic() - began

    def on_oversized(self, count: int = 1) -> None:
        self._connection.oversized += count
        self._intake.log.warn(
            "oversized",
            f"{self._connection.endpoint}: skipped a message over input.max_message_size "
            f"({self._intake.config.input.max_message_size} bytes) or of more than {MAX_PARTS} parts",
        )

    def while_held_back(self) -> None:
        """Called at least every TICK_S while the connection is not being read."""

    def _wait_for(self, take: Callable[[float], Lease | None]) -> Lease:
        lease = take(0)
        while lease is None:
            self.while_held_back()
            began = time.monotonic()
            if began >= self._intake.stop_at:
                self._claim.stop_waiting()
                raise Stopped
            lease = take(TICK_S)
            self._connection.held_back_s += time.monotonic() - began
        return lease
