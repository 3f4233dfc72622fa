"""Messages between the daemon and a function's process: a length, a JSON header, and the arrays' bytes.

Nothing is pickled, so no object of the user's is ever made in the daemon.
"""

import json
import math
import socket
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

_LENGTH_BYTES = 4


class TooLargeError(Exception):
    """The message is left unread, so the connection is of no further use."""


def send(connection: socket.socket, header: dict[str, Any], arrays: Arrays) -> None:
    listed = [(name, values.dtype.str, values.shape) for name, values in arrays.items()]
    text = json.dumps([header, listed]).encode()
    connection.sendall(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for values in arrays.values():
        connection.sendall(values.ravel().view(np.uint8).data)


def receive(connection: socket.socket, most_bytes: float = math.inf) -> tuple[dict[str, Any], Arrays]:
    """Raises EOFError if the other side has gone."""

    def read(size_bytes: int) -> NDArray[np.uint8]:
        nonlocal most_bytes
        if (most_bytes := most_bytes - size_bytes) < 0:
            raise TooLargeError
        content, done = np.empty(size_bytes, np.uint8), 0
        while done < size_bytes:
            if not (count := connection.recv_into(content.data[done:])):
                raise EOFError
            done += count
        return content

    header, listed = json.loads(read(int.from_bytes(read(_LENGTH_BYTES).tobytes(), "little")).tobytes())
    return header, {
        name: read(np.dtype(dtype).itemsize * math.prod(shape)).view(dtype).reshape(shape)
        for name, dtype, shape in listed
    }
