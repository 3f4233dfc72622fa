"""Bind or connect a pyzmq socket to an endpoint that a user typed, and follow its handshakes."""

import contextlib
import errno
import socket
import struct
import uuid

import zmq

from ingestd.errors import UserError

_REMEDIES = {
    errno.EADDRINUSE: "stop the program that holds it, or choose another port or path",
    errno.EACCES: "choose a port above 1023, or a path that you may write to",
    errno.ENOENT: "make the folder first",
}


_HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class HandshakeMonitor:
    """The outcomes of a socket's handshakes. Make it before that socket is attached, and close it first."""

    def __init__(self, watched: zmq.Socket[bytes]) -> None:
        self._watched = watched
        address = f"inproc://handshakes-{uuid.uuid4()}"
        watched.monitor(address, _HANDSHAKE_EVENTS)
        self.socket: zmq.Socket[bytes] = watched.context.socket(zmq.PAIR)
        """Readable when there is an outcome to take."""
        # libzmq's I/O thread would block on a full queue, as it would on a closed one.
        self.socket.set(zmq.RCVHWM, 0)
        self.socket.connect(address)

    def take(self) -> tuple[int, int]:
        """The next event, and its error code."""
        event, detail = struct.unpack("=HI", self.socket.recv_multipart()[0])
        return event, detail

    def close(self) -> None:
        if not self._watched.closed:
            self._watched.monitor(None, 0)
        self.socket.close(linger=0)


def attach(sock: zmq.Socket[bytes], endpoint: str, *, bind: bool) -> None:
    """Bind or connect `sock`. On failure, close it and raise a UserError that names a remedy."""
    try:
        if "[" in endpoint:
            sock.set(zmq.IPV6, 1)
        if bind:
            _check_ipc_is_free(endpoint)
            sock.bind(endpoint)
        else:
            sock.connect(endpoint)
    except zmq.ZMQError as error:
        sock.close(linger=0)
        host = "an address of this machine" if bind else "a host's name or address"
        remedy = _REMEDIES.get(error.errno or 0, f"write tcp://HOST:PORT with {host}, or ipc://PATH")
        action = "bind" if bind else "connect to"
        raise UserError(f"cannot {action} {endpoint} ({zmq.strerror(error.errno or 0)}): {remedy}") from error


def _check_ipc_is_free(endpoint: str) -> None:
    """libzmq would replace the socket file, and so take the address from the program that listens there."""
    if endpoint.startswith("ipc://"):
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
            probe.connect(endpoint.removeprefix("ipc://"))
            raise zmq.ZMQError(errno.EADDRINUSE)
