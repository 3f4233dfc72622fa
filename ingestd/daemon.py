"""Wiring and life cycle: start, run, drain, stop."""

import asyncio
import contextlib
import faulthandler
import logging
import signal
import time
from typing import Any

import pyopencl as cl

from ingestd.config.quantities import format_size
from ingestd.config.schema import Config
from ingestd.config.source import ConfigSource
from ingestd.device.assembly import Assembly, assemble
from ingestd.engine import Engine
from ingestd.errors import DeviceError
from ingestd.output.forward import Forwarder
from ingestd.output.results import Results
from ingestd.recipe import Recipe
from ingestd.ring import Ring
from ingestd.service.reload import Reloader
from ingestd.service.status import status_document, status_line
from ingestd.service.systemd import Systemd
from ingestd.threads import in_thread
from ingestd.transport.direct import DirectTransport
from ingestd.transport.intake import Intake
from ingestd.transport.libzmq import LibzmqTransport
from ingestd.transport.span import Span
from ingestd.tuning import tune_interpreter

STATUS_INTERVAL_S = 1.0
# Beyond shutdown_timeout, for the last ledgers to reach their readers.
LEDGER_GRACE_S = 0.5
# And before that, for what was received to be counted.
ACCOUNTING_GRACE_S = 3.0
# Beyond shutdown_timeout, before systemd may kill: the graces, and freeing the ring.
EXIT_MARGIN_S = 10.0

logger = logging.getLogger(__name__)


async def serve(config: Config, source: ConfigSource, systemd: Systemd) -> None:
    """Run until SIGTERM or SIGINT. Raises for any other end."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    starting = asyncio.create_task(in_thread("start", lambda: assemble(config, Recipe(config))))
    stopping = asyncio.create_task(stop.wait())
    with systemd.extending_timeout():
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    if not stop.is_set():
        await Daemon(config, starting.result(), source, systemd, stop).run()


class Daemon:
    def __init__(
        self, config: Config, assembly: Assembly, source: ConfigSource, systemd: Systemd, stop: asyncio.Event
    ) -> None:
        self.config = config
        self.assembly = assembly
        self.state = "running"
        self._stop = stop
        self._failure: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self.started_at = time.monotonic()
        self._systemd = systemd
        self.reloader = Reloader(self, source, systemd)
        self._status_wanted = asyncio.Event()
        self.ring = Ring(assembly.memory.arrays)
        self.results = Results(
            config.output,
            assembly.preparer.recipe,
            may_discard=config.input.when_full == "drop",
            on_new_reader=self.want_status,
        )
        self.forwarder = Forwarder(config.output.forward)
        self.intake = Intake(config, self.ring, self._deliver)
        self.engine = Engine(
            config.input,
            self.ring,
            self.intake.connections,
            assembly.pipeline,
            assembly.preparer,
            self.results,
        )
        self._transport = (DirectTransport if config.input.transport == "direct" else LibzmqTransport)(
            self.intake
        )
        self._http = None
        if config.http:
            from ingestd.service.http import HttpService

            self._http = HttpService(self)

    async def run(self) -> None:
        tune_interpreter()
        # A driver's compiler has put its own handler over ours, and that swallows the watchdog's SIGABRT.
        faulthandler.disable()
        faulthandler.enable()
        outlets = [*self.results.outlets, *self.forwarder.outlets]
        background = [self._watched(outlet.serve()) for outlet in outlets] + [self._watched(self._report())]
        if self._http:
            background.append(self._watched(self._http.serve()))
        engine = self._watched(in_thread("engine", self._run_engine))
        receiving = self._watched(self._transport.run())
        logger.info(
            "ready on %s, with a %s ring of %d x %s",
            self.assembly.device.name,
            self.assembly.memory.kind,
            self.ring.slot_count,
            format_size(self.ring.slot_bytes),
        )
        self._systemd.ready(f"ready on {self.assembly.device.name}")
        background += [self._watched(self.reloader.serve()), self._watched(self._report_to_systemd())]
        await self._stop.wait()

        self.state = "failed" if self._failure else "stopping"
        timeout_s = self.config.shutdown_timeout
        self._systemd.stopping(timeout_s + EXIT_MARGIN_S)
        deadline = time.monotonic() + timeout_s
        self.intake.stop(deadline - 0.75 * timeout_s)
        await asyncio.wait([receiving], timeout=timeout_s / 4 + LEDGER_GRACE_S)
        self.engine.finish(deadline)
        await asyncio.wait([engine], timeout=max(0, deadline - time.monotonic()) + ACCOUNTING_GRACE_S)
        if not engine.done():
            self._fail(DeviceError("the engine did not stop in time, so the last ledgers are missing"))
        for outlet in (*self.forwarder.outlets, *filter(None, [self.results.push])):
            await outlet.drain(deadline)
        self.results.status(self.status())
        grace = time.monotonic() + LEDGER_GRACE_S
        await asyncio.gather(*(outlet.drain(grace) for outlet in self.results.outlets if outlet.reader_count))
        for task in background:
            task.cancel()
        await asyncio.wait(background, timeout=LEDGER_GRACE_S)
        counters = self.status()["counters"]
        shown = ["received", "processed", "dropped", "corrupt", "duplicate", "late"]
        shown += ["forwarded", "unforwarded"] if self.forwarder.outlets else []
        logger.info("stopped: %s", ", ".join(f"{counters[name]} {name}" for name in shown))
        if self._failure:
            raise self._failure

    def status(self) -> dict[str, Any]:
        return status_document(self)

    @property
    def is_healthy(self) -> bool:
        """Whether the pipeline progresses, or is merely idle or held back."""
        patience_s = min(self.config.device_timeout, self._systemd.watchdog_s)
        try:
            submissions = [job.submitted_at for job in self.assembly.pipeline.jobs]
        except RuntimeError:  # the engine has just added or removed one
            submissions = []
        stalled_s = time.monotonic() - min([self.engine.alive_at, *submissions])
        return self._failure is None and stalled_s <= patience_s

    def _deliver(self, span: Span) -> None:
        if self.forwarder.outlets:
            self.forwarder.put(span)
        self.engine.deliver(span)

    def _run_engine(self) -> None:
        try:
            self.engine.run()
        except Exception as error:
            failure = DeviceError(f"the device failed: {error}") if isinstance(error, cl.Error) else error
            self._loop.call_soon_threadsafe(self._fail, failure)
            self.engine.discard_until_finished()
        self.engine.abandon()

    def _watched(self, work: Any) -> asyncio.Task[None]:
        """A task whose failure is a fault of ours, and ends the daemon."""

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task: asyncio.Task[None] = asyncio.create_task(work)
        task.add_done_callback(check)
        return task

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._stop.set()

    def want_status(self) -> None:
        self._loop.call_soon_threadsafe(self._status_wanted.set)

    async def _report(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STATUS_INTERVAL_S):
                    await self._status_wanted.wait()
            self._status_wanted.clear()
            self.results.status(self.status())
            if time.monotonic() - self.engine.alive_at > self.config.device_timeout + 2 * STATUS_INTERVAL_S:
                self._fail(self.assembly.device.hung())

    async def _report_to_systemd(self) -> None:
        systemd, shown, next_line_at = self._systemd, self.status(), 0.0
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
