"""`transport: direct`: from the socket straight into the ring.

The event loop connects, accepts and shakes hands. Each connection is then read by a thread of its own,
because the kernel's copy out of the socket limits the rate, and the event loop could use only one core.
"""

import asyncio
import contextlib
import logging
import socket
import time

from ingestd.config.endpoint import Endpoint
from ingestd.receive import sockets, zmtp
from ingestd.receive.intake import RECEIVE, RECONNECT_AFTER_REFUSAL_S, TICK_S, Intake, RingSink, Stopped
from ingestd.receive.reader import MessageReader
from ingestd.receive.ring import Claim
from ingestd.receive.span import Connection
from ingestd.util.limits import SLOTS_PER_CONNECTION
from ingestd.util.threads import in_thread

RECONNECT_S = 0.1
_WAIT_FOR_ALL_BYTES = 64 << 10

logger = logging.getLogger(__name__)


class _ReadCoalescer:
    """Decides when to read several large messages in one call.

    Each return from a read has to win the GIL back, which on a fast stream costs a third of the rate.
    Such a coalesced read delays its first frames, so slower streams are read message by message.
    """

    FAST_BYTES_PER_S = 1e9
    BACKLOG_BYTES = 2 << 20
    COALESCE_S = 0.004
    # SO_RCVLOWAT during coalesced reads: the kernel wakes the thread for this much, not for each packet.
    LOW_WATER_BYTES = 256 << 10
    # The rate is measured each time this much has been read.
    WINDOW_BYTES = 12 << 20

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._window_bytes = 0
        self._window_began = 0.0
        self.coalesce_bytes = 0

    def note(self, count: int, now: float) -> None:
        """Count `count` received bytes. After each window, switch coalescing on or off to suit the rate."""
        self._window_bytes += count
        if self._window_bytes < self.WINDOW_BYTES:
            return
        rate = self._window_bytes / max(1e-6, now - self._window_began)
        self._window_bytes, self._window_began = 0, now
        # A thread that is starved of the GIL also measures a low rate. The backlog in its socket shows that
        # the stream is fast all the same.
        if rate < self.FAST_BYTES_PER_S and sockets.unread_bytes(self._socket) < self.BACKLOG_BYTES:
            self.stop_coalescing()
            return
        if not self.coalesce_bytes:
            # At the end of a series too few bytes come to fill a coalesced read, so the read needs a short
            # timeout.
            sockets.set_receive_timeout(self._socket, self.COALESCE_S)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, self.LOW_WATER_BYTES)
        self.coalesce_bytes = int(4 * max(rate, self.FAST_BYTES_PER_S) * self.COALESCE_S)

    def stop_coalescing(self) -> bool:
        """Go back to reading message by message. Returns whether reads were being coalesced."""
        was_on, self.coalesce_bytes = self.coalesce_bytes > 0, 0
        if was_on:
            sockets.set_receive_timeout(self._socket, TICK_S)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        return was_on


class _Receiver(RingSink):
    """Reads one established connection until it ends."""

    def __init__(
        self, intake: Intake, connection: Connection, claim: Claim, sock: socket.socket, knows_ping: bool
    ) -> None:
        super().__init__(intake, connection, claim)
        self._socket = sock
        self._knows_ping = knows_ping
        self._unsent = b""
        self._last_pong = 0.0
        settings = intake.config.input
        self._silent_ticks_allowed = round(settings.heartbeat_timeout / TICK_S)
        self._reader = MessageReader(connection, self, intake.ring.slot_bytes, settings.max_message_size)

    def run(self) -> str:
        """Read on the calling thread until the connection ends, and return the reason for the log."""
        self.pin_thread()
        try:
            self._socket.setblocking(True)
            sockets.set_receive_timeout(self._socket, TICK_S)
            if self._intake.config.input.socket == "sub":
                self._socket.sendall(zmtp.SUBSCRIBE_TO_ALL)
            self._read()
            cause = "closed by the peer"
        except Stopped:
            cause = "stopping"
        except (OSError, zmtp.ProtocolError) as error:
            cause = str(error)
        finally:
            self._reader.close()
        return f"{cause}, in the middle of a message" if self._reader.mid_message else cause

    def _read(self) -> None:
        reader, connection, intake = self._reader, self._connection, self._intake
        receive_into = self._socket.recv_into
        silent_ticks = 0
        coalescer = _ReadCoalescer(self._socket)
        while True:
            buffer = reader.buffer(coalescer.coalesce_bytes)
            try:
                if reader.bytes_due >= _WAIT_FOR_ALL_BYTES:
                    count = receive_into(buffer, reader.bytes_due, socket.MSG_WAITALL)
                else:
                    count = receive_into(buffer)
            except BlockingIOError:
                if coalescer.stop_coalescing():
                    continue
                silent_ticks += 1
                self._on_silence(silent_ticks)
                continue
            if count == 0:
                return
            silent_ticks = 0
            connection.bytes_received += count
            now = time.monotonic()
            coalescer.note(count, now)
            reader.advance(count)
            if now >= intake.stop_at:
                raise Stopped

    def _on_silence(self, ticks: int) -> None:
        if self._intake.stopping:
            raise Stopped
        allowed = self._silent_ticks_allowed
        if not allowed:
            return
        if ticks >= allowed and (self._knows_ping or self._reader.mid_message):
            raise zmtp.ProtocolError(f"silent for {ticks * TICK_S:.1f} s (input.heartbeat_timeout)")
        if self._knows_ping and ticks % max(1, allowed // 4) == 0:
            self._send(zmtp.PING)

    def on_command(self, name: bytes, data: bytes) -> None:
        if name == b"PING":
            self._knows_ping = True
            self._send(zmtp.pong(data))

    def while_held_back(self) -> None:
        # The sender's PING is stuck behind the data that we are not reading. Send a PONG unasked, or the
        # sender's heartbeat would time out and it would hang up.
        now = time.monotonic()
        if self._knows_ping and now - self._last_pong >= TICK_S / 2:
            self._last_pong = now
            self._send(zmtp.pong())

    def _send(self, command: bytes) -> None:
        """Send a PING or PONG without blocking.

        If an earlier command is still partly unsent, only its rest is sent: any traffic satisfies a
        heartbeat.
        """
        self._unsent = self._unsent or command
        # Errors are ignored: the next read reports a broken link, after delivering the data that did arrive.
        with contextlib.suppress(OSError):
            self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_DONTWAIT) :]


class DirectTransport:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        settings = intake.config.input
        self._socket_type = settings.socket.upper()
        self._reading = 0
        self._listeners: list[sockets.Listener] = []
        self._outgoing: list[tuple[Endpoint, Connection]] = []
        for endpoint in settings.endpoints:
            if settings.bind:
                self._listeners.append(sockets.Listener(endpoint, "input.endpoints"))
            else:
                self._outgoing += [
                    (endpoint, intake.add_connection(endpoint)) for _ in range(settings.connections)
                ]

    async def run(self) -> None:
        """Receive until the intake is told to stop and every connection has ended."""
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._keep_connected(*pair)) for pair in self._outgoing]
                tasks += [group.create_task(self._listen(listener)) for listener in self._listeners]
                await self._intake.stop_requested.wait()
                while self._reading:
                    await asyncio.sleep(TICK_S / 10)
                for task in tasks:
                    task.cancel()
        finally:
            for listener in self._listeners:
                listener.close()

    async def _keep_connected(self, endpoint: Endpoint, connection: Connection) -> None:
        claim = self._intake.ring.join(RECEIVE)
        assert claim is not None, "the configuration guarantees slots for outgoing connections"
        last_failure = None
        while not self._intake.stopping:
            pause_s = RECONNECT_S
            try:
                with await sockets.connect(endpoint) as sock:
                    knows_ping = await sockets.shake_hands(sock, self._socket_type)
                    last_failure = None
                    await self._receive(connection, claim, sock, knows_ping)
            except (OSError, zmtp.ProtocolError) as error:
                refused = isinstance(error, zmtp.ProtocolError)
                pause_s = RECONNECT_AFTER_REFUSAL_S if refused else RECONNECT_S
                failure = getattr(error, "strerror", None) or str(error) or "no answer"
                if failure != last_failure:
                    last_failure = failure
                    level = logging.WARNING if refused else logging.INFO
                    logger.log(level, "%s: waiting for a sender (%s)", endpoint, failure)
            await asyncio.sleep(pause_s)

    async def _listen(self, listener: sockets.Listener) -> None:
        intake, endpoint = self._intake, listener.endpoint
        first = intake.add_connection(endpoint)
        vacant = [first]

        async def handle(sock: socket.socket) -> None:
            with sock:
                # Refuse before the handshake. After it, the peer would already be sending messages, and they
                # would be lost.
                claim = None if intake.stopping else intake.ring.join(RECEIVE)
                if claim is None:
                    if not intake.stopping:
                        intake.log.warn(
                            "refused",
                            f"{endpoint}: refused a sender: each needs {SLOTS_PER_CONNECTION} slots; "
                            "raise ring.slots",
                        )
                    return
                try:
                    knows_ping = await sockets.shake_hands(sock, self._socket_type)
                    connection = vacant.pop() if vacant else intake.add_connection(endpoint, first)
                    await self._receive(connection, claim, sock, knows_ping)
                    vacant.append(connection)
                except (OSError, zmtp.ProtocolError) as error:
                    intake.log.warn("handshake", f"{endpoint}: refused a peer: {error}")
                finally:
                    claim.leave()

        await listener.serve(handle)

    async def _receive(
        self, connection: Connection, claim: Claim, sock: socket.socket, knows_ping: bool
    ) -> None:
        connection.mark_connected()
        logger.info("%s: connection %d is up", connection.endpoint, connection.number)
        self._reading += 1
        try:
            receiver = _Receiver(self._intake, connection, claim, sock, knows_ping)
            cause = await in_thread(f"receive-{connection.number}", receiver.run)
        finally:
            self._reading -= 1
            connection.peers = 0
        level = logging.INFO if cause in ("stopping", "closed by the peer") else logging.WARNING
        logger.log(level, "%s: connection %d ended: %s", connection.endpoint, connection.number, cause)
