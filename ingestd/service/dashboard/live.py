"""Answers the page's one data request: an overview, and those panels of a channel that have changed."""

from __future__ import annotations

import asyncio
import logging
import math
import socket
import time
from typing import Any

import pyopencl as cl
from cachetools import LRUCache

from ingestd.errors import UserError
from ingestd.live.load import LoadMeter
from ingestd.service.dashboard.buffer import DashboardBuffer, Picture, Sample
from ingestd.service.dashboard.channel import ChannelView
from ingestd.service.dashboard.panel import pack
from ingestd.service.view import DaemonView
from ingestd.util.logs import RateLimitedLog

REFRESH_S = 0.2
_IDLE_S = 0.3
_ACTIVE_S = 2.0
_MAX_PREVIEWS = 16
_MAX_VIEWS = 8

log = RateLimitedLog(logging.getLogger(__name__), interval_s=60, burst=1)


class Live:
    """Renders the dashboard's data on request, at most once each REFRESH_S however many clients ask."""

    def __init__(self, daemon: DaemonView, buffer: DashboardBuffer, meter: LoadMeter) -> None:
        self._daemon = daemon
        self._buffer = buffer
        self._snapshot = buffer.snapshot
        self._meter = meter
        self._host = socket.gethostname()
        self._views: LRUCache[str, ChannelView] = LRUCache(_MAX_VIEWS)
        self._refreshed_at = -math.inf
        self._overview: dict[str, Any] = {}
        self._recalling: asyncio.Task[None] | None = None
        self._recalled: Picture | None = None
        self._recalled_serial = 0

    def answer(self, channel: str | None, have: str) -> bytes:
        """The overview, and the panels whose revisions are not in `have`, the page's comma-separated list."""
        now = time.monotonic()
        self._snapshot = snapshot = self._buffer.snapshot
        if now - self._refreshed_at >= REFRESH_S:
            self._refreshed_at = now
            active = self._active_channels()
            self._overview = self._make_overview() | {"active_channels": active}
            self._ask_for_frames(len(active), now)
        if channel not in snapshot.pictures:
            channel = snapshot.samples[-1].channel if snapshot.samples else None
        panels = []
        if channel is not None:
            view = self._views.setdefault(channel, ChannelView(channel))
            if now - view.refreshed_at >= REFRESH_S:
                view.refresh(snapshot, self._picture(channel), now)
            panels = view.panels
        held = have.split(",")
        header = {"channel": channel, "clock": now, "revisions": [panel.revision for panel in panels]}
        changed = [panel.body for panel in panels if panel.revision not in held]
        return b"".join([pack(self._overview | header, {}), *changed])

    def _make_overview(self) -> dict[str, Any]:
        daemon, status = self._daemon, self._daemon.status()
        del status["last_ledger"], status["series"]
        return {
            "host": self._host,
            "instance": daemon.publisher.instance,
            "status": status,
            "healthy": daemon.is_healthy,
            "load": self._meter.load,
            "history": list(self._meter.history),
            "missing": self._snapshot.missing_frames,
            "series": self._snapshot.series,
            "channels": sorted(self._snapshot.pictures),
        }

    def _active_channels(self) -> list[str]:
        kept = self._snapshot.samples
        return sorted({sample.channel for sample in kept if kept[-1].at - sample.at < _ACTIVE_S})

    def _picture(self, channel: str) -> Picture | None:
        found = [self._snapshot.pictures.get(channel), self._recalled]
        own = [picture for picture in found if picture and picture.sample.channel == channel]
        return max(own, key=lambda picture: picture.sample.serial, default=None)

    def _ask_for_frames(self, channel_count: int, now: float) -> None:
        # Previews are taken from the next batches, whatever their channel. Channels take turns, so asking for
        # one per active channel reaches them all.
        self._daemon.backend.want_previews(max(1, min(_MAX_PREVIEWS, channel_count)))
        if not self._snapshot.samples or (self._recalling and not self._recalling.done()):
            return
        sample = self._snapshot.samples[-1]
        shown = self._snapshot.pictures.get(sample.channel)
        is_new = sample.serial != self._recalled_serial and not (shown and shown.sample is sample)
        if is_new and now - sample.at >= _IDLE_S:
            self._recalled_serial = sample.serial
            self._recalling = asyncio.create_task(self._recall(sample))

    async def _recall(self, sample: Sample) -> None:
        position = next((at for at in reversed(range(len(sample.frames))) if at not in sample.corrupt), None)
        if position is None:
            return
        try:
            image = await self._daemon.backend.recall(sample.origin, position)
        except (UserError, cl.Error) as error:
            log.warn("recall", f"http: the last frame cannot be shown: {error}")
            return
        if image is not None:
            self._recalled = Picture(sample, sample.frames.item(position), image)
