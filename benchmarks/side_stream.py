"""A sender of positions and a monitor, in blocks that are encoded ahead."""

import json

import numpy as np
import zmq

from benchmarks.headers import field_values

BLOCK_FRAMES = 1000


def side_values(frames):
    return field_values(frames) | {"y": frames // 512 / 8}


class SideSender:
    def __init__(self):
        self._socket = zmq.Context().socket(zmq.PUSH)
        self._socket.sndhwm = 0
        self._socket.bind("tcp://127.0.0.1:*")
        self._count, self._messages = None, []

    def address(self):
        return self._socket.last_endpoint.decode()

    def prepare(self, count):
        if count == self._count:
            return
        self._count, self._messages = count, []
        for first in range(0, count, BLOCK_FRAMES):
            frames = np.arange(first, min(first + BLOCK_FRAMES, count))
            columns = {"frame": frames} | side_values(frames)
            block = {"series": 1} | {name: values.tolist() for name, values in columns.items()}
            self._messages.append(json.dumps(block, separators=(",", ":")).encode())

    def send(self):
        for message in self._messages:
            self._socket.send(message)
