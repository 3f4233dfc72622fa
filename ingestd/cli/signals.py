"""SIGINT and SIGTERM end a tool cleanly, with status 0."""

import signal
import sys
import threading
from collections.abc import Callable


def exit_on_signal() -> None:
    """Exit at once on SIGINT or SIGTERM. Use this while the tool has no work that it must finish."""
    _handle(lambda: sys.exit(0))


def stop_on_signal() -> threading.Event:
    """Return an event that SIGINT or SIGTERM sets.

    Poll it with `is_set`. `wait` takes a lock that the signal handler needs too, which could deadlock.
    """
    stop = threading.Event()
    _handle(lambda: None if stop.is_set() else stop.set())
    return stop


def _handle(action: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())
