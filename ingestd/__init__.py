"""Detector frames from ZeroMQ, through a GPU, to live results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ingestd.client import Client
    from ingestd.messages import End, Message, MessageError, Result, Start, Status, Summary

__all__ = ["Client", "End", "Message", "MessageError", "Result", "Start", "Status", "Summary", "__version__"]

__version__: str


def __getattr__(name: str) -> Any:
    """Load on first use, so that `ingestd --help` waits for neither NumPy nor pyzmq."""
    if name == "__version__":
        return import_module("importlib.metadata").version("ingestd")
    if name in __all__:
        return getattr(import_module("ingestd.client" if name == "Client" else "ingestd.messages"), name)
    raise AttributeError(f"module 'ingestd' has no attribute {name!r}")
