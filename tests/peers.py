"""Peers that libzmq cannot play: ones that stall, die or misbehave at a chosen byte."""

import socket
import threading

from ingestd.receive import zmtp
from tests.harness import TIMEOUT_S


def wire(messages):
    return b"".join(piece for message in messages for piece in zmtp.encode_parts(message))


def dial(address):
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return socket.create_connection((host, int(port)), TIMEOUT_S)


def raw_peer(address, socket_type, *, knows_ping=False):
    """A plain socket that has connected and shaken hands."""
    sock = dial(address)
    sock.sendall(zmtp.GREETING[:11] + bytes([knows_ping]) + zmtp.GREETING[12:] + zmtp.ready(socket_type))
    receive_exactly(sock, receive_exactly(sock, 66)[-1])
    return sock


def receive_exactly(sock, size):
    data = b""
    while len(data) < size:
        piece = sock.recv(size - len(data))
        assert piece, "the daemon hung up"
        data += piece
    return data


def wait_for_hang_up(sock):
    """Returns what was still sent."""
    data = b""
    try:
        while piece := sock.recv(1 << 16):
            data += piece
    except ConnectionResetError:
        pass
    return data


class InBackground(threading.Thread):
    """For a sender that is going to be held back. Leaving the `with` block waits for it."""

    def __init__(self, work, *arguments):
        super().__init__(daemon=True)
        self._work = lambda: work(*arguments)
        self.result = self._error = None

    def run(self):
        try:
            self.result = self._work()
        except BaseException as error:
            self._error = error

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, kind, *_):
        self.join(TIMEOUT_S + 5)
        if self._error and not kind:
            raise self._error
