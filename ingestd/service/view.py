"""What the HTTP service may see of the daemon. Its thread only reads."""

from typing import Any, Protocol

from ingestd.config.schema import Config
from ingestd.live.backend import Backend
from ingestd.output.publisher import Publisher


class DaemonView(Protocol):
    config: Config
    backend: Backend
    publisher: Publisher

    @property
    def is_healthy(self) -> bool: ...

    @property
    def fault(self) -> str | None: ...

    def status(self) -> dict[str, Any]: ...
