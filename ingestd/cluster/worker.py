"""A worker's life: the ordinary data path, started and stopped by its coordinator."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

from ingestd.cluster import protocol
from ingestd.cluster.bundle import Bundle, UnpackedConfig, with_original_paths
from ingestd.cluster.link import Link, LinkClosedError
from ingestd.cluster.uplink import RemoteTracker, Uplink
from ingestd.errors import ConfigError, DeviceError, UserError
from ingestd.live.data_path import DataPath
from ingestd.live.engine import Engine
from ingestd.live.load import LoadMeter
from ingestd.pipeline.assembly import assemble
from ingestd.pipeline.chains import Preparer
from ingestd.service.reload import is_fatal, refusal_cause
from ingestd.util.limits import ACCOUNTING_GRACE_S
from ingestd.util.supervisor import Supervisor
from ingestd.util.threads import in_thread
from ingestd.util.tuning import tune_interpreter

# So that a worker which cannot start is not restarted in a tight loop.
_RETRY_S = 5.0
# A worker that has stopped waits to be killed: Ray would restart one that exits.
_LINGER_S = 60.0

logger = logging.getLogger(__name__)


class _LogForwarder(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send([protocol.Log(record.levelno, with_original_paths(self.format(record)))])


async def work(index: int, link: Link) -> float:
    """Returns how long the process is to wait before it exits."""
    logging.getLogger().addHandler(_LogForwarder(link))
    logging.getLogger("ingestd").setLevel(logging.INFO)
    link.send([protocol.Hello(index, socket.gethostname(), os.getpid())])
    return await _Worker(index, link).run()


class _Worker:
    def __init__(self, index: int, link: Link) -> None:
        self._index = index
        self._link = link
        self._supervisor = Supervisor()
        self._loop = asyncio.get_running_loop()
        self._is_running = self._was_told_to_stop = False
        self._stop_timeout_s = 0.0
        self._prepared: dict[int, Preparer] = {}
        self._retiring: int | None = None

    async def run(self) -> float:
        supervisor = self._supervisor
        supervisor.watch(in_thread("link-read", self._listen))
        await supervisor.stop.wait()
        if (failure := supervisor.failure) and not isinstance(failure, LinkClosedError):
            logger.error("%s", failure, exc_info=None if isinstance(failure, UserError) else failure)
        if self._is_running and not isinstance(failure, LinkClosedError):
            await self._path.stop(self._stop_timeout_s)
            self._link.send([self._heartbeat()])
        await in_thread("flush", partial(self._link.flush, self._stop_timeout_s + ACCOUNTING_GRACE_S))
        self._link.close()
        return _LINGER_S if self._was_told_to_stop else 0 if self._is_running else _RETRY_S

    def _listen(self) -> None:
        while True:
            messages = self._link.receive()
            if isinstance(messages[0], protocol.Order):
                self._path.engine.call(partial(self._obey, messages))
            else:
                self._loop.call_soon_threadsafe(self._hear, *messages)

    def _obey(self, orders: Sequence[protocol.Order]) -> None:
        """On the engine's thread."""
        for order in orders:
            if isinstance(order, protocol.Hold):
                self._uplink.hold = order
            elif isinstance(order, protocol.Switch):
                self._path.switch_to(self._prepared.pop(order.generation))
                self._retiring = order.generation
            else:
                self._tracker.obey(order)

    def _note_retirement(self) -> None:
        """On the engine's thread, so that it follows the last of the old summaries."""
        if self._retiring is not None and not self._path.engine.has_old_summaries:
            self._link.send([protocol.Retired(self._retiring)])
            self._retiring = None

    def _hear(self, message: Any) -> None:
        match message:
            case protocol.Ask(number, request):
                self._supervisor.watch(self._answer(number, request))
            case protocol.Go() if not self._supervisor.stop.is_set():
                self._is_running = True
                self._path.start()
            case protocol.WantPreviews(wanted):
                self._path.want_previews(wanted)
            case protocol.Discard(generation):
                self._prepared.pop(generation, None)
            case protocol.Stop(timeout_s):
                self._stop_timeout_s, self._was_told_to_stop = timeout_s, True
                self._supervisor.stop.set()

    async def _answer(self, number: int, request: Any) -> None:
        value: Any = None
        try:
            match request:
                case protocol.Assemble(bundle):
                    value = await self._assemble(bundle)
                case protocol.Prepare(bundle):
                    await self._prepare(bundle)
                case protocol.Recall(origin, position):
                    value = await self._path.recall(origin, position)
        except Exception as error:
            is_users = isinstance(error, ConfigError)
            cause = (ConfigError if is_users else UserError)(with_original_paths(refusal_cause(error)))
            self._link.send([protocol.Answer(number, None, cause)])
            if isinstance(request, protocol.Assemble):
                self._supervisor.stop.set()
            elif is_fatal(error):
                raise DeviceError(f"while trying out the new settings: {error}") from error
        else:
            self._link.send([protocol.Answer(number, value, None)])

    async def _assemble(self, bundle: Bundle) -> protocol.Heartbeat:
        config = bundle.config.for_worker(self._index)
        self._stop_timeout_s = config.shutdown_timeout
        recipe = await in_thread("start", lambda: UnpackedConfig(bundle))
        assembly = await in_thread("start", lambda: assemble(config, recipe))
        tune_interpreter()
        self._uplink = Uplink(self._link, recipe)
        self._path = DataPath(
            config,
            assembly,
            self._uplink,
            self._supervisor,
            make_tracker=self._make_tracker,
            all_endpoints=bundle.config.input.endpoints,
        )
        self._meter = LoadMeter(self._path.reading)
        self._supervisor.watch(self._meter.keep_measuring())
        self._supervisor.watch(self._keep_reporting())
        return self._heartbeat()

    async def _prepare(self, bundle: Bundle) -> None:
        recipe = await in_thread("reload", lambda: UnpackedConfig(bundle))
        self._prepared[bundle.generation] = await in_thread("reload", lambda: self._path.prepare(recipe))

    def _make_tracker(self, engine: Engine) -> RemoteTracker:
        self._tracker = RemoteTracker(self._link, engine)
        return self._tracker

    def _heartbeat(self) -> protocol.Heartbeat:
        return protocol.Heartbeat(self._path.status(), self._meter.load, self._path.forward_queued_bytes)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(protocol.HEARTBEAT_S)
            self._link.send([self._heartbeat()])
            if self._retiring is not None:
                self._path.engine.call(self._note_retirement)
