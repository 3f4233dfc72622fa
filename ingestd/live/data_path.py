"""One device's way from the sockets to the results: transport, ring, forwarding and the engine."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ingestd.analyses.preview import RECALL, RecallPlan
from ingestd.config.endpoint import Endpoint
from ingestd.config.quantities import format_size
from ingestd.config.schema import Config
from ingestd.errors import ConfigError, DeviceError, UserError
from ingestd.live.engine import Engine, Sink, Tracking
from ingestd.live.load import Reading, receiving_cpu_seconds
from ingestd.output.forward import Forwarder
from ingestd.pipeline.assembly import Assembly, usual_batch_bytes
from ingestd.pipeline.chains import Preparer
from ingestd.pipeline.outcomes import Origin
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.receive.direct import DirectTransport
from ingestd.receive.intake import Intake
from ingestd.receive.libzmq import LibzmqTransport
from ingestd.receive.ring import Ring
from ingestd.receive.span import Span
from ingestd.util.limits import ACCOUNTING_GRACE_S, LEDGER_GRACE_S
from ingestd.util.supervisor import Supervisor
from ingestd.util.threads import in_thread

_HANG_CHECK_S = 2.0


class DataPath:
    """A `Backend`. Raises UserError for an address that cannot be bound."""

    def __init__(
        self,
        config: Config,
        assembly: Assembly,
        sink: Sink,
        supervisor: Supervisor,
        *,
        make_tracker: Callable[[Engine], Tracking] | None = None,
        all_endpoints: list[Endpoint] | None = None,
    ) -> None:
        """A cluster's worker brings a tracker, and the endpoints of which its own may be a part."""
        self._config = config
        self._assembly = assembly
        self._sink = sink
        self._supervisor = supervisor
        self._ring = Ring(assembly.memory.arrays)
        self._forwarder = Forwarder(config.output.forward)
        self._intake = Intake(config, self._ring, self._deliver, all_endpoints or config.input.endpoints)
        self.engine = Engine(
            config.input,
            self._ring,
            self._intake.connections,
            assembly.pipeline,
            assembly.preparer,
            sink,
            make_tracker,
        )
        transport = DirectTransport if config.input.transport == "direct" else LibzmqTransport
        self._transport = transport(self._intake)

    @property
    def description(self) -> str:
        assembly, ring = self._assembly, self._ring
        size = f"{ring.slot_count} x {format_size(ring.slot_bytes)}"
        return f"{assembly.device.name}, with a {assembly.memory.kind} ring of {size}"

    @property
    def stalled_s(self) -> float:
        try:
            submissions = [job.submitted_at for job in self._assembly.pipeline.jobs]
        except RuntimeError:  # the engine has just added or removed one
            submissions = []
        return time.monotonic() - min([self.engine.alive_at, *submissions])

    @property
    def forward_queued_bytes(self) -> int:
        return sum(outlet.queued_bytes for outlet in self._forwarder.outlets)

    def start(self) -> None:
        watch = self._supervisor.watch
        for outlet in self._forwarder.outlets:
            watch(outlet.serve())
        self._running = watch(in_thread("engine", self._run_engine))
        self._receiving = watch(self._transport.run())
        watch(self._look_for_a_hang())

    async def stop(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        self._intake.stop(deadline - 0.75 * timeout_s)
        await asyncio.wait([self._receiving], timeout=timeout_s / 4 + LEDGER_GRACE_S)
        self.engine.finish(deadline)
        await asyncio.wait([self._running], timeout=max(0, deadline - time.monotonic()) + ACCOUNTING_GRACE_S)
        if not self._running.done():
            self._supervisor.fail(
                DeviceError("the engine did not stop in time, so the last ledgers are missing")
            )
        for outlet in self._forwarder.outlets:
            await outlet.drain(deadline)

    def status(self) -> dict[str, Any]:
        connections, forwarder, ring = self._intake.connections, self._forwarder, self._ring
        counters = dataclasses.asdict(self.engine.counters)
        for name in ("messages", "bytes_received", "oversized"):
            counters[name] = sum(getattr(connection, name) for connection in connections)
        counters |= {"forwarded": forwarder.forwarded, "unforwarded": forwarder.unforwarded}
        writers = sum(outlet.reader_count for outlet in forwarder.outlets)
        return {
            "device": self._assembly.device.name,
            "connections": [connection.describe() for connection in connections],
            "readers": {"forward": writers} if forwarder.outlets else {},
            "ring": {
                "memory": self._assembly.memory.kind,
                "slots": ring.slot_count,
                "slots_in_use": ring.slots_in_use,
                "holding_back": ring.holding_back,
            },
            "busy_s": dict(self._assembly.pipeline.busy_s),
            "open_series": len(self.engine.tracker.open),
            "counters": counters,
        }

    def reading(self) -> Reading:
        engine, connections = self.engine, self._intake.connections
        counters = engine.counters
        settled = counters.processed + counters.dropped + counters.corrupt + counters.duplicate
        return Reading(
            at=time.monotonic(),
            processed=counters.processed,
            dropped=counters.dropped,
            bytes_received=sum(connection.bytes_received for connection in connections),
            batches=engine.batches_settled,
            latency_s=engine.latency_s,
            busy_s={"engine": engine.busy_s} | self._assembly.pipeline.busy_s,
            held_back_s={connection.number: connection.held_back_s for connection in connections},
            receiving_s=receiving_cpu_seconds(),
            ring_share=self._ring.slots_in_use / self._ring.slot_count,
            push_share=self._sink.fullness,
            unforwarded=self._forwarder.unforwarded,
            unprocessed=counters.received - settled,
            batches_under_way=counters.batches - engine.batches_settled,
            has_backlog=engine.scheduler.has_backlog,
        )

    def make_recipe(self, config: Config) -> ProcessingConfig:
        return ProcessingConfig(config)

    async def adopt(self, recipe: ProcessingConfig) -> None:
        preparer = await in_thread("reload", lambda: self.prepare(recipe))
        # Shielded, since the engine completes this future whether or not anyone still waits.
        await asyncio.shield(asyncio.wrap_future(self.engine.call(lambda: self.switch_to(preparer))))

    def prepare(self, recipe: ProcessingConfig) -> Preparer:
        """Compile and allocate beside the recipe in force. It waits, so it belongs on a thread."""
        device, pipeline = self._assembly.device, self._assembly.pipeline
        preparer = Preparer(device, recipe, self._config.ring.batch_size or usual_batch_bytes(device))
        for prepared in preparer.warm_up():
            pipeline.reserve(prepared)
        # Twice, for a series that opens during the first round. The second finds the rest in the cache.
        for _ in range(2):
            for series, request in self.engine.scheduler.requests_in_use():
                try:
                    pipeline.reserve(preparer.prepare(request)[0])
                except DeviceError:
                    raise
                except UserError as error:
                    raise ConfigError(
                        f"it does not fit the running {series}, channel {request.channel}: {error}; "
                        "if it is meant for a later series, reload once this one has closed"
                    ) from error
        return preparer

    def switch_to(self, preparer: Preparer) -> None:
        """On the engine's thread: process the frames that come from now on with another recipe."""
        self.engine.scheduler.switch_to(preparer)
        self._sink.recipe = preparer.recipe
        self._assembly.preparer = preparer  # lets go of the old one's device memory

    def want_previews(self, count: int) -> None:
        if preview := self._sink.recipe.preview:
            preview.wanted = count

    async def recall(self, origin: Origin, position: int) -> NDArray[np.float32] | None:
        # The engine counts a batch before it launches it.
        prepared, counters = self.engine.last_previewed, self.engine.counters
        if prepared is None or counters.batches != origin.serial:
            return None
        [plan] = (stage.plan for stage in prepared.stages if stage.name == RECALL)
        assert isinstance(plan, RecallPlan)
        image = await in_thread("recall", lambda: plan.fetch(position))
        return image if counters.batches == origin.serial else None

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
            self.engine.discard_until_finished()
        self.engine.abandon()

    async def _look_for_a_hang(self) -> None:
        """For a driver call that never returns. The engine notices a kernel that never ends."""
        while True:
            await asyncio.sleep(_HANG_CHECK_S)
            stalled_s = time.monotonic() - self.engine.alive_at
            if stalled_s > self._config.device_timeout + _HANG_CHECK_S and not self._running.done():
                raise self._assembly.device.hung()
