"""`Ingestd`, the ophyd-async device."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from bluesky.protocols import Reading
from numpy.typing import DTypeLike
from ophyd_async.core import (
    AsyncStatus,
    DetectorAcquireLogic,
    DetectorDataLogic,
    DetectorTriggerLogic,
    StandardDetector,
    StreamableDataProvider,
    TriggerInfo,
    soft_signal_rw,
)

from ingestd.bluesky.acquisition import SeriesAcquisition
from ingestd.bluesky.datasets import FRAMES, SeriesError, Wanted
from ingestd.bluesky.documents import Documents, Layouts, data_keys
from ingestd.config.files import flag_of
from ingestd.results.control import Control, PreparedSeries


class _Files(DetectorDataLogic):
    def __init__(
        self, acquisition: SeriesAcquisition, wanted: list[Wanted], layouts: Layouts, source: str
    ) -> None:
        self._acquisition = acquisition
        self._wanted = wanted
        self._layouts = layouts
        self._source = source

    async def prepare_unbounded(self, datakey_name: str) -> StreamableDataProvider:
        documents = Documents(data_keys(datakey_name, self._wanted), self._layouts, self._source)
        self._acquisition.documents = documents
        return documents


class Ingestd(StandardDetector):
    """A detector whose frames go to an ingestd with `control` and `output.files`.

    Each `trigger`, and each fly scan, is one series. Its documents come once its files are saved. If they
    could not point at one row for each frame, there are none, and the status fails with SeriesError.

    Parameters
    ----------
    control
        The daemon's `control` address, as HOST:PORT.
    trigger_logic, acquire_logic
        Those of the detector: they set its exposures, and arm it. Each arming must send one series.
    data
        What the events hold: `frames`, and results as ANALYSIS.ARRAY.
    channels
        Needed only where a series has several. Each then gets data keys of its own.
    layouts
        The shape and dtype of one frame's row, by entry of `data`. Only a fly scan needs them, and only if
        it is the device's first series or they have changed.
    save_timeout
        Seconds from the last frame to the saved files.

    Attributes
    ----------
    file_name, sample
        Signals for the `name` and `sample` of `Control.prepare`. Empty means as configured.
    metadata, scan, settings
        The other arguments of `Control.prepare`.
    layouts
        As given, and updated by each series.
    """

    def __init__(
        self,
        control: str,
        trigger_logic: DetectorTriggerLogic | None,
        acquire_logic: DetectorAcquireLogic,
        *,
        data: Sequence[str] = (FRAMES,),
        channels: Sequence[str] = (),
        layouts: Mapping[str, tuple[Sequence[int], DTypeLike]] | None = None,
        token: str | None = None,
        save_timeout: float = 60.0,
        name: str = "",
    ) -> None:
        if isinstance(data, str) or not data or not all(one == FRAMES or flag_of(one) for one in data):
            raise ValueError(f"`data` is a list such as ['frames', 'iq.intensity'], not {data!r}")
        if isinstance(channels, str):
            raise ValueError(f"`channels` is a list such as ['threshold_1'], not {channels!r}")
        self.file_name = soft_signal_rw(str)
        self.sample = soft_signal_rw(str)
        self.metadata: dict[str, Any] = {}
        self.scan: Sequence[int] | Mapping[str, Any] | None = None
        self.settings: dict[str, Any] = {}
        self._layouts: Layouts = dict(layouts or {})
        self._control = Control(control, token)
        self._acquisition = SeriesAcquisition(acquire_logic, self._prepare_series, save_timeout)
        own_channels: Sequence[str | None] = channels or [None]
        wanted = [Wanted(what, channel) for channel in own_channels for what in data]
        files = _Files(self._acquisition, wanted, self._layouts, f"ingestd://{control}")
        self.add_detector_logics(self._acquisition, files, *([trigger_logic] if trigger_logic else []))
        self.add_config_signals(self.file_name, self.sample)
        super().__init__(name=name)

    @property
    def layouts(self) -> Layouts:
        return self._layouts

    @AsyncStatus.wrap
    async def prepare(self, value: TriggerInfo) -> None:
        await self._acquisition.expect(value)
        await super().prepare(value)

    def trigger(self) -> Any:
        self._acquisition.is_step = True
        return super().trigger()

    async def read(self) -> dict[str, Reading[Any]]:
        documents = self._acquisition.documents
        if not (documents and documents.has_uncollected):
            # An event without its row would shift the rows of all later ones.
            raise SeriesError(f"{self.name} has no new series for this event; trigger it first")
        return await super().read()

    async def get_index(self) -> int:
        """How many events are in saved files. Frames that have only been received do not count."""
        documents = self._acquisition.documents
        return documents.events_saved if documents else 0

    async def _prepare_series(self) -> PreparedSeries:
        name, sample = await self.file_name.get_value(), await self.sample.get_value()
        return await asyncio.to_thread(
            self._control.prepare,
            name or None,
            sample or None,
            metadata=self.metadata,
            scan=self.scan,
            settings=self.settings,
        )
