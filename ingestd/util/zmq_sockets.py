"""Bind or connect a pyzmq socket to an endpoint that a user typed."""

import contextlib
import errno
import socket

import zmq

from ingestd.errors import UserError

_REMEDIES = {
    errno.EADDRINUSE: "stop the program that holds it, or choose another port or path",
    errno.EACCES: "choose a port above 1023, or a path that you may write to",
    errno.ENOENT: "make the folder first",
}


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
