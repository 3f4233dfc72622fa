"""Answers the page's regular request: an overview, and those panels of a channel that have changed."""

from __future__ import annotations

import asyncio
import math
import socket
import time
from typing import Any, NamedTuple

from cachetools import LRUCache

from ingestd.live.load import INTERVAL_S, LoadMeter
from ingestd.service.dashboard.buffer import ChannelState, DashboardBuffer, Snapshot
from ingestd.service.dashboard.channel import ChannelView
from ingestd.service.dashboard.frames import Frames
from ingestd.service.dashboard.images import Images
from ingestd.service.dashboard.panel import Panel, pack
from ingestd.service.dashboard.summaries import kinds_of
from ingestd.service.dashboard.verdict import Facts, Judge, series_with_warnings
from ingestd.service.view import DaemonView

REFRESH_S = 0.15
_ACTIVE_S = 2.0
_WATCHED_S = 1.5
_FRAME_WAIT_S = 0.05
_MAX_VIEWS = 8
_MAX_REGIONS = 256


class Wanted(NamedTuple):
    """What a page asks for."""

    channel: str | None
    keys: list[str]
    """Of the panels that it shows, as KIND:ANALYSIS. `traces` stands for those of all analyses."""
    revisions: list[str]
    """Of the panels that it has."""
    paused_stacks: list[str]


class Live:
    """Renders the dashboard's data on request, at most once each REFRESH_S however many clients ask."""

    def __init__(self, daemon: DaemonView, meter: LoadMeter, page_version: str) -> None:
        self.images = Images()
        self._daemon = daemon
        self._buffer = DashboardBuffer()
        self._meter = meter
        self._judge = Judge()
        self._frames = Frames(daemon.backend, self.images)
        control = daemon.config.control
        self._constants = {
            "host": socket.gethostname(),
            "page_version": page_version,
            "control": control and {"port": control.address.port, "needs_token": bool(control.token_file)},
        }
        self._views: LRUCache[str, ChannelView] = LRUCache(_MAX_VIEWS)
        self._refreshed_at = -math.inf
        self._overview: dict[str, Any] = {}
        self._watched_until: dict[str, float] = {}
        daemon.publisher.observers.append(self._buffer.observe)
        daemon.publisher.progress_watchers.append(self._is_watched)

    async def keep_up(self) -> None:
        """The little that has to be done while nobody looks."""
        while True:
            await asyncio.sleep(INTERVAL_S)
            now = time.monotonic()
            self._judge.note(self._daemon.backend.status(), now)
            self._watched_until = {name: until for name, until in self._watched_until.items() if until > now}
            self.images.forget_old()
            for view in self._views.values():
                view.forget_summaries(self._buffer.snapshot)

    async def answer(self, wanted: Wanted) -> bytes:
        """The overview, and those of the wanted panels that the page does not have yet."""
        snapshot, channel = self._buffer.snapshot, wanted.channel
        for stack in wanted.paused_stacks:
            self._frames.keep(stack)
            self.images.keep(stack)
        if channel not in snapshot.channels:
            channel = max(snapshot.channels, key=lambda name: snapshot.channels[name].at, default=None)
        header: dict[str, Any] = {"channel": channel, "offers": [], "regions": self._regions(channel, None)}
        panels = []
        if channel is not None:
            state = snapshot.channels[channel]
            offers = _offers(channel, state)
            panels = await self._panels(channel, snapshot, [key for key in offers if key in wanted.keys])
            header |= {"offers": offers, "regions": self._regions(channel, state)}
        now = time.monotonic()
        if now - self._refreshed_at >= REFRESH_S:
            self._refreshed_at, self._overview = now, self._make_overview(now)
        header |= {"clock": now, "revisions": [panel.revision for panel in panels]}
        changed = [panel.body for panel in panels if panel.revision not in wanted.revisions]
        return b"".join([pack(self._overview | header, {}), *changed])

    def _is_watched(self, name: str) -> bool:
        """For any thread."""
        return self._watched_until.get(name, 0) > time.monotonic()

    async def _panels(self, channel: str, snapshot: Snapshot, keys: list[str]) -> list[Panel]:
        now, state = time.monotonic(), snapshot.channels[channel]
        view = self._views.get(channel) or self._views.setdefault(channel, ChannelView(channel, self.images))
        if keys and now - view.refreshed_at >= REFRESH_S:
            view.refresh(snapshot, now)
        panels: list[Panel | None] = []
        for key in keys:
            kind, _, name = key.partition(":")
            if kind in ("frame", "hit"):
                self._frames.panel(channel, state, is_hit=kind == "hit")
                await self._frames.wait(_FRAME_WAIT_S)
                panels.append(self._frames.panel(channel, state, is_hit=kind == "hit"))
            elif kind in ("traces", "curve"):
                panels += [one for one in view.results if key in (one.key, f"{one.kind}:")]
            else:
                self._watched_until[name] = now + _WATCHED_S
                panels.append(view.summary(key, snapshot))
        return list(filter(None, panels))

    def _regions(self, channel: str | None, state: ChannelState | None) -> list[dict[str, Any]]:
        """The rectangles and annuli in force, unless the last series was prepared with its own."""
        has_own = bool(state and state.context.has_own_settings)
        analyses = (
            state.context.analyses
            if state and has_own
            else self._daemon.backend.processing.settings["analyses"]
        )
        found = [
            {
                "analysis": name,
                "name": key,
                "rect": one["rect"],
                "annulus": one["annulus"],
                "is_fixed": has_own,
            }
            for name, settings in analyses.items()
            if settings["type"] == "regions" and channel in (settings["channels"] or [channel])
            for key, one in settings["regions"].items()
            if one["rect"] or one["annulus"]
        ]
        return found[:_MAX_REGIONS]

    def _make_overview(self, now: float) -> dict[str, Any]:
        daemon, snapshot, status = self._daemon, self._buffer.snapshot, self._daemon.status()
        del status["last_ledger"], status["series"]
        output, push, keeper = daemon.config.output, daemon.publisher.push, daemon.publisher.keeper
        addresses = {"push": str(output.push or ""), "forward": ", ".join(map(str, output.forward))}
        facts = Facts(
            now,
            status,
            daemon.is_healthy,
            self._meter.load,
            snapshot.series,
            max(daemon.backend.stalled_s, now - snapshot.at),
            {"push": push.queued_bytes if push else 0, "forward": daemon.backend.forward_queued_bytes},
            {name: address for name, address in addresses.items() if address},
        )
        newest_at = max((state.at for state in snapshot.channels.values()), default=0)
        return self._constants | {
            "findings": [finding._asdict() for finding in self._judge.findings(facts)],
            "status": status,
            "load": self._meter.load,
            "history": list(self._meter.history),
            "missing": snapshot.missing_frames
            + sum(one["missing_count"] for one in snapshot.series if not one["reason"]),
            "series": snapshot.series,
            "warned": [one["uid"] for one in series_with_warnings(snapshot.series)],
            "stem": keeper and keeper.latest_stem and str(keeper.latest_stem),
            "channels": sorted(snapshot.channels),
            "active_channels": [
                name for name, one in snapshot.channels.items() if newest_at - one.at < _ACTIVE_S
            ],
        }


def _offers(channel: str, state: ChannelState) -> list[str]:
    """The keys of the panels that a channel can have."""
    offers = ["frame:", "traces:"]
    for name, settings in state.context.analyses.items():
        if channel in (settings["channels"] or [channel]):
            offers += {"peaks": ["hit:"], "azimuthal": [f"curve:{name}"]}.get(settings["type"], [])
            offers += [f"{kind}:{name}" for kind in kinds_of(name, state.context)]
    return list(dict.fromkeys(offers))
