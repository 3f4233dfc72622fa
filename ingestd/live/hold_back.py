"""Logs that the input is held back for more than a few seconds, why, and when that ends."""

import asyncio
import logging
from collections.abc import Callable

from ingestd.live.load import INTERVAL_S, Reading, load_between

PATIENCE_S = 3.0
REMINDER_S = 60.0
# Shares of an interval for which a connection was not read. The gap between the two keeps an input that is
# near its limit from being logged again and again.
_BEGINS_SHARE, _ENDS_SHARE = 0.5, 0.1

_CAUSES = {
    "push": "the reader of output.push is slow or absent; start it, or remove that output",
    "forward": "the reader of output.forward is slow or absent; start it, or remove that output",
    "files": "the disk of output.files is the limit; use a faster one, or keep hits only",
    "prepare": "kernels or a geometry are being built for new frames, which will pass",
    "engine": "the engine's thread is the limit; look for frames decoded on the host, or use several workers",
    "upload": "the upload to the device is the limit; send compressed frames",
    "compute": "the device is the limit; run fewer analyses, or use a faster one",
    "download": "the download of results is the limit; give image analyses `every` or `bin`",
}
# A worker sees only that it may send no results.
_WORKERS_PUSH_CAUSE = "the reader of output.push is slow or absent, or the coordinator is behind"
_NO_BUSY_STAGE = "frames wait for a start message, or for a connection that is behind; look at the senders"

logger = logging.getLogger(__name__)


class HoldBackLog:
    def __init__(self, read: Callable[[], Reading], *, is_worker: bool) -> None:
        self._read = read
        self._causes = _CAUSES | ({"push": _WORKERS_PUSH_CAUSE} if is_worker else {})
        self._last = read()
        self._held_s = 0.0
        self._logged_at_s: float | None = None

    async def keep_watching(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            self.check()

    def check(self) -> None:
        before, self._last = self._last, self._read()
        load = load_between(before, self._last)
        if load.held_back < (_BEGINS_SHARE if self._logged_at_s is None else _ENDS_SHARE):
            if self._logged_at_s is not None:
                logger.info("the input is no longer held back, after %.0f s", self._held_s)
            self._held_s, self._logged_at_s = 0.0, None
            return
        self._held_s += load.held_back * (self._last.at - before.at)
        if self._held_s >= (PATIENCE_S if self._logged_at_s is None else self._logged_at_s + REMINDER_S):
            self._logged_at_s = self._held_s
            cause = self._causes.get(load.limit or "", _NO_BUSY_STAGE)
            logger.warning("the input has been held back for %.0f s: %s", self._held_s, cause)
