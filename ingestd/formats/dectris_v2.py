"""DECTRIS Stream V2: one CBOR map a message."""

import contextlib
import struct
from typing import Any

import cbor2
import numpy as np

from ingestd.formats import host_decode
from ingestd.formats.cbor import Tag, read_cbor
from ingestd.formats.events import (
    MAX_CHANNELS,
    MAX_FRAME_BYTES,
    MAX_NAME_LENGTH,
    UNNUMBERED,
    BadFrame,
    Codec,
    End,
    Event,
    Family,
    FormatError,
    Kind,
    Layout,
    Mask,
    SentTable,
    SeriesKey,
    Start,
    announced_layout,
    make_layout,
    whole_number,
)
from ingestd.formats.headers import plain
from ingestd.formats.runs import Run, cached_by_outline

FAMILY = Family("dectris-v2")

_ROW_MAJOR, _COLUMN_MAJOR, _COMPRESSED = 40, 1040, 56500
_TYPED_ARRAYS: dict[int, np.dtype[Any]] = {
    tag: np.dtype(code)
    for tag, code in {
        **{64: "u1", 68: "u1", 69: "<u2", 70: "<u4", 71: "<u8", 65: ">u2", 66: ">u4", 67: ">u8"},
        **{72: "i1", 77: "<i2", 78: "<i4", 79: "<i8", 73: ">i2", 74: ">i4", 75: ">i8"},
        **{84: "<f2", 85: "<f4", 86: "<f8", 80: ">f2", 81: ">f4", 82: ">f8"},
    }.items()
}
_ALGORITHMS = {"bslz4": Codec.BSLZ4, "bszstd": Codec.BSZSTD, "lz4": Codec.LZ4_BLOCKS}
_BULKY_KEYS = ("flatfield", "pixel_mask", "countrate_correction_lookup_table")

_unpack_place = struct.Struct("=qq").unpack


def read(run: Run, events: list[Event], *, keeps_tables: bool = False) -> None:
    if run.fault:
        outline = read_cbor(run.outline)
        key = _series_key(outline)
        # Without the series number and the frame number, the error cannot be entered in a ledger.
        if outline.get("type") != "image" or run.numbers()[0] == UNNUMBERED or key.number is None:
            raise FormatError(run.fault)
        run.give(BadFrame(key, None, None, run.fault), events)
    elif run.channels:
        for channel, kind in enumerate(_read_outline(run.outline, run.channels)):
            offset, size = run.first_place(channel)
            if size < 0 and isinstance(kind, Kind):
                run.give_joined(kind, bytes(_byte_string(run.messages.view, offset, size)), events, channel)
            else:
                run.give(kind, events, channel)
    else:
        message = read_cbor(run.outline)
        if (name := message.get("type")) == "start":
            events.append(start := _read_start(message, run.messages.view))
            for table in ("pixel_mask", "flatfield") if keeps_tables else ():
                start.tables[table] = _copy_tables(start, message.get(table), run.messages.view)
        elif name == "end":
            events.append(End(_series_key(message)))
        elif not isinstance(name, str):
            raise FormatError("the CBOR message has no `type`")


@cached_by_outline
def _read_outline(encoded: bytes, channels: int) -> list[Kind | BadFrame]:
    image = read_cbor(encoded)
    key, data = _series_key(image), image.get("data")
    if "image_id" in image:
        raise FormatError(f"the image_id {image['image_id']!r:.40} is no frame number")
    if not data:
        return [BadFrame(key, None, None, "the image has no `data`")]
    if len(data) > MAX_CHANNELS:
        return [BadFrame(key, None, None, f"the image has more than {MAX_CHANNELS} channels")]
    if len(data) != channels:
        return [BadFrame(key, None, None, "the image has a channel twice")]
    kinds: list[Kind | BadFrame] = []
    for name, item in data.items():
        try:
            kinds.append(Kind(key, _channel_name(name), _read_array(item)[0]))
        except FormatError as error:
            kinds.append(BadFrame(key, _channel_name(name), None, str(error)))
    return kinds


def _byte_string(view: memoryview, offset: int, size: int) -> memoryview:
    """A negative size is that of a whole item in pieces, which are joined."""
    return (
        view[offset : offset + size] if size >= 0 else memoryview(cbor2.loads(view[offset : offset - size]))
    )


def _series_key(message: dict[Any, Any]) -> SeriesKey:
    unique_id = message.get("series_unique_id")
    is_usable = isinstance(unique_id, str) and 0 < len(unique_id) <= MAX_NAME_LENGTH
    return SeriesKey(FAMILY, whole_number(message.get("series_id")), unique_id if is_usable else None)


def _channel_name(key: Any) -> str:
    return str(key)[:MAX_NAME_LENGTH]


def _read_array(item: Any) -> tuple[Layout, bytes]:
    """The layout of a tagged array, and what the outline has in the place of its payload."""
    match item:
        case Tag(order, [shape, Tag(type_tag, content)]) if order in (_ROW_MAJOR, _COLUMN_MAJOR):
            if type_tag not in _TYPED_ARRAYS:
                raise FormatError(f"the CBOR tag {type_tag} is no pixel type")
        case _:
            raise FormatError("the pixels are not a tagged, typed array")
    codec, element_bytes = Codec.RAW, 0
    match content:
        case Tag(tag, [str(algorithm), int(modifier), compressed]) if tag == _COMPRESSED:
            if algorithm not in _ALGORITHMS:
                raise FormatError(f"the compression '{algorithm:.40}' is not supported")
            codec, content = _ALGORITHMS[algorithm], compressed
            element_bytes = 0 if codec is Codec.LZ4_BLOCKS else modifier
    if not isinstance(content, bytes):
        raise FormatError("the typed array holds no byte string")
    layout = make_layout(
        shape, _TYPED_ARRAYS[type_tag], codec, element_bytes, column_major=order == _COLUMN_MAJOR
    )
    return layout, content


def _read_start(message: dict[Any, Any], view: memoryview) -> Start:
    metadata = plain({key: value for key, value in message.items() if key not in _BULKY_KEYS})
    start = Start(_series_key(message), whole_number(message.get("number_of_images")), metadata)
    names = message.get("channels")
    if isinstance(names, list) and names:
        start.channels = tuple(dict.fromkeys(map(_channel_name, names[:MAX_CHANNELS])))
    _read_masks(start, message.get("pixel_mask"), view)
    start.announced = announced_layout(*map(message.get, ("image_size_y", "image_size_x", "image_dtype")))
    return start


def _copy_tables(start: Start, items: Any, view: memoryview) -> dict[str, SentTable]:
    if not isinstance(items, dict):
        table = _copy_tables(start, {"": items}, view).get("")
        return dict.fromkeys(start.channels, table) if table else {}
    tables = {}
    for channel, item in items.items():
        with contextlib.suppress(FormatError):
            layout, place = _read_array(item)
            tables[_channel_name(channel)] = SentTable(
                layout, bytes(_byte_string(view, *_unpack_place(place)))
            )
    return tables


def _read_masks(start: Start, masks: Any, view: memoryview) -> None:
    if not isinstance(masks, dict):
        masks = dict.fromkeys(start.channels, masks)
    # Limit the masks' total size: a few compressed bytes can expand to a huge mask, and one message can hold
    # many masks.
    bytes_left = MAX_FRAME_BYTES
    for channel, item in masks.items():
        # Simulators put null or a few bytes where they have no mask to send.
        if not isinstance(item, Tag):
            continue
        try:
            layout, place = _read_array(item)
            if (bytes_left := bytes_left - layout.frame_bytes) < 0:
                raise FormatError("the masks together are over the limit of 512 MiB")
            values = host_decode.decode_chunk(_byte_string(view, *_unpack_place(place)), layout)
            start.masks[_channel_name(channel)] = Mask.of(values)
        except FormatError as error:
            start.mask_fault = str(error)
