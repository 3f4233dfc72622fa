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
from ingestd.live.backend import Backend, LocalBackend
from ingestd.output.publisher import Publisher
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.resources import allocate_resources
from ingestd.service.channel_warnings import channel_warnings
from ingestd.service.open_series import OpenSeriesStatus
from ingestd.service.reload import Reloader
from ingestd.service.status import status_line
from ingestd.service.systemd import Systemd
from ingestd.util.limits import LEDGER_GRACE_S
from ingestd.util.supervisor import Supervisor
from ingestd.util.threads import in_thread
from ingestd.util.tuning import allow_many_files, tune_interpreter
from ingestd.util.version import installed_version

STATUS_INTERVAL_S = 1.0
# The time that systemd is asked to allow beyond shutdown_timeout, to publish the ledgers and free the ring.
EXIT_MARGIN_S = 10.0

logger = logging.getLogger(__name__)

# Makes the backend, once the outputs are bound.
_MakeBackend = Callable[[Publisher], Backend]


async def serve(config: Config, source: ConfigSource, systemd: Systemd) -> None:
    """Run the daemon until SIGTERM or SIGINT. If a failure stops it instead, raise that failure."""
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


async def _start(config: Config, supervisor: Supervisor) -> _MakeBackend:
    resources = await in_thread("start", lambda: allocate_resources(config, ProcessingConfig(config)))
    return lambda publisher: LocalBackend(config, resources, publisher, supervisor)


async def _start_cluster(
    config: Config, supervisor: Supervisor, cleanup: contextlib.AsyncExitStack
) -> _MakeBackend:
    from ingestd.cluster.coordinator import start_cluster

    return await start_cluster(config, supervisor, cleanup)


class Daemon:
    def __init__(
        self,
        config: Config,
        make_backend: _MakeBackend,
        source: ConfigSource,
        systemd: Systemd,
        supervisor: Supervisor,
    ) -> None:
        self.config = config
        self.state = "running"
        self.started_at = time.monotonic()
        self._supervisor = supervisor
        self._loop = asyncio.get_running_loop()
        self._systemd = systemd
        self._status_wanted = asyncio.Event()
        self.publisher = Publisher(
            config.output,
            may_discard=config.input.when_full == "drop",
            on_new_reader=self.want_status,
            every=config.input.every,
            connections=config.input.connections,
        )
        self.backend = make_backend(self.publisher)
        self._reloader = Reloader(config, source, self.backend, systemd, self.want_status)
        self._open_series = OpenSeriesStatus()
        processing = self.backend.processing
        for warning in channel_warnings(config, processing.channels) + processing.warnings:
            logger.warning("%s", warning)
        self._http = None
        if config.http:
            from ingestd.service.http import HttpService

            self._http = HttpService(self)
        self._prepared = self._control = None
        if config.prepares_series:
            from ingestd.service.control.prepared_series import PreparedSeries

            self._prepared = PreparedSeries(self.backend, self.publisher, self._reloader, supervisor)
        if config.control and self._prepared:
            from ingestd.service.control.routes import ControlService

            dashboard_port = config.http.address.port if config.http else None
            self._control = ControlService(config.control, self._prepared, self._reloader, dashboard_port)
        self._epics = None
        if config.epics:
            from ingestd.service.epics.service import EpicsService

            self._epics = EpicsService(self, self._prepared)

    async def run(self) -> None:
        tune_interpreter()
        if self.publisher.keeper:
            allow_many_files()
        # Reinstall faulthandler. An OpenCL driver's compiler has replaced its signal handlers with its own,
        # which would swallow the SIGABRT from systemd's watchdog.
        faulthandler.disable()
        faulthandler.enable()
        supervisor, publisher = self._supervisor, self.publisher
        for outlet in publisher.outlets:
            supervisor.watch(outlet.serve())
        supervisor.watch(self._report())
        if self._http:
            supervisor.watch(self._http.serve())
        self.backend.start()
        if self._control:
            supervisor.watch(self._control.serve())
        if self._epics:
            supervisor.watch(self._epics.serve())
        logger.info("ingestd %s is ready on %s", installed_version(), self.backend.description)
        self._systemd.ready(f"ready on {self.backend.status()['device']}")
        supervisor.watch(self._reloader.serve())
        supervisor.watch(self._report_to_systemd())
        await supervisor.stop.wait()

        self.state = "failed" if supervisor.failure else "stopping"
        self._reloader.is_closed = True
        timeout_s = self.config.shutdown_timeout
        self._systemd.stopping(timeout_s + EXIT_MARGIN_S)
        deadline = time.monotonic() + timeout_s
        # Entering a long backlog in the ledgers can take longer than EXIT_MARGIN_S.
        with self._systemd.extending_timeout():
            await self.backend.stop(timeout_s)
        if publisher.push:
            await publisher.push.drain(deadline)
        publisher.publish_status(self.status())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_MARGIN_S / 2):
                read = [outlet for outlet in publisher.outlets if outlet.reader_count]
                await asyncio.gather(*(outlet.drain(0, patience_s=LEDGER_GRACE_S) for outlet in read))
        await supervisor.cancel_all(LEDGER_GRACE_S)
        counters = self.status()["counters"]
        publisher.log_unsent()
        if counters["unforwarded"]:
            logger.warning(
                "output.forward: %d messages were still queued at the stop, and are lost. Its reader was "
                "slow or absent; a longer shutdown_timeout gives it more time",
                counters["unforwarded"],
            )
        shown = ["received", "processed", "dropped", "corrupt", "duplicate", "late"]
        shown += ["damaged"] if counters["damaged"] else []
        shown += ["lost"] if self.config.cluster else []
        shown += ["forwarded", "unforwarded"] if self.config.output.forward else []
        logger.info("stopped: %s", ", ".join(f"{counters[name]} {name}" for name in shown))

    def status(self) -> dict[str, Any]:
        """The status document: the `status` topic, and `/status`."""
        backend, outlets = (
            self.backend.status(),
            {"publish": self.publisher.publish, "push": self.publisher.push},
        )
        readers = {name: outlet.reader_count for name, outlet in outlets.items() if outlet}
        return {
            "state": self.state,
            "software": installed_version(),
            "uptime_s": time.monotonic() - self.started_at,
            "config": self.backend.processing.name,
            "last_reload": self._reloader.last,
            **backend,
            "series": self._open_series.describe(backend["series"]),
            "readers": readers | backend["readers"],
            "last_ledger": self.publisher.last_ledger,
            "files": self.publisher.keeper and self.publisher.keeper.status(),
            "prepared": self._prepared and self._prepared.status(),
        }

    @property
    def is_healthy(self) -> bool:
        return self.fault is None

    @property
    def fault(self) -> str | None:
        """Why it is not healthy."""
        if error := self.publisher.keeper and self.publisher.keeper.error:
            return error
        return None if self._is_alive else "the pipeline has failed or hangs"

    @property
    def _is_alive(self) -> bool:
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
            self.publisher.publish_status(self.status())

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
            # Keep feeding the watchdog during a stop. The engine ends before the outputs have drained, which
            # would look unhealthy, and a stop has its own deadlines.
            # Nor would a restart mend a full disk.
            if self.state == "stopping" or self._is_alive:
                systemd.feed_watchdog()
            if self.state == "running" and time.monotonic() >= next_line_at:
                earlier, shown = shown, self.status()
                systemd.status(status_line(shown, earlier))
                next_line_at = time.monotonic() + STATUS_INTERVAL_S / 2
            await asyncio.sleep(min(STATUS_INTERVAL_S, systemd.watchdog_s / 4))
