"""The writer's PVs. `Capture` prepares a series just as `POST /series` of `control` does."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

import msgspec

from ingestd.config.files import Files
from ingestd.errors import UserError
from ingestd.results.control import MAX_WAIT_S
from ingestd.service.control.prepared_series import PreparedSeries
from ingestd.service.control.request import RefusalError, SeriesRequest, read_request
from ingestd.service.epics.latest import Snapshot
from ingestd.service.epics.reading import Reading, Severity
from ingestd.service.epics.status import alarm_if

WRITABLE = ("FileName", "Sample", "Capture")
_REQUEST_KEYS = {"FileName": "name", "Sample": "sample"}


class Writer:
    """Make it on the daemon's event loop, and use it on that of the EPICS thread."""

    def __init__(self, files: Files | None, prepared: PreparedSeries | None) -> None:
        self._series_id: str | None = None
        """That of the preparation which `Capture` has made, until its files are saved."""
        self._files = files
        self._prepared = prepared
        self._daemons_loop = asyncio.get_running_loop()
        self._texts = dict.fromkeys(_REQUEST_KEYS, "")
        self._is_another_open = False
        self._following: asyncio.Task[None] | None = None

    def readings(self, status: dict[str, Any], snapshot: Snapshot) -> dict[str, Reading]:
        """`Capture` is the last, so a client that sees it fall finds the others up to date."""
        files, settings = status["files"] or {}, self._files
        saved, error = files.get("last_saved") or {}, files.get("error")
        self._is_another_open = bool(snapshot.open_uids) and not self._series_id
        sample = settings.sample if settings else ""
        waiting = status["prepared"]["waiting"] if status["prepared"] else []
        ahead = waiting.index(self._series_id) if self._series_id in waiting else 0
        return {
            "FileName": Reading(self._texts["FileName"] or (settings.name if settings else "")),
            "Sample": Reading(self._texts["Sample"] or sample),
            "SeriesSample": Reading((snapshot.series and snapshot.series.sample) or sample),
            "Folder": Reading(files.get("folder", ""), alarm=alarm_if(error, Severity.MAJOR)),
            "FreeSpace": Reading(files.get("free_bytes") or 0, "B"),
            "Files": Reading(list(saved.get("files", []))),
            **{
                name.title(): Reading(files.get(name, 0), "frames")
                for name in ("written", "vetoed", "unwritten")
            },
            "Capture": Reading(
                bool(self._series_id or files.get("unsaved_series")),
                alarm=alarm_if(error, Severity.MAJOR)
                if error
                else alarm_if(ahead and f"{ahead} series that others have prepared come first"),
            ),
        }

    async def put(self, name: str, value: Any) -> None:
        """One at a time. Raises UserError, and then changes nothing."""
        if name in _REQUEST_KEYS:
            _request(texts := self._texts | {name: value})
            if self._series_id and texts != self._texts:
                raise UserError("a series is prepared already; wait until Capture is 0, or write 0 to it")
            self._texts = texts
        elif value not in (0, 1):
            raise UserError(f"Capture takes 0 or 1, not {value}")
        elif value:
            await self._prepare()
        else:
            await self._withdraw()

    async def _prepare(self) -> None:
        assert self._prepared
        if self._series_id:
            if (await self._on_daemon(self._prepared.describe(self._series_id, 0)))["state"] == "prepared":
                return
            raise UserError("the last series is not saved yet; wait until Capture is 0")
        answer = await self._on_daemon(self._prepared.prepare(_request(self._texts)))
        self._series_id, self._following = answer["id"], asyncio.create_task(self._follow(answer["id"]))

    async def _withdraw(self) -> None:
        assert self._prepared
        if self._series_id and self._following:
            with contextlib.suppress(RefusalError):  # it is over already
                if (await self._on_daemon(self._prepared.withdraw(self._series_id)))["final"]:
                    await self._following
        elif self._is_another_open:
            raise UserError("the open series was not prepared through Capture, so it cannot be closed here")

    async def _follow(self, series_id: str) -> None:
        assert self._prepared
        try:
            while not (await self._on_daemon(self._prepared.describe(series_id, MAX_WAIT_S)))["final"]:
                pass
        finally:
            self._series_id = None

    async def _on_daemon(self, work: Coroutine[Any, Any, dict[str, Any]]) -> dict[str, Any]:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._daemons_loop))


def _request(texts: dict[str, str]) -> SeriesRequest:
    return read_request(msgspec.json.encode({_REQUEST_KEYS[pv]: text for pv, text in texts.items() if text}))
