"""Readers that do nothing with the bytes, a thread a connection. ingestd's rates are shares of theirs."""

import os
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.producer import Line
from benchmarks.senders import shake_hands
from benchmarks.workloads import encoded
from ingestd.receive import zmtp

LIMIT, BARE, READER = "sender's limit", "bare sockets", "reader alone"
WRITEV, WRITEV_BY_LANE = "plain writev, a thread a connection", "plain writev, a thread a lane"


class _Way(NamedTuple):
    read_bytes: int
    flags: int = 0
    low_water_bytes: int = 1


_DISCARD = _Way(4 << 20, socket.MSG_TRUNC)
_WAIT_FOR_ALL = _Way(4 << 20, socket.MSG_WAITALL)
_BLOCKING_WAYS = (
    _Way(4 << 20),
    _Way(4 << 20, low_water_bytes=256 << 10),
    _WAIT_FOR_ALL,
    _Way(32 << 20, socket.MSG_WAITALL, 256 << 10),
)
_READER_BUFFER_BYTES = 16 << 20


def _connect(address, socket_type="PULL"):
    host, port = address.removeprefix("tcp://").split(":")
    sock = shake_hands(socket.create_connection((host, int(port))), socket_type)
    if socket_type == "SUB":
        sock.sendall(zmtp.SUBSCRIBE_TO_ALL)
    return sock


def _read_to_the_end(sock, buffers, way):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, way.low_water_bytes)
    total = 0
    with sock:
        while True:
            for buffer in buffers:
                position = 0
                while position < len(buffer):
                    count = sock.recv_into(buffer[position : position + way.read_bytes], 0, way.flags)
                    if not count:
                        return total
                    position += count
                    total += count


def _run(producer, buffers, way):
    """Read the producer's series over new connections, which share out `buffers`."""
    producer.prepare()
    line, workload = Line(producer), producer.workload
    count = workload.connections
    addresses = line.addresses * (count // workload.ports)
    sockets = [_connect(address, "SUB" if workload.format == "sls" else "PULL") for address in addresses]
    with ThreadPoolExecutor(count) as pool:
        reading = [pool.submit(_read_to_the_end, s, buffers[i::count], way) for i, s in enumerate(sockets)]
        began = line.call("send")
        line.call("hang_up")
        assert sum(work.result() for work in reading) == producer.wire_bytes
        return producer.rates(time.monotonic() - began)


def _reader_buffer():
    # Filled, so that no page is faulted in during a run.
    return np.ones(_READER_BUFFER_BYTES, np.uint8).data


def senders_limit(producer):
    """One run in which the kernel discards the bytes. It is bound by the sender's threads."""
    never_written = np.empty(_DISCARD.read_bytes, np.uint8).data
    return _run(producer, [never_written] * producer.workload.connections, _DISCARD)


def reader_alone(producer):
    """One run of what `ForwardReader` does, fed by the producer and not by a daemon."""
    return _run(producer, [_reader_buffer() for _ in range(producer.workload.connections)], _WAIT_FOR_ALL)


def plain_writev(producer, threads_per_connection):
    """One run of writing the series' payloads to the page cache, each thread to a file of its own."""
    payloads = encoded(producer.workload.source).payloads
    threads = threads_per_connection * producer.workload.connections
    pieces = [payloads[index % len(payloads)] for index in range(producer.total_frames // threads)]
    step = max(1, min(1024, _READER_BUFFER_BYTES // len(pieces[0])))

    def write(_):
        with tempfile.TemporaryFile() as file:
            for first in range(0, len(pieces), step):
                os.writev(file.fileno(), pieces[first : first + step])
            return time.monotonic()

    began = time.monotonic()
    with ThreadPoolExecutor(threads) as pool:
        return producer.rates(max(pool.map(write, range(threads))) - began)


class BareSockets:
    """Blocking reads into the slots of a pinned ring. The first run finds the best way of reading."""

    def __init__(self, producer, slots):
        self._producer, self._slots, self._way = producer, slots, None

    def run(self):
        if not self._way:
            self._way = min(_BLOCKING_WAYS, key=lambda way: _run(self._producer, self._slots, way)["seconds"])
        return _run(self._producer, self._slots, self._way)


class ForwardReader:
    """Stands in for the file writer behind `output.forward`."""

    def connect(self, addresses):
        self._pool = ThreadPoolExecutor(len(addresses))
        for address in addresses:
            self._pool.submit(_read_to_the_end, _connect(address), [_reader_buffer()], _WAIT_FOR_ALL)
