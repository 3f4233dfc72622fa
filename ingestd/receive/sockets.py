"""Connecting, listening and the ZMTP handshake, on the event loop. Reads and writes then move to threads."""

import asyncio
import contextlib
import errno
import fcntl
import logging
import socket
import struct
import sys
import termios
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Self

from ingestd.config.endpoint import Endpoint
from ingestd.errors import UserError
from ingestd.receive import zmtp
from ingestd.util.logs import RateLimitedLog

HANDSHAKE_TIMEOUT_S = 10.0
CONNECT_TIMEOUT_S = 3.0
ACCEPT_RETRY_S = 0.1
# From <linux/tcp.h>. A Python that was built against old headers, as conda-forge's is, lacks the name.
_TCP_NOTSENT_LOWAT = 25
_BIND_REMEDIES = {
    errno.EADDRINUSE: "stop what uses it, or choose another",
    errno.ENOENT: "make the folder first",
}

logger = logging.getLogger(__name__)


def _tune(sock: socket.socket) -> None:
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # TCP keepalive finds a dead link even if the peer does not answer ZeroMQ's PING.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)


def limit_unsent_bytes(sock: socket.socket, size_bytes: int) -> None:
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, size_bytes)


def unread_bytes(sock: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(sock, termios.FIONREAD, bytes(4)), sys.byteorder)


def unsent_bytes(sock: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def peer_name(sock: socket.socket) -> str:
    """Who is at the other end, for the log: HOST:PORT, or the process on an ipc socket."""
    if sock.family == socket.AF_UNIX:
        pid, _, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return f"process {pid}"
    host, port, *_ = sock.getpeername()
    return str(Endpoint("tcp", host, port)).removeprefix("tcp://")


async def connect(endpoint: Endpoint) -> socket.socket:
    loop = asyncio.get_running_loop()
    candidates: list[tuple[int, Any]]
    if endpoint.scheme == "ipc":
        candidates = [(socket.AF_UNIX, endpoint.unix_address)]
    else:
        found = await loop.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
        candidates = [(family, address) for family, _, _, _, address in found]
    failure = OSError("no address")
    for family, address in candidates:
        with contextlib.ExitStack() as unless_connected:
            try:
                sock = unless_connected.enter_context(socket.socket(family, socket.SOCK_STREAM))
                sock.setblocking(False)
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    await loop.sock_connect(sock, address)
                # Connecting again and again to a closed local port in the ephemeral range can make TCP
                # connect the socket to itself.
                if family != socket.AF_UNIX and sock.getsockname() == sock.getpeername():
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
                _tune(sock)
            except OSError as error:
                failure = error
                continue
            unless_connected.pop_all()
            return sock
    raise failure


async def shake_hands(sock: socket.socket, socket_type: str) -> bool:
    """Do the ZMTP handshake, reading no byte beyond the peer's READY. Returns whether the peer knows PING."""
    loop = asyncio.get_running_loop()
    steps = zmtp.read_handshake(socket_type)
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            await loop.sock_sendall(sock, zmtp.GREETING)
            wanted, total = next(steps), 0
            while True:
                data = b""
                while len(data) < wanted:
                    piece = await loop.sock_recv(sock, wanted - len(data))
                    if not piece:
                        raise zmtp.ProtocolError(
                            "the peer hung up during the handshake; are the socket types a pair?"
                        )
                    data += piece
                total += wanted
                wanted = steps.send(data)
                # Send READY only after the peer's greeting. If it came sooner and had the wrong socket type,
                # libzmq would hang up without naming its own type, which the error message needs.
                if total == len(zmtp.GREETING):
                    await loop.sock_sendall(sock, zmtp.ready(socket_type))
    except StopIteration as finished:
        return bool(finished.value)
    except TimeoutError:
        raise zmtp.ProtocolError(f"no ZeroMQ handshake within {HANDSHAKE_TIMEOUT_S:.0f} s") from None


class Listener:
    """A listening socket. `async for sock in listener` gives each peer's non-blocking socket, for ever.

    Binding happens in the constructor, so that an address in use fails the start. `key` names the
    setting that the address came from, for messages.
    """

    def __init__(self, endpoint: Endpoint, key: str) -> None:
        self.endpoint = endpoint
        self._key = key
        self._log = RateLimitedLog(logger, interval_s=60, burst=1)
        self._file: Path | None = None
        try:
            self._socket = self._bind_unix() if endpoint.scheme == "ipc" else self._bind_tcp()
        except OSError as error:
            remedy = _BIND_REMEDIES.get(error.errno or 0, "check it")
            cause = "address already in use" if error.errno == errno.EADDRINUSE else error.strerror or error
            raise UserError(f"{key}: cannot bind {endpoint}: {cause}; {remedy}") from error
        self._socket.setblocking(False)

    @property
    def tcp_address(self) -> tuple[str, int]:
        """The bound host and port. For an endpoint with port 0, it is the port that the kernel chose."""
        host, port, *_ = self._socket.getsockname()
        return host, port

    def limit_receive_buffers(self, size_bytes: int) -> None:
        """Set the size of the kernel's receive buffer for all peers that connect from now on."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size_bytes)

    def _bind_tcp(self) -> socket.socket:
        found = socket.getaddrinfo(self.endpoint.host, self.endpoint.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=128)

    def _bind_unix(self) -> socket.socket:
        address = self.endpoint.unix_address
        if not address.startswith("\0") and Path(address).is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(address) == errno.ECONNREFUSED:
                    Path(address).unlink()
        sock = socket.create_server(address, family=socket.AF_UNIX, backlog=128)
        self._file = None if address.startswith("\0") else Path(address)
        return sock

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> socket.socket:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                sock.setblocking(False)
                _tune(sock)
                return sock
            except OSError as error:
                # These errors are temporary: a peer gave up while it waited, or no file descriptor is free.
                self._log.warn("accept", f"{self._key}: cannot accept a peer on {self.endpoint}: {error}")
                await asyncio.sleep(ACCEPT_RETRY_S)

    async def serve(self, handle: Callable[[socket.socket], Coroutine[Any, Any, None]]) -> None:
        """Run `handle` as a task for each peer, until cancelled. `handle` must close the socket."""
        async with asyncio.TaskGroup() as peers:
            async for sock in self:
                peers.create_task(handle(sock))

    def close(self) -> None:
        self._socket.close()
        if self._file is not None:
            self._file.unlink(missing_ok=True)
            self._file = None
