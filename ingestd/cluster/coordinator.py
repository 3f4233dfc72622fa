"""The `Backend` of a daemon with a `cluster` section. It opens no device and sees no frame."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ingestd.cluster import protocol
from ingestd.cluster.bundle import PackedConfig
from ingestd.cluster.cluster_tracker import ClusterTracker
from ingestd.cluster.member import Member
from ingestd.cluster.placement import Placement
from ingestd.cluster.roster import Roster
from ingestd.cluster.status import WorkerStatus, cluster_status
from ingestd.config.schema import Config
from ingestd.errors import UserError
from ingestd.live.load import Reading
from ingestd.live.stream_reader import StreamReader
from ingestd.output.publisher import Publisher
from ingestd.pipeline.accounts import Accounts
from ingestd.pipeline.previews import Binned, HeldFrame, Hold, Window
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.util.clock import wait_while_progressing
from ingestd.util.limits import ACCOUNTING_GRACE_S, DISK_GRACE_S, LEDGER_GRACE_S
from ingestd.util.supervisor import Supervisor
from ingestd.util.threads import Wakeup, in_thread

T = TypeVar("T")

_SLOW_START_S = 30.0
_IDLE_WAIT_S, _HOLDING_WAIT_S = 0.2, 0.002
_SILENT_S = 4 * protocol.HEARTBEAT_S

logger = logging.getLogger(__name__)


async def start_cluster(
    config: Config, supervisor: Supervisor, cleanup: contextlib.AsyncExitStack
) -> Callable[[Publisher], "Coordinator"]:
    """Start the workers and wait until all are ready. Returns a function that makes the Coordinator."""
    assert config.cluster
    processing = await in_thread("start", lambda: PackedConfig(config))
    placement = Placement(config.cluster, wants_gpu=config.device != "cpu")
    cleanup.push_async_callback(placement.close)
    roster = Roster(await placement.open(), processing, supervisor)
    supervisor.watch(roster.serve())
    placing = asyncio.create_task(placement.place(roster.address, roster.token))
    cleanup.callback(placing.cancel)
    while not (await asyncio.wait([placing], timeout=_SLOW_START_S))[0]:
        logger.warning("cluster: waiting for Ray to place the workers; `ray status` shows what it lacks")
    placing.result()
    await roster.wait_for(workers := config.cluster.workers)
    supervisor.watch(roster.watch_for_silence(config.device_timeout, placement.restart))
    supervisor.watch(placement.watch_node(lambda: len(roster.ready) < workers and not roster.is_closed))
    return lambda publisher: Coordinator(config, roster, publisher, supervisor)


class Coordinator:
    """Feeds the workers' messages to the cluster's tracker, and starts, reloads and stops the workers.

    A worker's messages are handled on the thread that reads its link, so a worker that sends too much is held
    back by TCP.
    """

    def __init__(self, config: Config, roster: Roster, publisher: Publisher, supervisor: Supervisor) -> None:
        self._roster = roster
        self._publisher = publisher
        self._supervisor = supervisor
        self._lock = threading.Lock()
        self._wakeup = Wakeup()
        self._tracker = ClusterTracker(
            config.input, roster.processing, len(roster.latest), publisher, self._wakeup.wake
        )
        self._tracker.accounts.functions.wake = self._wakeup.wake
        self._busy_s = 0.0
        self._had_workers_at = time.monotonic()
        self._workers = [
            WorkerStatus(member, list(map(str, config.for_worker(index).output.forward)))
            for index, member in sorted(roster.latest.items())
        ]

    @property
    def description(self) -> str:
        hosts = dict.fromkeys(worker.member.host for worker in self._workers)
        return f"{len(self._workers)} worker(s): {self.status()['device']}, on {', '.join(hosts)}"

    @property
    def processing(self) -> ProcessingConfig:
        return self._tracker.accounts.config

    @property
    def stalled_s(self) -> float:
        """For how long no worker has been running.

        One worker that hangs is no stall, since it is restarted.
        """
        return time.monotonic() - self._had_workers_at

    @property
    def forward_queued_bytes(self) -> int:
        return sum(
            worker.heartbeat.forward_queued_bytes for worker in self._workers if not worker.member.is_gone
        )

    def start(self) -> None:
        self._roster.set_membership_listener(self)
        self._supervisor.watch(in_thread("coordinator", self._keep_flushing))
        for stream in self._tracker.accounts.streams:
            self._supervisor.watch(StreamReader(stream, self._wakeup.wake).serve())

    async def stop(self, timeout_s: float) -> None:
        roster, tracker = self._roster, self._tracker
        deadline = tracker.accounts.functions.give_up_at = time.monotonic() + timeout_s

        async def until(is_done: Callable[[], bool], patience_s: float) -> bool:
            return await wait_while_progressing(
                is_done, lambda: tracker.statistics.counters, deadline, patience_s
            )

        async def until_saved() -> bool:
            keeper = self._publisher.keeper
            return keeper is None or await wait_while_progressing(
                lambda: keeper.is_settled, lambda: keeper.jobs_done, deadline, DISK_GRACE_S
            )

        def is_input_reported() -> bool:
            # Do not wait for a worker that has fallen silent, or it would use up the time that the others
            # need to finish.
            return all(time.monotonic() - one.heard_at > _SILENT_S for one in tracker.statistics.undrained)

        roster.is_closed = True
        for member in roster.ready.values():
            member.send(protocol.Stop(timeout_s))
        await until(is_input_reported, 2 * LEDGER_GRACE_S)
        with self._working():
            tracker.close_all()
        await until_saved()
        await until(lambda: not roster.ready, ACCOUNTING_GRACE_S / 2)
        for member in list(roster.ready.values()):
            logger.error("%s did not stop in time", member)
            self.lose(member)
        with self._working():
            tracker.close_all()
        if not await until(lambda: tracker.statistics.is_settled, ACCOUNTING_GRACE_S / 2):
            self._supervisor.fail(
                UserError("the summaries were not merged in time, so the last ledgers are missing")
            )
        elif not await until_saved():
            self._supervisor.fail(UserError("the disk has stalled, so the last files are left incomplete"))

    def status(self) -> dict[str, Any]:
        streams = {one.name: one.status() for one in self._tracker.accounts.streams}
        return cluster_status(self._workers, self._tracker.statistics) | {"streams": streams}

    def reading(self) -> Reading:
        status = self.status()
        counters = status["counters"]
        return Reading(
            at=time.monotonic(),
            processed=counters["processed"],
            dropped=counters["dropped"],
            bytes_received=counters["bytes_received"],
            batches=counters["batches"],
            latency_s=self._tracker.statistics.latency_s,
            busy_s={"coordinator": self._busy_s} | status["busy_s"],
            ring_share=status["ring"]["slots_in_use"] / status["ring"]["slots"],
            push_share=self._publisher.push_fullness,
            workers=[worker.load for worker in self._workers],
        )

    def read_settings(self, config: Config) -> ProcessingConfig:
        return PackedConfig(config, self.processing)

    async def adopt(self, processing: ProcessingConfig) -> None:
        """Switch all workers to new settings, at the same point in the ledgers.

        If one refuses, none switches.
        """
        assert isinstance(processing, PackedConfig)
        async with self._roster.changing:
            await self._prepare_workers(processing, is_reload=True)
            self._roster.processing = processing
            with self._working():
                self._tracker.accounts.reconfigure(processing)

    async def get_ready_for(self, processing: ProcessingConfig) -> None:
        assert isinstance(processing, PackedConfig)
        async with self._roster.changing:
            if processing is not self.processing:
                await self._prepare_workers(processing, is_reload=False)
            self._roster.prepared[processing.serial] = processing
            await self.on_accounts(lambda accounts: accounts.hold(processing))

    async def discard_settings(self, processing: ProcessingConfig) -> None:
        async with self._roster.changing:
            del self._roster.prepared[processing.serial]
            await self.on_accounts(lambda accounts: accounts.release(processing))

    async def on_accounts(self, work: Callable[[Accounts], T]) -> T:
        with self._working():
            return work(self._tracker.accounts)

    async def hold_frame(self, worker: int, request: Hold) -> HeldFrame | None:
        held: HeldFrame | None = await self._workers[worker].member.ask(request)
        return held

    async def bin_frame(self, worker: int, token: str, window: Window) -> Binned | None:
        binned: Binned | None = await self._workers[worker].member.ask(protocol.Bin(token, window))
        return binned

    def admit(self, member: Member) -> None:
        if (worker := self._workers[member.index]).member is not member:
            worker.replace_member(member)
            logger.info("%s has joined again, on %s", member, member.host)
        with self._working():
            self._tracker.admit(member, len(worker.heartbeat.status["connections"]))
        member.send(protocol.Go())

    def on_messages(self, member: Member, messages: Sequence[Any]) -> None:
        with self._working():
            for message in messages:
                self._tracker.handle(member, message)

    def lose(self, member: Member) -> None:
        with self._working():
            count = self._tracker.lose(member)
        if count or not self._roster.is_closed:
            logger.error("%s, on %s, has gone; frames that it held: %d", member, member.host, count)

    async def _prepare_workers(self, processing: PackedConfig, *, is_reload: bool) -> None:
        if not (members := list(self._roster.ready.values())):
            raise UserError("no worker is running that could try it out")
        asked = [member.ask(protocol.Prepare(processing.bundle, is_reload)) for member in members]
        for refusal in filter(None, await asyncio.gather(*asked, return_exceptions=True)):
            for member in members:
                member.send(protocol.Discard(processing.serial))
            raise refusal

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Hold the lock around a change to the tracker, then flush the tracker and count the time as busy."""
        with self._lock:
            began, was_holding = time.monotonic(), self._tracker.is_holding_back
            yield
            self._tracker.flush()
            self._busy_s += time.monotonic() - began
            if self._tracker.is_holding_back and not was_holding:
                self._wakeup.wake()

    def _keep_flushing(self) -> None:
        """Flush the tracker regularly, for changes that no worker reports, such as a reader catching up."""
        while True:
            self._wakeup.wait(_HOLDING_WAIT_S if self._tracker.is_holding_back else _IDLE_WAIT_S)
            with self._working():
                if self._roster.ready:
                    self._had_workers_at = time.monotonic()
