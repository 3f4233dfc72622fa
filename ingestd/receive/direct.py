"""`transport: direct`: from the socket straight into the ring.

The event loop connects, accepts and shakes hands. Each connection is then read by compiled threads, and
a Python thread looks after what is rare: a full ring, heartbeats and the end.
"""

import asyncio
import contextlib
import logging
import os
import socket
import time

from ingestd.config.endpoint import Endpoint
from ingestd.receive import sockets, zmtp
from ingestd.receive.copy_threads import copy_thread_count, open_pipes
from ingestd.receive.intake import RECEIVE, RECONNECT_AFTER_REFUSAL_S, TICK_S, Intake, RingSink, Stopped
from ingestd.receive.receiver import Pipe, Receiver, State
from ingestd.receive.ring import Claim
from ingestd.receive.span import Connection
from ingestd.util.limits import SLOTS_PER_CONNECTION
from ingestd.util.threads import in_thread

RECONNECT_S = 0.1

logger = logging.getLogger(__name__)


class _Link(RingSink):
    """Looks after one established connection until it ends."""

    def __init__(
        self, intake: Intake, connection: Connection, claim: Claim, sock: socket.socket, knows_ping: bool
    ) -> None:
        super().__init__(intake, connection, claim)
        self._socket = sock
        self._knows_ping = knows_ping
        self._unsent = b""
        self._last_pong = 0.0
        self._seen = State()
        settings = intake.config.input
        self._silent_ticks_allowed = round(settings.heartbeat_timeout / TICK_S)
        self._receiver = Receiver(
            sock,
            connection,
            claim,
            intake.deliver,
            wakeup=intake.wakeup.descriptor,
            field_paths=list(settings.frame_fields.values()),
            slot_bytes=intake.ring.slot_bytes,
            max_message_bytes=settings.max_message_size,
            pipes=self._open_pipes(),
            is_automatic=settings.copy_threads == "auto",
        )

    def run(self) -> str:
        """Returns the reason for the end, for the log."""
        cause = None
        self._intake.receivers.append(self._receiver)
        try:
            if self._intake.config.input.socket == "sub":
                self._socket.sendall(zmtp.SUBSCRIBE_TO_ALL)
            self._receiver.start(self.pin_thread)
            self._look_after()
        except Stopped:
            cause = "stopping"
        except (OSError, zmtp.ProtocolError) as error:
            cause = str(error)
        finally:
            state = self._receiver.close()
            self._intake.receivers.remove(self._receiver)
            self._note(state)
        if cause is None:
            failure = os.strerror(state.error_number) if state.error_number else "closed by the peer"
            cause = state.fault.decode() if state.fault else failure
        return f"{cause}, in the middle of a message" if state.is_mid_message else cause

    def _open_pipes(self) -> list[Pipe]:
        count = copy_thread_count(self._intake.config, len(os.sched_getaffinity(0)))
        try:
            return open_pipes(count if count > 1 else 0)
        except OSError as error:
            self._intake.log.warn(
                "pipes",
                f"{self._connection.endpoint}: one thread copies alone, since copy threads got no pipes "
                f"({error.strerror}); raise fs.pipe-user-pages-soft, or set input.copy_threads: 0",
            )
            return []

    def _look_after(self) -> None:
        receiver, intake = self._receiver, self._intake
        silent_ticks, tick_at = 0, time.monotonic() + TICK_S
        while True:
            receiver.wait(max(0.0, min(tick_at, intake.stop_at) - time.monotonic()))
            before, state = self._seen, self._collect(may_leave_table=time.monotonic() < tick_at)
            if state.has_ended:
                return
            if state.needed_bytes or state.is_ahead_of_parser:
                self._wait_for_room(state)
            elif state.bytes_received == before.bytes_received and not sockets.unread_bytes(self._socket):
                if time.monotonic() < min(tick_at, intake.stop_at):
                    continue
                silent_ticks += 1
                self._on_silence(silent_ticks)
                tick_at = time.monotonic() + TICK_S
                continue
            silent_ticks, tick_at = 0, time.monotonic() + TICK_S
            if time.monotonic() >= intake.stop_at:
                raise Stopped

    def _collect(self, *, may_leave_table: bool = False) -> State:
        """The engine collects too, and more often. This keeps forwarding going while the engine is busy."""
        messages = self._connection.messages
        self._note(state := self._receiver.collect(may_leave_table=may_leave_table))
        if self._connection.messages > messages:
            self._intake.wakeup.wake()
        return state

    def _wait_for_room(self, state: State) -> None:
        if not state.needed_bytes:
            self.wait_for_parser()
            self._collect()
        elif state.needed_bytes > self._intake.ring.slot_bytes:
            self._receiver.give(self.take_overflow(state.needed_bytes))
        else:
            self._receiver.give(self.take_slot())

    def _note(self, state: State) -> None:
        before, self._seen = self._seen, state
        if state.oversized > before.oversized:
            self.on_oversized(state.oversized - before.oversized)
        if state.pings > before.pings:
            self._knows_ping = True
            self._send(zmtp.pong(bytes(state.ping[: state.ping_bytes])))

    def _on_silence(self, ticks: int) -> None:
        if self._intake.stopping:
            raise Stopped
        allowed = self._silent_ticks_allowed
        if not allowed:
            return
        if ticks >= allowed and (self._knows_ping or self._seen.is_mid_message):
            raise zmtp.ProtocolError(f"silent for {ticks * TICK_S:.1f} s (input.heartbeat_timeout)")
        if self._knows_ping and ticks % max(1, allowed // 4) == 0:
            self._send(zmtp.PING)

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
            link = _Link(self._intake, connection, claim, sock, knows_ping)
            cause = await in_thread(f"link-{connection.number}", link.run)
        finally:
            self._reading -= 1
            connection.peers = 0
        level = logging.INFO if cause in ("stopping", "closed by the peer") else logging.WARNING
        logger.log(level, "%s: connection %d ended: %s", connection.endpoint, connection.number, cause)
