"""Log lines that a bad stream cannot turn into a flood."""

import logging
import time

_MAX_TEXT_LENGTH = 500


class RateLimitedLog:
    """Logs at most `burst` lines of each kind per interval.

    The first line of the next interval says how many were suppressed.
    """

    def __init__(self, logger: logging.Logger, interval_s: float = 10.0, burst: int = 10) -> None:
        self._logger = logger
        self._interval_s = interval_s
        self._burst = burst
        self._windows: dict[str, tuple[float, int]] = {}

    def warn(self, kind: str, text: str) -> None:
        self._log(logging.WARNING, kind, text)

    def info(self, kind: str, text: str) -> None:
        self._log(logging.INFO, kind, text)

    def _log(self, level: int, kind: str, text: str) -> None:
        now = time.monotonic()
        began, count = self._windows.get(kind, (now, 0))
        suffix = ""
        if now - began >= self._interval_s:
            if count > self._burst:
                suffix = f" ({count - self._burst} more like this were not logged)"
            began, count = now, 0
        self._windows[kind] = (began, count + 1)
        if count < self._burst:
            self._logger.log(level, "%s%s", printable(text), suffix)


def printable(text: str) -> str:
    """Truncate and replace control characters, so that a sender cannot forge log lines or escapes."""
    return "".join(c if c.isprintable() else "?" for c in text[:_MAX_TEXT_LENGTH])


def encodable(text: str) -> str:
    """Escape what JSON or HDF5 cannot hold, such as the bytes of a file name that is not in UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
