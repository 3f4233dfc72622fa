"""Wiring and life cycle: start, run, drain, stop."""

import asyncio
import contextlib
import logging
import signal
import time
from typing import Any

import pyopencl as cl

from ingestd.config.quantities import format_size
from ingestd.config.schema import Config
from ingestd.device.assembly import Assembly, assemble
from ingestd.engine import Engine
from ingestd.errors import DeviceError
from ingestd.output.forward import Forwarder
from ingestd.output.results import Results
from ingestd.recipe import Recipe
from ingestd.ring import Ring
from ingestd.service.status import status_document
from ingestd.threads import in_thread
from ingestd.transport.direct import DirectTransport
from ingestd.transport.intake import Intake
from ingestd.transport.libzmq import LibzmqTransport
from ingestd.transport.span import Span
from ingestd.tuning import tune_interpreter

STATUS_INTERVAL_S = 1.0
# Beyond shutdown_timeout, for the last ledgers to reach their readers.
LEDGER_GRACE_S = 0.5

logger = logging.getLogger(__name__)


async def serve(config: Config) -> None:
    """Run until SIGTERM or SIGINT. Raises for any other end."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    starting = asyncio.create_task(in_thread("start", lambda: assemble(config, Recipe(config))))
    stopping = asyncio.create_task(stop.wait())
    await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    if not stop.is_set():
        await Daemon(config, starting.result(), stop).run()


class Daemon:
    def __init__(self, config: Config, assembly: Assembly, stop: asyncio.Event) -> None:
        self.config = config
        self.assembly = assembly
        self.state = "running"
        self._stop = stop
        self._failure: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self.started_at = time.monotonic()
        self.last_reload: dict[str, Any] | None = None
        self._patience_s = config.device_timeout + 2 * STATUS_INTERVAL_S
        self._status_wanted = asyncio.Event()
        self.ring = Ring(assembly.memory.arrays)
        self.results = Results(
            config.output,
            assembly.preparer.recipe,
            may_discard=config.input.when_full == "drop",
            on_new_reader=self._want_status,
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
        await self._stop.wait()

        self.state = "failed" if self._failure else "stopping"
        timeout_s = self.config.shutdown_timeout
        deadline = time.monotonic() + timeout_s
        self.intake.stop_at = deadline - 0.75 * timeout_s
        await asyncio.wait([receiving], timeout=timeout_s / 4 + LEDGER_GRACE_S)
        self.engine.finish(deadline)
        await asyncio.wait([engine], timeout=max(0, deadline - time.monotonic()) + LEDGER_GRACE_S)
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
        # A batch is timed from its submission, so a long hold-up by a reader does not count.
        waiting_since = [self.engine.alive_at, *(job.submitted_at for job in self._oldest_job())]
        return self._failure is None and time.monotonic() - min(waiting_since) <= self._patience_s

    def _oldest_job(self) -> list[Any]:
        try:
            return self.assembly.pipeline.jobs[:1]
        except RuntimeError:  # the engine changed the queue meanwhile, so it progresses
            return []

    def _deliver(self, span: Span) -> None:
        if self.forwarder.outlets:
            self.forwarder.put(span)
        self.engine.deliver(span)

    def _run_engine(self) -> None:
        try:
            self.engine.run()
        except (DeviceError, cl.Error) as error:
            failure = error if isinstance(error, DeviceError) else DeviceError(f"the device failed: {error}")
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

    def _want_status(self) -> None:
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
