"""One device's way from the sockets to the results: transport, ring, forwarding and the engine."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pyopencl as cl

from ingestd.config.endpoint import Endpoint
from ingestd.config.quantities import format_size
from ingestd.config.schema import Config
from ingestd.errors import DeviceError, UserError
from ingestd.files.keeping.writer import FILES, FrameWriter
from ingestd.live.accounting import Accounting
from ingestd.live.engine import Engine
from ingestd.live.hold_back import HoldBackLog
from ingestd.live.load import Reading, receiving_cpu_seconds
from ingestd.output.forward import Forwarder
from ingestd.pipeline.previews import Binned, HeldFrame, Hold, Window
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.resources import Resources
from ingestd.receive.direct import DirectTransport
from ingestd.receive.intake import Intake
from ingestd.receive.library import library
from ingestd.receive.libzmq import LibzmqTransport
from ingestd.receive.ring import Ring
from ingestd.receive.span import Span
from ingestd.util.clock import Stopwatch, wait_while_progressing
from ingestd.util.limits import ACCOUNTING_GRACE_S, DISK_GRACE_S, LEDGER_GRACE_S
from ingestd.util.supervisor import Supervisor
from ingestd.util.threads import Worker, in_thread
from ingestd.util.tuning import hand_over_the_gil_less_often

T = TypeVar("T")

_STUCK_CHECK_S = 1.0
# The engine itself reports a device that hangs, with a better message. It gets this long to do so first.
_STUCK_MARGIN_S = 2.0


class DataPath:
    """Used by a daemon, and by each worker of a cluster. Raises UserError if an address cannot be bound."""

    def __init__(
        self,
        config: Config,
        resources: Resources,
        accounting: Accounting,
        supervisor: Supervisor,
        all_endpoints: list[Endpoint] | None = None,
    ) -> None:
        """A cluster's worker is told `all_endpoints`, of which its own may be a part."""
        library()
        self._config = config
        # One thread for all reloads, since malloc may keep 64 MiB of freed buffers for each thread.
        self._reloading = Worker("reload")
        self._is_worker = all_endpoints is not None
        self._memory_kind = resources.memory.kind
        self._processor = resources.processor
        self._device_name = resources.processor.device_queues.device.name
        self._accounting = accounting
        self._supervisor = supervisor
        self._ring = Ring(resources.memory.arrays)
        self._forwarder = Forwarder(config.output.forward, config.output.curve)
        self._intake = Intake(config, self._ring, self._deliver, all_endpoints or config.input.endpoints)
        self._writer = None
        if config.output.files:
            self._writer = FrameWriter(
                config.output.files,
                self._intake.wakeup.wake,
                connections=config.input.connections,
                gets_all_frames=not self._is_worker and config.input.every == 1,
            )
        self.engine = Engine(self._intake, resources.processor, accounting, self._writer)
        transport = DirectTransport if config.input.transport == "direct" else LibzmqTransport
        self._transport = transport(self._intake)
        self._stuck_s = 0.0

    @property
    def description(self) -> str:
        size = f"{self._ring.slot_count} x {format_size(self._ring.slot_bytes)}"
        return f"{self._device_name}, with a {self._memory_kind} ring of {size}"

    @property
    def stalled_s(self) -> float:
        return max(self._stuck_s, self.engine.statistics.device_stalled_s)

    @property
    def forward_queued_bytes(self) -> int:
        return sum(outlet.queued_bytes for outlet in self._forwarder.outlets)

    def start(self) -> None:
        watch, settings = self._supervisor.watch, self._config.input
        if self._writer and settings.connections > 1 and settings.transport == "direct":
            hand_over_the_gil_less_often()
        for outlet in self._forwarder.outlets:
            watch(outlet.serve())
        self._running = watch(in_thread("engine", self._run_engine))
        self._receiving = watch(self._transport.run())
        watch(self._watch_the_engine())
        watch(HoldBackLog(self.reading, is_worker=self._is_worker).keep_watching())

    async def stop(self, timeout_s: float) -> None:
        def progress() -> object:
            return self.engine.statistics[:2]

        deadline = time.monotonic() + timeout_s
        self._intake.stop(deadline - 0.75 * timeout_s)
        await asyncio.wait([self._receiving], timeout=timeout_s / 4 + LEDGER_GRACE_S)
        self.engine.finish(deadline)
        has_stopped = await wait_while_progressing(self._running.done, progress, deadline, ACCOUNTING_GRACE_S)
        # The files may be the only copy, so a disk gets far longer than a device.
        if not has_stopped and self._writer and self._stuck_s < ACCOUNTING_GRACE_S / 2:
            if not await wait_while_progressing(self._running.done, self._disk_progress, 0, DISK_GRACE_S):
                self._supervisor.fail(
                    UserError("the disk has stalled, so the last files are left incomplete")
                )
        elif not has_stopped:
            self._supervisor.fail(
                DeviceError("the engine did not stop in time, so the last ledgers are missing")
            )
        for outlet in self._forwarder.outlets:
            await outlet.drain(deadline)

    def status(self) -> dict[str, Any]:
        statistics, forwarder, ring = self.engine.statistics, self._forwarder, self._ring
        connections = self._intake.connections[:]
        counters = statistics.counters | {
            name: statistics.totals[name] for name in ("batches", "decoded_on_host")
        }
        for name in ("messages", "bytes_received", "oversized"):
            counters[name] = sum(getattr(connection, name) for connection in connections)
        counters |= {"forwarded": forwarder.forwarded, "unforwarded": forwarder.unforwarded}
        writers = sum(outlet.reader_count for outlet in forwarder.outlets)
        return {
            "device": self._device_name,
            "connections": [connection.describe() for connection in connections],
            "readers": {"forward": writers} if forwarder.outlets else {},
            "ring": {
                "memory": self._memory_kind,
                "slots": ring.slot_count,
                "slots_in_use": ring.slots_in_use,
                "slots_for_files": len(ring.slots_held_by(FILES)),
                "holding_back": ring.holding_back,
            },
            "busy_s": statistics.device_busy_s,
            "open_series": statistics.open_series,
            "series": statistics.series,
            "counters": counters | {"uploaded_bytes": statistics.uploaded_bytes},
        }

    def reading(self) -> Reading:
        statistics, connections = self.engine.statistics, self._intake.connections[:]
        totals = statistics.totals
        return Reading(
            at=time.monotonic(),
            processed=totals["processed"],
            dropped=totals["dropped"],
            bytes_received=sum(connection.bytes_received for connection in connections),
            batches=totals["batches_done"],
            latency_s=totals["latency_s"],
            busy_s={"engine": statistics.busy_s} | statistics.device_busy_s,
            held_back_s={connection.number: connection.held_back_s for connection in connections},
            receiving_s=receiving_cpu_seconds(),
            ring_share=self._ring.slots_in_use / self._ring.slot_count,
            push_share=self._accounting.fullness,
            is_disk_behind=self._accounting.is_disk_behind,
            files_share=len(self._ring.slots_held_by(FILES)) / max(1, self._ring.slots_in_use),
            unforwarded=self._forwarder.unforwarded,
            unprocessed=totals["added"] - totals["processed"] - totals["dropped"] - totals["corrupt"],
            batches_under_way=totals["batches"] - totals["batches_done"],
            has_backlog=statistics.has_backlog,
        )

    async def prepare(self, config: ProcessingConfig, *, fits_open_series: bool = True) -> None:
        """Compile and allocate for new settings. Raises ConfigError if they are to fit and do not."""
        processor = self._processor
        in_use = (lambda: self.engine.call(processor.frames_in_use).result()) if fits_open_series else list
        await asyncio.wrap_future(self._reloading.submit(lambda: processor.prepare(config, in_use)))

    def discard(self, serial: int) -> None:
        self._processor.discard(serial)

    async def hold_frame(self, worker: int, request: Hold) -> HeldFrame | None:
        previews = self._processor.previews
        assert previews
        return await asyncio.wrap_future(await self.on_engine(lambda: previews.hold(request)))

    async def bin_frame(self, worker: int, token: str, window: Window) -> Binned | None:
        previews = self._processor.previews
        assert previews
        return await asyncio.wrap_future(previews.bin(token, window))

    async def on_engine(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.engine.call(work))

    def _disk_progress(self) -> object:
        return self._writer and (self._writer.unfinished, len(self._ring.slots_held_by(FILES)))

    def _deliver(self, span: Span) -> None:
        if self._forwarder.outlets:
            self._forwarder.put(span)
        self.engine.deliver(span)

    def _run_engine(self) -> None:
        try:
            self.engine.run()
        except Exception as error:
            failure = DeviceError(f"the device failed: {error}") if isinstance(error, cl.Error) else error
            self._supervisor.fail(failure)
            # The ring must keep moving so that forwarding can finish, and what comes must still be counted.
            self._processor.abandon()
            self.engine.run()

    async def _watch_the_engine(self) -> None:
        """End the daemon if a call on the engine's thread never returns."""
        stuck, seen = Stopwatch(2 * _STUCK_CHECK_S), self.engine.statistics
        while not self._running.done():
            if seen is not (seen := self.engine.statistics):
                stuck.restart()
            self._stuck_s = stuck.read()
            if self._stuck_s > self._config.device_timeout + _STUCK_MARGIN_S:
                raise UserError(
                    f"a call into the driver of {self._device_name}, or into a plug-in, has hung: "
                    f"no answer within {self._config.device_timeout:g} s (device_timeout)"
                )
            await asyncio.sleep(_STUCK_CHECK_S)
