"""Whatever a peer says, the handshake asks for few bytes, and succeeds or raises ProtocolError."""

import contextlib

from ingestd.receive import zmtp


def seeds():
    for socket_type in ("PUSH", "PUB", "REQ"):
        yield zmtp.GREETING + zmtp.ready(socket_type)
    yield zmtp.GREETING + zmtp.encode_command(b"ERROR", b"\x02no")


def check(data):
    for socket_type in ("PULL", "SUB"):
        steps, position = zmtp.read_handshake(socket_type), 0
        with contextlib.suppress(zmtp.ProtocolError, StopIteration):
            size = next(steps)
            while position + size <= len(data):
                position += size
                size = steps.send(data[position - size : position])
                assert 0 < size <= zmtp.MAX_COMMAND_BYTES
