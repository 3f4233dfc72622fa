"""DECTRIS Stream V2: one CBOR map a message."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.formats import host_decode
from ingestd.formats.cbor import Bytes, CborReader, Tag
from ingestd.formats.events import (
    MAX_CHANNELS,
    MAX_FRAME_BYTES,
    MAX_FRAME_NUMBER,
    MAX_NAME_LENGTH,
    BadFrame,
    Codec,
    End,
    Family,
    FormatError,
    Frame,
    Frames,
    Kind,
    Layout,
    Mask,
    Messages,
    Parsed,
    SeriesKey,
    Start,
    Unreadable,
    announced_layout,
    make_layout,
    whole_number,
)
from ingestd.formats.headers import FieldPath, FrameFields, as_number, plain
from ingestd.formats.template import Template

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
# Values under these keys, payloads aside, must be identical in all messages that share a template.
_STRUCTURAL_KEYS = ("type", "series_id", "series_unique_id", "data")
_MAX_TEMPLATES = 4
_FEW_MESSAGES = 3
_MIN_WINDOW, _MAX_WINDOW = 256, 16384


@dataclass
class _Pattern:
    """A template, with the series, channels, time and fields of the image that it was made from."""

    template: Template
    key: SeriesKey
    channels: list[tuple[str, Layout, FieldPath]]
    clock: tuple[float, float] | None
    fields: list[tuple[float, FieldPath | None]]


def _clock(image: dict[Any, Any]) -> tuple[float, float] | None:
    """The exposure's start as ticks and their frequency."""
    rational = image.get("start_time")
    rational = rational.value if isinstance(rational, Tag) else rational
    if isinstance(rational, list) and [type(number) for number in rational] == [int, int]:
        return float(rational[0]), float(rational[1])
    return None


def _series_key(message: dict[Any, Any]) -> SeriesKey:
    unique_id = message.get("series_unique_id")
    is_usable = isinstance(unique_id, str) and 0 < len(unique_id) <= MAX_NAME_LENGTH
    return SeriesKey(FAMILY, whole_number(message.get("series_id")), unique_id if is_usable else None)


def _channel_name(key: Any) -> str:
    return str(key)[:MAX_NAME_LENGTH]


def _read_array(item: Any) -> tuple[Layout, Bytes, FieldPath]:
    """The layout of a tagged array, its payload, and the payload's path within `item`."""
    match item:
        case Tag(order, [shape, Tag(type_tag, content)]) if order in (_ROW_MAJOR, _COLUMN_MAJOR):
            if type_tag not in _TYPED_ARRAYS:
                raise FormatError(f"the CBOR tag {type_tag} is no pixel type")
        case _:
            raise FormatError("the pixels are not a tagged, typed array")
    path: FieldPath = (1,)
    codec, element_bytes = Codec.RAW, 0
    match content:
        case Tag(tag, [str(algorithm), int(modifier), compressed]) if tag == _COMPRESSED:
            if algorithm not in _ALGORITHMS:
                raise FormatError(f"the compression '{algorithm:.40}' is not supported")
            codec, content, path = _ALGORITHMS[algorithm], compressed, (1, 2)
            element_bytes = 0 if codec is Codec.LZ4_BLOCKS else modifier
    if not isinstance(content, Bytes):
        raise FormatError("the typed array holds no byte string")
    layout = make_layout(
        shape, _TYPED_ARRAYS[type_tag], codec, element_bytes, column_major=order == _COLUMN_MAJOR
    )
    return layout, content, path


class DectrisV2:
    def __init__(self, fields: FrameFields, *, use_templates: bool = True) -> None:
        self._fields = fields
        self._use_templates = use_templates
        self._patterns: list[_Pattern] = []
        self._misses_in_a_row = 0
        self._window = _MIN_WINDOW

    def read_known(self, messages: Messages, index: int, events: list[Parsed]) -> int:
        """The fast path: read images that match a template, from message `index` on.

        Returns how many were read. With 0, the caller must use `read`.
        """
        if len(messages.bounds) - index <= _FEW_MESSAGES + 1:
            return self._read_one_known(messages, index, events)
        for pattern in self._patterns:
            if match := pattern.template.match(messages, index, self._window):
                break
        else:
            return 0
        # Check more messages at a time while they keep matching, and fewer after a short match.
        self._window = min(_MAX_WINDOW, max(_MIN_WINDOW, 4 * match.count))
        numbers = match.numbers(("image_id",))
        if numbers is None or (numbers.itemsize == 8 and numbers.max() > MAX_FRAME_NUMBER):
            return 0
        self._patterns.sort(key=lambda other: other is not pattern)
        self._misses_in_a_row = 0

        def floats(path: FieldPath | None, otherwise: float) -> NDArray[np.float64]:
            found = match.numbers(path)
            return np.full(match.count, otherwise) if found is None else found.astype(np.float64)

        with np.errstate(invalid="ignore"):
            times = np.full(match.count, math.nan)
            if pattern.clock is not None:
                ticks, frequencies = (floats(("start_time", i), pattern.clock[i]) for i in (0, 1))
                np.divide(ticks, frequencies, out=times, where=frequencies > 0)
            fields = [floats(path, value) for value, path in pattern.fields]
        for (channel, layout, _), payloads in zip(pattern.channels, match.payloads, strict=True):
            events.append(
                Frames.of_columns(Kind(pattern.key, channel, layout), numbers, times, *payloads, fields)
            )
        return match.count

    def _read_one_known(self, messages: Messages, index: int, events: list[Parsed]) -> int:
        if len(parts := messages.parts_of(index)) != 1:
            return 0
        start, size = messages.place(parts[0])
        for pattern in self._patterns:
            if match := pattern.template.match_one(messages.view, start, start + size):
                break
        else:
            return 0
        if (number := match.number(("image_id",), math.inf)) > MAX_FRAME_NUMBER:
            return 0
        self._misses_in_a_row, seconds = 0, math.nan
        if pattern.clock is not None:
            ticks, frequency = (float(match.number(("start_time", i), pattern.clock[i])) for i in (0, 1))
            seconds = ticks / frequency if frequency > 0 else math.nan
        fields = tuple(float(match.number(path, value)) for value, path in pattern.fields)
        for (channel, layout, _), payload in zip(pattern.channels, match.payloads, strict=True):
            events.append(Frame(Kind(pattern.key, channel, layout), number, seconds, *payload, fields))
        return 1

    def read(self, messages: Messages, index: int, events: list[Parsed]) -> None:
        """Parse a message fully. Each part is a CBOR message: some senders put an image behind the start."""
        for part in messages.parts_of(index):
            start, size = messages.place(part)
            try:
                self._read_part(messages.view, start, start + size, events)
            except FormatError as error:
                events.append(Unreadable(str(error)))

    def _read_part(self, view: memoryview, start: int, end: int, events: list[Parsed]) -> None:
        reader = CborReader(view, start, end)
        try:
            message = reader.read()
        except FormatError as error:
            number = whole_number(reader.top.get("image_id"))
            key = _series_key(reader.top)
            # Without the series number and the frame number, the error cannot be entered in a ledger.
            if reader.top.get("type") != "image" or number is None or key.number is None:
                raise
            events.append(BadFrame(key, None, number, str(error)))
            return
        kind = message.get("type")
        if kind == "image":
            self._read_image(reader, view, start, end, events)
        elif kind == "start":
            events.append(_read_start(message, view))
        elif kind == "end":
            events.append(End(_series_key(message)))
        elif not isinstance(kind, str):
            raise FormatError("the CBOR message has no `type`")

    def _read_image(
        self, reader: CborReader, view: memoryview, start: int, end: int, events: list[Parsed]
    ) -> None:
        image = reader.top
        key, number, data = _series_key(image), whole_number(image.get("image_id")), image.get("data")
        if number is None and "image_id" in image:
            raise FormatError(f"the image_id {image['image_id']!r:.40} is no frame number")
        if not isinstance(data, dict) or not data:
            events.append(BadFrame(key, None, number, "the image has no `data`"))
            return
        if len(data) > MAX_CHANNELS:
            events.append(BadFrame(key, None, number, f"the image has more than {MAX_CHANNELS} channels"))
            return
        clock = _clock(image)
        seconds = clock[0] / clock[1] if clock and clock[1] > 0 else math.nan
        located = self._fields.locate(image, image.get("user_data"))
        fields = tuple(as_number(value) for value, _ in located)
        channels: list[tuple[str, Layout, FieldPath]] = []
        payload_bytes = 0
        for name, item in data.items():
            channel = _channel_name(name)
            try:
                layout, payload, path = _read_array(item)
            except FormatError as error:
                events.append(BadFrame(key, channel, number, str(error)))
                continue
            kind = Kind(key, channel, layout, joined=payload.joined)
            events.append(Frame(kind, number, seconds, payload.offset, payload.size, fields))
            channels.append((channel, layout, ("data", name, *path)))
            payload_bytes += payload.size
        self._misses_in_a_row += 1
        # Making a template is wasted on a stream whose headers all differ, so after many misses try only now
        # and then.
        worth_trying = self._misses_in_a_row < 16 or self._misses_in_a_row % 64 == 0
        # Templates of earlier series can no longer match, and trying them would slow down a step scan's many
        # short series.
        self._patterns = [pattern for pattern in self._patterns if pattern.key == key]
        if (
            self._use_templates
            and worth_trying
            and len({channel for channel, _, _ in channels}) == len(data)
            and Template.is_worthwhile(end - start, payload_bytes)
        ):
            self._learn(reader, view, start, end, channels, located)

    def _learn(
        self,
        reader: CborReader,
        view: memoryview,
        start: int,
        end: int,
        channels: list[tuple[str, Layout, FieldPath]],
        located: list[tuple[Any, FieldPath | None]],
    ) -> None:
        """Make a template from a fully parsed image, so that images like it can take the fast path."""
        image = reader.top
        payload_paths = {path for _, _, path in channels}
        fields = [
            # A number inside a tag has the same path as the tag. Give no path, or the fast path would read
            # that number where the full parser gives NaN.
            (as_number(value), None if isinstance(value, Tag) else _path_in_image(path))
            for value, path in located
        ]
        # The fast path does not read text, so text that a frame field may come from must be identical in
        # every message that matches.
        read_texts = {path for _, path in fields} | ({("user_data",)} if fields else set())
        holes = [
            spot
            for spot in reader.spots
            if (
                spot.path in payload_paths
                if spot.kind == "length"
                else spot.path[0] not in _STRUCTURAL_KEYS
                and (spot.kind != "text" or spot.path not in read_texts)
            )
        ]
        kinds = {hole.path: hole.kind for hole in holes}
        if kinds.get(("image_id",)) in ("tiny", "unsigned") and payload_paths <= kinds.keys():
            pattern = _Pattern(
                Template(view, start, end, holes), _series_key(image), channels, _clock(image), fields
            )
            self._patterns = [pattern, *self._patterns[: _MAX_TEMPLATES - 1]]


def _path_in_image(path: FieldPath | None) -> FieldPath | None:
    return path and (("user_data", *path[1:]) if path[0] == "extra" else path[1:])


def _read_start(message: dict[Any, Any], view: memoryview) -> Start:
    metadata = plain({key: value for key, value in message.items() if key not in _BULKY_KEYS})
    start = Start(_series_key(message), whole_number(message.get("number_of_images")), metadata)
    names = message.get("channels")
    if isinstance(names, list) and names:
        start.channels = tuple(dict.fromkeys(map(_channel_name, names[:MAX_CHANNELS])))
    _read_masks(start, message.get("pixel_mask"), view)
    start.announced = announced_layout(*map(message.get, ("image_size_y", "image_size_x", "image_dtype")))
    return start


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
            layout, payload, _ = _read_array(item)
            if (bytes_left := bytes_left - layout.frame_bytes) < 0:
                raise FormatError("the masks together are over the limit of 512 MiB")
            source = view if payload.joined is None else memoryview(payload.joined)
            values = host_decode.decode_chunk(source[payload.offset : payload.offset + payload.size], layout)
            start.masks[_channel_name(channel)] = Mask.of(values)
        except FormatError as error:
            start.mask_fault = str(error)
