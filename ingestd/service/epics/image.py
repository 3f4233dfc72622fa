"""The PV `Image`: the latest frame, binned on the device while a client reads it."""

import asyncio
import logging
import time
from functools import partial

import numpy as np
import pyopencl as cl

from ingestd.analyses.preview import PREVIEW, bin_size
from ingestd.errors import UserError
from ingestd.live.backend import Backend
from ingestd.service.epics.latest import LastFrame, Snapshot
from ingestd.service.epics.reading import Alarm, Origin, Reading, Severity, as_int64
from ingestd.service.epics.results import channels_by_suffix, last_row
from ingestd.service.epics.server import Source
from ingestd.util.logs import RateLimitedLog

NAME = "Image"
_MAX_PREVIEWS = 16
_ASK_S = 0.18
# After this long without a batch, the last frame is fetched from the device.
_IDLE_S = 0.3
# A new client waits this long for a recent frame, before it is given an older one.
_PATIENCE_S = 2.0
_NO_FRAME = Reading(np.empty((0, 0), np.float32), alarm=Alarm(Severity.INVALID, "no frame yet"))

log = RateLimitedLog(logging.getLogger(__name__), interval_s=60, burst=1)


class Images:
    def __init__(self, backend: Backend) -> None:
        self.names = [NAME]
        self._backend = backend
        self._pictures: dict[str, Reading] = {}
        self._last_uids: dict[str, str] = {}
        self._read_since: float | None = None
        self._asked_at = 0.0
        self._recalled: LastFrame | None = None
        self._recalling: asyncio.Task[None] | None = None

    def sources(self, snapshot: Snapshot, is_read: bool) -> dict[str, Source]:
        """`is_read` says whether any of `names` has a client."""
        self._read_since = (self._read_since or time.monotonic()) if is_read else None
        tables, last = snapshot.tables, snapshot.last_frame
        if not (snapshot.series and last):
            self._ask_for_frames(None)
            return {NAME: lambda: _NO_FRAME}
        self._last_uids = {channel: table.series_uid for (_, channel), table in tables.items()}
        self._last_uids[last.channel] = last.series_uid
        self._pictures = {key: one for key, one in self._pictures.items() if key in self._last_uids}
        for (name, channel), table in tables.items():
            if name == PREVIEW and table.shape:
                picture = last_row(table, channel, table.rows.arrays[0])
                self._keep(picture._replace(bin=bin_size(table.shape), unit=last.unit))
        self._ask_for_frames(last)
        sources: dict[str, Source] = {
            NAME + suffix: partial(self._picture, channel, last)
            for suffix, channel in channels_by_suffix(self._last_uids, snapshot.series)
        }
        self.names = list(sources)
        return sources

    def _picture(self, channel: str, last: LastFrame) -> Reading | None:
        picture = self._pictures.get(channel, _NO_FRAME)
        behind_s = last.time - picture.origin.time if picture.origin else np.inf
        is_new_client = self._read_since is None or time.monotonic() - self._read_since < _PATIENCE_S
        if is_new_client and behind_s > (0 if _is_idle(last) and channel == last.channel else _IDLE_S):
            return None
        if picture.origin and behind_s > _PATIENCE_S:
            return picture._replace(alarm=Alarm(Severity.MINOR, "later frames have come"))
        return picture

    def _keep(self, picture: Reading) -> None:
        """Unless its channel has a later one."""
        new = picture.origin
        assert new
        old = self._pictures.get(new.channel, _NO_FRAME).origin
        if old is None or (new.time, new.frame) > (old.time, old.frame):
            self._pictures[new.channel] = picture

    def _ask_for_frames(self, last: LastFrame | None) -> None:
        if self._read_since is None or time.monotonic() - self._asked_at < _ASK_S:
            return
        self._asked_at = time.monotonic()
        # Previews are taken from the next batches. Channels take turns, so one for each reaches them all.
        self._backend.want_previews(max(1, min(_MAX_PREVIEWS, len(self._last_uids))))
        is_busy = self._recalling and not self._recalling.done()
        if last and last is not self._recalled and _is_idle(last) and not is_busy:
            self._recalled, self._recalling = last, asyncio.create_task(self._recall(last))

    async def _recall(self, last: LastFrame) -> None:
        try:
            image = await self._backend.recall(last.origin, last.position)
        except (UserError, cl.Error) as error:
            log.warn("recall", f"epics: the last frame cannot be shown: {error}")
            return
        if image is not None:
            origin = Origin(as_int64(last.series_number), last.frame, last.channel, last.time)
            self._keep(Reading(image, last.unit, origin=origin, bin=bin_size(last.shape)))


def _is_idle(last: LastFrame) -> bool:
    return time.time() - last.time >= _IDLE_S
