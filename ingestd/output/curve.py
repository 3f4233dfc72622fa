"""`output.curve`: libzmq encrypts and authenticates each reader's connection, in front of an ordinary outlet.

    outlet --plain ZMTP--> Tunnel --messages--> libzmq --encrypted bytes--> Tunnel --> reader

One libzmq socket for all readers would bound its queues in messages, and would not tell who is slow or who
was refused. So the outlet keeps its queue and accepts connections itself, and each connection gets a libzmq
socket of its own. The tunnel sees the bytes on both sides of it, and so knows how many libzmq holds.
"""

import asyncio
import contextlib
import io
import logging
import socket
import tempfile
from collections.abc import AsyncIterator, Callable

import zmq

from ingestd.config.access import OutputCurve
from ingestd.config.certificates import read_allow_list, read_secret_key
from ingestd.receive import sockets, zmtp
from ingestd.util.limits import CURVE_CONNECTIONS, CURVE_HELD_BYTES
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import in_thread
from ingestd.util.tuning import allow_many_files
from ingestd.util.zmq_sockets import HandshakeMonitor

_GREETING = zmtp.GREETING.replace(b"NULL\0", b"CURVE")
_READ_BYTES = 256 << 10
# What CURVE adds to each part (RFC 26): a command's name, a nonce, a MAC and flags.
_OVERHEAD_BYTES = 33
_LIBZMQ_WAIT_MS = 1000
_CAUSES: dict[int, str] = {
    zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH: "it has no key",
    zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC: "its server key is not this daemon's public key",
}
_UNKNOWN_CAUSE = "the handshake failed; it has no key, or its socket is of the wrong type"

logger = logging.getLogger(__name__)


class CurveGate:
    """Admits the readers of one output. The constructor reads the daemon's key, or raises ConfigError."""

    def __init__(self, settings: OutputCurve, socket_type: str) -> None:
        _, self._secret_key = read_secret_key(settings.key)
        self._folder = settings.readers
        self._kind = zmq.XPUB if socket_type == "PUB" else zmq.PUSH
        self._log = RateLimitedLog(logger, interval_s=60, burst=1)
        self._connections = 0
        allow_many_files()  # a tunnel has about 15

    @contextlib.asynccontextmanager
    async def admit(self, peer: socket.socket) -> AsyncIterator["Tunnel"]:
        """Give a tunnel once the peer has proved that it has a listed key, or raise ProtocolError."""
        if self._connections >= CURVE_CONNECTIONS:
            raise zmtp.ProtocolError(f"it has {CURVE_CONNECTIONS} connections already")
        loop, admitted = asyncio.get_running_loop(), asyncio.Event()
        outlets_end, tunnels_end = socket.socketpair()
        with outlets_end, tunnels_end:
            tunnel = Tunnel(peer, outlets_end, tunnels_end, self._name_of)
            running = asyncio.ensure_future(
                in_thread(
                    "curve",
                    lambda: tunnel.run(
                        self._kind, self._secret_key, lambda: loop.call_soon_threadsafe(admitted.set)
                    ),
                )
            )
            running.add_done_callback(lambda _: admitted.set())
            self._connections += 1
            try:
                await admitted.wait()
                if not tunnel.is_admitted:
                    raise zmtp.ProtocolError(tunnel.refusal or _UNKNOWN_CAUSE)
                yield tunnel
            finally:
                self._connections -= 1
                for sock in (peer, outlets_end):
                    with contextlib.suppress(OSError):
                        sock.shutdown(socket.SHUT_RDWR)
                await running

    def _name_of(self, public_key: bytes) -> str:
        """Raises ProtocolError unless the key is listed. The folder is read anew for each connection."""
        names, problems = read_allow_list(self._folder)
        for problem in problems:
            self._log.warn(problem, f"output.curve.readers: {problem}")
        if public_key not in names:
            raise zmtp.ProtocolError(f"its key is not in {self._folder}")
        return names[public_key]


class Tunnel:
    """One reader's connection. The outlet uses `socket` as it would a reader's after the handshake."""

    def __init__(
        self,
        peer: socket.socket,
        outlets_end: socket.socket,
        tunnels_end: socket.socket,
        name_of: Callable[[bytes], str],
    ) -> None:
        self.socket = outlets_end
        self.reader_name: str | None = None
        """That of its certificate."""
        self.refusal: str | None = None
        self.is_admitted = False
        self._peer = peer
        self._plain = tunnels_end
        self._name_of = name_of
        self._held_bytes = 0
        """Of the messages given to libzmq, the encrypted bytes that have not been written to the peer."""
        self._unwritten = memoryview(b"")
        self._unsent_greeting = _GREETING

    @property
    def unsent_bytes(self) -> int:
        """What has left the outlet's socket, and has not reached the reader."""
        return self._held_bytes + sockets.unsent_bytes(self._peer)

    def run(self, kind: int, secret_key: bytes, on_admitted: Callable[[], object]) -> None:
        """Carry the connection until either side hangs up."""
        with contextlib.ExitStack() as cleanup:
            try:
                self._open(kind, secret_key, cleanup)
                with contextlib.suppress(OSError, EOFError, zmq.Again):
                    self._shake_hands()
                    self.is_admitted = True
                    on_admitted()
                    self._carry_messages(kind)
                # libzmq may hang up on a reader without CURVE before its own greeting has told it why.
                with contextlib.suppress(OSError):
                    self._peer.send(self._unsent_greeting, socket.MSG_NOSIGNAL)
                if not (self.is_admitted or self.refusal) and self._monitor.socket.poll(
                    _LIBZMQ_WAIT_MS // 10
                ):
                    self.refusal = _CAUSES.get(self._monitor.take()[1])
            except (OSError, zmq.ZMQError) as error:
                self.refusal = f"cannot set up CURVE: {error}"
            finally:
                with contextlib.suppress(OSError):
                    self._plain.shutdown(socket.SHUT_RDWR)

    def _open(self, kind: int, secret_key: bytes, cleanup: contextlib.ExitStack) -> None:
        # A context has its own thread for encryption, and its own authentication handler (ZAP, RFC 27).
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        cleanup.callback(context.term)
        context.setsockopt(zmq.LINGER, 0)
        self._zap = cleanup.enter_context(context.socket(zmq.REP))
        self._zap.bind("inproc://zeromq.zap.01")
        self._server = server = cleanup.enter_context(context.socket(kind))
        server.set(zmq.CURVE_SERVER, 1)
        server.set(zmq.CURVE_SECRETKEY, secret_key)
        server.set(zmq.ZAP_DOMAIN, b"ingestd")
        server.set(zmq.HANDSHAKE_IVL, int(1000 * sockets.HANDSHAKE_TIMEOUT_S))
        server.set(zmq.MAXMSGSIZE, zmtp.MAX_COMMAND_BYTES)
        server.set(zmq.SNDHWM, 0)  # `_held_bytes` is the bound
        server.set(zmq.SNDTIMEO, _LIBZMQ_WAIT_MS)
        if kind == zmq.XPUB:
            server.set(zmq.XPUB_MANUAL, 1)
        self._monitor = cleanup.enter_context(contextlib.closing(HandshakeMonitor(server)))
        self._encrypted = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._encrypted.settimeout(_LIBZMQ_WAIT_MS / 1000)  # a peer that floods libzmq loses its connection
        # libzmq cannot be handed a connected socket. No other user may enter this folder.
        with tempfile.TemporaryDirectory(prefix="ingestd-") as folder:
            server.bind(f"ipc://{folder}/curve")
            self._encrypted.connect(f"{folder}/curve")

    def _shake_hands(self) -> None:
        """Return once the reader is admitted. Otherwise libzmq hangs up, which raises EOFError."""
        while True:
            ready = self._carry_bytes(self._zap, self._monitor.socket)
            if self._zap in ready:
                version, request_id, *_, public_key = self._zap.recv_multipart()
                try:
                    self.reader_name, status = self._name_of(public_key), b"200"
                except zmtp.ProtocolError as error:
                    self.refusal, status = str(error), b"400"
                self._zap.send_multipart([version, request_id, status, b"", b"", b""])
            if self._monitor.socket in ready:
                event, detail = self._monitor.take()
                if event == zmq.EVENT_HANDSHAKE_SUCCEEDED and self.reader_name is not None:
                    return
                self.refusal = self.refusal or _CAUSES.get(detail, _UNKNOWN_CAUSE)

    def _carry_messages(self, kind: int) -> None:
        subscriptions = [self._server] if kind == zmq.XPUB else []
        plain = self._plain.fileno()
        while True:
            has_room = self._held_bytes < CURVE_HELD_BYTES
            ready = self._carry_bytes(*subscriptions, *[plain] * has_room)
            if self._server in ready:
                subscription = self._server.recv()
                # The outlet chooses the messages. libzmq must pass them all, or `_held_bytes` would be off.
                self._server.subscribe(b"")
                self._plain.sendall(zmtp.part_header(len(subscription)) + subscription)
            if plain in ready:
                self._held_bytes += 1  # so that a drain does not overlook messages that are being read
                self._encrypt()
                self._held_bytes -= 1

    def _carry_bytes(self, *others: "zmq.Socket[bytes] | int") -> dict[object, int]:
        """Wait for any socket, and copy what is ready between libzmq and the peer. Returns the ready ones."""
        peer, encrypted = self._peer.fileno(), self._encrypted.fileno()
        wanted = [(other, zmq.POLLIN) for other in (*others, peer)]
        wanted.append((peer, zmq.POLLOUT) if self._unwritten else (encrypted, zmq.POLLIN))
        ready: dict[object, int] = dict(zmq.zmq_poll(wanted, -1))
        if encrypted in ready:
            self._unwritten = memoryview(_receive(self._encrypted, _READ_BYTES))
        if self._unwritten:
            with contextlib.suppress(BlockingIOError):
                count = self._peer.send(self._unwritten, socket.MSG_NOSIGNAL)
                self._unwritten = self._unwritten[count:]
                self._unsent_greeting = self._unsent_greeting[count:]
                # The handshake and libzmq's answers to PING were never counted in.
                self._held_bytes = max(0, self._held_bytes - count)
        if peer in ready:
            with contextlib.suppress(BlockingIOError):
                data = _receive(self._peer, zmtp.MAX_COMMAND_BYTES)
                # This is refused only if libzmq has hung up, which the next read shows after its last words.
                with contextlib.suppress(BrokenPipeError):
                    self._encrypted.sendall(data, socket.MSG_NOSIGNAL)
        return ready

    def _encrypt(self) -> None:
        """Give libzmq the messages that the outlet has written, and wait for the rest of the last one."""
        data = _receive(self._plain, _READ_BYTES)
        stream = io.BytesIO(data)

        def read(count: int) -> bytes | bytearray:
            if len(first := stream.read(count)) == count:
                return first
            whole = bytearray(count)
            whole[: len(first)] = first
            rest = memoryview(whole)[len(first) :]
            while rest:
                if not (received := self._plain.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise EOFError
                rest = rest[received:]
            return whole

        has_more = False
        while has_more or stream.tell() < len(data):
            [flags] = read(1)
            size = int.from_bytes(read(8 if flags & zmtp.LONG else 1), "big")
            has_more = bool(flags & zmtp.MORE)
            self._held_bytes += len(zmtp.part_header(size + _OVERHEAD_BYTES)) + size + _OVERHEAD_BYTES
            self._server.send(read(size), zmq.SNDMORE if has_more else 0, copy=False)


def _receive(sock: socket.socket, most_bytes: int) -> bytes:
    if not (data := sock.recv(most_bytes)):
        raise EOFError
    return data
