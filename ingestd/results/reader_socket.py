"""A socket that reads one of a daemon's outputs, with the reader's keys if it has any."""

import os
import weakref
from pathlib import Path

import zmq

from ingestd.config.certificates import check_is_no_key, read_certificate, read_secret_key
from ingestd.errors import UserError
from ingestd.util.zmq_sockets import HandshakeMonitor, attach

KeyFile = str | os.PathLike[str] | None

# A daemon that cannot decrypt a greeting just hangs up, and one without CURVE may do so before it has said
# that. So does one that stops, but not again and again.
_HANG_UPS = 5


class ReaderSocket:
    """libzmq keeps silent when a handshake fails. `poll` raises a UserError with the cause instead."""

    def __init__(
        self,
        kind: int,
        endpoint: str,
        queued_messages: int,
        *,
        key: KeyFile,
        server_key: KeyFile,
        bind: bool = False,
    ) -> None:
        keys = _curve_options(key, server_key)
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        for option, value in {zmq.LINGER: 0, zmq.RCVHWM: queued_messages, **keys}.items():
            self.socket.set(option, value)
        self._monitor = HandshakeMonitor(self.socket)
        # The two sockets must be closed in the right order, by the garbage collector too.
        self.close = weakref.finalize(self, _close, self._monitor, self.socket)
        self.close.atexit = False  # another thread may still be reading then
        self._endpoint, self._key, self._is_bound = endpoint, key, bind
        self._hang_ups = 0
        self._refusal: str | None = None
        self._polled = [(self.socket, zmq.POLLIN), (self._monitor.socket, zmq.POLLIN)]
        try:
            attach(self.socket, endpoint, bind=bind)
        except UserError:
            self.close()
            raise

    @property
    def descriptors(self) -> list[int]:
        """Once `poll` has returned False, one of these gets readable when it is worth calling again."""
        return [self.socket.fileno(), self._monitor.socket.fileno()]

    def poll(self, timeout_ms: int | None) -> bool:
        """Whether a message is ready. It may return False before the timeout."""
        if self.socket.closed:
            raise zmq.ZMQError(zmq.ENOTSOCK)
        wait_ms = 0 if self._refusal else -1 if timeout_ms is None else timeout_ms
        ready = dict(zmq.zmq_poll(self._polled, wait_ms))
        if self.socket in ready:
            return True
        while self._monitor.socket.poll(0):
            self._note(*self._monitor.take())
        # Whoever connects to a bound socket must not be able to end the reading.
        if self._refusal and not self._is_bound:
            raise UserError(f"{self._endpoint} {self._refusal}")
        self._refusal = None
        return False

    def _note(self, event: int, detail: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._hang_ups, self._refusal = 0, None
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self._refusal = (
                f"does not admit the key in {self._key}; put its public file into the folder that the "
                "daemon's output.curve.readers names, and connect again"
            )
        elif detail == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
            self._refusal = (
                "does not use CURVE; leave the keys out, or give the daemon output.curve"
                if self._key
                else "admits only readers with keys; give --key and --server-key "
                "(in Python, key= and server_key=)"
            )
        elif self._key:
            self._hang_ups += 1
            if self._hang_ups >= _HANG_UPS:
                self._refusal = (
                    "hangs up during the handshake. If it does not use CURVE, leave the keys out; otherwise "
                    "check that the server key is this daemon's, and that the socket is sub for "
                    "output.publish and pull for the others. Its log has the cause"
                )


def _curve_options(key: KeyFile, server_key: KeyFile) -> dict[int, bytes]:
    if key is None and server_key is None:
        return {}
    if key is None or server_key is None:
        raise UserError(
            "give both keys: the reader's NAME.key_secret, and the daemon's NAME.key as server key"
        )
    try:
        check_is_no_key(key)
    except ValueError as error:
        raise UserError(str(error)) from None
    public, secret = read_secret_key(Path(key).expanduser())
    daemons = read_certificate(Path(server_key).expanduser()).public
    return {zmq.CURVE_SERVERKEY: daemons, zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: secret}


def _close(monitor: HandshakeMonitor, sock: zmq.Socket[bytes]) -> None:
    monitor.close()
    sock.close()
