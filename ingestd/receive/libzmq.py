"""`transport: libzmq`: pyzmq receives, and each message is copied into the ring in its wire form."""

import asyncio
import contextlib
import logging
import math
import time

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from ingestd.config.endpoint import Endpoint
from ingestd.errors import UserError
from ingestd.receive import sockets, zmtp
from ingestd.receive.intake import RECEIVE, RECONNECT_AFTER_REFUSAL_S, TICK_S, Intake, RingSink, Stopped
from ingestd.receive.libzmq_senders import Senders, descriptor_of
from ingestd.receive.ring import Lease
from ingestd.receive.span import Span
from ingestd.util.limits import LIBZMQ_QUEUED_MESSAGES
from ingestd.util.threads import in_thread

_COPY_WITHOUT_GIL_BYTES = 64 << 10
_SPAN_BYTES = 4 << 20
# As in core/reader.h: with a spare slot at hand, move on to memory that the CPU may still have cached.
_WARM_BYTES = 32 << 20
_AFFINITY_BITS = 63
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)

logger = logging.getLogger(__name__)


class _Receiver(RingSink):
    """One libzmq socket, read by one thread. `_connection` is that of the message being stored."""

    def __init__(self, intake: Intake, context: zmq.Context[zmq.Socket[bytes]], endpoint: Endpoint) -> None:
        claim = intake.ring.join(RECEIVE)
        assert claim is not None, "the configuration guarantees slots for each socket"
        super().__init__(intake, intake.add_connection(endpoint), claim)
        self._senders = Senders(intake, endpoint, self._connection) if intake.config.input.bind else None
        self._lease: Lease | None = None
        self._reconnect_at = math.inf
        self._begin = self._filled = 0
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._message_ends: list[int] = []
        self._socket = context.socket(zmq.SUB if intake.config.input.socket == "sub" else zmq.PULL)
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
        )
        self._open(endpoint)

    def _open(self, endpoint: Endpoint) -> None:
        settings, sock = self._intake.config.input, self._socket
        sock.linger = 0
        sock.rcvhwm = LIBZMQ_QUEUED_MESSAGES
        sock.ipv6 = endpoint.is_ipv6
        # Use TCP keepalive to find dead links. libzmq's heartbeats would hang up on a live sender whose PONG
        # is stuck behind data that a full ring keeps us from reading.
        sock.tcp_keepalive, sock.tcp_keepalive_idle = 1, 10
        sock.tcp_keepalive_intvl, sock.tcp_keepalive_cnt = 5, 4
        if settings.bind:
            # If one I/O thread accepted a peer and another shook hands with it, their reports could come in
            # the wrong order.
            sock.affinity = 1 << self._connection.number % _AFFINITY_BITS
        if settings.socket == "sub":
            sock.subscribe(b"")
        if (curve := settings.curve) is not None:
            sock.curve_serverkey = curve.server_key.encode()
            sock.curve_publickey = curve.public_key.encode()
            sock.curve_secretkey = curve.secret_key.encode()
        if settings.bind and endpoint.scheme == "ipc":
            # libzmq would delete whatever file is there, and so take the address from a running daemon.
            sockets.Listener(endpoint, "input.endpoints").close()
        try:
            (sock.bind if settings.bind else sock.connect)(str(endpoint))
        except zmq.ZMQError as error:
            verb = "bind" if settings.bind else "connect to"
            raise UserError(f"input.endpoints: cannot {verb} {endpoint}: {error.strerror.lower()}") from error

    def run(self) -> None:
        self.pin_thread()
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._monitor, zmq.POLLIN)
        try:
            while time.monotonic() < self._intake.stop_at:
                ready = dict(poller.poll(int(TICK_S * 1000)))
                if self._monitor in ready:
                    self._note_events()
                    self._receive_queued()
                elif self._socket in ready or (self._senders and self._senders.unsettled):
                    self._receive_queued()
                elif self._intake.stopping:
                    break
                elif time.monotonic() >= self._reconnect_at:
                    self._reconnect()
        except Stopped:
            pass
        finally:
            self._leave_slot()
            self._connection.peers = 0
            if self._senders:
                self._senders.close()
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close()

    def deliver(self, span: Span) -> None:
        # The tracker must know of every sender before it gets that sender's messages.
        if self._senders:
            self._note_events()
        self._connection.messages += len(span.message_ends)
        self._intake.deliver(span)
        self._intake.wakeup.wake()
        self.wait_for_parser()

    def _note_events(self) -> None:
        while int(self._monitor.get(zmq.EVENTS)) & zmq.POLLIN:
            report = recv_monitor_message(self._monitor)
            if report["event"] & _HANDSHAKE_FAILED:
                self._note_refusal()
            elif self._senders:
                self._senders.note_event(report["event"], report["value"])
            else:
                self._note_outgoing_event(report["event"])

    def _note_outgoing_event(self, event: int) -> None:
        connection = self._connection
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._reconnect_at = math.inf
            connection.mark_connected()
            logger.info("%s: connection %d is up", connection.endpoint, connection.number)
        elif connection.peers:
            connection.peers = 0
            logger.info("%s: connection %d ended", connection.endpoint, connection.number)
        else:
            # When the socket types do not match, libzmq reports only a disconnect, and no failed handshake.
            self._note_refusal()

    def _note_refusal(self) -> None:
        connection = self._connection
        if not self._intake.config.input.bind:
            self._reconnect_at = min(self._reconnect_at, time.monotonic() + RECONNECT_AFTER_REFUSAL_S)
        self._intake.log.warn(
            "handshake", f"{connection.endpoint}: a handshake failed; check the socket type and the keys"
        )

    def _reconnect(self) -> None:
        """Connect again, since libzmq gives up for good after a peer of the wrong socket type."""
        self._reconnect_at = math.inf
        with contextlib.suppress(zmq.ZMQError):
            self._socket.disconnect(self._connection.endpoint)
        self._socket.connect(self._connection.endpoint)

    def _receive_queued(self) -> None:
        receive, budget, senders = self._socket.recv, _SPAN_BYTES, self._senders
        while budget > 0:
            try:
                parts = [receive(zmq.NOBLOCK, copy=False)]
            except zmq.Again:
                break
            while parts[-1].more:
                parts.append(receive(copy=False))
            if senders:
                self._turn_to_sender(senders, descriptor_of(parts[0]))
            size = sum(map(len, parts))
            wire_bytes = size + len(parts) * zmtp.LONG_HEADER_BYTES
            self._connection.bytes_received += size
            budget -= wire_bytes
            if size > self._intake.config.input.max_message_size or len(parts) > zmtp.MAX_PARTS:
                self.on_oversized()
            else:
                self._store(parts, wire_bytes)
        drained = senders.unsettled if senders and budget > 0 else set()
        self._flush()
        if self._lease is not None and self._lease.slot.index is None:
            self._leave_slot()
        if senders:
            senders.settle(drained)

    def _turn_to_sender(self, senders: Senders, descriptor: int) -> None:
        """Store the next message under its sender's connection. All senders share the slot."""
        if descriptor not in senders.by_descriptor:
            self._note_events()
        connection = senders.by_descriptor.get(descriptor) or senders.admit(descriptor)
        if connection is not self._connection:
            self._flush()
            self._connection = connection

    def _store(self, parts: list[zmq.Frame], wire_bytes: int) -> None:
        slot = self._lease.slot if self._lease else None
        fits = wire_bytes <= self._intake.ring.slot_bytes
        if slot is None or self._filled + wire_bytes > len(slot.view):
            self._leave_slot()
            self._lease = self.take_slot() if fits else self.take_overflow(wire_bytes)
        elif (
            self._filled >= _WARM_BYTES and self._claim.is_keeping_up and (spare := self._claim.take_spare())
        ):
            self._leave_slot()
            self._lease = spare
        assert self._lease is not None
        slot, end = self._lease.slot, self._filled
        for part in parts:
            header = zmtp.part_header(len(part), 0 if part is parts[-1] else zmtp.MORE)
            start = end + len(header)
            slot.view[end:start] = header
            end = start + len(part)
            if end - start >= _COPY_WITHOUT_GIL_BYTES:
                slot.array[start:end] = np.frombuffer(part.buffer, np.uint8)
            else:
                slot.view[start:end] = part.buffer
            self._starts.append(start)
            self._ends.append(end)
        self._message_ends.append(len(self._ends))
        self._filled = end

    def _flush(self) -> None:
        if self._lease is not None and self._ends:
            span = Span(
                self._connection, self._lease.slot, self._begin, self._starts, self._ends, self._message_ends
            )
            self._begin, self._starts, self._ends, self._message_ends = self._filled, [], [], []
            span.copied_end = self._filled
            self.deliver(span)

    def _leave_slot(self) -> None:
        self._flush()
        if self._lease is not None:
            self._lease.release()
        self._lease, self._begin, self._filled = None, 0, 0


class LibzmqTransport:
    def __init__(self, intake: Intake) -> None:
        settings = intake.config.input
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context(io_threads=intake.config.connection_count)
        self._receivers = [
            _Receiver(intake, self._context, endpoint)
            for endpoint in settings.endpoints
            for _ in range(settings.connections)
        ]

    async def run(self) -> None:
        """Receive until the intake is told to stop and every connection has ended."""
        async with asyncio.TaskGroup() as group:
            for number, receiver in enumerate(self._receivers):
                group.create_task(in_thread(f"receive-{number}", receiver.run))
        self._context.term()
