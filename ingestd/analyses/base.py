"""The interface behind which every analysis stands, built-in or not.

An `Analysis` holds settings and files. For each channel, shape and pixel type it prepares a `Plan`,
which launches kernels on batches and names what comes back. A plan may open a `Summary` for a series.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ingestd.config.fields import AnalysisSettings
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    import pyopencl as cl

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
        """Gather on the device. Kernels must pass over frames for which `frame_is_sound` is false."""

    def add(self, frames: NDArray[np.int64], arrays: list[Array]) -> None:  # noqa: B027
        """Gather on the host, from the result of a batch."""

    @abstractmethod
    def finish(self) -> list[Array]:
        """The arrays to publish. Runs on a worker thread after the last batch, and may wait on the device."""


@dataclass
class Plan(ABC):
    """An analysis made ready for one `Feed`. Without outputs it publishes no `result`."""

    outputs: dict[str, Output] = field(default_factory=dict)
    header: dict[str, Any] = field(default_factory=dict)
    """Further keys for the headers of its results and summaries."""
    max_frames: int | None = None
    """Set this where scratch buffers cannot hold `feed.max_frames`."""

    selects: ClassVar[bool] = False

    def select(self, frames: NDArray[np.int64]) -> NDArray[np.intp]:
        """With `selects` set: the ascending positions in a batch of the frames that get a row.

        `enqueue` finds them, as uint32, in `outputs["selection"]`, and their number in `batch.rows`.
        """
        raise NotImplementedError

    @abstractmethod
    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        """Launch the kernels. Must neither wait, allocate on the device nor compile."""

    def arrays(self, rows: Mapping[str, NDArray[Any]]) -> list[Array]:
        """Name the result, given the downloaded rows of the sound frames. `rows` may be kept."""
        return [Array(name, rows[name], unit=output.unit) for name, output in self.outputs.items()]

    def begin_series(self) -> Summary | None:
        """Runs on a worker thread, and may allocate."""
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
        """The shape that its files imply, if any, so that it can be ready before the first frame."""
        return None

    def merge(self, first: list[Array], second: list[Array], frames: tuple[int, int]) -> list[Array] | None:
        """One summary from those of two workers of a cluster, which hold so many `frames` each.

        It may change their arrays, and has no device. With None, each is published by itself.
        """
        return None

    def _referenced_files(self) -> list[Path]:
        """Files that it reads and that its settings do not name, such as a .poni file's spline."""
        return []

    @abstractmethod
    def prepare(self, feed: Feed) -> Plan:
        """Compile and allocate. Runs on a worker thread. A UserError drops the series' frames."""
