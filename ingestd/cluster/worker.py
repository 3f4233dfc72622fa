"""A cluster's worker: the ordinary data path, started and stopped by the coordinator."""

import asyncio
import logging
import os
import socket
from functools import partial
from typing import Any

from ingestd.cluster import protocol
from ingestd.cluster.bundle import Bundle, UnpackedConfig, with_original_paths
from ingestd.cluster.link import Link, LinkClosedError
from ingestd.cluster.uplink import Uplink
from ingestd.errors import ConfigError, DeviceError, UserError
from ingestd.live.data_path import DataPath
from ingestd.live.load import LoadMeter
from ingestd.pipeline.failures import is_fatal, refusal_cause
from ingestd.pipeline.previews import Hold
from ingestd.pipeline.resources import allocate_resources
from ingestd.util.limits import ACCOUNTING_GRACE_S
from ingestd.util.supervisor import Supervisor
from ingestd.util.threads import in_thread
from ingestd.util.tuning import allow_many_files, tune_interpreter

# A worker that cannot start waits this long before it exits, so that Ray does not restart it in a tight loop.
_RETRY_S = 5.0
# A worker that was told to stop waits this long to be killed, because Ray would restart it if it exited.
_LINGER_S = 60.0

logger = logging.getLogger(__name__)


class _LogForwarder(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send([protocol.Log(record.levelno, with_original_paths(self.format(record)))])


async def work(index: int, link: Link) -> float:
    """Run the worker until it stops. Returns how many seconds the process should wait before it exits."""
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
        self._uplink = Uplink(link)

    async def run(self) -> float:
        supervisor = self._supervisor
        supervisor.watch(in_thread("link-read", self._listen))
        await supervisor.stop.wait()
        if (failure := supervisor.failure) and not isinstance(failure, LinkClosedError):
            logger.error("%s", failure, exc_info=None if isinstance(failure, UserError) else failure)
        if self._is_running and not isinstance(failure, LinkClosedError):
            self._uplink.is_leaving = not self._was_told_to_stop
            await self._path.stop(self._stop_timeout_s)
            self._link.send([self._heartbeat()])
        await in_thread("flush", partial(self._link.flush, self._stop_timeout_s + ACCOUNTING_GRACE_S))
        self._link.close()
        return _LINGER_S if self._was_told_to_stop else 0 if self._is_running else _RETRY_S

    def _listen(self) -> None:
        while True:
            [message] = self._link.receive()
            if isinstance(message, protocol.Orders):
                self._uplink.orders.append(message)
                self._path.engine.wake()
            else:
                self._loop.call_soon_threadsafe(self._handle, message)

    def _handle(self, message: Any) -> None:
        match message:
            case protocol.Ask(number, request):
                self._supervisor.watch(self._answer(number, request))
            case protocol.Go() if not self._supervisor.stop.is_set():
                self._is_running = True
                self._path.start()
            case protocol.Discard(serial):
                self._path.discard(serial)
            case protocol.Stop(timeout_s):
                self._stop_timeout_s, self._was_told_to_stop = timeout_s, True
                self._supervisor.stop.set()

    async def _answer(self, number: int, request: Any) -> None:
        value: Any = None
        try:
            match request:
                case protocol.Assemble(bundle):
                    value = await self._assemble(bundle)
                case protocol.Prepare(bundle, is_reload):
                    await self._prepare(bundle, is_reload)
                case Hold():
                    value = await self._path.hold_frame(self._index, request)
                case protocol.Bin(token, window):
                    value = await self._path.bin_frame(self._index, token, window)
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
        processing = await in_thread("start", lambda: UnpackedConfig(bundle))
        resources = await in_thread("start", lambda: allocate_resources(config, processing))
        tune_interpreter()
        if config.output.files:
            allow_many_files()
        self._path = DataPath(
            config, resources, self._uplink, self._supervisor, bundle.config.input.endpoints
        )
        self._meter = LoadMeter(self._path.reading)
        self._supervisor.watch(self._meter.keep_measuring())
        self._supervisor.watch(self._keep_reporting())
        return self._heartbeat()

    async def _prepare(self, bundle: Bundle, is_reload: bool) -> None:
        processing = await in_thread("reload", lambda: UnpackedConfig(bundle))
        await self._path.prepare(processing, fits_open_series=is_reload and self._is_running)

    def _heartbeat(self) -> protocol.Heartbeat:
        return protocol.Heartbeat(self._path.status(), self._meter.load, self._path.forward_queued_bytes)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(protocol.HEARTBEAT_S)
            self._link.send([self._heartbeat()])
