"""A sender that is faster than any receiver: a process that writes prepared ZMTP bytes to its sockets.

By default payloads go out with `sendfile`, so that, as with a real network card, the only copy is the
receiver's. With `copying` they go through `sendmsg`, as they do from a libzmq sender on the same host.
"""

import dataclasses
import itertools
import multiprocessing
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.workloads import encoded
from ingestd.receive import zmtp
from ingestd.simulator.streams import FORMATS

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


class _StandIn(bytes):
    """A few bytes that claim a payload's length."""

    MARK = b"<the payload>"

    def __new__(cls, size):
        made = super().__new__(cls, cls.MARK)
        made.size = size
        return made

    def __len__(self):
        return self.size


class _Sender:
    def __init__(self, format, frames, ports, copying):
        stream = FORMATS[format](frames, 0)
        self._copying = copying
        self._is_sls = stream.name == "sls"
        self._listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(ports)]
        self._sockets = []
        self._payloads = stream.frames.payloads
        self._offsets = [0, *itertools.accumulate(map(len, self._payloads))]
        self._file = os.memfd_create("payloads")
        os.write(self._file, b"".join(self._payloads))
        self._stream = stream
        self._prepared = None

    def addresses(self):
        return [f"tcp://127.0.0.1:{listener.getsockname()[1]}" for listener in self._listeners]

    def accept(self, count):
        self.hang_up()
        for listener in itertools.islice(itertools.cycle(self._listeners), count):
            sock, _ = listener.accept()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.append(shake_hands(sock, "PUB" if self._is_sls else "PUSH"))
            if self._is_sls:
                sock.recv(len(zmtp.SUBSCRIBE_TO_ALL), socket.MSG_WAITALL)

    def hang_up(self):
        while self._sockets:
            self._sockets.pop().close()

    def prepare(self, count, connections):
        """Build all headers of a series ahead. Returns the bytes that its frames take on the wire."""
        if self._prepared == (count, connections):
            return self._wire_bytes
        self._prepared = (count, connections)
        self._stream = stream = dataclasses.replace(self._stream, count=count)
        self._whole_streams = []
        if len(self._payloads[0]) < SMALL_PAYLOAD_BYTES:
            for first in range(connections):
                file = os.fdopen(os.memfd_create("stream"), "w+b", buffering=1 << 20)
                file.writelines(_wire(stream.image(frame)) for frame in range(first, count, connections))
                file.flush()
                self._whole_streams.append(file)
            self._wire_bytes = sum(file.tell() for file in self._whole_streams)
        else:
            self._frames = self._headers(stream)
            self._wire_bytes = sum(len(before) + size + len(after) for before, _, size, after in self._frames)
            self._wire_bytes *= connections if self._is_sls else 1
        return self._wire_bytes

    def _headers(self, stream):
        """What surrounds each payload on the wire, without building messages of megabytes."""
        stand_ins = [_StandIn(len(payload)) for payload in self._payloads]
        hollow = dataclasses.replace(stream, frames=dataclasses.replace(stream.frames, payloads=stand_ins))
        self._stream, frames = hollow, []
        for frame in range(stream.count):
            which = frame % len(stand_ins)
            size, parts = len(stand_ins[which]), [b"".join([b"", part]) for part in hollow.image(frame)]
            pieces = []
            for index, part in enumerate(parts):
                length = len(part) + (size - len(_StandIn.MARK) if _StandIn.MARK in part else 0)
                pieces += zmtp.part_header(length, zmtp.MORE if index < len(parts) - 1 else 0), part
            before, after = b"".join(pieces).split(_StandIn.MARK)
            frames.append((before, which, size, after))
        return frames

    def start(self):
        if message := self._stream.start():
            self._sockets[0].sendall(_wire(message))

    def end(self):
        for sock in self._sockets if self._is_sls else self._sockets[:1]:
            sock.sendall(_wire(self._stream.end()))

    def send(self, rate=None):
        """Returns when it began and, at a set rate, when each frame's last byte was sent."""
        began = time.monotonic()
        if rate:
            sent_at = []
            for number, frame in enumerate(self._frames):
                time.sleep(max(0, began + number / rate - time.monotonic()))
                self._send_frames(self._sockets[0], [frame])
                sent_at.append(time.monotonic())
            return began, sent_at
        with ThreadPoolExecutor(len(self._sockets)) as pool:
            if self._whole_streams:
                work = [
                    pool.submit(_send_file, sock, file.fileno(), 0, file.tell())
                    for sock, file in zip(self._sockets, self._whole_streams, strict=True)
                ]
            else:
                # Like PUSH, deal each frame to a connection that has room.
                frames = self._frames if self._is_sls else iter(self._frames)
                work = [pool.submit(self._send_frames, sock, frames) for sock in self._sockets]
            for sending in work:
                sending.result()
        return began, []

    def _send_frames(self, sock, frames):
        for before, which, size, after in frames:
            sock.sendall(before, socket.MSG_MORE)
            if self._copying:
                sock.sendall(self._payloads[which])
            else:
                _send_file(sock, self._file, self._offsets[which], size)
            if after:
                sock.sendall(after)


def _serve(pipe, kind, arguments):
    served = kind(*arguments)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(served, name)(*arguments))


class Remote:
    """An object in a process of its own. `call` is `begin` and then `result`."""

    def __init__(self, kind, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, kind, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, name, *arguments):
        self._pipe.send((name, arguments))

    def result(self, timeout_s=300):
        if not self._pipe.poll(timeout_s):
            raise TimeoutError("a helper process does not answer")
        return self._pipe.recv()

    def call(self, name, *arguments):
        self.begin(name, *arguments)
        return self.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()


class Producer(Remote):
    def __init__(self, workload, copying=False):
        super().__init__(_Sender, workload.format, encoded(workload.source), workload.ports, copying)
        self.addresses = self.call("addresses")
