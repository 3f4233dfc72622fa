"""Receives SIGHUP by keeping it blocked in all threads, and calling `sigwait` in one.

A signal handler would not work: the compilers inside OpenCL drivers install their own handler, which deletes
the files being compiled. A blocked signal also stays pending, so a SIGHUP during start-up is not lost.
"""

import signal
import threading
from collections.abc import Callable


def block_hangups() -> None:
    """Block SIGHUP. Call this before any thread starts, since new threads inherit the signal mask."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])


def on_hangup(callback: Callable[[], object]) -> None:
    """Call `callback`, from another thread, for each SIGHUP since `block_hangups`."""

    def listen() -> None:
        while True:
            signal.sigwait([signal.SIGHUP])
            callback()

    threading.Thread(target=listen, name="hangup", daemon=True).start()
