"""SIGINT and SIGTERM end a tool cleanly, with status 0."""

import signal
import sys
import threading
from collections.abc import Callable


def exit_on_signal() -> None:
    """For as long as there is nothing to finish."""
    _handle(lambda: sys.exit(0))


def stop_on_signal() -> threading.Event:
    """Give an event that a signal sets. Poll it: `wait` takes a lock that the handler needs."""
    stop = threading.Event()
    _handle(lambda: None if stop.is_set() else stop.set())
    return stop


def _handle(action: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())
