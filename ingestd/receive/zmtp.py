"""ZMTP 3 with the NULL mechanism: the handshake, part headers and commands. No I/O."""

import struct
from collections.abc import Generator, Iterator, Sequence

MORE = 0x01
LONG = 0x02
COMMAND = 0x04
LONG_HEADER_BYTES = 9
# core/reader.h has the same limits.
MAX_COMMAND_BYTES = 16384
MAX_PARTS = 1024

# We announce ZMTP 3.0, not 3.1. In 3.0 a subscription is an ordinary message, which every implementation
# understands.
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(20, b"\0") + bytes(32)
SUBSCRIBE_TO_ALL = b"\x00\x01\x01"

_PEER_TYPES = {"PULL": ("PUSH",), "PUSH": ("PULL",), "SUB": ("PUB", "XPUB"), "PUB": ("SUB", "XSUB")}
_pack_long_header = struct.Struct(">BQ").pack


class ProtocolError(Exception):
    """The peer has broken the protocol, or cannot be served. The connection is then closed."""


def part_header(size: int, flags: int = 0) -> bytes:
    return bytes((flags, size)) if size < 256 else _pack_long_header(flags | LONG, size)


def encode_parts(parts: Sequence[bytes | memoryview]) -> list[bytes | memoryview]:
    """A message in wire form, as a list of part headers and parts. The parts are not copied."""
    pieces: list[bytes | memoryview] = []
    last = len(parts) - 1
    for index, part in enumerate(parts):
        pieces += (part_header(len(part), MORE if index < last else 0), part)
    return pieces


def encode_command(name: bytes, data: bytes = b"") -> bytes:
    return part_header(1 + len(name) + len(data), COMMAND) + bytes((len(name),)) + name + data


def split_command(body: bytes) -> tuple[bytes, bytes]:
    if not body or 1 + body[0] > len(body):
        raise ProtocolError("a command is shorter than its name")
    return body[1 : 1 + body[0]], body[1 + body[0] :]


PING = encode_command(b"PING", bytes(2))


def pong(ping_data: bytes = b"") -> bytes:
    return encode_command(b"PONG", ping_data[2:18])


def ready(socket_type: str) -> bytes:
    name = socket_type.encode()
    return encode_command(b"READY", b"\x0bSocket-Type" + struct.pack(">I", len(name)) + name)


def read_handshake(socket_type: str) -> Generator[int, bytes, bool]:
    """Parse the peer's greeting and READY. Returns whether the peer knows PING.

    The generator yields how many bytes it needs next, and must be sent exactly that many.
    """
    if (yield 1) != b"\xff":
        raise ProtocolError("the peer does not speak ZeroMQ (or only ZMTP 1.0)")
    signature = yield 10
    if not signature[8] & 1:
        raise ProtocolError("the peer does not speak ZeroMQ (or only ZMTP 1.0)")
    major = signature[9]
    if major < 3:
        raise ProtocolError("the peer speaks ZMTP 2.0; `transport: libzmq` can receive from it")
    rest = yield 53
    mechanism = rest[1:21].rstrip(b"\0").decode("ascii", "replace")
    if mechanism != "NULL":
        if socket_type in ("PUB", "PUSH"):
            raise ProtocolError(f"the peer wants {mechanism} security, and `output.curve` is not set")
        raise ProtocolError(f"the peer wants {mechanism} security; CURVE input needs `transport: libzmq`")

    flags = (yield 1)[0]
    size = int.from_bytes((yield 8 if flags & LONG else 1), "big")
    if not flags & COMMAND or not 0 < size <= MAX_COMMAND_BYTES:
        raise ProtocolError("the peer did not follow its greeting with READY")
    name, data = split_command((yield size))
    if name == b"ERROR":
        raise ProtocolError(f"the peer refused us: {data[1:].decode('ascii', 'replace')}")
    if name != b"READY":
        raise ProtocolError("the peer did not follow its greeting with READY")
    peer_type = dict(_properties(data)).get(b"socket-type", b"nameless").decode("ascii", "replace")
    if peer_type.upper() not in _PEER_TYPES[socket_type]:
        wanted = _PEER_TYPES[socket_type][0]
        raise ProtocolError(f"the peer is a {peer_type} socket, and our {socket_type} needs a {wanted}")
    return (major, rest[0]) >= (3, 1)


def _properties(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    position = 0
    while position < len(data):
        name_end = position + 1 + data[position]
        value_end = name_end + 4 + int.from_bytes(data[name_end : name_end + 4], "big")
        if value_end > len(data):
            raise ProtocolError("a property runs past the end of READY")
        yield data[position + 1 : name_end].lower(), data[name_end + 4 : value_end]
        position = value_end
