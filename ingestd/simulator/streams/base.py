"""What the wire formats share."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.simulator.geometry import Shape

PIXEL_TYPES = ("uint8", "uint16", "uint32", "int8", "int16", "int32", "float32")
HEADER_DETAILS = ("none", "basic", "all")

Message = list[bytes]


@dataclass(frozen=True)
class EncodedFrames:
    """Frames as they go on the wire. `encoding` is one of `compress.ENCODINGS`."""

    shape: Shape
    dtype: np.dtype[Any]
    encoding: str
    payloads: Sequence[bytes]
    by_channel: Sequence[Sequence[bytes]] = ()
    """Each channel's own payloads. Without them, all channels show `payloads`."""


@dataclass
class Stream(ABC):
    """One series of one detector, as ZeroMQ messages.

    Frame n of channel k shows `frames.payloads[(n + k) % len(frames.payloads)]`, and its exposure starts
    at `n * frame_time` seconds. Without a `frame_time`, no times are sent.

    Attributes
    ----------
    count
        How many frames the start message announces and `messages` gives.
    header_detail
        `all` puts `mask` (non-zero is bad), a flat field and a count-rate table in a DECTRIS start
        message. Left out, it is `all` with a mask and `basic` without. `mask` may be a map by channel.
    channels
        How many thresholds (or their names) or slsReceiver ports there are.
    experiment
        All that is known of frames that are not simulated, in Stream V1's names and units. With it, no
        message says anything else about the detector, and there is no flat field or count-rate table.
    metadata
        Added to, or put in place of, the start message's fields.
    start_appendix, appendix
        The user's data in the start message and in each image: `user_data` in Stream V2, more header keys
        in `array`, `addJsonHeader` in `sls`. `appendix` may be a function of the frame number.
    small_angle
        Which `Geometry` a simulated detector announces.
    """

    name: ClassVar[str]
    #: The encodings that a user may ask for, the default first, and the framing that each has here.
    encodings: ClassVar[Mapping[str, str]]
    has_channels: ClassVar[bool] = False
    describes_detector: ClassVar[bool] = False  # whether it can carry `mask` and `experiment`
    pixel_types: ClassVar[Sequence[str]] = PIXEL_TYPES

    frames: EncodedFrames
    count: int
    series: int = 1
    frame_time: float | None = 0.001
    header_detail: str | None = None
    mask: NDArray[Any] | Mapping[str, NDArray[Any]] | None = None
    channels: int | Sequence[str] = 1
    experiment: Mapping[str, Any] | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    start_appendix: Any = None
    appendix: Any = None
    small_angle: bool = False

    def __post_init__(self) -> None:
        if self.frames.dtype.name not in self.pixel_types:
            choices = ", ".join(self.pixel_types)
            raise UserError(f"{self.name} cannot carry {self.frames.dtype.name} pixels, only {choices}")
        if self.channel_count != 1 and not self.has_channels:
            raise UserError(f"{self.name} has one channel: use dectris-v2 or sls for several")
        if self.header_detail is None:
            self.header_detail = "basic" if self.mask is None else "all"
        if self.header_detail not in HEADER_DETAILS:
            raise UserError(
                f"unknown header detail {self.header_detail!r}: choose from {', '.join(HEADER_DETAILS)}"
            )

    def start(self) -> Message | None:
        return None

    @abstractmethod
    def image(self, frame_number: int) -> Message: ...

    def end(self) -> Message | None:
        return None

    def messages(self) -> Iterator[Message]:
        """The whole series."""
        if start := self.start():
            yield start
        yield from map(self.image, range(self.count))
        if end := self.end():
            yield end

    def next_series(self) -> Self:
        """The series after this one, with the same frames."""
        return dataclasses.replace(self, series=self.series + 1)

    def ports(self) -> list[Self]:
        """A stream for each socket that the detector sends on."""
        return [self]

    @property
    def channel_count(self) -> int:
        return self.channels if isinstance(self.channels, int) else len(self.channels)

    @property
    def is_simulated(self) -> bool:
        return self.experiment is None

    @property
    def count_time(self) -> float | None:
        if self.experiment is not None:
            return self.experiment.get("count_time")
        return self.frame_time and 0.99 * self.frame_time

    def mask_of(self, channel: str | None = None) -> NDArray[np.uint32] | None:
        """A channel's mask as DECTRIS sends it. A simulated detector always has one."""
        mask = self.mask
        if isinstance(mask, Mapping):
            mask = next(iter(mask.values()), None) if channel is None else mask.get(channel)
        if mask is None:
            return np.zeros(self.frames.shape, "<u4") if self.is_simulated else None
        return mask.astype("<u4")

    @property
    def _is_big_endian(self) -> bool:
        return self.frames.dtype.str[0] == ">"

    def _payload(self, frame_number: int, channel: int = 0) -> bytes:
        if self.frames.by_channel:
            return self.frames.by_channel[channel][frame_number]
        payloads = self.frames.payloads
        return payloads[(frame_number + channel) % len(payloads)]

    def _appendix(self, frame_number: int) -> Any:
        return self.appendix(frame_number) if callable(self.appendix) else self.appendix


def compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), sort_keys=True).encode()
