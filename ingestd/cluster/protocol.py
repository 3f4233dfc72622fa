"""The messages between a worker and its coordinator.

Both run the same version, so these may change freely.
"""

from typing import Any, NamedTuple

from ingestd.cluster.bundle import Bundle
from ingestd.errors import UserError
from ingestd.live.load import Load
from ingestd.pipeline.accounts import Command
from ingestd.pipeline.previews import Hold, Window

HEARTBEAT_S = 0.25


# From a worker, which also sends its `InputReport`s and the outcomes of its Processor and writer as they are.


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
    """The worker's input has ended, and it has reported all its events."""


# To a worker's engine.


class Orders(NamedTuple):
    commands: list[Command]
    placed: dict[int, int]
    """For each of its connections, how many of the reported events have left the tracker's queue."""
    is_full: bool = False
    """The worker must start no batch for now."""
    is_dismissed: bool = False
    """The tracker has taken all this worker's events and will open no more series, so the worker may stop."""
    is_disk_behind: bool = False


# To a worker's event loop.


class Assemble(NamedTuple):
    """Set up the ring, the device and the engine with these first settings. The answer is a Heartbeat."""

    bundle: Bundle


class Prepare(NamedTuple):
    """Compile and allocate for new settings, without switching to them yet."""

    bundle: Bundle
    is_reload: bool = True
    """Otherwise they are for a prepared series, and need not fit those that are open."""


class Bin(NamedTuple):
    """Fetch a part of a frame that the worker holds for the dashboard."""

    token: str
    window: Window


Request = Assemble | Prepare | Hold | Bin


class Ask(NamedTuple):
    """A request, to which the worker replies with an Answer of the same number."""

    number: int
    request: Request


class Discard(NamedTuple):
    """Drop the settings prepared under `serial`, because a worker has refused them."""

    serial: int


class Go(NamedTuple):
    """Begin to read the input."""


class Stop(NamedTuple):
    timeout_s: float
