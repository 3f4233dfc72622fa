"""Frames as the messages of each wire format."""

from typing import Any

from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.simulator.compress import compress
from ingestd.simulator.streams.array import ArrayStream
from ingestd.simulator.streams.base import EncodedFrames, Message, Stream
from ingestd.simulator.streams.dectris_v1 import DectrisV1Stream
from ingestd.simulator.streams.dectris_v2 import DectrisV2Stream
from ingestd.simulator.streams.sls import SlsStream

__all__ = ["FORMATS", "EncodedFrames", "Message", "Stream", "find_format", "make_stream"]

FORMATS: dict[str, type[Stream]] = {
    stream.name: stream for stream in (DectrisV1Stream, DectrisV2Stream, ArrayStream, SlsStream)
}


def find_format(name: str) -> type[Stream]:
    if name not in FORMATS:
        raise UserError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]


def make_stream(
    format: str,
    frames: NDArray[Any],
    encoding: str | None = None,
    *,
    count: int | None = None,
    block_bytes: int = 8192,
    **options: Any,
) -> Stream:
    """Compress `frames` (count, rows, columns) once, and give a series that cycles through them.

    The pixel type and byte order are those of `frames`. `encoding` is `bslz4`, `bszstd`, `lz4` (framed as
    the format frames it) or `none`; left out, it is the format's usual one. `count` defaults to the number
    of frames. `options` are the attributes of `Stream`, with `dialect` for `array` and `port` for `sls`.
    """
    stream_type = find_format(format)
    framing = stream_type.encodings.get(encoding or next(iter(stream_type.encodings)))
    if framing is None:
        raise UserError(f"{format} cannot carry {encoding}: choose from {', '.join(stream_type.encodings)}")
    _, rows, columns = frames.shape
    payloads = [compress(frame, framing, block_bytes) for frame in frames]
    encoded = EncodedFrames((rows, columns), frames.dtype, framing, payloads)
    return stream_type(encoded, len(frames) if count is None else count, **options)
