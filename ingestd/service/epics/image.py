"""The PV `Image`: the latest frame, binned on the device while a client reads it."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from ingestd.errors import UserError
from ingestd.live.backend import Backend
from ingestd.pipeline.previews import Hold, Window
from ingestd.service.epics.latest import LastBatch, Snapshot
from ingestd.service.epics.reading import Alarm, Origin, Reading, Severity, as_int64
from ingestd.service.epics.results import channels_by_suffix
from ingestd.service.epics.server import Source

_MAX_SIDE = 768
_RENEW_S = 0.18
# Frames are taken less often if binning them would take more than this share of the device's time.
_DEVICE_SHARE = 0.05
# A client is not given a frame that is this much older than the latest. It waits for a new one.
_STALE_S = 0.5


class _Picture(NamedTuple):
    reading: Reading
    batch: LastBatch
    """The last that was known when it was asked for."""
    renew_at: float


class Images:
    def __init__(self, backend: Backend, on_picture: Callable[[], None]) -> None:
        self._backend = backend
        self._on_picture = on_picture
        self._pictures: dict[str, _Picture] = {}
        self._taking: dict[str, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()

    def sources(self, snapshot: Snapshot) -> dict[str, Source]:
        if not (snapshot.series and (batches := snapshot.last_batches)):
            return {"Image": partial(_no_frame, "no frame yet")}
        self._pictures = {channel: one for channel, one in self._pictures.items() if channel in batches}
        last_uids = {channel: batch.series_uid for channel, batch in batches.items()}
        return {
            f"Image{suffix}": partial(self._reading, channel, batches[channel])
            for suffix, channel in channels_by_suffix(last_uids, snapshot.series)
        }

    def _reading(self, channel: str, batch: LastBatch) -> Reading | None:
        picture = self._pictures.get(channel)
        if picture and picture.batch is batch:
            return picture.reading
        if channel not in self._taking and time.monotonic() >= (picture.renew_at if picture else 0):
            self._taking[channel] = asyncio.create_task(self._take(channel, batch))
        if picture and time.monotonic() - picture.renew_at < _STALE_S:
            return picture.reading
        return None

    async def _take(self, channel: str, batch: LastBatch) -> None:
        # One at a time, since each request lets go of the frame before it.
        async with self._turn:
            began = time.monotonic()
            try:
                reading, cost_s = await self._fetch(channel, batch.worker)
            except (UserError, cl.Error) as error:
                reading, cost_s = _no_frame(f"the frame cannot be shown: {error}"), 0.0
            finally:
                del self._taking[channel]
        renew_at = max(began + _RENEW_S, time.monotonic() + cost_s / _DEVICE_SHARE)
        self._pictures[channel] = _Picture(reading, batch, renew_at)
        self._on_picture()

    async def _fetch(self, channel: str, worker: int) -> tuple[Reading, float]:
        """The frame, and for how long the device was busy with it."""
        if held := await self._backend.hold_frame(worker, Hold(channel, False, (), "epics")):
            size = -(-max(held.shape) // _MAX_SIDE)
            window = Window(0, 0, -(-held.shape[0] // size), -(-held.shape[1] // size), size)
            if binned := await self._backend.bin_frame(worker, held.token, window):
                origin = Origin(as_int64(held.series_number), held.frame, channel, time.time() - held.age_s)
                return Reading(binned.image, held.unit, origin=origin, bin=size), binned.cost_s
        return _no_frame("the device no longer has the frame"), 0.0


def _no_frame(cause: str) -> Reading:
    return Reading(np.empty((0, 0), np.float32), alarm=Alarm(Severity.INVALID, cause))
