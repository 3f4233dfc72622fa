"""What a worker and its coordinator say to each other. Both run one version, so this is no stored format."""

from typing import Any, NamedTuple

from ingestd.cluster.bundle import Bundle
from ingestd.errors import UserError
from ingestd.live.load import Load
from ingestd.pipeline.accounts import Command
from ingestd.pipeline.outcomes import Origin

HEARTBEAT_S = 0.25


# From a worker, which also sends its `InputReport`s and its Processor's outcomes as they are.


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


class Drained(NamedTuple):
    """The input has ended, and all of it is reported."""


# To a worker's engine.


class Orders(NamedTuple):
    commands: list[Command]
    placed: dict[int, int]
    """For each of its connections, how many of the reported events have left the tracker's queue."""
    is_full: bool = False
    """No batch may start."""
    is_dismissed: bool = False
    """All its input is placed, and no more series will open."""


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
    """Prepared settings were refused."""

    serial: int


class Go(NamedTuple):
    """Begin to read the input."""


class WantPreviews(NamedTuple):
    wanted: int


class Stop(NamedTuple):
    timeout_s: float
