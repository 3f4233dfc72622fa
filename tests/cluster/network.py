"""Network namespaces, so that Ray can reach nothing but what a test sets up."""

import contextlib
import ctypes
import fcntl
import ipaddress
import os
import socket
import struct
import subprocess
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)
_LISTENING = "0A"


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True, timeout=30)


@contextlib.contextmanager
def own_network():
    """Moves this thread, and all that it starts, to a network with only loopback. Yields whether it may."""
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    is_allowed = _libc.unshare(_CLONE_NEWNET) == 0
    try:
        if is_allowed:
            _raise_loopback()
        yield is_allowed
    finally:
        assert not is_allowed or _libc.setns(home, _CLONE_NEWNET) == 0
        os.close(home)


def _raise_loopback():
    set_flags, up_and_loopback = 0x8914, 0x9
    with socket.socket() as sock:
        fcntl.ioctl(sock, set_flags, struct.pack("16sH22x", b"lo", up_and_loopback))


def attempts_to_leave():
    """How often anything in this network has looked for a route that is not there, name servers included."""
    names, values = (line.split() for line in _read("snmp") if line.startswith("Ip:"))
    return int(values[names.index("OutNoRoutes")])


def listening_hosts():
    """The address of each listening TCP socket."""
    hosts = set()
    for row in (line.split() for name in ("tcp", "tcp6") for line in _read(name)[1:]):
        if row[3] == _LISTENING:
            words = bytes.fromhex(row[1].partition(":")[0])
            host = ipaddress.ip_address(b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4)))
            hosts.add(str(getattr(host, "ipv4_mapped", None) or host))
    return hosts


def _read(name):
    file = Path("/proc/thread-self/net", name)
    return file.read_text().splitlines() if file.exists() else []
