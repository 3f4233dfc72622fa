"""What the bound PUB and PUSH sockets share. They speak ZMTP themselves.

libzmq bounds its queues in messages, whatever their size, throws a PUSH queue away when its reader leaves,
and does not say when a message has gone out. These queues are bounded in bytes, keep what was not written,
and let forwarding send from the ring.

Each reader has a thread that writes and a thread that listens. A small message with nothing ahead of it is
written directly by the thread that calls `put`, which is quicker than waking the writing thread.
With `output.curve`, a reader's socket leads into a tunnel that encrypts, and all else stays the same.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import select
import socket
import threading
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field

from ingestd.config.access import OutputCurve
from ingestd.config.endpoint import Endpoint
from ingestd.output.curve import CurveGate, Tunnel
from ingestd.receive import sockets, zmtp
from ingestd.util.clock import wait_while_progressing
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import in_thread

MAX_READERS = 256
# The memory that Python needs for a queue entry beyond its bytes. It counts toward `queued_bytes`.
QUEUE_ENTRY_BYTES = 1024
WRITE_BYTES = 4 << 20
_MAX_PIECES = 1024
_AT_ONCE_BYTES = 64 << 10
_WITHOUT_WAITING = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
# TCP_NOTSENT_LOWAT. With so little unsent data in the kernel, that data is still in the CPU's cache when it
# is sent. Bytes in flight do not count toward this limit.
_UNSENT_BYTES = 128 << 10

logger = logging.getLogger(__name__)

Pieces = list[bytes | memoryview]


class OutgoingMessages:
    """Whole messages in wire form."""

    __slots__ = ("count", "pieces", "size", "topic")

    def __init__(self, pieces: Pieces, topic: bytes = b"", count: int = 1) -> None:
        self.count = count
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
class Reader:
    socket: socket.socket
    name: str
    tunnel: Tunnel | None = None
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
    messages_written: int = 0
    """For PUSH."""
    messages_missed: int = 0
    """For PUB: those of its topics that left the queue before it had taken them."""
    unsent_bytes: int = 0
    """What had been written to its socket, and had not reached it when it left."""

    def bytes_under_way(self) -> int:
        """What has been written to its socket, and has not reached it yet."""
        return sockets.unsent_bytes(self.socket) + (self.tunnel.unsent_bytes if self.tunnel else 0)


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

    def __init__(self, endpoint: Endpoint, key: str, curve: OutputCurve | None) -> None:
        self._gate = CurveGate(curve, self.socket_type) if curve else None
        self._listener = sockets.Listener(endpoint, key)
        self._key = key
        self._log = RateLimitedLog(logger)
        self._changed = threading.Condition(threading.Lock())
        self._readers: list[Reader] = []
        self._leaving: set[Reader] = set()
        """Those that have gone in the middle of a write, until `_settle` has been told."""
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
                return not self._queue and not any(r.writing or r.bytes_under_way() for r in self._readers)

        await wait_while_progressing(is_empty, lambda: patience_s and self.queued_bytes, deadline, patience_s)

    @abstractmethod
    def _take(self, reader: Reader) -> list[OutgoingMessages]:
        """Take the entries to write to this reader next, if there are any. Called with the lock held."""

    @abstractmethod
    def _log_departure(self, reader: Reader, *, is_stopping: bool) -> None:
        """Say that a reader has left, and what it may have lost. With `is_stopping`, the daemon hung up."""

    def _log_arrival(self, reader: Reader) -> None:
        self._log.info("arrival", f"{self._key}: a reader has connected: {reader.name}")

    def _settle(self, reader: Reader, entries: list[OutgoingMessages], written_bytes: int) -> None:  # noqa: B027
        """Account for entries after a write, which may have been partial. Called with the lock held."""

    def _subscribe(self, reader: Reader, prefix: bytes, wanted: bool) -> None:  # noqa: B027
        pass

    def _can_write_at_once(self) -> bool:
        return len(self._queue) == 1 and self._queue[0].size <= _AT_ONCE_BYTES

    def _write_at_once(self, reader: Reader) -> None:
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
            self._settle(reader, entries, written)
        else:
            reader.taken, reader.written_bytes, reader.writing = entries, written, True
            self._changed.notify_all()

    async def _serve_reader(self, sock: socket.socket) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.enter_context(sock)
            peer = "a peer that has gone"
            try:
                peer = sockets.peer_name(sock)
                if self._gate:
                    tunnel = await cleanup.enter_async_context(self._gate.admit(sock))
                    reader = Reader(tunnel.socket, f"{peer} ({tunnel.reader_name})", tunnel)
                else:
                    await sockets.shake_hands(sock, self.socket_type)
                    reader = Reader(sock, peer)
                if len(self._readers) >= MAX_READERS:
                    raise zmtp.ProtocolError(f"it has {MAX_READERS} already")
            except (OSError, zmtp.ProtocolError) as error:
                self._log.warn("refused", f"{self._key}: refused a reader: {error} ({peer})")
                return
            reader.socket.setblocking(True)
            sockets.limit_unsent_bytes(sock, _UNSENT_BYTES)
            with self._changed:
                self._readers.append(reader)
            self._log_arrival(reader)
            name = self._key.removeprefix("output.")
            work = asyncio.gather(
                in_thread(f"{name}-write", lambda: self._keep_writing(reader)),
                in_thread(f"{name}-listen", lambda: self._keep_listening(reader)),
            )
            try:
                await asyncio.shield(work)
            finally:
                is_stopping = not reader.gone
                self._hang_up(reader)
                await work
                self._log_departure(reader, is_stopping=is_stopping)

    def _hang_up(self, reader: Reader) -> None:
        with self._changed:
            if not reader.gone:
                reader.gone, reader.unsent_bytes = True, reader.bytes_under_way()
                self._readers.remove(reader)
                if reader.taken:
                    self._leaving.add(reader)
                self._changed.notify_all()
        with contextlib.suppress(OSError):
            reader.socket.shutdown(socket.SHUT_RDWR)

    def _keep_writing(self, reader: Reader) -> None:
        while self._write_next(reader):
            pass
        self._hang_up(reader)

    def _write_next(self, reader: Reader) -> bool:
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
            self._settle(reader, entries, written)
            if reader in self._leaving:
                self._leaving.remove(reader)
                self._changed.notify_all()
        return is_whole

    def _keep_listening(self, reader: Reader) -> None:
        # A thread that sleeps in a read is woken whenever the socket has room to write. One in poll is not.
        readable = select.poll()
        readable.register(reader.socket, select.POLLIN)

        def read(count: int) -> bytes:
            return reader.socket.recv(count, socket.MSG_WAITALL) if count else b""

        try:
            while readable.poll() and (head := read(1)):
                size = int.from_bytes(read(8 if head[0] & zmtp.LONG else 1), "big")
                if size > zmtp.MAX_COMMAND_BYTES:
                    raise zmtp.ProtocolError(f"it sent a part of {size} bytes")
                self._handle_part(reader, head[0], read(size))
        except zmtp.ProtocolError as error:
            self._log.warn("reader", f"{self._key}: hung up on a reader: {error}")
        except OSError:
            pass
        self._hang_up(reader)

    def _handle_part(self, reader: Reader, flags: int, body: bytes) -> None:
        name, data = zmtp.split_command(body) if flags & zmtp.COMMAND else (body[:1], body[1:])
        if name == b"PING":
            with self._changed:
                reader.pong = zmtp.pong(data)
                self._changed.notify_all()
        elif name in (b"SUBSCRIBE", b"\x01", b"CANCEL", b"\x00"):
            self._subscribe(reader, data, name in (b"SUBSCRIBE", b"\x01"))
