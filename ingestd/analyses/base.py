"""The interface that every analysis implements, whether it is built in or a plug-in.

An `Analysis` holds settings and files. For each channel, shape and pixel type it prepares a `Plan`,
which launches kernels on batches and names what comes back. A plan may open a `Summary` for a series.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ingestd.config.fields import AnalysisSettings
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.calibration.geometry import Geometry
    from ingestd.device.feed import Batch, Feed

SettingsT = TypeVar("SettingsT", bound=AnalysisSettings)


@dataclass(frozen=True)
class Output:
    """A device buffer that kernels fill with one row a frame, and that is downloaded after each batch."""

    dtype: DTypeLike
    shape: tuple[int, ...] = ()
    unit: str | None = None

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * int(np.prod(self.shape))


class Summary(ABC):
    """What an analysis gathers over one channel of one series. Frames come in any order."""

    def enqueue(self, batch: Batch) -> None:  # noqa: B027
        """Launch kernels that add a batch to the summary.

        They must skip frames that fail `frame_is_sound`.
        """

    def add(self, frames: NDArray[np.int64], arrays: list[Array]) -> None:  # noqa: B027
        """Add a batch's result to the summary, on the host. `frames` has the frame number of each row."""

    @abstractmethod
    def finish(self) -> list[Array]:
        """Return the arrays to publish. Runs on a worker thread after the last batch, and may block."""

    def _snapshot(self) -> tuple[list[Array], int] | None:
        """What `finish` would return now and how many frames that covers, or None if it cannot tell.

        It runs on the same worker thread as `finish`, while batches go on, and may block.
        """
        return None

    @property
    def _warnings(self) -> list[str]:
        """Sentences for the series' `warnings`. They are read after `finish`."""
        return []


@dataclass
class Plan(ABC):
    """An analysis made ready for one `Feed`. Without outputs it publishes no `result`."""

    outputs: dict[str, Output] = field(default_factory=dict)
    header: dict[str, Any] = field(default_factory=dict)
    """Further keys for the headers of its results and summaries."""
    max_frames: int | None = None
    """The most frames in a batch. Set it if the plan's scratch buffers cannot hold `feed.max_frames`."""

    selects: ClassVar[bool] = False

    @property
    def _warnings(self) -> list[str]:
        """Sentences for the `warnings` of each series that it gives results for."""
        return []

    def select(self, frames: NDArray[np.int64]) -> NDArray[np.intp]:
        """Choose the frames of a batch that get an output row, as ascending positions in `frames`.

        It is called only if `selects` is set. `enqueue` then finds the positions, as uint32, in
        `outputs["selection"]`, and their count in `batch.rows`.
        """
        raise NotImplementedError

    @abstractmethod
    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        """Launch the kernels. Must neither wait, allocate on the device nor compile."""

    def arrays(self, rows: Mapping[str, NDArray[Any]]) -> list[Array]:
        """Turn the downloaded rows of the frames that decoded into the arrays to publish.

        The arrays in `rows` are not reused, so they may be kept or returned without a copy.
        """
        return [Array(name, rows[name], unit=output.unit) for name, output in self.outputs.items()]

    def begin_series(self) -> Summary | None:
        """Make a summary for one channel of a series, or None. Runs on a worker thread, and may allocate."""
        return None

    @property
    def summarises(self) -> bool:
        """Whether `begin_series` may return a summary."""
        return type(self).begin_series is not Plan.begin_series


class Analysis(ABC, Generic[SettingsT]):
    """One entry of `analyses`. The constructor reads files, and raises ConfigError for what is wrong."""

    Settings: ClassVar[type[AnalysisSettings]] = AnalysisSettings

    def __init__(self, settings: SettingsT) -> None:
        self.settings = settings

    def frame_shape(self, channel: str) -> tuple[int, int] | None:
        """The frame shape that the analysis's files imply, if any.

        It allows preparing before the first frame.
        """
        return None

    def merge(self, first: list[Array], second: list[Array], frames: tuple[int, int]) -> list[Array] | None:
        """Merge the summaries of two workers of a cluster. `frames` says how many frames each one covers.

        It may modify the arrays that it is given, and cannot use a device. If it returns None, the summaries
        are published separately.
        """
        return None

    def _referenced_files(self) -> list[Path]:
        """Files that the analysis reads but its settings do not name, such as a .poni file's spline."""
        return []

    def _from_stream(self) -> Collection[str]:
        """The dimensions in a start message that its plans depend on."""
        return ()

    def _geometry(self, channel: str) -> Geometry | None:
        """The .poni file that it uses for a channel, which each series is compared with."""
        return None

    @abstractmethod
    def prepare(self, feed: Feed) -> Plan:
        """Compile kernels and allocate buffers for `feed`. Runs on a worker thread.

        If it raises UserError, the series' frames are dropped.
        """
