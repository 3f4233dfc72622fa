"""Detector frames from ZeroMQ, through a GPU, to live results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ingestd.results.client import Client
    from ingestd.results.messages import End, Message, MessageError, Result, Start, Status, Summary

__all__ = ["Client", "End", "Message", "MessageError", "Result", "Start", "Status", "Summary", "__version__"]

__version__: str


def __getattr__(name: str) -> Any:
    """Load on first use, so that `ingestd --help` waits for neither NumPy nor pyzmq."""
    if name == "__version__":
        return import_module("ingestd.util.version").installed_version()
    if name in __all__:
        return getattr(
            import_module("ingestd.results.client" if name == "Client" else "ingestd.results.messages"), name
        )
    raise AttributeError(f"module 'ingestd' has no attribute {name!r}")
