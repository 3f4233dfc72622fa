"""The socket of `output.publish`."""

import itertools
import sys
from collections.abc import Callable

from ingestd.config.access import OutputCurve
from ingestd.config.endpoint import Endpoint
from ingestd.output.outlet import QUEUE_ENTRY_BYTES, WRITE_BYTES, OutgoingMessages, Outlet, Reader
from ingestd.receive import zmtp

MAX_SUBSCRIPTIONS = 1024
_AT_ONCE_READERS = 4


class PubOutlet(Outlet):
    """A PUB socket. All readers share one queue, each with its own position in it.

    When the queue is over its limit, the oldest entries are dropped, and slow readers miss them.
    """

    socket_type = "PUB"

    def __init__(
        self,
        endpoint: Endpoint,
        key: str,
        limit_bytes: int,
        on_subscribe: Callable[[bytes], None],
        curve: OutputCurve | None = None,
    ) -> None:
        super().__init__(endpoint, key, curve)
        self._limit_bytes = limit_bytes
        self._on_subscribe = on_subscribe
        self._first_position = 0
        self._largest_bytes = 0

    @property
    def reader_count(self) -> int:
        """Only those that have subscribed, so that a script can wait until its reader will miss nothing."""
        return sum(bool(reader.prefixes) for reader in self._readers[:])

    def has_subscriber(self, topic: bytes) -> bool:
        """Whether any reader would get a message of this topic now. It takes no lock."""
        return any(_matches(topic, reader.prefixes) for reader in self._readers[:])

    def put(self, entry: OutgoingMessages) -> None:
        with self._changed:
            if not self.has_subscriber(entry.topic):
                return
            # The largest entry is allowed on top of the limit. Otherwise one huge summary would push all
            # other messages out of the queue, and the next message would push the summary out.
            self._largest_bytes = max(self._largest_bytes if self._queue else 0, entry.size)
            self._queue.append(entry)
            self.queued_bytes += entry.size + QUEUE_ENTRY_BYTES
            while self.queued_bytes > self._limit_bytes + self._largest_bytes:
                self._drop_oldest()
            if self._can_write_at_once() and len(self._readers) <= _AT_ONCE_READERS:
                for reader in self._readers:
                    if not reader.writing:
                        self._write_at_once(reader)
            else:
                self._changed.notify_all()

    def _take(self, reader: Reader) -> list[OutgoingMessages]:
        taken: list[OutgoingMessages] = []
        size = 0
        reader.position = max(reader.position, self._first_position)
        unread = self._first_position + len(self._queue) - reader.position
        # Index from the newest end. A reader that keeps up is near it, and should not have to step over the
        # backlog of a stalled reader.
        for entry in reversed(list(itertools.islice(reversed(self._queue), unread))):
            if size >= WRITE_BYTES:
                break
            reader.position += 1
            if _matches(entry.topic, reader.prefixes):
                taken.append(entry)
                size += entry.size + QUEUE_ENTRY_BYTES
        self._forget_read()
        return taken

    def _subscribe(self, reader: Reader, prefix: bytes, wanted: bool) -> None:
        with self._changed:
            if not reader.prefixes:
                reader.position = self._first_position + len(self._queue)
            if wanted and prefix not in reader.prefixes:
                if len(reader.prefixes) == MAX_SUBSCRIPTIONS:
                    raise zmtp.ProtocolError(f"it has more than {MAX_SUBSCRIPTIONS} subscriptions")
                reader.prefixes.append(prefix)
            elif not wanted and prefix in reader.prefixes:
                reader.prefixes.remove(prefix)
        if wanted:
            self._on_subscribe(prefix)

    def _hang_up(self, reader: Reader) -> None:
        with self._changed:
            if not reader.gone and reader.prefixes:
                unread = itertools.islice(self._queue, max(0, reader.position - self._first_position), None)
                reader.messages_missed += sum(_matches(one.topic, reader.prefixes) for one in unread)
                reader.prefixes = []
        super()._hang_up(reader)
        with self._changed:
            self._forget_read()

    def _log_departure(self, reader: Reader, *, is_stopping: bool) -> None:
        count = reader.messages_missed
        missed = f", and has missed at least {count} messages" if count else ""
        if not is_stopping:
            self._log.info("departure", f"{self._key}: a reader has left: {reader.name}{missed}")
        elif missed:
            self._log.warn("loss", f"{self._key}: the reader {reader.name} is behind at the stop{missed}")

    def _drop_oldest(self) -> None:
        topic = self._queue[0].topic
        for reader in self._readers:
            if reader.position <= self._first_position and _matches(topic, reader.prefixes):
                reader.messages_missed += 1
                if reader.messages_missed == 1:
                    self._log.warn(
                        "slow",
                        f"{self._key}: the reader {reader.name} is too slow, and misses messages; have it "
                        "subscribe to fewer topics, or read output.push",
                    )
        self._forget_oldest()

    def _forget_read(self) -> None:
        slowest = min((reader.position for reader in self._readers), default=sys.maxsize)
        while self._queue and self._first_position < slowest:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        self.queued_bytes -= self._queue.popleft().size + QUEUE_ENTRY_BYTES
        self._first_position += 1


def _matches(topic: bytes, prefixes: list[bytes]) -> bool:
    """Progress can be large and costs work, so a subscription to everything does not ask for it."""
    return topic.startswith(tuple(filter(None, prefixes) if topic.startswith(b"progress/") else prefixes))
