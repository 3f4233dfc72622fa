"""DECTRIS Stream V1: multipart messages of JSON and pixels."""

import functools
import math
import re
from typing import Any

import msgspec
import numpy as np

from ingestd.formats.events import (
    DEFAULT_CHANNEL,
    MAX_FRAME_NUMBER,
    BadFrame,
    Codec,
    End,
    Event,
    Family,
    FormatError,
    Frames,
    Layout,
    Mask,
    Messages,
    SeriesKey,
    Start,
    dtype_named,
    make_layout,
    whole_number,
)
from ingestd.formats.headers import FrameFields, json_object, plain, read_appendix, read_json

FAMILY = Family("dectris-v1")

_ENCODING = re.compile(r"(?:bs(\d{1,3}))?-?(lz4|zstd)?([<>])?")
_CODECS = {
    (True, "lz4"): Codec.BSLZ4,
    (True, "zstd"): Codec.BSZSTD,
    (True, None): Codec.BITSHUFFLE,
    (False, "lz4"): Codec.LZ4_WHOLE,
    (False, None): Codec.RAW,
}
_TABLES = ("dflatfield", "dpixelmask", "dcountrate_table")
_NEWLINE = 10


class _Head(msgspec.Struct, gc=False):
    htype: str
    series: int
    frame: int


class _Detail(msgspec.Struct, gc=False):
    shape: tuple[int, ...]
    type: str
    encoding: str
    size: int


class _Timing(msgspec.Struct, gc=False):
    start_time: int


_decode_head = msgspec.json.Decoder(_Head).decode
_decode_detail = msgspec.json.Decoder(_Detail).decode
_decode_timing = msgspec.json.Decoder(_Timing).decode


def kind_of(header: dict[str, Any] | None) -> str:
    """`dimage` for a part whose htype is `dimage-1.0`."""
    htype = header.get("htype") if header else None
    return htype.rpartition("-")[0] if isinstance(htype, str) else ""


@functools.lru_cache(maxsize=64, typed=True)
def _layout(shape: tuple[int, ...], type_name: str, encoding: str) -> Layout:
    found = _ENCODING.fullmatch(encoding)
    codec = _CODECS.get((found[1] is not None, found[2])) if found else None
    if not found or codec is None or int(found[1] or 0) % 8:
        raise FormatError(f"the encoding '{encoding:.40}' is not supported")
    dtype = dtype_named(type_name)
    return make_layout(
        shape[::-1], dtype.newbyteorder(">") if found[3] == ">" else dtype, codec, int(found[1] or 0) // 8
    )


class _Header:
    """A header message, taken part by part, since a sender may split it over several messages."""

    def __init__(self, first: dict[str, Any]) -> None:
        self.start = Start(SeriesKey(FAMILY, whole_number(first.get("series"))))
        self.announced = False
        self._detail = first.get("header_detail", "none")
        self._has_configuration = False
        self._tables_seen: set[str] = set()
        self._next_table: dict[str, Any] | None = None

    @property
    def awaits_table(self) -> bool:
        return self._next_table is not None

    @property
    def is_usable(self) -> bool:
        """Whether all that bears on the results is in."""
        if self._detail == "all":
            return "dpixelmask" in self._tables_seen
        return self._has_configuration or self._detail != "basic"

    def add(self, part: memoryview) -> None:
        if (table := self._next_table) is not None:
            self._next_table = None
            self._tables_seen.add(kind_of(table))
            if kind_of(table) == "dpixelmask":
                self._read_mask(table, part)
            return
        content = json_object(part)
        if kind_of(content) in _TABLES:
            self._next_table = content
        elif content is not None and self._detail != "none" and not self._has_configuration:
            self._configure(content)
        elif not self.announced:
            self.start.metadata["appendix"] = plain(read_appendix(part))

    def abandon(self) -> Start:
        if self._detail == "all":
            self.start.mask_fault = "the header ended before its mask"
        return self.start

    def _configure(self, configuration: dict[str, Any]) -> None:
        start, get = self.start, configuration.get
        self._has_configuration = True
        start.metadata.update(plain(configuration))
        images, triggers = whole_number(get("nimages")), whole_number(get("ntrigger", 1))
        if get("trigger_mode") in ("inte", "exte"):
            images = 1
        if images is not None and triggers is not None:
            start.expected = whole_number(images * triggers)
        # Firmware before 1.8 counts in ticks of a clock that it does not name.
        start.clock_known = not re.match(r"1\.[0-7]\b", str(get("software_version")))
        try:
            shape = [get("y_pixels_in_detector"), get("x_pixels_in_detector")]
            start.announced = make_layout(shape, dtype_named(f"uint{get('bit_depth_image')}"), Codec.RAW)
        except FormatError:
            start.announced = None

    def _read_mask(self, table: dict[str, Any], part: memoryview) -> None:
        try:
            shape = table.get("shape")
            dtype = dtype_named(table.get("type", "uint32"))
            layout = make_layout(shape[::-1] if isinstance(shape, list) else shape, dtype, Codec.RAW)
            if len(part) != layout.frame_bytes:
                raise FormatError(
                    f"it has {len(part)} bytes where its shape and type need {layout.frame_bytes}"
                )
            self.start.masks[DEFAULT_CHANNEL] = Mask.of(np.frombuffer(part, dtype).reshape(layout.shape))
        except FormatError as error:
            self.start.mask_fault = str(error)


class DectrisV1:
    def __init__(self, fields: FrameFields) -> None:
        self._fields = fields
        self._header: _Header | None = None

    def read_known(self, messages: Messages, index: int, events: list[Event]) -> int:
        """Read images that are as the manual describes them, from `index` on. Returns how many."""
        if self._header is not None:
            return 0
        view, starts, ends, bounds = messages
        series, shape, type_name, encoding, doubtful = None, None, None, None, None
        count = 0
        try:
            for part, stop in zip(bounds[index:], bounds[index + 1 :], strict=False):
                if stop - part < 4:
                    break
                head = _decode_head(view[starts[part] : ends[part]])
                detail = _decode_detail(view[starts[part + 1] : ends[part + 1]])
                ticks = _decode_timing(view[starts[part + 3] : ends[part + 3]]).start_time
                offset = starts[part + 2]
                if (
                    head.htype != "dimage-1.0"
                    or detail.size != ends[part + 2] - offset
                    or not 0 <= head.frame | head.series | ticks <= MAX_FRAME_NUMBER
                ):
                    break
                ends_in_newline = view[ends[part + 3] - 1] == _NEWLINE
                if (
                    head.series != series
                    or detail.shape != shape
                    or detail.type != type_name
                    or detail.encoding != encoding
                    or ends_in_newline is not doubtful
                ):
                    series, shape, type_name, encoding = (
                        head.series,
                        detail.shape,
                        detail.type,
                        detail.encoding,
                    )
                    doubtful = ends_in_newline
                    frames = Frames(
                        SeriesKey(FAMILY, series), DEFAULT_CHANNEL, _layout(shape, type_name, encoding)
                    )
                    frames.clock_doubtful = doubtful
                    events.append(frames)
                frames.numbers.append(head.frame)
                frames.times.append(ticks / 1e9)
                frames.offsets.append(offset)
                frames.sizes.append(detail.size)
                if self._fields:
                    frames.fields.append(self._read_fields(messages, part, stop))
                count += 1
        except (ValueError, RecursionError, FormatError):
            pass
        return count

    def continues_header(self, first: dict[str, Any] | None) -> bool:
        """Whether a message that begins with `first` (None if it is no JSON object) is more of the header."""
        if self._header is None:
            return False
        if first is None:
            return self._header.awaits_table
        return kind_of(first) in _TABLES or not {"htype", "shape", "jsonversion"} & first.keys()

    def end_header(self, events: list[Event]) -> None:
        if self._header is not None and not self._header.announced:
            events.append(self._header.abandon())
        self._header = None

    def read(self, messages: Messages, index: int, first: dict[str, Any] | None, events: list[Event]) -> None:
        part, stop = messages.bounds[index], messages.bounds[index + 1]
        if first is not None and kind_of(first) == "dheader":
            self._header = _Header(first)
            part += 1
        if (header := self._header) is not None:
            # Some senders put the first image into the header's message.
            while part < stop and (
                header.awaits_table or kind_of(json_object(messages.part(part))) != "dimage"
            ):
                header.add(messages.part(part))
                part += 1
            if header.is_usable and not header.announced:
                header.announced = True
                events.append(header.start)
            if part == stop:
                return
            self.end_header(events)
            first = json_object(messages.part(part))
        assert first is not None
        key = SeriesKey(FAMILY, whole_number(first.get("series")))
        if kind_of(first) == "dseries_end":
            events.append(End(key))
        elif kind_of(first) == "dimage":
            number = whole_number(first.get("frame"))
            if number is None and "frame" in first:
                raise FormatError(f"the frame {first['frame']!r:.40} is no frame number")
            try:
                events.append(self._read_image(messages, part, stop, key, number))
            except FormatError as error:
                events.append(BadFrame(key, DEFAULT_CHANNEL, number, str(error)))
        else:
            raise FormatError(
                f"a message begins with {first.get('htype')!r:.40}, which belongs inside another"
            )

    def _read_image(
        self, messages: Messages, part: int, stop: int, key: SeriesKey, number: int | None
    ) -> Frames:
        if stop - part < 3:
            raise FormatError(f"the image message has only {stop - part} of its 4 parts")
        detail = read_json(messages.part(part + 1))
        match detail:
            case {"shape": list(shape), "type": str(type_name)} if all(type(n) is int for n in shape):
                layout = _layout(tuple(shape), type_name, str(detail.get("encoding", "<")))
            case _:
                raise FormatError("the image's second part gives no shape and type")
        size = len(messages.part(part + 2))
        # A size that is too small does no harm: the payload itself is checked as it is decoded.
        if (whole_number(detail.get("size")) or 0) > size + 12:
            raise FormatError(f"the payload has {size} bytes where its header says {detail['size']}")
        timing = messages.part(part + 3) if stop - part > 3 else memoryview(b" ")
        ticks = whole_number((json_object(timing) or {}).get("start_time"))
        frames = Frames(key, DEFAULT_CHANNEL, layout, [] if number is None else [number])
        frames.times = [math.nan if ticks is None else ticks / 1e9]
        frames.offsets, frames.sizes = [messages.starts[part + 2]], [size]
        frames.fields = [self._read_fields(messages, part, stop)] if self._fields else []
        frames.clock_doubtful = bytes(timing[-1:]) == b"\n"
        return frames

    def _read_fields(self, messages: Messages, part: int, stop: int) -> tuple[float, ...]:
        header: dict[str, Any] = {}
        for index in (part, part + 1, part + 3):
            header.update((index < stop and json_object(messages.part(index))) or {})
        return self._fields.read(header, read_appendix(messages.part(part + 4)) if stop - part > 4 else None)
