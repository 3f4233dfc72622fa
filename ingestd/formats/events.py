"""What the parsers return: series events, and tables of frames."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.assembly import Assembly
from ingestd.calibration.placing import PortHeader
from ingestd.receive.table import Headers

MAX_FRAME_BYTES = 512 << 20
MAX_AXES = 8
MAX_CHANNELS = 256
MAX_NAME_LENGTH = 256
MAX_FRAME_NUMBER = 2**63 - 1
DEFAULT_CHANNEL = "0"
UNNUMBERED = -1


class FormatError(Exception):
    """A message, or a frame in it, cannot be understood. The text names the cause."""


class Codec(enum.StrEnum):
    RAW = "raw"
    BSLZ4 = "bslz4"
    BSZSTD = "bszstd"
    BITSHUFFLE = "bitshuffle without compression"
    LZ4_BLOCKS = "HDF5-framed lz4"
    LZ4_WHOLE = "whole-frame lz4"
    NIBBLES = "4-bit pixels"
    TWELVE_BITS = "12-bit pixels"


PACKED_BITS = {Codec.NIBBLES: 4, Codec.TWELVE_BITS: 12}
"""The size of a pixel in the codecs that only pack it into less than its type's."""


class Layout(NamedTuple):
    """How a payload becomes a frame."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    """Little-endian, whatever the payload's order."""
    codec: Codec
    element_bytes: int
    """The size of the elements that were bit-shuffled. A sender may choose another size than the pixel's."""
    big_endian: bool = False
    column_major: bool = False
    block_bytes: int = 0
    """Set once the chunk's own header has been read."""
    header_bytes: int = 0
    """The size of that header. A table's offsets and sizes include it."""
    header_has_sizes: bool = False
    """Some senders leave the header out, or leave its two sizes at zero. HDF5's filters need both."""
    assembly: Assembly | None = None
    """Set where a frame is still to be put together from a payload for each port. See `assembled_table`."""

    @property
    def frame_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize


def make_layout(
    shape: object, dtype: np.dtype[Any], codec: Codec, element_bytes: int = 0, *, column_major: bool = False
) -> Layout:
    """Build a Layout from a header's values. Raises FormatError if they are invalid or unsupported.

    `shape` has the slowest axis first. Axes of length 1 are dropped until two axes are left.
    """
    if not isinstance(shape, list | tuple) or not shape or any(type(n) is not int or n < 1 for n in shape):
        raise FormatError(f"the shape {shape!r:.80} is not a list of positive whole numbers")
    axes = [1, *shape]
    while 2 < len(axes) <= MAX_AXES + 1 and 1 in axes:
        axes.remove(1)
    if len(axes) > 2:
        raise FormatError(f"the shape {shape!r:.80} has more than two dimensions")
    if not ((dtype.kind in "ui" and dtype.itemsize <= 4) or (dtype.kind == "f" and dtype.itemsize == 4)):
        raise FormatError(
            f"{dtype.name} pixels are not supported; integers of 8, 16 or 32 bits and float32 are"
        )
    if axes[0] * axes[1] * dtype.itemsize > MAX_FRAME_BYTES:
        raise FormatError(f"a {dtype.name} frame of shape {axes!r:.80} is over the limit of 512 MiB")
    if isinstance(element_bytes, bool) or not 0 <= element_bytes <= 64:
        raise FormatError(f"{element_bytes} bytes is no element size")
    big_endian = dtype.byteorder == ">"
    return Layout(
        (axes[0], axes[1]), _little(dtype), codec, element_bytes or dtype.itemsize, big_endian, column_major
    )


@functools.cache
def _little(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(dtype.name)


_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8")
    for name in (np.dtype(code).name, code, *(order + code for order in "<>=|"))
}


def dtype_named(name: object) -> np.dtype[Any]:
    if not isinstance(name, str) or name.lower() not in _DTYPES:
        raise FormatError(f"the pixel type {name!r:.40} is unknown")
    return _DTYPES[name.lower()]


def announced_layout(rows: object, columns: object, type_name: object) -> Layout | None:
    """The layout that a start message announces, or None if its values are invalid."""
    try:
        return make_layout([rows, columns], dtype_named(type_name), Codec.RAW)
    except FormatError:
        return None


def whole_number(value: object) -> int | None:
    """`value` as a count or frame number, or None if it is no such thing."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value <= MAX_FRAME_NUMBER else None


class Family(NamedTuple):
    """A wire format's traits: which series messages it has, and whether it marks invalid pixels."""

    name: str
    has_start: bool = True
    has_end: bool = True
    ends_each_connection: bool = False
    flags_invalid_pixels: bool = True
    counts_from_zero: bool = False
    """Though it announces no length, every series is known to begin with frame 0."""
    names_series_in_start_only: bool = False

    @property
    def follows_dectris(self) -> bool:
        """Whether pixel flags, and the names and units in its metadata, are those of DECTRIS."""
        return self.flags_invalid_pixels and self.name != "sls"


class SeriesKey(NamedTuple):
    family: Family
    number: int | None
    unique_id: str | None = None


class Mask(NamedTuple):
    """A stream's own mask, one bit a pixel, set where the pixel is bad."""

    shape: tuple[int, int]
    bits: bytes

    @classmethod
    def of(cls, values: NDArray[Any]) -> Mask:
        return cls((values.shape[0], values.shape[1]), np.packbits(values != 0).tobytes())

    def unpack(self) -> NDArray[np.uint8]:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.shape[0] * self.shape[1])


class SentTable(NamedTuple):
    """A mask or a flat field, as a start message had it."""

    layout: Layout
    payload: bytes


SentTables = dict[str, dict[str, SentTable]]
"""`pixel_mask` and `flatfield`, by channel."""


@dataclass(slots=True)
class Start:
    key: SeriesKey
    expected: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    channels: tuple[str, ...] = (DEFAULT_CHANNEL,)
    masks: dict[str, Mask] = field(default_factory=dict)
    mask_fault: str | None = None
    """Why a mask that was sent could not be read."""
    clock_known: bool | None = None
    """Whether the unit of the frames' timestamps is known. None if the start message does not say."""
    announced: Layout | None = None
    """The shape and type that frames are likely to have."""
    tables: SentTables = field(default_factory=dict, compare=False)
    """Only for `output.files`, and only until the series opens."""
    assembly: Assembly | None = None
    """How stored frames were assembled."""

    def mask_for(self, channel: str) -> Mask | None:
        if len(self.channels) == 1 and len(self.masks) == 1 and channel not in self.channels:
            # Some senders call their one channel by different names in `start` and in images.
            return next(iter(self.masks.values()))
        return self.masks.get(channel)


@dataclass(slots=True)
class End:
    key: SeriesKey
    inferred: bool = False
    """True if no end message came, and the end is inferred from the next series having begun."""
    least_frames: int = 0
    """How many frames the series was to have at least, in a format that does not announce the number."""


class Kind(NamedTuple):
    """What the frames of one table have in common."""

    key: SeriesKey
    channel: str
    layout: Layout
    clock_doubtful: bool = False
    """The timestamps may be in an unknown unit. They count only if the start message has `clock_known`."""
    joined: bytes | None = None
    """The joined copy of a payload that came in pieces. Offsets point into it, or with None into the slot."""
    damaged: bool = False
    """The sender has marked the frames as incomplete."""
    high_gain: bool | None = None
    """The mode of a JUNGFRAU, where the header gives it."""
    metadata: dict[str, Any] | None = None
    """That of the series, in a format that has it in each frame and not in a start message."""
    port: PortHeader | None = None
    counter_offset: int | None = None
    """An sls header's `frameNumber` less its `frameIndex`. The parts of one exposure agree on it."""


@functools.cache
def row_type(field_count: int) -> np.dtype[np.void]:
    return np.dtype(
        [("number", "i8"), ("time", "f8"), ("offset", "i8"), ("size", "i8"), ("fields", "f8", (field_count,))]
    )


def assembled_table(rows: NDArray[np.void], places: Any, assembly: Assembly) -> NDArray[np.void]:
    """`rows` with the column `places`, which says for each port where its payload is, and at what offset.

    A lacking payload is at -1. `offset` and `size` then only count the bytes that the frames take to upload.
    """
    table = np.empty(len(rows), [*rows.dtype.descr, ("places", "i8", (len(assembly.ports), 2))])
    for name in ("number", "time", "fields"):
        table[name] = rows[name]
    table["places"], table["size"] = places, assembly.wire_bytes
    table["offset"] = np.arange(len(rows)) * assembly.wire_bytes
    return table


_kind_values = operator.attrgetter(*Kind._fields)


class Frames:
    """Consecutive frames of one kind, as a table with the columns of `row_type`."""

    __slots__ = (*Kind._fields, "rows")

    def __init__(self, kind: Kind, rows: NDArray[np.void]) -> None:
        self.key, self.channel, self.layout, self.clock_doubtful, self.joined = kind[:5]
        self.damaged, self.high_gain, self.metadata, self.port, self.counter_offset = kind[5:]
        self.rows = rows

    @classmethod
    def of_columns(
        cls, kind: Kind, numbers: Any, times: Any, offsets: Any, sizes: Any, fields: Sequence[Any] = ()
    ) -> Frames:
        rows = np.empty(len(offsets), row_type(len(fields)))
        rows["number"], rows["time"], rows["offset"], rows["size"] = numbers, times, offsets, sizes
        for index, column in enumerate(fields):
            rows["fields"][:, index] = column
        return cls(kind, rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def kind(self) -> Kind:
        return Kind._make(_kind_values(self))

    @property
    def numbers(self) -> NDArray[np.int64]:
        return self.rows["number"]

    @property
    def offsets(self) -> NDArray[np.int64]:
        return self.rows["offset"]

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.rows["size"]

    @property
    def extent(self) -> int:
        """Bytes from the start of the first payload to the end of the last."""
        offsets: NDArray[np.int64] = self.rows["offset"]
        return offsets.item(-1) + self.sizes.item(-1) - offsets.item(0)

    def cut(self, start: int, stop: int | None = None) -> Frames:
        return Frames(self.kind, self.rows[start:stop])


@dataclass(slots=True)
class BadFrame:
    """A frame that arrived and cannot be decoded. `channel` is None where the message does not say."""

    key: SeriesKey
    channel: str | None
    number: int | None
    cause: str
    messages: tuple[list[bytes], ...] = field(default=(), compare=False)
    """Copies of what it came in, for `output.files`."""


@dataclass(slots=True)
class Unreadable:
    """A message that cannot be parsed far enough to tell which series it belongs to."""

    cause: str


Event = Start | End | Frames | BadFrame | Unreadable

Offsets = NDArray[np.int64]


class Messages(NamedTuple):
    """Messages to parse, as offsets into one buffer.

    Part `i` is `view[starts[i]:ends[i]]`. Message `m` has the parts from `bounds[m]` up to `bounds[m + 1]`.
    """

    view: memoryview
    starts: Offsets
    ends: Offsets
    bounds: Offsets
    headers: Headers | None = None
    """What the compiled core has read of them, if it has."""

    def parts_of(self, message: int) -> range:
        return range(self.bounds.item(message), self.bounds.item(message + 1))

    def place(self, part: int) -> tuple[int, int]:
        """A part's offset and size."""
        start = self.starts.item(part)
        return start, self.ends.item(part) - start

    def part(self, index: int) -> memoryview:
        return self.view[self.starts.item(index) : self.ends.item(index)]

    def regrouped(self, bounds: Iterable[int]) -> Messages:
        """Some of the same parts, as other messages."""
        return self._replace(bounds=np.fromiter(bounds, np.int64), headers=None)
