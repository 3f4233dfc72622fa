"""Has the device hold the frames that pages look at, and describes each with its peaks."""

import asyncio
import logging
import math
import time
from functools import partial
from typing import NamedTuple

import pyopencl as cl
from cachetools import LRUCache

from ingestd.errors import UserError
from ingestd.live.backend import Backend
from ingestd.pipeline.previews import Binned, HeldFrame, Hold, Window
from ingestd.service.dashboard.buffer import ChannelState, Whereabouts
from ingestd.service.dashboard.images import Images, Stack
from ingestd.service.dashboard.panel import Panel
from ingestd.util.logs import RateLimitedLog

RENEW_S = 0.2
# How many frames the device holds: the latest, which pages may yet fetch, and those of paused pages.
RECENT_FRAMES, PAUSED_FRAMES = 6, 3
_STACK_BYTES = 64 << 10

log = RateLimitedLog(logging.getLogger(__name__), interval_s=60, burst=1)


class _Shown(NamedTuple):
    token: str
    panel: Panel
    stack: Stack


class _Attempt(NamedTuple):
    serial: int
    at: float
    shown: _Shown | None
    """The last that has succeeded."""


class Frames:
    def __init__(self, backend: Backend, images: Images) -> None:
        self._backend = backend
        self._images = images
        self._attempts: LRUCache[tuple[str, bool], _Attempt] = LRUCache(2 * RECENT_FRAMES)
        self._recent: LRUCache[str, bool] = LRUCache(RECENT_FRAMES)
        self._paused: LRUCache[str, bool] = LRUCache(PAUSED_FRAMES)
        self._taking: dict[tuple[str, bool], asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()

    def panel(self, channel: str, state: ChannelState, *, is_hit: bool) -> Panel | None:
        """The frame that is held now. If a newer one has come, that is taken in the background."""
        key, where = (channel, is_hit), state.last_hit if is_hit else state.last_frame
        serial, at, shown = self._attempts.get(key) or (0, -math.inf, None)
        if shown and not self._recent.get(shown.token):
            serial, shown = 0, None
        is_due = time.monotonic() - at >= RENEW_S and not self._images.is_over_budget
        if where and where.serial != serial and is_due and key not in self._taking:
            self._attempts[key] = _Attempt(where.serial, time.monotonic(), shown)
            self._taking[key] = asyncio.create_task(self._take(key, where))
            self._taking[key].add_done_callback(lambda _: self._taking.pop(key))
        if shown:
            self._images.offer(shown.token, shown.stack)
        return shown.panel if shown else None

    async def wait(self, timeout_s: float) -> None:
        """Give the frames that are being taken a moment to come."""
        if self._taking:
            await asyncio.wait(self._taking.values(), timeout=timeout_s)

    def keep(self, token: str) -> None:
        """A page has paused, and may show this frame."""
        if token in self._recent or token in self._paused:
            self._paused[token] = True

    async def _take(self, key: tuple[str, bool], where: Whereabouts) -> None:
        # One at a time, since each request lets go of all frames that it does not name.
        async with self._turn:
            try:
                held = await self._backend.hold_frame(
                    where.worker, Hold(*key, {*self._recent, *self._paused})
                )
            except (UserError, cl.Error) as error:
                log.warn("frame", f"http: the frame cannot be shown: {error}")
                return
        if held and (attempt := self._attempts.get(key)):
            self._recent[held.token] = True
            stack = Stack(held.shape, 1, _STACK_BYTES, partial(self._bin, where.worker, held.token))
            self._attempts[key] = attempt._replace(
                shown=_Shown(held.token, _panel(held, is_hit=key[1]), stack)
            )

    async def _bin(self, worker: int, token: str, index: int, window: Window) -> Binned | None:
        try:
            return await self._backend.bin_frame(worker, token, window)
        except (UserError, cl.Error) as error:
            log.warn("frame", f"http: the frame cannot be shown: {error}")
            return None


def _panel(held: HeldFrame, *, is_hit: bool) -> Panel:
    header = {
        "stack": held.token,
        "shape": held.shape,
        "images": [{"label": "", "unit": held.unit}],
        "frame": str(held.frame),
        "peaks": [{"name": one.name, "found": one.found, "hit": one.is_hit} for one in held.peaks],
    }
    places = {f"peaks {one.name}": one.places for one in held.peaks}
    return Panel(
        "hit" if is_hit else "frame", "", held.series_number, time.monotonic() - held.age_s, header, places
    )
