"""What all sources of stored frames share: the interface, and the conversion to the device's pixel types."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.assembly import Assembly
from ingestd.config.corrections import Corrections
from ingestd.errors import UserError
from ingestd.formats.chunks import HEADER_BYTES, open_chunks
from ingestd.formats.events import BadFrame, Codec, FormatError, Frames, Layout, make_layout

# Plain pixels that follow compressed chunks in a buffer must be aligned for their type.
_ALIGNMENT = 16

_Numbers = TypeVar("_Numbers", int, NDArray[np.int64])


class UnreadableFrameError(UserError):
    """One frame cannot be read. The frames after it may still be."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(cause)
        self.number = number


class Payloads(NamedTuple):
    """Consecutive frames of one layout, and where they lie in a buffer.

    A compressed payload is a whole chunk with its header, as `formats.chunks.open_chunks` takes it.
    """

    layout: Layout
    numbers: NDArray[np.int64]
    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]


class FrameList(NamedTuple):
    length: int
    lost: NDArray[np.int64]
    is_whole: bool
    """It has every number from 0 on, unlike a list of hits."""


class FrameSource(ABC):
    """One series of frames, numbered from 0. Use it from one thread at a time, and close it.

    Attributes
    ----------
    name
        What to call it in a message.
    count, shape, dtype
        How many images, their (rows, columns), and their type as the device gets it.
    channels
        Their names, if the source has channels. Each frame then has an image for each, and `read` and
        `count` are about images: `place_of` gives an image's channel and frame.
    layout
        That of a frame as plain, little-endian pixels.
    mask, channel_masks
        The source's own mask, non-zero where a pixel is bad, or None. With channels, one for each.
    metadata
        Beam and detector, in the names and units of DECTRIS Stream V1, and `source_file`.
    has_detector_group
        Whether a NeXus or DECTRIS detector group describes the frames.
    warnings
        Sentences about the source that a scientist must know.
    mask_warnings, cutoff_warnings
        Those of them that are about its own mask, and about its saturation value.
    listed
        Where the source numbers its frames itself.
    """

    def __init__(self, name: str, count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if not count or 0 in shape:
            raise UserError(f"{name} holds no frames")
        try:
            self.layout = make_layout(shape, device_type(dtype), Codec.RAW)
        except FormatError as error:
            raise UserError(f"cannot use {name}: {error}") from None
        self.name = name
        self.count = count
        self.shape, self.dtype = self.layout.shape, self.layout.dtype
        self.mask: NDArray[Any] | None = None
        self.channels: tuple[str, ...] = ()
        self.channel_masks: dict[str, NDArray[Any] | None] = {}
        self._channel_stride = 1  # how many consecutive images are of one channel
        self.metadata: dict[str, Any] = {}
        self.assembly: Assembly | None = None
        """Where a detector's ports lie in the frames, if ingestd has assembled them."""
        self.has_detector_group = False
        self.warnings: list[str] = []
        self.mask_warnings: list[str] = []
        self.cutoff_warnings: list[str] = []
        self.listed: FrameList | None = None

    @property
    def frame_count(self) -> int:
        return self.count // (len(self.channels) or 1)

    def place_of(self, images: _Numbers) -> tuple[_Numbers, _Numbers]:
        """The index of each image's channel, and the number of its frame."""
        stride, channels = self._channel_stride, len(self.channels) or 1
        return images // stride % channels, images // (stride * channels) * stride + images % stride

    def image_of(self, channel_index: int, frame: int) -> int:
        """The reverse of `place_of`."""
        outer, inner = divmod(frame, self._channel_stride)
        return (outer * (len(self.channels) or 1) + channel_index) * self._channel_stride + inner

    def mask_of(self, channel_index: int) -> NDArray[Any] | None:
        return self.channel_masks[self.channels[channel_index]] if self.channels else self.mask

    def warnings_under(self, corrections: Corrections) -> list[str]:
        """`warnings`, without those about a mask or a saturation value that these settings do not use."""
        moot = [] if corrections.stream_mask else self.mask_warnings
        if corrections.invalid_values != "auto":
            moot = moot + self.cutoff_warnings
        return [warning for warning in self.warnings if warning not in moot]

    def select_channels(self, wanted: str | None) -> list[int]:
        """The indices of all the source's channels, or of the wanted one. A lone channel takes any name."""
        if wanted is None or len(self.channels) < 2:
            return list(range(len(self.channels) or 1))
        if wanted not in self.channels:
            raise UserError(f"{self.name} has no channel {wanted!r}: choose from {', '.join(self.channels)}")
        return [self.channels.index(wanted)]

    def read(
        self, buffer: memoryview | NDArray[np.uint8], first: int, stop: int | None = None
    ) -> list[Payloads]:
        """Fill `buffer` with the frames from `first` up to `stop`, as many as fit and at least one.

        The buffer must have room for `layout.frame_bytes`. Reading stops before a frame that cannot be
        read. If that frame is `first`, it raises `UnreadableFrameError`.
        """
        memory = np.frombuffer(buffer, np.uint8)
        stop = self.count if stop is None else min(stop, self.count)
        if not 0 <= first < stop:
            raise ValueError(f"{self.name} has no frames from {first} up to {stop}")
        if len(memory) < self.layout.frame_bytes:
            raise ValueError(
                f"a buffer of {len(memory)} bytes cannot hold a frame of {self.layout.frame_bytes}"
            )
        runs: list[Payloads] = []
        used = 0
        while first < stop and used < len(memory):
            try:
                layout, sizes = self._read_run(memory[used:], first, stop, must_fit=not runs)
            except UnreadableFrameError:
                if not runs:
                    raise
                break
            if not len(sizes):
                break
            ends = used + sizes.cumsum()
            runs.append(Payloads(layout, np.arange(first, first + len(sizes)), ends - sizes, sizes))
            first, used = first + len(sizes), -(-int(ends[-1]) // _ALIGNMENT) * _ALIGNMENT
        return runs

    def open_payloads(self, frames: Frames, buffer: memoryview) -> list[Frames | BadFrame]:
        """Check the sizes and headers of payloads that `read` gave, as is done for those of a stream."""
        heads = {bytes(buffer[offset : offset + HEADER_BYTES]) for offset in frames.offsets.tolist()}
        return open_chunks(frames, buffer, len(heads) == 1)

    def close(self) -> None:  # noqa: B027
        """Let go of files and threads."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read_run(
        self, memory: NDArray[np.uint8], first: int, stop: int, *, must_fit: bool
    ) -> tuple[Layout, NDArray[np.int64]]:
        """Put payloads of one layout side by side into `memory`, and give their sizes.

        With `must_fit`, `memory` is the whole buffer, so at least one frame has to be read.
        """
        frame_bytes = self.layout.frame_bytes
        count = min(stop - first, len(memory) // frame_bytes)
        if count:
            out = memory[: count * frame_bytes].view(self.dtype).reshape(count, *self.shape)
            count = self._read_pixels(out, first)
        return self.layout, np.full(count, frame_bytes, np.int64)

    def _read_pixels(self, out: NDArray[Any], first: int) -> int:
        """Fill `out` with the frames from `first` on. Gives how many were read, which may be fewer."""
        try:
            convert_into(out, self._pixels(first, first + len(out)))
        except ValueError:
            # Go frame by frame, to find the one that is at fault and keep those before it.
            return self._read_singly(out, first)
        return len(out)

    def _read_singly(self, out: NDArray[Any], first: int) -> int:
        for done, number in enumerate(range(first, first + len(out))):
            try:
                convert_into(out[done : done + 1], self._pixels(number, number + 1))
            except ValueError as error:
                if done:
                    return done
                raise self._unreadable(number, error) from None
        return len(out)

    def _unreadable(self, image: int, cause: Exception) -> UnreadableFrameError:
        return UnreadableFrameError(image, f"frame {self.place_of(image)[1]} of {self.name}: {cause}")

    @abstractmethod
    def _pixels(self, first: int, stop: int) -> NDArray[Any]:
        """Give frames in the type that they are stored in, or raise a ValueError that names the cause."""


def device_type(stored: np.dtype[Any]) -> np.dtype[Any]:
    """The type that pixels are converted to. Any but real numbers stay, for `make_layout` to refuse."""
    if stored.kind == "b":
        return np.dtype("u1")
    if stored.kind == "f":
        return np.dtype("<f4")
    return np.dtype(f"<{stored.kind}{min(stored.itemsize, 4)}") if stored.kind in "iu" else stored


def convert_into(out: NDArray[Any], values: NDArray[Any]) -> None:
    """Copy pixels, or raise a ValueError if one is beyond the range of `out`'s type."""
    if out.dtype.kind in "iu" and not np.can_cast(values.dtype, out.dtype):
        limits = np.iinfo(out.dtype)
        for extreme in (int(values.min()), int(values.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"the value {extreme} does not fit {out.dtype.name}; convert to float32 first"
                )
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            np.copyto(out, values, casting="unsafe")
    except FloatingPointError:
        raise ValueError("a value is too large for float32; scale the frames first") from None
