"""Follows each prepared series from its request to its files. All of it runs on the daemon's event loop."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cachetools import FIFOCache

from ingestd.errors import DeviceError
from ingestd.files.keeping.names import OutsideError, check_inside
from ingestd.live.backend import Backend
from ingestd.output.publisher import Publisher
from ingestd.pipeline.failures import is_fatal, refusal_cause
from ingestd.pipeline.preparation import Preparation
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.reports import EndReport, Report, StartReport
from ingestd.service.control.request import RefusalError, SeriesRequest, SettingsPatch, prepared_scan
from ingestd.service.control.settings import SettingsReader
from ingestd.service.reload import Reloader
from ingestd.util.supervisor import Supervisor
from ingestd.util.threads import Worker

MAX_WAITING = 256
_REMEMBERED = 1024
_PROGRESS = ("expected", "received", "processed")

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Ticket:
    """A preparation, and the first series that it went to."""

    preparation: Preparation
    patches: list[SettingsPatch]
    scan_changes: list[dict[str, Any]]
    state: str = "prepared"
    facts: dict[str, Any] = field(
        default_factory=lambda: dict.fromkeys(("series", "series_uid", "ledger", "warnings", "saved"))
    )
    is_final: asyncio.Event = field(default_factory=asyncio.Event)


class PreparedSeries:
    """Its public methods raise RefusalError."""

    def __init__(
        self, backend: Backend, publisher: Publisher, reloader: Reloader, supervisor: Supervisor
    ) -> None:
        self._backend = backend
        self._reloader = reloader
        self._supervisor = supervisor
        self._loop = asyncio.get_running_loop()
        self._keeper = publisher.keeper
        self._reader = SettingsReader(reloader.folder, backend.read_settings)
        self._thread = Worker("control-read")
        self._waiting: dict[str, _Ticket] = {}
        self._under_way: dict[str, _Ticket] = {}
        """By `series_uid`."""
        self._started: FIFOCache[str, _Ticket] = FIFOCache(_REMEMBERED)
        self._kept: _Ticket | None = None
        self._ready: set[ProcessingConfig] = set()
        """The settings that the backend holds ready."""
        self._in_use: dict[str, ProcessingConfig] = {}
        publisher.observers.append(self._observe)
        publisher.on_saved = partial(self._soon, self._note_saved)
        reloader.after_reload = self._renew_kept

    def status(self) -> dict[str, Any]:
        """Any thread may ask."""
        return {"waiting": list(self._waiting), "kept": (kept := self._kept) and kept.preparation.id}

    async def prepare(self, request: SeriesRequest) -> dict[str, Any]:
        async with self._reloader.changing:
            if self._reloader.is_closed:
                raise RefusalError(409, "the daemon is stopping")
            if (ahead := len(self._waiting)) >= MAX_WAITING:
                raise RefusalError(429, f"{ahead} prepared series have not begun; withdraw them, or run them")
            # What was to be kept holds for this series too, unless the request says otherwise.
            kept = next((one for one in reversed(self._waiting.values()) if one.preparation.keep), self._kept)
            under = kept.preparation if kept else Preparation("")
            preparation = Preparation(
                secrets.token_hex(8),
                request.name or under.name,
                request.sample or under.sample,
                under.metadata | request.metadata,
                keep=request.keep,
            )
            ticket = _Ticket(
                preparation,
                [*(kept.patches if kept else ()), request.settings],
                [*(kept.scan_changes if kept else ()), *([request.scan] if request.scan else ())],
            )
            await self._check_name(request.name)
            await self._fill_in(ticket)
            self._waiting[preparation.id] = ticket
            await self._backend.on_accounts(lambda accounts: accounts.preparations.add(preparation))
            await self._discard_unused()
        warning = self._keeper and self._keeper.error
        return {"id": preparation.id, "state": "prepared", "ahead": ahead, "warning": warning}

    async def describe(self, series_id: str, wait_s: float) -> dict[str, Any]:
        ticket = self._ticket(series_id)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await ticket.is_final.wait()
        counts = ticket.facts["ledger"] or {}
        if ticket.state == "running":
            open_series = (one.progress for one in self._backend.status()["series"])
            counts = next((one for one in open_series if one["series_uid"] == ticket.facts["series_uid"]), {})
        progress = {key: counts.get(key) for key in _PROGRESS}
        return (
            {"id": series_id, "state": ticket.state, "final": ticket.is_final.is_set()}
            | progress
            | ticket.facts
        )

    async def withdraw(self, series_id: str) -> dict[str, Any]:
        async with self._reloader.changing:
            ticket = self._ticket(series_id)
            was = await self._backend.on_accounts(lambda accounts: accounts.withdraw(ticket.preparation))
            await asyncio.sleep(0)  # so that a series which has just taken it is noted first
            if was is None and self._kept is not ticket:
                raise RefusalError(409, f"the series {series_id} is over")
            if self._kept is ticket:
                self._replace_kept(None)
            if was == "prepared":
                self._started[series_id], ticket.state = self._waiting.pop(series_id), "aborted"
                self._finish(ticket)
            elif was == "running" and ticket.state == "running":
                ticket.state = "aborted"
            await self._discard_unused()
        return await self.describe(series_id, 0)

    def _ticket(self, series_id: str) -> _Ticket:
        kept = self._kept if self._kept and self._kept.preparation.id == series_id else None
        if ticket := self._waiting.get(series_id) or self._started.get(series_id) or kept:
            return ticket
        raise RefusalError(404, f"there is no series {series_id!r:.40}; the daemon may have been restarted")

    async def _check_name(self, name: str | None) -> None:
        if name and "/" in name and (files := self._reloader.in_force.config.output.files):
            try:
                await asyncio.wrap_future(
                    self._thread.submit(lambda: check_inside(files.folder, name.split("/")[:-1]))
                )
            except OutsideError as error:
                raise RefusalError(403, f"name: {error.strerror}") from None

    async def _fill_in(self, ticket: _Ticket) -> None:
        """Give its preparation the settings and the scan that follow from the configuration in force."""
        in_force, preparation = self._reloader.in_force, ticket.preparation
        read = partial(self._reader.settings_for, in_force, ticket.patches)
        try:
            settings = await asyncio.wrap_future(self._thread.submit(read))
            scan = prepared_scan(
                ticket.scan_changes, in_force.config, settings.processing or in_force.processing
            )
            if settings.processing and settings.processing not in self._ready:
                await self._backend.get_ready_for(settings.processing)
                self._ready.add(settings.processing)
        except RefusalError:
            raise
        except Exception as error:
            if is_fatal(error):
                self._supervisor.fail(DeviceError(f"while trying out the settings of a series: {error}"))
            raise RefusalError(422, refusal_cause(error)) from None
        preparation.config, preparation.frames, preparation.scan = settings.processing, settings.frames, scan

    async def _renew_kept(self) -> None:
        """After a reload, what is kept applies to the new configuration."""
        # They cannot be given again, and would keep the process of a replaced Python function running.
        self._reader.last = None
        for ticket in [one for one in (self._kept, *self._waiting.values()) if one and one.preparation.keep]:
            try:
                await self._fill_in(ticket)
            except RefusalError as error:
                logger.error(
                    "the kept settings do not fit the reload, so it does not apply to them: %s", error
                )
        await self._discard_unused()

    async def _discard_unused(self) -> None:
        wanted = {one.preparation.config for one in (self._kept, *self._waiting.values()) if one}
        wanted |= {*self._in_use.values(), self._reader.last and self._reader.last.processing}
        for config in self._ready - wanted:
            self._ready.remove(config)
            await self._backend.discard_settings(config)

    def _observe(self, reports: list[Report]) -> None:
        """On the thread that publishes."""
        for report in reports:
            if isinstance(report, StartReport) and report.preparation:
                self._soon(self._note_start, report)
            elif isinstance(report, EndReport):
                self._soon(self._note_end, report)

    def _soon(self, note: Callable[[Any], None], news: Any) -> None:
        self._loop.call_soon_threadsafe(note, news)

    def _note_start(self, report: StartReport) -> None:
        assert report.preparation
        series = report.series
        self._in_use[series.uid] = report.config
        if ticket := self._waiting.pop(report.preparation.id, None):
            self._started[report.preparation.id] = self._under_way[series.uid] = ticket
            if report.preparation.keep:
                self._replace_kept(ticket)
            ticket.state = "running"
            ticket.facts |= {"series": series.key.number, "series_uid": series.uid}

    def _note_end(self, report: EndReport) -> None:
        self._in_use.pop(report.series.uid, None)
        if ticket := self._under_way.get(report.series.uid):
            ticket.state = "aborted" if report.ledger["reason"] == "aborted" else "ended"
            ticket.facts |= {"ledger": report.ledger, "warnings": report.series.warnings}
            if not self._keeper:
                self._finish(self._under_way.pop(report.series.uid))

    def _note_saved(self, header: dict[str, Any]) -> None:
        if ticket := self._under_way.pop(header["series_uid"], None):
            ticket.state = "saved" if ticket.state == "ended" else ticket.state
            ticket.facts["saved"] = header
            self._finish(ticket)

    def _replace_kept(self, ticket: _Ticket | None) -> None:
        earlier, self._kept = self._kept, ticket
        if earlier and earlier.is_final.is_set():
            self._finish(earlier)

    def _finish(self, ticket: _Ticket) -> None:
        ticket.is_final.set()
        if self._kept is not ticket:
            # A remembered ticket must not keep its calibration in memory.
            ticket.preparation.config, ticket.preparation.metadata, ticket.patches = None, {}, []
