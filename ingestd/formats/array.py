"""A JSON header and a buffer: PSI's array-1.0, MAX IV's STINS, and pyzmq's idiom for NumPy arrays."""

from typing import Any

import numpy as np

from ingestd.formats.chunks import size_without_padding
from ingestd.formats.events import (
    DEFAULT_CHANNEL,
    BadFrame,
    Codec,
    End,
    Event,
    Family,
    FormatError,
    Frames,
    Kind,
    Layout,
    Messages,
    SeriesKey,
    Start,
    dtype_named,
    make_layout,
)
from ingestd.formats.headers import json_object, plain, read_json
from ingestd.formats.runs import Run, cached_by_outline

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


def read_series_message(
    messages: Messages, parts: range, header: dict[str, Any], events: list[Event]
) -> None:
    if header["htype"] == "series_end":
        events.append(End(STINS))
    else:
        metadata = {**header, **((len(parts) > 1 and json_object(messages.part(parts[1]))) or {})}
        events.append(Start(STINS, metadata=plain(metadata)))


def read_images(run: Run, events: list[Event]) -> None:
    kind, is_irregular = _read_outline(run.outline)
    if isinstance(kind, BadFrame):
        run.give(kind, events)
        return
    layout, messages = kind.layout, run.messages
    if is_irregular:
        filled = [part for part in map(messages.part, run.first_parts[1:]) if part]
        if not filled:
            run.give(BadFrame(kind.key, DEFAULT_CHANNEL, None, "the message has no pixels"), events)
            return
        if layout.codec is Codec.RAW and len(filled[0]) < layout.frame_bytes:
            run.give_joined(kind, b"".join(filled), events)
            return
    frames = Frames(kind, run.table())
    if layout.codec in (Codec.BSLZ4, Codec.BSZSTD):
        # areaDetector's plugin pads a compressed frame to its uncompressed size.
        for row in np.flatnonzero(frames.sizes == layout.frame_bytes):
            offset = frames.offsets[row]
            frames.sizes[row] = size_without_padding(
                messages.view[offset : offset + layout.frame_bytes], layout
            )
    run.give_table(frames, events)


@cached_by_outline
def _read_outline(text: bytes) -> tuple[Kind | BadFrame, bool]:
    header = read_json(memoryview(text))
    if "frame" in header:
        raise FormatError(f"the frame {header['frame']!r:.40} is no frame number")
    key = STINS if header.get("htype") == "image" else PLAIN
    try:
        return Kind(key, DEFAULT_CHANNEL, _layout(header)), "irregular" in header
    except FormatError as error:
        return BadFrame(key, DEFAULT_CHANNEL, None, str(error)), False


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
