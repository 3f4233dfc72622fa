"""What goes into the tracker, and what comes out. All of it is plain data that can cross a network."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.formats.events import BadFrame, End, Frames, Start
from ingestd.series.series import SeriesInfo


class Table(NamedTuple):
    """The headers of frames. `token` tells the caller where their pixels are, and is never looked into."""

    token: Any
    frames: Frames


Event = Start | Table | BadFrame | End


class ConnectionState(NamedTuple):
    senders: int = 1
    """How many are connected or are waited for. It is 0 where a sender has left a bound socket."""
    connects: int = 1
    has_more: bool = False
    """Messages have arrived that the tracker has not been given yet."""
    has_ended: bool = False
    """No more messages will come."""
    port: str | None = None
    """The channel that its frames have in a format with a socket for each channel."""


class Opened(NamedTuple):
    """The tracker gives the series, and the accounts add the rest."""

    series: SeriesInfo
    config: int | None = None
    """The serial number of the settings that it was prepared with, if it has its own."""
    frames: str = "none"
    """Which of its frames are kept, as in `output.files.frames`."""


class Rejected(NamedTuple):
    """Messages of a series in which the parser has found corrupt frames."""

    series_uid: str
    messages: list[list[bytes]]


class Assigned(NamedTuple):
    """These rows of a table are in a series' ledger, and are to be processed."""

    series_uid: str
    token: Any
    channel: str
    rows: NDArray[np.void]


class Joined(NamedTuple):
    """Like `Assigned`, for frames with a payload from each port. Their `places` hold the tables' tokens."""

    series_uid: str
    frames: Frames


class Released(NamedTuple):
    """No more rows of this table will be assigned."""

    token: Any


class Closed(NamedTuple):
    """No more frames will be assigned to this series."""

    series_uid: str


Decision = Opened | Rejected | Assigned | Joined | Released | Closed
