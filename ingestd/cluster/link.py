"""The TCP connection between a worker and its coordinator.

It carries pickles, which can run code. The coordinator therefore unpickles nothing from a peer until the
peer has sent the secret token that workers are given through Ray.
"""

import contextlib
import hmac
import pickle
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ingestd.output.outlet import Pieces, write_pieces
from ingestd.receive.sockets import unsent_bytes
from ingestd.util.threads import start_thread

TOKEN_BYTES = 32
_GREETING_S = 10.0
# Larger arrays are sent from their own memory, without being copied into the pickle.
_IN_BAND_BYTES = 64 << 10
_COUNT = struct.Struct("<I")


class LinkClosedError(Exception):
    """The link has broken, or either end has closed it."""


class Link:
    """Sends and receives lists of messages. Any thread may send, without blocking. Only one may receive."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.queued_bytes = 0
        self._socket = sock
        self._stream = sock.makefile("rb", buffering=256 << 10)
        self._changed = threading.Condition()
        self._queue: deque[Pieces] = deque()
        self._is_closed = False
        start_thread("link-write", self._keep_writing)

    @classmethod
    def dial(cls, address: tuple[str, int], token: bytes) -> "Link":
        sock = socket.create_connection(address, _GREETING_S)
        sock.sendall(token)
        return cls(sock)

    @classmethod
    def answer(cls, sock: socket.socket, token: bytes) -> "Link | None":
        """Check an accepted peer's token, and return its link. For a wrong token, close and return None."""
        sock.settimeout(_GREETING_S)
        shown = b""
        with contextlib.suppress(OSError):
            while len(shown) < TOKEN_BYTES and (more := sock.recv(TOKEN_BYTES - len(shown))):
                shown += more
        if hmac.compare_digest(shown, token):
            return cls(sock)
        sock.close()
        return None

    def send(self, messages: Sequence[Any]) -> None:
        """Queue messages for sending. Large arrays are not copied, so do not change them afterwards."""
        pieces: Pieces = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes > _IN_BAND_BYTES:
                pieces.append(raw)
            return raw.nbytes <= _IN_BAND_BYTES

        pieces.insert(0, pickle.dumps(messages, 5, buffer_callback=is_in_band))
        pieces.insert(0, struct.pack(f"<I{len(pieces)}Q", len(pieces), *map(len, pieces)))
        with self._changed:
            if not self._is_closed:
                self._queue.append(pieces)
                self.queued_bytes += sum(map(len, pieces))
                self._changed.notify_all()

    def receive(self) -> Sequence[Any]:
        """Block until the messages of one `send` have come, and return them. Raises LinkClosedError."""
        try:
            [count] = _COUNT.unpack(self._read(_COUNT.size))
            body, *buffers = map(self._read, struct.unpack(f"<{count}Q", self._read(8 * count)))
        except (OSError, EOFError) as error:
            self.close()
            self._stream.close()
            raise LinkClosedError from error
        messages: Sequence[Any] = pickle.loads(body, buffers=buffers)
        return messages

    def flush(self, timeout_s: float) -> None:
        """Wait until the queue and the kernel's send buffer are both empty, for at most `timeout_s`.

        After `close`, a TCP reset would discard whatever is still in the kernel's buffer.
        """
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            with self._changed:
                if self._is_closed or not (self.queued_bytes or unsent_bytes(self._socket)):
                    return
            time.sleep(0.005)

    def close(self) -> None:
        with self._changed:
            if self._is_closed:
                return
            self._is_closed, self.queued_bytes = True, 0
            self._queue.clear()
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._changed.notify_all()

    def _read(self, size: int) -> memoryview:
        buffer = np.empty(size, np.uint8).data
        if self._stream.readinto(buffer) != size:
            raise EOFError
        return buffer

    def _keep_writing(self) -> None:
        with self._socket:
            while pieces := self._take():
                # A failed write is ignored: `receive` reports the broken link, after the messages that did
                # arrive.
                write_pieces(self._socket, pieces)
                with self._changed:
                    self.queued_bytes = max(0, self.queued_bytes - sum(map(len, pieces)))

    def _take(self) -> Pieces:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._queue)
            pieces = [piece for sent in self._queue for piece in sent]
            self._queue.clear()
            return pieces
