"""What a daemon asks of whatever processes its frames, and the answer for a single device."""

import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ingestd.config.schema import Config
from ingestd.live.accounting import LocalAccounting
from ingestd.live.data_path import DataPath
from ingestd.live.load import Reading
from ingestd.live.stream_reader import StreamReader
from ingestd.output.publisher import Publisher
from ingestd.pipeline.accounts import Accounts
from ingestd.pipeline.previews import Binned, HeldFrame, Hold, Window
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.resources import Resources
from ingestd.util.supervisor import Supervisor

T = TypeVar("T")


class Backend(Protocol):
    @property
    def description(self) -> str:
        """The devices and hosts, for the log line that says that the daemon is ready."""

    @property
    def processing(self) -> ProcessingConfig:
        """The settings in force."""

    @property
    def stalled_s(self) -> float:
        """For how long it has made no progress, other than by being idle or held back."""

    @property
    def forward_queued_bytes(self) -> int: ...

    def start(self) -> None:
        """Begin to read the input. A failure goes to the supervisor."""

    async def stop(self, timeout_s: float) -> None:
        """Stop reading, finish what has come, and publish the ledgers."""

    def status(self) -> dict[str, Any]:
        """Its keys of the status document. `series` has `SeriesProgress` entries, still to be described."""

    def reading(self) -> Reading: ...

    def read_settings(self, config: Config) -> ProcessingConfig:
        """Read the files of a configuration that is to replace the one in force. Call it on a thread."""

    async def adopt(self, processing: ProcessingConfig) -> None:
        """Prepare for new settings, and then switch to them. If this raises, the old ones stay in force."""

    async def get_ready_for(self, processing: ProcessingConfig) -> None:
        """Compile and allocate for settings that series are going to be prepared with."""

    async def discard_settings(self, processing: ProcessingConfig) -> None:
        """Undo `get_ready_for`, once no series that has them is left."""

    async def on_accounts(self, work: Callable[[Accounts], T]) -> T:
        """Do something to the accounts, between two of their steps."""

    async def hold_frame(self, worker: int, request: Hold) -> HeldFrame | None:
        """Have a worker's device hold a frame for the dashboard, if it has such a frame."""

    async def bin_frame(self, worker: int, token: str, window: Window) -> Binned | None:
        """A part of that frame, if it is still held."""


class LocalBackend(DataPath):
    """The `Backend` of a daemon without a cluster: a data path that keeps its own ledgers."""

    def __init__(
        self, config: Config, resources: Resources, publisher: Publisher, supervisor: Supervisor
    ) -> None:
        accounting = LocalAccounting(config.input, resources.processor.config, publisher)
        super().__init__(config, resources, accounting, supervisor)
        self._accounts = accounting.accounts
        self._accounts.functions.wake = self.engine.wake
        self._keeper = publisher.keeper
        if self._keeper:
            self._keeper.wake = self.engine.wake

    @property
    def processing(self) -> ProcessingConfig:
        return self._accounts.config

    def start(self) -> None:
        super().start()
        for stream in self._accounts.streams:
            self._supervisor.watch(StreamReader(stream, self.engine.wake).serve())

    async def stop(self, timeout_s: float) -> None:
        self._accounts.functions.give_up_at = time.monotonic() + timeout_s
        await super().stop(timeout_s)

    def status(self) -> dict[str, Any]:
        return super().status() | {"streams": {one.name: one.status() for one in self._accounts.streams}}

    def read_settings(self, config: Config) -> ProcessingConfig:
        return ProcessingConfig(config, self.processing)

    async def adopt(self, processing: ProcessingConfig) -> None:
        await self.prepare(processing)
        await self.on_engine(lambda: self._accounts.reconfigure(processing))

    async def get_ready_for(self, processing: ProcessingConfig) -> None:
        if processing is not self.processing:
            await self.prepare(processing, fits_open_series=False)
        await self.on_accounts(lambda accounts: accounts.hold(processing))

    async def discard_settings(self, processing: ProcessingConfig) -> None:
        await self.on_accounts(lambda accounts: accounts.release(processing))

    async def on_accounts(self, work: Callable[[Accounts], T]) -> T:
        return await self.on_engine(lambda: work(self._accounts))

    def _disk_progress(self) -> object:
        return super()._disk_progress(), self._keeper and self._keeper.jobs_done
