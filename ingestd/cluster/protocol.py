"""What a worker and its coordinator say to each other. Both run one version, so this is no stored format."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.cluster.bundle import Bundle
from ingestd.errors import UserError
from ingestd.formats.events import BadFrame, End, Kind, SeriesKey, Start
from ingestd.live.load import Load
from ingestd.pipeline.outcomes import Origin, Processed, Summarised

HEARTBEAT_S = 0.25


# From a worker.


class Hello(NamedTuple):
    worker: int
    host: str
    pid: int


class Heartbeat(NamedTuple):
    status: dict[str, Any]
    load: Load
    forward_queued_bytes: int


class Log(NamedTuple):
    level: int
    text: str


class Answer(NamedTuple):
    number: int
    value: Any
    error: UserError | None


class Table(NamedTuple):
    """The headers of frames that wait in the ring under a ticket."""

    ticket: int
    kind: Kind
    rows: NDArray[np.void]


class Report(NamedTuple):
    elapsed_s: float
    """Since the last report, without the time for which the input was held back."""
    connections: list[tuple[int, int]]
    """The `peers` and `connects` of each."""
    events: list[tuple[int, Start | Table | BadFrame | End]]
    """With the number of the connection that each came on."""


class Batch(NamedTuple):
    series_uid: str
    generation: int
    batch: Processed


class Dropped(NamedTuple):
    series_uid: str
    channel: str
    frames: NDArray[np.int64]


class Share(NamedTuple):
    series_uid: str
    generation: int
    summary: Summarised


class Done(NamedTuple):
    """Nothing more will come for this series."""

    series_uid: str


class Retired(NamedTuple):
    """Nothing more will come of the recipes before this one."""

    generation: int


class Drained(NamedTuple):
    """The input has ended, and all of it is reported."""


# To a worker's engine, in order.


class Open(NamedTuple):
    series_uid: str
    key: SeriesKey
    start: Start | None


class Grant(NamedTuple):
    """These frames of a ticket are in a series' ledger, and are to be processed."""

    series_uid: str
    ticket: int
    rows: NDArray[np.void]


class Release(NamedTuple):
    """No more of the ticket's frames will be granted."""

    ticket: int


class Close(NamedTuple):
    series_uid: str
    reason: str


class Switch(NamedTuple):
    """Use this prepared recipe from now on."""

    generation: int


class Hold(NamedTuple):
    """As `Publisher.is_full` and `is_overfull`."""

    is_full: bool
    is_overfull: bool


class Dismiss(NamedTuple):
    """No more series will open."""


Order = Open | Grant | Release | Close | Switch | Hold | Dismiss


# To a worker's event loop.


class Assemble(NamedTuple):
    bundle: Bundle


class Prepare(NamedTuple):
    bundle: Bundle


class Recall(NamedTuple):
    origin: Origin
    position: int


class Ask(NamedTuple):
    number: int
    request: Assemble | Prepare | Recall


class Discard(NamedTuple):
    """A recipe was refused."""

    generation: int


class Go(NamedTuple):
    """Begin to read the input."""


class WantPreviews(NamedTuple):
    wanted: int


class Stop(NamedTuple):
    timeout_s: float
