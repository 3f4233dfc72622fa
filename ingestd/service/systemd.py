"""The daemon's side of sd_notify(3). Without $NOTIFY_SOCKET it does nothing."""

import contextlib
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterator

from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import start_thread

# How much more time each extension asks for. It is long, because a library can hold the GIL for many seconds,
# during which no further extension can be sent.
EXTENSION_S = 120
EXTENSION_INTERVAL_S = 1.0
# The process counts as working above this CPU share, which is more than the extending thread itself uses.
_WORKING_CPU_SHARE = 0.02
_MAX_STATUS_LENGTH = 500

log = RateLimitedLog(logging.getLogger(__name__), interval_s=60, burst=1)


class Systemd:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._is_stopping = False
        period_us = os.environ.get("WATCHDOG_USEC", "")
        is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        is_watched = address and is_ours and period_us.isdecimal() and int(period_us)
        self.watchdog_s = int(period_us) / 1e6 if is_watched else math.inf
        """How long systemd waits for a sign of life."""

    @property
    def is_listening(self) -> bool:
        return bool(self._address)

    def ready(self, status: str) -> None:
        """Send READY=1. systemd expects it after the start, and after every reload, even a refused one."""
        if not self._is_stopping:
            self._send("READY=1", _status(status))

    def reloading(self) -> None:
        if not self._is_stopping:
            self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self, needs_s: float) -> None:
        self._is_stopping = True
        self._send("STOPPING=1", _status("stopping"), f"EXTEND_TIMEOUT_USEC={round(needs_s * 1e6)}")

    def status(self, text: str) -> None:
        self._send(_status(text))

    def feed_watchdog(self) -> None:
        if self.watchdog_s != math.inf:
            self._send("WATCHDOG=1")

    @contextlib.contextmanager
    def extending_timeout(self) -> Iterator[None]:
        """Keep extending systemd's timeout while the process uses CPU. A process that is stuck times out."""
        done = threading.Event()

        def extend() -> None:
            used_s = time.process_time()
            while not done.wait(EXTENSION_INTERVAL_S):
                before_s, used_s = used_s, time.process_time()
                if used_s - before_s > _WORKING_CPU_SHARE * EXTENSION_INTERVAL_S:
                    self._send(f"EXTEND_TIMEOUT_USEC={EXTENSION_S * 10**6}")

        if self._address:
            start_thread("extend", extend)
        try:
            yield
        finally:
            done.set()

    def _send(self, *assignments: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                # If systemd has stopped reading, the send must not block the event loop for long.
                sender.settimeout(1.0 if "READY=1" in assignments else 0)
                sender.sendto("\n".join(assignments).encode(errors="replace"), self._address)
        except OSError as error:
            log.warn("notify", f"cannot notify systemd through $NOTIFY_SOCKET: {error}")


def _status(text: str) -> str:
    """The STATUS assignment for `text`, on one line, since systemd reads each line as an assignment."""
    return "STATUS=" + " ".join(text.split())[:_MAX_STATUS_LENGTH]
