"""Live reload: prepare new settings beside the running ones, and switch between two batches."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl
from pydantic import BaseModel

from ingestd.calibration.images import linked_files
from ingestd.config.schema import Config
from ingestd.config.source import RELOADABLE, ConfigSource, Stamps
from ingestd.errors import ConfigError, DeviceError, UserError
from ingestd.live.backend import Backend
from ingestd.pipeline.failures import is_fatal, refusal_cause
from ingestd.pipeline.processing_config import ProcessingConfig, nodes_of
from ingestd.service.hangup import on_hangup
from ingestd.service.systemd import Systemd
from ingestd.util.threads import Worker, in_thread
from ingestd.util.tuning import return_free_memory

POLL_S = 0.25
# Files count as written once they have been left alone for this long.
SETTLE_S = 1.0
_READ_ATTEMPTS = 3

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class InForce:
    """The configuration that series get unless they are prepared with another."""

    config: Config
    given: dict[str, Any]
    """As it was written."""
    processing: ProcessingConfig
    stamps: Stamps
    """Those of the files that it names, from when they were read."""
    referenced: set[Path]
    """The files that those refer to."""


class _Read(NamedTuple):
    config: Config
    """The running one, with its reloadable sections replaced."""
    given: dict[str, Any]
    processing: ProcessingConfig
    needs_restart: list[str]
    """The changed keys that a reload cannot apply."""


Edit = Callable[[Config, dict[str, Any]], tuple[Config, dict[str, Any]]]
"""Changes a configuration, and the same as it was written."""


class Reloader:
    def __init__(
        self,
        config: Config,
        source: ConfigSource,
        backend: Backend,
        systemd: Systemd,
        on_outcome: Callable[[], None],
    ) -> None:
        self.last: dict[str, Any] | None = None
        """The outcome of the last reload, as the status shows it."""
        self.is_closed = False
        """Set when the daemon stops. No reload begins after that."""
        self.folder = source.path.absolute().parent
        self.changing = asyncio.Lock()
        """Held during a reload, and while a series is prepared."""
        self.after_reload: Callable[[], Awaitable[None]] | None = None
        self._config = config
        self._backend = backend
        self._on_outcome = on_outcome
        self._source = source
        self._systemd = systemd
        self._signalled = asyncio.Event()
        self._poller = Worker("watch")
        self._askers: list[asyncio.Future[dict[str, Any]]] = []
        self.in_force = self._take_in_force(source.given)

    async def reload(self) -> dict[str, Any]:
        """Have `serve` reload, and return the outcome."""
        answer: asyncio.Future[dict[str, Any]] = asyncio.Future()
        self._askers.append(answer)
        self._signalled.set()
        return await answer

    async def serve(self) -> None:
        """Reload on each request, one at a time. All requests that come during a reload cause one more."""
        loop = asyncio.get_running_loop()
        on_hangup(lambda: loop.call_soon_threadsafe(self._signalled.set))
        if self._config.reload == "watch" and await in_thread("reload", self._begin_watching_links):
            self._signalled.set()
        while True:
            await self._wait_for_request()
            self._signalled.clear()
            if self.is_closed:
                return
            self._systemd.reloading()
            askers, self._askers = self._askers, []
            with self._systemd.extending_timeout():
                async with self.changing:
                    outcome = await self._apply(self._read)
            self._systemd.ready(f"reload {outcome['outcome']}")
            for answer in askers:
                if not answer.done():
                    answer.set_result(outcome)

    async def change(self, edit: Edit) -> dict[str, Any]:
        """Reload with an edit of the configuration in force, in the place of the file. Returns the outcome.

        The next reload of the file undoes it. What `edit` raises is passed on, and changes nothing.
        """
        async with self.changing:
            config, given = edit(self._config, self.in_force.given)
            needs_restart = self.last["needs_restart"] if self.last else []
            return await self._apply(
                lambda: _Read(config, given, self._backend.read_settings(config), needs_restart)
            )

    async def _apply(self, read: Callable[[], _Read]) -> dict[str, Any]:
        outcome = await self._reload(read)
        if not outcome["error"] and self.after_reload:
            await self.after_reload()
        self.last = {"number": self.last["number"] + 1 if self.last else 1, "time": time.time()} | outcome
        self._on_outcome()
        return self.last | {"config": self.in_force.processing.name}

    def _take_in_force(self, given: dict[str, Any]) -> InForce:
        source, processing = self._source, self._backend.processing
        stamps = {file: stamp for file, stamp in source.stamps_when_read.items() if file != source.path}
        referenced = {file for one in processing.analyses.values() for file in one._referenced_files()}
        return InForce(self._config, given, processing, stamps, referenced)

    async def _wait_for_request(self) -> None:
        requests: list[asyncio.Task[Any]] = [asyncio.create_task(self._signalled.wait())]
        if self._config.reload == "watch":
            requests.append(asyncio.create_task(self._wait_for_edit()))
        try:
            done, _ = await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for request in requests:
                request.cancel()

    async def _wait_for_edit(self) -> None:
        """Return once the files have changed and then stayed the same for SETTLE_S.

        This polls, since inotify misses what another machine writes to a network file system.
        """
        seen, seen_at = self._source.stamps_when_read, time.monotonic()
        while True:
            await asyncio.sleep(POLL_S)
            stamps = await asyncio.wrap_future(self._poller.submit(self._source.stamps_now))
            if stamps != seen:
                seen, seen_at = stamps, time.monotonic()
            elif stamps != self._source.stamps_when_read and time.monotonic() - seen_at >= SETTLE_S:
                return

    async def _reload(self, read: Callable[[], _Read]) -> dict[str, Any]:
        in_force = self._backend.processing.name
        needs_restart: list[str] = []
        try:
            config, given, processing, needs_restart = await in_thread("reload", read)
            if needs_restart:
                logger.warning("reload: a restart is needed to change %s", ", ".join(needs_restart))
            if processing.name != in_force:
                await self._backend.adopt(processing)
                await in_thread("reload", return_free_memory)
        except Exception as error:
            if is_fatal(error):
                raise DeviceError(f"while trying out the new settings: {error}") from error
            cause = refusal_cause(error)
            logger.error(
                "reload refused, config %s stays in force: %s",
                in_force,
                cause,
                exc_info=not isinstance(error, UserError | MemoryError | cl.Error),
            )
            return {"outcome": "refused", "error": cause, "needs_restart": needs_restart}
        self._config = config
        self.in_force = self._take_in_force(given)
        if processing.name == in_force:
            logger.info("reload: config %s is unchanged", in_force)
            return {"outcome": "unchanged", "error": None, "needs_restart": needs_restart}
        logger.info("reloaded: config %s replaces %s", processing.name, in_force)
        return {"outcome": "applied", "error": None, "needs_restart": needs_restart}

    def _read(self) -> _Read:
        """Read the configuration's file again."""
        running = self._config
        for _ in range(_READ_ATTEMPTS):
            edited = self._source.load()
            config = running.model_copy(update={key: getattr(edited, key) for key in RELOADABLE})
            self._watch_links(config)
            processing = self._backend.read_settings(config)
            # If a file changed meanwhile, the hash might not match the content that was read.
            if self._source.stamps_now() == self._source.stamps_when_read:
                return _Read(config, self._source.given, processing, list(_differences(config, edited)))
        raise ConfigError("its files keep changing while they are read; reload once they are written")

    def _watch_links(self, config: Config) -> bool:
        """Add the files behind HDF5 links to those that are watched. Returns whether there are any.

        Absent ones are watched too, so that a refused configuration is tried again once they arrive.
        """
        source, nodes = self._source, nodes_of([getattr(config, key) for key in RELOADABLE])
        linked = {file for node in nodes if isinstance(node, Path) for file in linked_files(node)}
        stamped = source.stamps_when_read
        source.stamps_when_read = dict.fromkeys(linked) | stamped
        source.stamps_when_read = source.stamps_now() | stamped
        return bool(linked)

    def _begin_watching_links(self) -> bool:
        """Returns whether a linked file has changed while the daemon started, which no stamp would show."""
        if not self._watch_links(self._config):
            return False
        try:
            return self._backend.read_settings(self._config).name != self._backend.processing.name
        except Exception:  # the reload meets the same error, and reports it
            return True


def _differences(old: BaseModel, new: BaseModel) -> Iterator[str]:
    """The dotted keys whose values differ. Values are left out, since the CURVE secret key is among them."""
    for key in type(old).model_fields:
        before, after = getattr(old, key), getattr(new, key)
        if isinstance(before, BaseModel) and isinstance(after, BaseModel):
            yield from (f"{key}.{inner}" for inner in _differences(before, after))
        elif before != after:
            yield key
