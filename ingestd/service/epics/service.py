"""The EPICS thread, which brings the PVs up to date from snapshots, and carries out puts."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import uvloop

from ingestd.errors import UserError
from ingestd.service.control.prepared_series import PreparedSeries
from ingestd.service.epics.image import Images
from ingestd.service.epics.latest import LatestResults
from ingestd.service.epics.reading import Reading
from ingestd.service.epics.results import result_sources
from ingestd.service.epics.server import PvServer, Source
from ingestd.service.epics.status import StatusReadings
from ingestd.service.epics.writer import WRITABLE, Writer
from ingestd.service.view import DaemonView
from ingestd.util.logs import RateLimitedLog, printable
from ingestd.util.threads import in_thread

UPDATE_S = 0.2
# The thread rests after each update, so that it takes no more than this share of a core, and of the GIL.
CPU_SHARE = 0.05
_MAX_WAITING_PUTS = 16
# p4p does not say when a post has gone out, and drops what has not when its server stops.
_LAST_POST_S = 0.1

logger = logging.getLogger(__name__)
log = RateLimitedLog(logger)


class EpicsService:
    """The constructor binds, or raises UserError. `prepared` is needed for `epics.writable`."""

    def __init__(self, daemon: DaemonView, prepared: PreparedSeries | None) -> None:
        settings = daemon.config.epics
        assert settings
        self._daemon = daemon
        self._is_writable = settings.writable
        self._loop = uvloop.new_event_loop()
        self._latest = LatestResults()
        self._status = StatusReadings()
        self._images = Images(daemon.backend, self._want_update)
        self._writer = Writer(daemon.config.output.files, prepared)
        self._puts: asyncio.Queue[tuple[str, Any]] = asyncio.Queue(_MAX_WAITING_PUTS)
        self._carried_out: list[Any] = []
        self._update_wanted = asyncio.Event()
        self._is_stopping = False
        self._server = PvServer(settings.prefix, self._want_update, self._on_put)
        daemon.publisher.observers.append(self._latest.observe)
        logger.info("epics: serving %s* on %s", settings.prefix, self._server.addresses)

    async def serve(self) -> None:
        """Serve until cancelled, and then post the last values."""
        running = asyncio.ensure_future(
            in_thread("epics", lambda: self._loop.run_until_complete(self._run()))
        )
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            self._is_stopping = True
            self._want_update()
            await running
            raise

    async def _run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                putting = tasks.create_task(self._carry_out_puts())
                await self._keep_updating()
                putting.cancel()
            self._update()
            await asyncio.sleep(_LAST_POST_S)
        except Exception:
            # The frames matter more than the PVs. Clients see them disconnect, rather than go stale.
            logger.exception("epics: internal error; there are no PVs until the daemon is restarted")
        self._server.stop()

    async def _keep_updating(self) -> None:
        used_s = time.thread_time()
        while not self._is_stopping:
            self._update()
            before_s, used_s = used_s, time.thread_time()
            await asyncio.sleep(rest_s := (used_s - before_s) / CPU_SHARE)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(UPDATE_S - rest_s):
                    await self._update_wanted.wait()
            self._update_wanted.clear()

    def _update(self) -> None:
        daemon, snapshot = self._daemon, self._latest.snapshot
        status, fault = daemon.status(), daemon.fault
        readings = self._status.read(status, snapshot, fault) | self._writer.readings(status, snapshot)
        self._server.update(
            result_sources(snapshot, daemon.backend.processing.analyses)
            | self._images.sources(snapshot)
            | {name: _constant(reading) for name, reading in readings.items()}
        )
        # Only now, so that a client reads back what it has written.
        while self._carried_out:
            self._carried_out.pop(0).done()

    def _want_update(self) -> None:
        self._loop.call_soon_threadsafe(self._update_wanted.set)

    def _on_put(self, name: str, operation: Any) -> None:
        """On the server's thread."""
        if name not in WRITABLE:
            operation.done(error=f"{name} is read-only")
        elif not self._is_writable:
            operation.done(error=f"{name} is read-only, unless the configuration has epics.writable: true")
        else:
            self._loop.call_soon_threadsafe(self._queue_put, name, operation)

    def _queue_put(self, name: str, operation: Any) -> None:
        try:
            self._puts.put_nowait((name, operation))
        except asyncio.QueueFull:
            operation.done(error=f"{_MAX_WAITING_PUTS} puts are waiting already")

    async def _carry_out_puts(self) -> None:
        while True:
            name, operation = await self._puts.get()
            try:
                await self._writer.put(name, value := _value_in(operation, name))
            except UserError as error:
                operation.done(error=str(error).encode(errors="replace").decode())
            else:
                log.info("put", printable(f"epics: {operation.peer()} has set {name} to {value!r}"))
                self._carried_out.append(operation)
                self._update_wanted.set()


def _value_in(operation: Any, name: str) -> Any:
    given, field = operation.value(), "value.index" if name == "Capture" else "value"
    if not given.changed(field):
        raise UserError(f"a put to {name} must set its value")
    try:
        return given[field]
    except UnicodeError:
        raise UserError(f"{name} takes text in UTF-8") from None


def _constant(reading: Reading) -> Source:
    return lambda: reading
