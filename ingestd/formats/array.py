"""A JSON header and a buffer: PSI's array-1.0, MAX IV's STINS, and pyzmq's idiom for NumPy arrays."""

import math
from typing import Any

from ingestd.formats.chunks import size_without_padding
from ingestd.formats.events import (
    DEFAULT_CHANNEL,
    BadFrame,
    Codec,
    End,
    Family,
    FormatError,
    Frame,
    Kind,
    Layout,
    Messages,
    Parsed,
    SeriesKey,
    Start,
    dtype_named,
    make_layout,
    whole_number,
)
from ingestd.formats.headers import FrameFields, json_object, plain

PLAIN = SeriesKey(Family("array", has_start=False, has_end=False, flags_invalid_pixels=False), None)
STINS = SeriesKey(Family("array", flags_invalid_pixels=False), None)

_CODECS = {
    "": Codec.RAW,
    "none": Codec.RAW,
    "raw": Codec.RAW,
    "bslz4": Codec.BSLZ4,
    "bitshuffle_lz4": Codec.BSLZ4,
    "bszstd": Codec.BSZSTD,
    "lz4": Codec.LZ4_WHOLE,
}


def recognises(header: dict[str, Any]) -> bool:
    return header.get("htype") in ("header", "image", "series_end") or "shape" in header


def read(
    messages: Messages, index: int, header: dict[str, Any], fields: FrameFields, events: list[Parsed]
) -> None:
    parts = messages.parts_of(index)[1:]
    htype = header.get("htype")
    if htype == "series_end":
        events.append(End(STINS))
        return
    if htype == "header":
        metadata = {**header, **((parts and json_object(messages.part(parts[0]))) or {})}
        events.append(Start(STINS, metadata=plain(metadata)))
        return

    key = STINS if htype == "image" else PLAIN
    number = whole_number(header.get("frame"))
    if number is None and header.get("frame") is not None:
        raise FormatError(f"the frame {header['frame']!r:.40} is no frame number")
    try:
        layout = _layout(header)
        filled = [part for part in parts if messages.place(part)[1]]
        if not filled:
            raise FormatError("the message has no pixels")
    except FormatError as error:
        events.append(BadFrame(key, DEFAULT_CHANNEL, number, str(error)))
        return
    (offset, size), joined = messages.place(filled[0]), None
    if len(filled) > 1 and layout.codec is Codec.RAW and size < layout.frame_bytes:
        joined = b"".join(map(messages.part, filled))
        offset, size = 0, len(joined)
    elif size == layout.frame_bytes and layout.codec in (Codec.BSLZ4, Codec.BSZSTD):
        # areaDetector's plugin pads a compressed frame to its uncompressed size.
        size = size_without_padding(messages.part(filled[0]), layout)
    kind = Kind(key, DEFAULT_CHANNEL, layout, joined=joined)
    events.append(Frame(kind, number, math.nan, offset, size, fields.read(header) if fields else ()))


def _layout(header: dict[str, Any]) -> Layout:
    dtype = dtype_named(header.get("dtype", header.get("type")))
    if str(header.get("endianness")).lower() in ("big", ">"):
        dtype = dtype.newbyteorder(">")
    encoding = str(header.get("compression") or header.get("encoding") or "").lower()
    if encoding not in _CODECS:
        raise FormatError(f"the encoding '{encoding:.40}' is not supported")
    shape = header.get("shape")
    # areaDetector's plugin before 1.4 put its htype in a list, and the fastest axis first.
    if isinstance(header.get("htype"), list) and isinstance(shape, list):
        shape = shape[::-1]
    return make_layout(shape, dtype, _CODECS[encoding], column_major=header.get("order") == "F")
