"""Bind or connect a pyzmq socket to an endpoint that a user typed."""

import errno

import zmq

from ingestd.errors import UserError

_REMEDIES = {
    errno.EADDRINUSE: "stop the program that holds it, or choose another port",
    errno.EACCES: "choose a port above 1023, or a path that you may write to",
    errno.ENOENT: "make the folder first",
}


def attach(socket: zmq.Socket[bytes], endpoint: str, *, bind: bool) -> None:
    """Bind or connect `socket`. On failure, close it and raise a UserError that names a remedy."""
    try:
        if "[" in endpoint:
            socket.set(zmq.IPV6, 1)
        if bind:
            socket.bind(endpoint)
        else:
            socket.connect(endpoint)
    except zmq.ZMQError as error:
        socket.close(linger=0)
        host = "an address of this machine" if bind else "a host's name or address"
        remedy = _REMEDIES.get(error.errno or 0, f"write tcp://HOST:PORT with {host}, or ipc://PATH")
        action = "bind" if bind else "connect to"
        raise UserError(f"cannot {action} {endpoint} ({zmq.strerror(error.errno or 0)}): {remedy}") from error
