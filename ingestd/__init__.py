"""Detector frames from ZeroMQ, through a GPU, to live results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ingestd.files.nexus.reader import open as open
    from ingestd.files.processing.api import process
    from ingestd.results.client import Client
    from ingestd.results.control import Control, ControlError
    from ingestd.results.messages import (
        End,
        Message,
        MessageError,
        Progress,
        Result,
        Saved,
        Start,
        Status,
        Summary,
    )
    from ingestd.results.series_data import SeriesData

# `open` is left out, so that `from ingestd import *` does not hide the built-in function.
__all__ = [
    "Client",
    "Control",
    "ControlError",
    "End",
    "Message",
    "MessageError",
    "Progress",
    "Result",
    "Saved",
    "SeriesData",
    "Start",
    "Status",
    "Summary",
    "__version__",
    "process",
]

__version__: str

_MODULES = {
    "Client": "results.client",
    "Control": "results.control",
    "ControlError": "results.control",
    "SeriesData": "results.series_data",
    "open": "files.nexus.reader",
    "process": "files.processing.api",
    **dict.fromkeys(
        ("End", "Message", "MessageError", "Progress", "Result", "Saved", "Start", "Status", "Summary"),
        "results.messages",
    ),
}


def __getattr__(name: str) -> Any:
    """Load on first use, so that `ingestd --help` waits for neither NumPy nor pyzmq."""
    if name == "__version__":
        return import_module("ingestd.util.version").installed_version()
    if name in _MODULES:
        return getattr(import_module(f"ingestd.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'ingestd' has no attribute {name!r}")
