"""A sending socket that waits for its receivers and loses nothing."""

import fcntl
import termios
import threading
from collections.abc import Sequence
from typing import Any, Self

import zmq
import zmq.backend
from zmq.utils.monitor import recv_monitor_message

from ingestd.errors import UserError
from ingestd.util.zmq_sockets import attach

# XPUB is a PUB that tells when a reader has subscribed.
_SOCKET_TYPES = {"push": zmq.PUSH, "pub": zmq.XPUB}
# Call pyzmq's backend directly. With small frames, its Python wrapper and enum flags would cost more than the
# sending.
_send = zmq.backend.Socket.send
_MORE = int(zmq.SNDMORE)
_COPY_BELOW_BYTES = zmq.COPY_THRESHOLD
_CONNECTED = zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED
_POLL_MS = 100  # how soon a wait notices `stop`
_QUEUE_BYTES = 32 << 20
_MOST_IO_THREADS = 8
_QUIET_POLLS, _QUIET_POLL_MS = 5, 10


class StoppedError(Exception):
    """The sender was told to stop while it waited."""


class Sender:
    """A PUSH or PUB socket. Unlike a detector's, it waits for a slow receiver and never drops.

    Parameters
    ----------
    receivers
        How many connections `wait_for_receivers` waits for.
    message_bytes
        The size of a typical message, which sets how many may be queued.
    stop
        Once set, every wait ends in `StoppedError`, and `close` no longer waits for delivery.
    """

    def __init__(
        self,
        endpoint: str,
        socket: str = "push",
        *,
        bind: bool = True,
        receivers: int = 1,
        message_bytes: int = 1 << 20,
        stop: threading.Event | None = None,
    ) -> None:
        if socket not in _SOCKET_TYPES:
            raise UserError(f"unknown socket {socket!r}: choose push or pub")
        if receivers > 1 and not bind:
            raise UserError("a sender that connects has one receiver: let it bind to serve several")
        self.stop = stop or threading.Event()
        self._receivers = receivers
        self._is_pub = socket == "pub"
        self._handshakes = self._subscriptions = 0
        self._descriptors: set[int] = set()

        self._context = zmq.Context(io_threads=min(receivers, _MOST_IO_THREADS))
        self._socket = self._context.socket(_SOCKET_TYPES[socket])
        self._socket.set(zmq.SNDHWM, min(max(_QUEUE_BYTES // max(message_bytes, 1), 4), 4096))
        self._socket.set(zmq.SNDTIMEO, _POLL_MS)
        if self._is_pub:
            self._socket.set(zmq.XPUB_NODROP, 1)
            self._socket.set(zmq.XPUB_VERBOSE, 1)
        self._monitor = self._watch_connections()
        try:
            attach(self._socket, endpoint, bind=bind)
        except UserError:
            self._context.destroy(linger=0)
            raise
        #: With the port filled in, where it was `*`.
        self.endpoint = self._socket.get_string(zmq.LAST_ENDPOINT) if bind else endpoint

    def wait_for_receivers(self) -> None:
        poller = zmq.Poller()
        for source in (self._monitor, self._socket):
            poller.register(source, zmq.POLLIN)
        while (self._subscriptions if self._is_pub else self._handshakes) < self._receivers:
            if self.stop.is_set():
                raise StoppedError
            poller.poll(_POLL_MS)
            self._take_events()

    def send(self, parts: Sequence[Any]) -> None:
        """Queue a message of buffers or `zmq.Frame`s. Large buffers are not copied, so do not modify them."""
        socket = self._socket
        while True:
            try:
                # libzmq can refuse only a message's first part, so a retry sends no part twice.
                for part in parts[:-1]:
                    _send(socket, part, _MORE, len(part) < _COPY_BELOW_BYTES)
                _send(socket, parts[-1], 0, len(parts[-1]) < _COPY_BELOW_BYTES)
                return
            except zmq.Again:
                if self.stop.is_set():
                    raise StoppedError from None

    def close(self) -> None:
        """Wait until all that was sent is with the receivers, and disconnect."""
        if self._socket.closed:
            return
        self._wait_until_delivered()
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=_POLL_MS if self.stop.is_set() else -1)
        # `term` has no timeout, so run it on a daemon thread that can be abandoned.
        closing = threading.Thread(target=self._context.term, name="sender-close", daemon=True)
        closing.start()
        while True:
            closing.join(2 * _POLL_MS / 1000)
            if not closing.is_alive() or self.stop.is_set():
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _watch_connections(self) -> zmq.Socket[bytes]:
        events = _CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._socket.monitor("inproc://connections", events)
        monitor: zmq.Socket[bytes] = self._context.socket(zmq.PAIR)
        # No limit on queued events: nobody reads them while we send, and a full queue would block libzmq's
        # I/O thread.
        monitor.set(zmq.RCVHWM, 0)
        monitor.connect("inproc://connections")
        return monitor

    def _take_events(self) -> None:
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)
            if event["event"] & _CONNECTED:
                self._descriptors.add(int(event["value"]))
            elif event["event"] == zmq.EVENT_DISCONNECTED:
                self._descriptors.discard(int(event["value"]))
            else:
                self._handshakes += 1
            self._handshakes = min(self._handshakes, len(self._descriptors))
        while self._is_pub and self._socket.poll(0):
            self._subscriptions += self._socket.recv().startswith(b"\x01")

    def _wait_until_delivered(self) -> None:
        """Keep the connections open until the kernel has had nothing to send for a while.

        Lingering is not enough. libzmq hangs up once it has taken the last message from its queue, written
        or not, and a heartbeat that reaches a closed socket makes the kernel discard what it still holds.
        """
        quiet_polls = 0
        while quiet_polls < _QUIET_POLLS and not self.stop.is_set():
            self._monitor.poll(_QUIET_POLL_MS)
            self._take_events()
            quiet_polls = 0 if any(map(_has_unsent_bytes, self._descriptors)) else quiet_polls + 1


def _has_unsent_bytes(descriptor: int) -> bool:
    try:
        return any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
    except OSError:  # closed meanwhile, or a kernel that does not tell
        return False
