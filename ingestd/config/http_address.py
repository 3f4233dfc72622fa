"""The `http` key: where the dashboard is served."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from ingestd.config.endpoint import Endpoint

_EXAMPLE = "write it as in 127.0.0.1:8560, or 0.0.0.0:8560 for every interface"


@dataclass(frozen=True)
class HostAndPort:
    host: str  # IPv6 without its brackets
    port: int

    @classmethod
    def parse(cls, given: object) -> "HostAndPort":
        """A port with no host is on loopback. Raises ValueError."""
        if isinstance(given, cls):
            return given
        text = str(given).strip()
        address = re.sub(r"^http://", "", text, flags=re.IGNORECASE).rstrip("/")
        if address.lower().startswith("https://"):
            raise ValueError(f"the daemon serves plain HTTP, so leave TLS to a proxy; {_EXAMPLE}")
        if re.fullmatch(r":?[0-9]+", address):
            address = f"127.0.0.1:{address.lstrip(':')}"
        port = address.rpartition(":")[2]
        if port.isdecimal() and not 1 <= int(port) <= 65535:
            raise ValueError(f"the port of {text!r} must be a number from 1 to 65535")
        try:
            endpoint = Endpoint.parse(f"tcp://{address}")
        except ValueError:
            raise ValueError(f"{text!r} is not HOST:PORT; {_EXAMPLE}") from None
        return cls(endpoint.host, endpoint.port)

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint("tcp", self.host, self.port)

    def __str__(self) -> str:
        return str(self.endpoint).removeprefix("tcp://")


HttpAddress = Annotated[
    HostAndPort,
    PlainValidator(HostAndPort.parse),
    PlainSerializer(str),
    WithJsonSchema({"type": ["string", "integer"]}),
]
