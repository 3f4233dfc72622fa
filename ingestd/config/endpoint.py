"""ZeroMQ addresses. The client uses these too, so nothing heavy is imported here."""

import contextlib
import ipaddress
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

MAX_IPC_PATH_BYTES = 107  # sockaddr_un.sun_path, less its terminator

_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_EVERY_INTERFACE = ("0.0.0.0", "::")


@dataclass(frozen=True)
class Endpoint:
    """A tcp or ipc address. `str()` gives the form that libzmq takes."""

    scheme: Literal["tcp", "ipc"]
    host: str = ""  # IPv6 without its brackets
    port: int = 0
    path: str = ""  # absolute, or "@name" in Linux's abstract namespace
    bind_only: bool = field(default=False, compare=False)  # the host was written as "*"

    @classmethod
    def parse(cls, text: str, folder: Path | None = None) -> "Endpoint":
        """Read an address, or raise ValueError. A relative ipc path starts at `folder`."""
        text = text.strip()
        scheme, separator, rest = text.partition("://")
        if not separator:
            raise ValueError(f"{text!r} is not a ZeroMQ address; write it as in {_example_like(text)}")
        if scheme.lower() == "tcp":
            host, port = _split_host_and_port(rest.rstrip("/"), text)
            return cls("tcp", _normal_host(host, text), port, bind_only=host == "*")
        if scheme.lower() == "ipc":
            return cls("ipc", path=_normal_path(rest, folder or Path()))
        raise ValueError(f"{text!r} starts with {scheme}://; use tcp://HOST:PORT or ipc://PATH")

    def __str__(self) -> str:
        if self.scheme == "ipc":
            return f"ipc://{self.path}"
        return f"tcp://[{self.host}]:{self.port}" if self.is_ipv6 else f"tcp://{self.host}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        """Whether a libzmq socket needs its IPV6 option for this address."""
        return ":" in self.host

    @property
    def unix_address(self) -> str:
        """An ipc path as the socket module takes it."""
        return "\0" + self.path[1:] if self.path.startswith("@") else self.path

    @property
    def missing_folder(self) -> Path | None:
        """The folder of an ipc path, if it does not exist. One that this user may not look for might."""
        folder = Path(self.path).parent
        with contextlib.suppress(PermissionError):
            if self.path.startswith("/") and not folder.is_dir():
                return folder
        return None

    @property
    def is_every_interface(self) -> bool:
        return self.host in _EVERY_INTERFACE

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def channel_names(endpoints: Sequence[Endpoint]) -> list[str]:
    """The channel of each input endpoint, in a format that has a socket for each channel.

    It is a TCP endpoint's port, or an ipc endpoint's position in the list. A port that would name two
    channels is written HOST:PORT.
    """
    short = [str(one.port if one.scheme == "tcp" else position) for position, one in enumerate(endpoints)]
    uses = Counter(short)
    return [
        str(one).removeprefix("tcp://") if one.scheme == "tcp" and uses[name] > 1 else name
        for one, name in zip(endpoints, short, strict=True)
    ]


def _example_like(text: str) -> str:
    if text.isdecimal():
        return f"tcp://127.0.0.1:{text}"
    if re.fullmatch(r"[\w.*-]+:\d+", text):
        return f"tcp://{text}"
    return f"ipc://{text}" if text.startswith("/") else "tcp://127.0.0.1:5560"


def _split_host_and_port(address: str, text: str) -> tuple[str, int]:
    host, separator, port = address.rpartition(":")
    if not separator or address.endswith("]"):
        raise ValueError(f"{text!r} has no port; write it as in tcp://{address or '127.0.0.1'}:5560")
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 1 <= int(port) <= 65535):
        raise ValueError(f"the port of {text!r} must be a number from 1 to 65535")
    return host, int(port)


def _normal_host(host: str, text: str) -> str:
    if host == "*":
        return "0.0.0.0"
    if host.lower() == "localhost":
        return "127.0.0.1"  # libzmq does not resolve names when it binds
    try:
        if host.startswith("[") and host.endswith("]"):
            return str(ipaddress.IPv6Address(host[1:-1]))
        if re.fullmatch(r"[0-9.]+", host):
            return str(ipaddress.IPv4Address(host))
    except ValueError:
        raise ValueError(f"{host} in {text!r} is not a valid IP address") from None
    if ":" in host:
        raise ValueError(f"{text!r} has too many colons; an IPv6 host goes in brackets: tcp://[::1]:5560")
    if not _HOST_NAME.fullmatch(host):
        raise ValueError(f"{text!r} has no valid host; write it as in tcp://127.0.0.1:5560")
    return host


def _normal_path(path: str, folder: Path) -> str:
    if path in ("", "@", "*") or "\0" in path:
        raise ValueError("an ipc address needs a path, as in ipc:///run/ingestd/results")
    if not path.startswith("@"):
        path = os.path.normpath(folder.absolute() / expand_home(path))
    if len(os.fsencode(path)) > MAX_IPC_PATH_BYTES:
        raise ValueError(
            f"the socket path {path} is longer than the system's limit of {MAX_IPC_PATH_BYTES} bytes; "
            "choose a shorter one"
        )
    return path


def expand_home(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError(f"the home folder in {path!r} is unknown; write the full path") from None
