"""What a `Processor` returns. All of it is plain data that can cross a network.

`config` is always the serial number of a `ProcessingConfig`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.corrections import Shape
from ingestd.formats.events import Frames
from ingestd.results.encoding import Array


class Origin(NamedTuple):
    """Where frames were on a device: in a batch of what size, from which position on, and in which worker."""

    batch_frames: int
    position: int = 0
    worker: int = 0


class Source(NamedTuple):
    """A kind of frame. Each kind in a series has summaries of its own."""

    channel: str
    shape: Shape
    dtype_name: str

    @classmethod
    def of(cls, frames: Frames) -> "Source":
        return cls(frames.channel, frames.layout.shape, frames.layout.dtype.str)


class Label(NamedTuple):
    """An analysis, as its messages name it."""

    name: str
    type_name: str
    header: dict[str, Any]


class Rows(NamedTuple):
    """One analysis's results for some frames."""

    label: Label
    columns: list[Array]
    """`frame`, `time` and the `frame_fields`. `Accounts` adds the fields of `input.streams`."""
    arrays: list[Array]


class Processed(NamedTuple):
    """One series' frames in a batch, with their results."""

    series_uid: str
    config: int
    origin: Origin
    source: Source
    unit: str
    frames: NDArray[np.int64]
    corrupt: dict[int, str]
    """Causes, by position in `frames`."""
    results: list[Rows]
    summarised_by: list[Label]
    """The analyses whose summaries the frames went into."""
    latency_s: float

    @property
    def sound_count(self) -> int:
        return len(self.frames) - len(self.corrupt)


class Dropped(NamedTuple):
    series_uid: str
    channel: str
    frames: NDArray[np.int64]


class AnalysisFailed(NamedTuple):
    """An analysis raised an exception. Only its own results and summary are affected."""

    series_uid: str
    name: str
    cause: str
    is_abandoned: bool = False
    """It did not raise, but the Processor was abandoned before its summary was made."""


class Warned(NamedTuple):
    """A sentence for a series' `warnings`."""

    series_uid: str
    text: str


class Summarised(NamedTuple):
    series_uid: str
    config: int
    """That of its last frames."""
    label: Label
    source: Source
    arrays: list[Array]
    frames: int
    partial: bool
    """Other frames of the channel are not in it."""
    lost_frames: int = 0
    """Frames that were processed, and whose share went with a worker of a cluster."""


class Snapshots(NamedTuple):
    """A series' running summaries as they stand."""

    series_uid: str
    summaries: list[Summarised]
    cpu_s: float = 0.0
    """What it cost to make them."""


class Retired(NamedTuple):
    """Nothing more will come for this series from the configurations before `config`."""

    series_uid: str
    config: int


class Finished(NamedTuple):
    """Nothing more will come for this series."""

    series_uid: str


Outcome = Processed | Dropped | AnalysisFailed | Warned | Summarised | Snapshots | Retired | Finished
