"""Motor positions and a monitor, sent beside the frames as a position capture box sends them."""

import json
import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Self

import zmq

from ingestd.errors import UserError
from ingestd.simulator.frames import smallest_square
from ingestd.util.zmq_sockets import attach

_LARGEST_BLOCK = 64
_BLOCK_S = 0.05
_KEPT_MESSAGES = 1024
_LAST_WAIT_S = 1.0


class SideStream:
    """A bound PUSH socket that never makes the frames wait.

    Messages that no reader takes are kept for one that comes late, and the oldest are dropped.

    Parameters
    ----------
    count, rate
        The frames in a series, and how many are sent a second (0 for no limit).
    i0
        The beam's intensity in each of the frames that the series cycles through.
    """

    def __init__(self, endpoint: str, count: int, i0: Sequence[float], rate: float) -> None:
        self._count, self._side = count, smallest_square(count)
        self._i0 = i0
        self._block = min(math.ceil(rate * _BLOCK_S), _LARGEST_BLOCK) or _LARGEST_BLOCK
        self._waiting: deque[bytes] = deque(maxlen=_KEPT_MESSAGES)
        #: How many messages no reader has taken so far.
        self.unsent = 0
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PUSH)
        try:
            attach(self._socket, endpoint, bind=True)
        except UserError:
            self._context.destroy(linger=0)
            raise
        #: With the port filled in, where it was `*`.
        self.endpoint = self._socket.get_string(zmq.LAST_ENDPOINT)

    def before_frame(self, series: int, frame_number: int) -> None:
        """Send the block that begins with this frame, if one does."""
        if frame_number % self._block:
            return
        frames = range(frame_number, min(frame_number + self._block, self._count))
        message = {
            "series": series,
            "frame": list(frames),
            "x": [frame % self._side for frame in frames],
            "y": [frame // self._side for frame in frames],
            "i0": [self._i0[frame % len(self._i0)] for frame in frames],
        }
        self._waiting.append(json.dumps(message).encode())
        self.unsent += 1
        self._send_waiting()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # A short series can be over before a reader has tried to connect again.
        deadline = time.monotonic() + _LAST_WAIT_S
        while self._waiting and (remaining_s := deadline - time.monotonic()) > 0:
            self._socket.poll(math.ceil(1000 * remaining_s), zmq.POLLOUT)
            self._send_waiting()
        self._context.destroy(linger=round(1000 * _LAST_WAIT_S))

    def _send_waiting(self) -> None:
        while self._waiting:
            try:
                self._socket.send(self._waiting[0], zmq.NOBLOCK)
            except zmq.Again:
                return
            self._waiting.popleft()
            self.unsent -= 1
