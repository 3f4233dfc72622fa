"""The yardstick: blocking reads into a pinned ring, a thread a connection, that do nothing else."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.producer import shake_hands
from ingestd.receive import zmtp

# (bytes a read, flags, SO_RCVLOWAT). The best of these counts as the bare socket.
WAYS = {
    "plain": (4 << 20, 0, 1),
    "low-water mark": (4 << 20, 0, 256 << 10),
    "wait for all": (4 << 20, socket.MSG_WAITALL, 1),
    "both": (32 << 20, socket.MSG_WAITALL, 256 << 10),
}
# Throws the bytes away in the kernel, to show how fast the producer can go.
DISCARD = (4 << 20, socket.MSG_TRUNC, 1)


def connect(address, socket_type="PULL"):
    host, port = address.removeprefix("tcp://").split(":")
    sock = shake_hands(socket.create_connection((host, int(port))), socket_type)
    if socket_type == "SUB":
        sock.sendall(zmtp.SUBSCRIBE_TO_ALL)
    return sock


def read_to_the_end(sock, slots, way):
    size, flags, low_water = way
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water)
    total = 0
    with sock:
        while True:
            for slot in slots:
                position = 0
                while position < len(slot):
                    count = sock.recv_into(slot[position : position + size], 0, flags)
                    if not count:
                        return total
                    position += count
                    total += count


def bare_seconds(producer, workload, slots, way, wire_bytes):
    """How long the prepared series takes to read."""
    count = workload.connections
    producer.begin("accept", count)
    addresses = producer.addresses * (count // workload.ports)
    sockets = [connect(address, "SUB" if workload.format == "sls" else "PULL") for address in addresses]
    producer.result()
    with ThreadPoolExecutor(count) as pool:
        reading = [pool.submit(read_to_the_end, sock, slots[i::count], way) for i, sock in enumerate(sockets)]
        began, _ = producer.call("send")
        producer.call("hang_up")
        assert sum(work.result() for work in reading) == wire_bytes
    return time.monotonic() - began


class Writer:
    """Stands in for the file writer behind `output.forward`, in a process of its own."""

    def __init__(self, addresses):
        self._pool = ThreadPoolExecutor(len(addresses))
        self._reading = [
            self._pool.submit(
                read_to_the_end, connect(address), [memoryview(bytearray(16 << 20))], WAYS["wait for all"]
            )
            for address in addresses
        ]

    def is_connected(self):
        return True

    def total_bytes(self):
        return sum(work.result() for work in self._reading)
