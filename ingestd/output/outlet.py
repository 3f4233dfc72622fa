"""Bound PUB and PUSH sockets that speak ZMTP themselves.

libzmq bounds its queues in messages, whatever their size, throws a PUSH queue away when its reader leaves,
and does not say when a message has gone out. These queues are bounded in bytes, keep what was not written,
and let forwarding send from the ring.

Each reader has a thread that writes and a thread that listens. A small message with nothing ahead of it is
written directly by the thread that calls `put`, which is quicker than waking the writing thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import socket
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ingestd.config.endpoint import Endpoint
from ingestd.receive import sockets, zmtp
from ingestd.util.clock import wait_while_progressing
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import in_thread

MAX_READERS = 256
MAX_SUBSCRIPTIONS = 1024
# The memory that Python needs for a queue entry beyond its bytes. It counts toward `queued_bytes`.
QUEUE_ENTRY_BYTES = 1024
_WRITE_BYTES = 4 << 20
_MAX_PIECES = 1024
_AT_ONCE_BYTES = 64 << 10
_AT_ONCE_READERS = 4
_WITHOUT_WAITING = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
# TCP_NOTSENT_LOWAT. With so little unsent data in the kernel, that data is still in the CPU's cache when it
# is sent. Bytes in flight do not count toward this limit.
_UNSENT_BYTES = 128 << 10

log = RateLimitedLog(logging.getLogger(__name__))

Pieces = list[bytes | memoryview]


class OutgoingMessages:
    """Whole messages in wire form."""

    __slots__ = ("pieces", "size", "topic")

    def __init__(self, pieces: Pieces, topic: bytes = b"") -> None:
        self.pieces = pieces
        self.size = sum(map(len, pieces))
        self.topic = topic

    def sent(self) -> None:
        """Called once all the bytes have been written."""

    def interrupted(self, written_bytes: int) -> None:
        """Called if the reader left after `written_bytes`.

        The `pieces` left afterwards go to the next reader.
        """


@dataclass(eq=False)
class _Reader:
    socket: socket.socket
    gone: bool = False
    taken: list[OutgoingMessages] = field(default_factory=list)
    """Entries that are being written, and have not been passed to `_settle` yet."""
    written_bytes: int = 0
    """How much of `taken` `_write_at_once` wrote before the reader's writing thread took over."""
    writing: bool = False
    pong: bytes = b""
    prefixes: list[bytes] = field(default_factory=list)
    position: int = 0
    """For PUB: the number of the next queue entry to look at, counted from the first entry ever queued."""


def without_first_bytes(pieces: Pieces, count: int) -> Pieces:
    for index, piece in enumerate(pieces):
        if count < len(piece):
            return [memoryview(piece)[count:], *pieces[index + 1 :]]
        count -= len(piece)
    return []


def write_pieces(sock: socket.socket, pieces: Pieces) -> int:
    """Write all pieces, blocking as needed.

    Returns the bytes written: fewer than all if the peer has gone.
    """
    written = 0
    with contextlib.suppress(OSError):
        while pieces:
            count = sock.sendmsg(pieces[:_MAX_PIECES], (), socket.MSG_NOSIGNAL)
            written += count
            pieces = without_first_bytes(pieces, count)
    return written


class Outlet(ABC):
    socket_type: str

    def __init__(self, endpoint: Endpoint, key: str) -> None:
        self._listener = sockets.Listener(endpoint, key)
        self._key = key
        self._changed = threading.Condition(threading.Lock())
        self._readers: list[_Reader] = []
        self._queue: deque[OutgoingMessages] = deque()
        self.queued_bytes = 0

    @property
    def reader_count(self) -> int:
        return len(self._readers)

    async def serve(self) -> None:
        try:
            await self._listener.serve(self._serve_reader)
        finally:
            self._listener.close()

    async def drain(self, deadline: float, patience_s: float = 0.0) -> None:
        """Wait until all that is queued has left this host's socket buffers.

        Past the deadline, it waits only while the queue shrinks at least once in `patience_s`.
        """

        def is_empty() -> bool:
            with self._changed:
                return not self._queue and not any(
                    r.writing or sockets.unsent_bytes(r.socket) for r in self._readers
                )

        await wait_while_progressing(is_empty, lambda: patience_s and self.queued_bytes, deadline, patience_s)

    @abstractmethod
    def _take(self, reader: _Reader) -> list[OutgoingMessages]:
        """Take the entries to write to this reader next, if there are any. Called with the lock held."""

    def _settle(self, entries: list[OutgoingMessages], written_bytes: int) -> None:  # noqa: B027
        """Account for entries after a write, which may have been partial. Called with the lock held."""

    def _subscribe(self, reader: _Reader, prefix: bytes, wanted: bool) -> None:  # noqa: B027
        pass

    def _can_write_at_once(self) -> bool:
        return len(self._queue) == 1 and self._queue[0].size <= _AT_ONCE_BYTES

    def _write_at_once(self, reader: _Reader) -> None:
        """Write the one queued entry without blocking, and leave any rest to the reader's writing thread.

        Called with the lock held, which keeps the socket from being closed meanwhile.
        """
        if not (entries := self._take(reader)):
            return
        [entry] = entries
        try:
            written = reader.socket.sendmsg(entry.pieces[:_MAX_PIECES], (), _WITHOUT_WAITING)
        except OSError:
            written = 0
        if written == entry.size:
            self._settle(entries, written)
        else:
            reader.taken, reader.written_bytes, reader.writing = entries, written, True
            self._changed.notify_all()

    async def _serve_reader(self, sock: socket.socket) -> None:
        with sock:
            try:
                await sockets.shake_hands(sock, self.socket_type)
                if len(self._readers) >= MAX_READERS:
                    raise zmtp.ProtocolError(f"it has {MAX_READERS} already")
            except (OSError, zmtp.ProtocolError) as error:
                log.warn("refused", f"{self._key}: refused a reader: {error}")
                return
            sock.setblocking(True)
            sockets.limit_unsent_bytes(sock, _UNSENT_BYTES)
            reader = _Reader(sock)
            with self._changed:
                self._readers.append(reader)
            name = self._key.removeprefix("output.")
            work = asyncio.gather(
                in_thread(f"{name}-write", lambda: self._keep_writing(reader)),
                in_thread(f"{name}-listen", lambda: self._keep_listening(reader)),
            )
            try:
                await asyncio.shield(work)
            finally:
                self._hang_up(reader)
                await work

    def _hang_up(self, reader: _Reader) -> None:
        with self._changed:
            if not reader.gone:
                reader.gone = True
                self._readers.remove(reader)
                self._changed.notify_all()
        with contextlib.suppress(OSError):
            reader.socket.shutdown(socket.SHUT_RDWR)

    def _keep_writing(self, reader: _Reader) -> None:
        while self._write_next(reader):
            pass
        self._hang_up(reader)

    def _write_next(self, reader: _Reader) -> bool:
        with self._changed:
            # Entries that `_write_at_once` left in `taken` must reach `_settle`, even if the reader has gone.
            while not reader.taken:
                if reader.gone:
                    return False
                reader.taken, reader.written_bytes = self._take(reader), 0
                if reader.taken or reader.pong:
                    break
                self._changed.wait()
            pong, reader.pong, reader.writing = reader.pong, b"", True
        entries, written = reader.taken, reader.written_bytes
        pieces = [*(piece for entry in entries for piece in entry.pieces), pong]
        written += write_pieces(reader.socket, without_first_bytes(pieces, written))
        is_whole = written == sum(entry.size for entry in entries) + len(pong)
        with self._changed:
            # After a failed write `writing` stays set, so that `put` writes nothing behind half a message.
            reader.taken, reader.writing = [], not is_whole
            self._settle(entries, written)
        return is_whole

    def _keep_listening(self, reader: _Reader) -> None:
        try:
            with reader.socket.makefile("rb") as stream:
                while head := stream.read(1):
                    size = int.from_bytes(stream.read(8 if head[0] & zmtp.LONG else 1), "big")
                    if size > zmtp.MAX_COMMAND_BYTES:
                        raise zmtp.ProtocolError(f"it sent a part of {size} bytes")
                    self._handle_part(reader, head[0], stream.read(size))
        except zmtp.ProtocolError as error:
            log.warn("reader", f"{self._key}: hung up on a reader: {error}")
        except OSError:
            pass
        self._hang_up(reader)

    def _handle_part(self, reader: _Reader, flags: int, body: bytes) -> None:
        name, data = zmtp.split_command(body) if flags & zmtp.COMMAND else (body[:1], body[1:])
        if name == b"PING":
            with self._changed:
                reader.pong = zmtp.pong(data)
                self._changed.notify_all()
        elif name in (b"SUBSCRIBE", b"\x01", b"CANCEL", b"\x00"):
            self._subscribe(reader, data, name in (b"SUBSCRIBE", b"\x01"))


class PushOutlet(Outlet):
    """A PUSH socket. Each entry goes to one reader, and stays queued until a reader takes it.

    The queue has no limit of its own: the caller must bound `queued_bytes`.
    """

    socket_type = "PUSH"

    def put(self, entry: OutgoingMessages) -> None:
        with self._changed:
            self._queue.append(entry)
            self.queued_bytes += entry.size + QUEUE_ENTRY_BYTES
            if self._can_write_at_once() and (
                idle := next((r for r in self._readers if not r.writing), None)
            ):
                # Move this reader to the end of the list, so that readers take turns.
                self._readers.append(self._readers.pop(self._readers.index(idle)))
                self._write_at_once(idle)
            else:
                self._changed.notify()

    def _take(self, reader: _Reader) -> list[OutgoingMessages]:
        taken: list[OutgoingMessages] = []
        size = 0
        while self._queue and size < _WRITE_BYTES:
            taken.append(self._queue.popleft())
            size += taken[-1].size + QUEUE_ENTRY_BYTES
        return taken

    def _settle(self, entries: list[OutgoingMessages], written_bytes: int) -> None:
        unsent = []
        for entry in entries:
            size = entry.size
            if written_bytes >= size:
                entry.sent()
                self.queued_bytes -= size + QUEUE_ENTRY_BYTES
            else:
                entry.interrupted(max(0, written_bytes))
                self.queued_bytes -= size - entry.size
                unsent.append(entry)
            written_bytes -= size
        if unsent:
            self._queue.extendleft(reversed(unsent))
            self._changed.notify_all()


class PubOutlet(Outlet):
    """A PUB socket. All readers share one queue, each with its own position in it.

    When the queue is over its limit, the oldest entries are dropped, and slow readers miss them.
    """

    socket_type = "PUB"

    def __init__(
        self, endpoint: Endpoint, key: str, limit_bytes: int, on_subscribe: Callable[[bytes], None]
    ) -> None:
        super().__init__(endpoint, key)
        self._limit_bytes = limit_bytes
        self._on_subscribe = on_subscribe
        self._first_position = 0
        self._largest_bytes = 0

    def put(self, entry: OutgoingMessages) -> None:
        with self._changed:
            if not any(entry.topic.startswith(tuple(reader.prefixes)) for reader in self._readers):
                return
            # The largest entry is allowed on top of the limit. Otherwise one huge summary would push all
            # other messages out of the queue, and the next message would push the summary out.
            self._largest_bytes = max(self._largest_bytes if self._queue else 0, entry.size)
            self._queue.append(entry)
            self.queued_bytes += entry.size + QUEUE_ENTRY_BYTES
            while self.queued_bytes > self._limit_bytes + self._largest_bytes:
                self._forget_oldest()
            if self._can_write_at_once() and len(self._readers) <= _AT_ONCE_READERS:
                for reader in self._readers:
                    if not reader.writing:
                        self._write_at_once(reader)
            else:
                self._changed.notify_all()

    def _take(self, reader: _Reader) -> list[OutgoingMessages]:
        taken: list[OutgoingMessages] = []
        size, prefixes = 0, tuple(reader.prefixes)
        reader.position = max(reader.position, self._first_position)
        unread = self._first_position + len(self._queue) - reader.position
        # Index from the newest end. A reader that keeps up is near it, and should not have to step over the
        # backlog of a stalled reader.
        for entry in reversed(list(itertools.islice(reversed(self._queue), unread))):
            if size >= _WRITE_BYTES:
                break
            reader.position += 1
            if entry.topic.startswith(prefixes):
                taken.append(entry)
                size += entry.size + QUEUE_ENTRY_BYTES
        self._forget_read()
        return taken

    def _subscribe(self, reader: _Reader, prefix: bytes, wanted: bool) -> None:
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

    def _hang_up(self, reader: _Reader) -> None:
        super()._hang_up(reader)
        with self._changed:
            self._forget_read()

    def _forget_read(self) -> None:
        slowest = min((reader.position for reader in self._readers), default=sys.maxsize)
        while self._queue and self._first_position < slowest:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        self.queued_bytes -= self._queue.popleft().size + QUEUE_ENTRY_BYTES
        self._first_position += 1
