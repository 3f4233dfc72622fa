"""The two senders that a producer's process can be: prepared bytes through `sendfile`, and real libzmq."""

import ctypes
import dataclasses
import itertools
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import zmq
from zmq.utils.monitor import recv_monitor_message

from ingestd.receive import zmtp

SMALL_PAYLOAD_BYTES = 64 << 10


def shake_hands(sock, socket_type):
    sock.sendall(zmtp.GREETING + zmtp.ready(socket_type))
    steps = zmtp.read_handshake(socket_type)
    try:
        wanted = next(steps)
        while True:
            wanted = steps.send(sock.recv(wanted, socket.MSG_WAITALL))
    except StopIteration:
        return sock


def _wire(message):
    return b"".join(zmtp.encode_parts(message))


def _send_file(sock, descriptor, offset, size):
    while size:
        count = os.sendfile(sock.fileno(), descriptor, offset, size)
        offset, size = offset + count, size - count


def _memory_file(name):
    # conda-forge's Python has no os.memfd_create.
    return ctypes.CDLL(None).memfd_create(name.encode(), 0)


class _StandIn(bytes):
    """A few bytes that claim a payload's length."""

    MARK = b"<the payload>"

    def __new__(cls, size):
        made = super().__new__(cls, cls.MARK)
        made.size = size
        return made

    def __len__(self):
        return self.size


def _surroundings(stream):
    """For each frame, what comes before its payload on the wire, which payload it has, and what follows.

    The payloads are left out while the messages are built, because copying each would take seconds.
    """
    stand_ins = [_StandIn(len(payload)) for payload in stream.frames.payloads]
    hollow = dataclasses.replace(stream, frames=dataclasses.replace(stream.frames, payloads=stand_ins))
    frames = []
    for frame in range(stream.count):
        which = frame % len(stand_ins)
        size, parts = len(stand_ins[which]), [b"".join([b"", part]) for part in hollow.image(frame)]
        pieces = []
        for index, part in enumerate(parts):
            length = len(part) + (size - len(_StandIn.MARK) if _StandIn.MARK in part else 0)
            pieces += zmtp.part_header(length, zmtp.MORE if index < len(parts) - 1 else 0), part
        before, after = b"".join(pieces).split(_StandIn.MARK)
        frames.append((before, which, after))
    return hollow, frames


class SendfileSender:
    """Faster than any receiver. As with a network card, the receiver's copy of a payload is the only one."""

    def __init__(self, make_series, connections, ports):
        self._make_series, self._connections, self._ports = make_series, connections, ports
        streams = self._streams(0)
        self._is_sls = streams[0].name == "sls"
        self._payloads = [payload for stream in streams for payload in stream.frames.payloads]
        self._offsets = [0, *itertools.accumulate(map(len, self._payloads))]
        self._file = _memory_file("payloads")
        os.write(self._file, b"".join(self._payloads))
        self._accepting = ThreadPoolExecutor(32)
        self._lines = []

    def _streams(self, count):
        """One for all ports, or one for each."""
        made = self._make_series(count)
        return made if isinstance(made, list) else [made]

    def listen(self):
        """Open a line. Its connections are accepted in the background, so that daemons can start together."""
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(self._ports)]
        addresses = [f"tcp://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
        self._lines.append(self._accepting.submit(self._accept, listeners))
        return len(self._lines) - 1, addresses

    def _accept(self, listeners):
        sockets = []
        for listener in itertools.islice(itertools.cycle(listeners), self._connections):
            sock, _ = listener.accept()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sockets.append(shake_hands(sock, "PUB" if self._is_sls else "PUSH"))
            if self._is_sls:
                sock.recv(len(zmtp.SUBSCRIBE_TO_ALL), socket.MSG_WAITALL)
        for listener in listeners:
            listener.close()
        return sockets

    def _sockets(self, line):
        return self._lines[line].result()

    def hang_up(self, line):
        for sock in self._sockets(line):
            sock.close()

    def prepare(self, count):
        """Build all headers of a series ahead. Returns the bytes that its frames take on the wire."""
        streams = self._streams(count)
        self._series = streams[0]
        self._whole_streams = []
        if len(self._payloads[0]) < SMALL_PAYLOAD_BYTES:
            # A call for each small frame would be slower than the receiver, so each connection gets one file.
            step = self._connections // self._ports
            for connection in range(self._connections):
                numbers = range(connection % step, count, step)
                file = os.fdopen(_memory_file("stream"), "w+b", buffering=1 << 20)
                file.writelines(map(_wire, map(self._series.image, numbers)))
                file.flush()
                self._whole_streams.append(file)
            return sum(file.tell() for file in self._whole_streams)
        self._frames = []
        for index, stream in enumerate(streams):
            self._series, frames = _surroundings(stream)
            first = index * len(stream.frames.payloads)
            self._frames.append([(before, first + which, after) for before, which, after in frames])
        self._frames *= self._ports // len(streams)
        return sum(
            len(before) + len(self._payloads[which]) + len(after)
            for before, which, after in itertools.chain(*self._frames)
        )

    def start(self, line):
        sockets = self._sockets(line)
        if message := self._series.start():
            sockets[0].sendall(_wire(message))

    def end(self, line):
        for sock in self._sockets(line)[: self._ports]:
            sock.sendall(_wire(self._series.end()))

    def send(self, line):
        """Send the frames as fast as they are taken. Returns when it began."""
        sockets = self._sockets(line)
        began = time.monotonic()
        with ThreadPoolExecutor(len(sockets)) as pool:
            if self._whole_streams:
                work = [
                    pool.submit(_send_file, sock, file.fileno(), 0, file.tell())
                    for sock, file in zip(sockets, self._whole_streams, strict=True)
                ]
            else:
                # Like PUSH, deal each frame to a connection that has room.
                frames = self._frames if self._is_sls else [iter(self._frames[0])] * len(sockets)
                work = [pool.submit(self._send_frames, *pair) for pair in zip(sockets, frames, strict=True)]
            for sending in work:
                sending.result()
        return began

    def send_paced(self, line, rate, copying):
        """Send `rate` frames a second. Returns when it began, and when each frame's last byte was sent.

        With `copying`, payloads are copied into the socket, as libzmq does.
        """
        [sock] = self._sockets(line)
        began, sent_at = time.monotonic(), []
        for number, frame in enumerate(self._frames[0]):
            time.sleep(max(0, began + number / rate - time.monotonic()))
            self._send_frames(sock, [frame], copying)
            sent_at.append(time.monotonic())
        return began, sent_at

    def _send_frames(self, sock, frames, copying=False):
        for before, which, after in frames:
            sock.sendall(before, socket.MSG_MORE)
            if copying:
                sock.sendall(self._payloads[which])
            else:
                _send_file(sock, self._file, self._offsets[which], len(self._payloads[which]))
            if after:
                sock.sendall(after)


class LibzmqSender:
    """A pyzmq PUSH socket for each line, with an I/O thread for each connection.

    It suits Stream V1, whose payload is a part of its own that all messages can share.
    """

    def __init__(self, make_series, connections, ports):
        assert ports == 1
        self._make_series, self._connections = make_series, connections
        self._sockets, self._monitors = [], {}

    def listen(self):
        # libzmq gives a connection to its least loaded I/O thread, so each line needs threads of its own.
        push = zmq.Context(io_threads=self._connections).socket(zmq.PUSH)
        line = len(self._sockets)
        self._sockets.append(push)
        self._monitors[line] = push.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        push.bind("tcp://127.0.0.1:*")
        return line, [push.last_endpoint.decode()]

    def prepare(self, count):
        self._series = self._make_series(count)
        self._messages = [self._series.image(frame) for frame in range(count)]
        return sum(len(piece) for message in self._messages for piece in zmtp.encode_parts(message))

    def start(self, line):
        # PUSH would deal the frames out among only those connections that are already there.
        if monitor := self._monitors.pop(line, None):
            for _ in range(self._connections):
                recv_monitor_message(monitor)
            self._sockets[line].disable_monitor()
            monitor.close()
        self._sockets[line].send_multipart(self._series.start())

    def end(self, line):
        self._sockets[line].send_multipart(self._series.end())

    def send(self, line):
        began = time.monotonic()
        for message in self._messages:
            self._sockets[line].send_multipart(message, copy=False)
        return began
