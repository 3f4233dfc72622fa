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
from ingestd.receive.reader import MAX_PARTS
from ingestd.receive.ring import Claim, Lease, Ring
from ingestd.receive.span import Connection, Span
from ingestd.util.logs import RateLimitedLog

RECEIVE = "receive"
"""The holder of the lease on a slot that a connection is filling."""
# How often a waiting thread wakes, to send heartbeats and to notice the signal to stop.
TICK_S = 0.1
RECONNECT_AFTER_REFUSAL_S = 1.0
# A connection is held back when it is this many messages ahead of the parser. Otherwise the ring could hold
# millions of tiny messages, too many to enter in the ledgers when the daemon has to stop.
MAX_UNPARSED_MESSAGES = 24576

logger = logging.getLogger("ingestd.receive")


class Stopped(Exception):
    """Ends a connection's reading because the daemon is stopping."""


@dataclass
class Intake:
    """The state that all input connections share."""

    config: Config
    ring: Ring
    deliver: Callable[[Span], None]
    """Receives each span, on the connection's thread. To keep the bytes after the call, take a lease."""
    all_endpoints: list[Endpoint]
    """The input endpoints of all workers of a cluster.

    The channels' names depend on the whole list, so it must be the same on every worker.
    """
    connections: list[Connection] = field(default_factory=list)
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

    def add_connection(self, endpoint: Endpoint, first: Connection | None = None) -> Connection:
        """For a further sender on a bound endpoint, `first` is that endpoint's first connection."""
        channel = channel_names(self.all_endpoints)[self.all_endpoints.index(endpoint)]
        with self._adding:
            number = len(self.connections)
            connection = Connection(number, str(endpoint), channel, first.forward_index if first else number)
            self.connections.append(connection)
        return connection


class RingSink:
    """Takes slots for one connection, waiting while the ring is full, and passes its spans on."""

    def __init__(self, intake: Intake, connection: Connection, claim: Claim) -> None:
        self._intake = intake
        self._connection = connection
        self._claim = claim

    def pin_thread(self) -> None:
        if cpus := self._intake.config.input.cpus:
            cpu = cpus[self._connection.number % len(cpus)]
            try:
                os.sched_setaffinity(0, {cpu})
            except OSError as error:
                self._intake.log.warn("affinity", f"input.cpus: cannot run on CPU {cpu}: {error.strerror}")

    def take_slot(self) -> Lease:
        return self._wait_for(self._claim.take)

    def take_overflow(self, size_bytes: int) -> Lease:
        return self._wait_for(lambda timeout_s: self._claim.take_overflow(size_bytes, timeout_s))

    def has_spare_slot(self) -> bool:
        return self._claim.has_spare

    def deliver(self, span: Span) -> None:
        self._connection.messages += len(span.message_ends)
        self._intake.deliver(span)
        connection = self._connection
        while connection.messages - connection.messages_parsed > MAX_UNPARSED_MESSAGES:
            self.while_held_back()
            if (began := time.monotonic()) >= self._intake.stop_at:
                return
            time.sleep(0.002)
            connection.held_back_s += time.monotonic() - began

    def on_oversized(self) -> None:
        self._connection.oversized += 1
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
