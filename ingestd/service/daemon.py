"""Wiring and life cycle: start, run, drain, stop."""

import asyncio
import contextlib
import faulthandler
import logging
import signal
import time
from collections.abc import Callable
from typing import Any

from ingestd.config.schema import Config
from ingestd.config.source import ConfigSource
from ingestd.live.backend import Backend
from ingestd.live.data_path import DataPath
from ingestd.output.publisher import Publisher
from ingestd.pipeline.assembly import assemble
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.service.reload import Reloader
from ingestd.service.status import status_document, status_line
from ingestd.service.systemd import Systemd
from ingestd.util.limits import LEDGER_GRACE_S
from ingestd.util.supervisor import Supervisor
from ingestd.util.threads import in_thread
from ingestd.util.tuning import tune_interpreter

STATUS_INTERVAL_S = 1.0
# Beyond shutdown_timeout, before systemd may kill: the graces, and freeing the ring.
EXIT_MARGIN_S = 10.0

logger = logging.getLogger(__name__)

# The first recipe, and what makes the backend once the outputs are bound.
_Started = tuple[ProcessingConfig, Callable[[Publisher], Backend]]


async def serve(config: Config, source: ConfigSource, systemd: Systemd) -> None:
    """Run until SIGTERM or SIGINT. Raises for any other end."""
    supervisor = Supervisor()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, supervisor.stop.set)
    async with contextlib.AsyncExitStack() as cleanup:
        start = _start_cluster(config, supervisor, cleanup) if config.cluster else _start(config, supervisor)
        starting, stopping = asyncio.create_task(start), asyncio.create_task(supervisor.stop.wait())
        with systemd.extending_timeout():
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        if supervisor.stop.is_set():
            starting.cancel()
        else:
            await Daemon(config, starting.result(), source, systemd, supervisor).run()
    if supervisor.failure:
        raise supervisor.failure


async def _start(config: Config, supervisor: Supervisor) -> _Started:
    assembly = await in_thread("start", lambda: assemble(config, ProcessingConfig(config)))
    return assembly.preparer.recipe, lambda results: DataPath(config, assembly, results, supervisor)


async def _start_cluster(
    config: Config, supervisor: Supervisor, cleanup: contextlib.AsyncExitStack
) -> _Started:
    from ingestd.cluster.coordinator import start_cluster

    return await start_cluster(config, supervisor, cleanup)


class Daemon:
    def __init__(
        self,
        config: Config,
        started: _Started,
        source: ConfigSource,
        systemd: Systemd,
        supervisor: Supervisor,
    ) -> None:
        recipe, make_backend = started
        self.config = config
        self.state = "running"
        self.started_at = time.monotonic()
        self._supervisor = supervisor
        self._loop = asyncio.get_running_loop()
        self._systemd = systemd
        self.reloader = Reloader(self, source, systemd)
        self._status_wanted = asyncio.Event()
        self.results = Publisher(
            config.output,
            recipe,
            may_discard=config.input.when_full == "drop",
            on_new_reader=self.want_status,
        )
        self.backend = make_backend(self.results)
        self._http = None
        if config.http:
            from ingestd.service.http import HttpService

            self._http = HttpService(self)

    async def run(self) -> None:
        tune_interpreter()
        # A driver's compiler has put its own handler over ours, and that swallows the watchdog's SIGABRT.
        faulthandler.disable()
        faulthandler.enable()
        supervisor, results = self._supervisor, self.results
        for outlet in results.outlets:
            supervisor.watch(outlet.serve())
        supervisor.watch(self._report())
        if self._http:
            supervisor.watch(self._http.serve())
        self.backend.start()
        logger.info("ready on %s", self.backend.description)
        self._systemd.ready(f"ready on {self.backend.status()['device']}")
        supervisor.watch(self.reloader.serve())
        supervisor.watch(self._report_to_systemd())
        await supervisor.stop.wait()

        self.state = "failed" if supervisor.failure else "stopping"
        timeout_s = self.config.shutdown_timeout
        self._systemd.stopping(timeout_s + EXIT_MARGIN_S)
        deadline = time.monotonic() + timeout_s
        await self.backend.stop(timeout_s)
        if results.push:
            await results.push.drain(deadline)
        results.status(self.status())
        grace = time.monotonic() + LEDGER_GRACE_S
        await asyncio.gather(*(outlet.drain(grace) for outlet in results.outlets if outlet.reader_count))
        await supervisor.cancel_all(LEDGER_GRACE_S)
        counters = self.status()["counters"]
        shown = ["received", "processed", "dropped", "corrupt", "duplicate", "late"]
        shown += ["lost"] if self.config.cluster else []
        shown += ["forwarded", "unforwarded"] if self.config.output.forward else []
        logger.info("stopped: %s", ", ".join(f"{counters[name]} {name}" for name in shown))

    def status(self) -> dict[str, Any]:
        return status_document(self)

    @property
    def is_healthy(self) -> bool:
        """Whether the pipeline progresses, or is merely idle or held back."""
        patience_s = min(self.config.device_timeout, self._systemd.watchdog_s)
        return self._supervisor.failure is None and self.backend.stalled_s <= patience_s

    def want_status(self) -> None:
        self._loop.call_soon_threadsafe(self._status_wanted.set)

    async def _report(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STATUS_INTERVAL_S):
                    await self._status_wanted.wait()
            self._status_wanted.clear()
            self.results.status(self.status())

    async def _report_to_systemd(self) -> None:
        systemd, shown, next_line_at = self._systemd, self.status(), 0.0
        if not systemd.is_listening:
            return
        if self.config.device_timeout > systemd.watchdog_s:
            logger.warning(
                "device_timeout is longer than the unit's WatchdogSec, %g s, so systemd may end a slow batch",
                systemd.watchdog_s,
            )
        while True:
            # A stop has its own deadlines, and its engine has ended before the outputs have drained.
            if self.state == "stopping" or self.is_healthy:
                systemd.feed_watchdog()
            if self.state == "running" and time.monotonic() >= next_line_at:
                earlier, shown = shown, self.status()
                systemd.status(status_line(shown, earlier))
                next_line_at = time.monotonic() + STATUS_INTERVAL_S / 2
            await asyncio.sleep(min(STATUS_INTERVAL_S, systemd.watchdog_s / 4))
