"""SIGHUP, kept blocked and taken by one thread.

A handler would not do: the compilers inside OpenCL drivers install their own, which deletes the files
being compiled. A blocked signal also waits, so one that comes during the start is not lost.
"""

import signal
import threading
from collections.abc import Callable


def block_hangups() -> None:
    """Call before any thread starts, since threads inherit it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])


def on_hangup(callback: Callable[[], object]) -> None:
    """Call `callback`, from another thread, for each SIGHUP since `block_hangups`."""

    def listen() -> None:
        while True:
            signal.sigwait([signal.SIGHUP])
            callback()

    threading.Thread(target=listen, name="hangup", daemon=True).start()
