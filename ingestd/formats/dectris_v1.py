"""DECTRIS Stream V1: multipart messages of JSON and pixels."""

import functools
import math
import re
from typing import Any

import numpy as np

from ingestd.formats.events import (
    DEFAULT_CHANNEL,
    MAX_AXES,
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
    announced_layout,
    dtype_named,
    make_layout,
    whole_number,
)
from ingestd.formats.headers import FrameFields, json_object, plain, read_appendix, read_json
from ingestd.formats.json_template import JsonColumn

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
# With fewer images than this, parsing them one by one is quicker than the NumPy path.
_MIN_COUNT = 8
_MIN_WINDOW, _MAX_WINDOW = 256, 8192


def kind_of(header: dict[str, Any] | None) -> str:
    """A part's htype without its version, such as `dimage` for `dimage-1.0`. Empty if it has none."""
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


def _described_layout(detail: Any) -> Layout:
    match detail:
        case {"shape": list(shape), "type": str(type_name)} if all(type(n) is int for n in shape):
            # Truncate the arguments, to just beyond any valid length, so that `_layout`'s cache cannot hold
            # large keys.
            return _layout(
                tuple(shape[: MAX_AXES + 1]), type_name[:64], str(detail.get("encoding", "<"))[:64]
            )
    raise FormatError("the image's second part gives no shape and type")


def _layout_if_sound(detail: dict[str, Any], _: bytes) -> Layout | None:
    try:
        return _described_layout(detail)
    except FormatError:
        return None


def _series_key(first: dict[str, Any]) -> SeriesKey:
    return SeriesKey(FAMILY, whole_number(first.get("series")))


def _key_if_image(first: dict[str, Any], _: bytes) -> SeriesKey | None:
    return _series_key(first) if kind_of(first) == "dimage" else None


def _is_old_firmware(part: bytes) -> bool:
    """Recognise firmware whose times are not in nanoseconds: it ends its JSON with a newline."""
    return part.endswith(b"\n")


class _Header:
    """Builds a `Start` from a series header, part by part, since a sender may split it over messages."""

    def __init__(self, first: dict[str, Any]) -> None:
        self.start = Start(_series_key(first))
        self.announced = False
        self._detail = first.get("header_detail")
        self._has_configuration = False
        self._is_mask_due = self._detail == "all"
        self._has_mask = False
        self._next_table: dict[str, Any] | None = None

    @property
    def awaits_table(self) -> bool:
        return self._next_table is not None

    @property
    def is_usable(self) -> bool:
        """Whether the mask has come if one is due, or else the configuration if one is due."""
        if self._is_mask_due:
            return self._has_mask
        return self._has_configuration or self._detail != "basic"

    def add(self, part: memoryview) -> None:
        if (table := self._next_table) is not None:
            self._next_table = None
            if kind_of(table) == "dpixelmask":
                self._has_mask = True
                self._read_mask(table, part)
            return
        content = json_object(part)
        if kind_of(content) in _TABLES:
            self._next_table = content
            self._is_mask_due |= kind_of(content) == "dpixelmask"
        elif content is not None and self._detail != "none" and not self._has_configuration:
            self._configure(content)
        elif not self.announced:
            self.start.metadata["appendix"] = plain(read_appendix(part))

    def abandon(self) -> Start:
        """The `Start` of a header that ended before it was usable."""
        if self._is_mask_due:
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
        start.announced = announced_layout(
            get("y_pixels_in_detector"), get("x_pixels_in_detector"), f"uint{get('bit_depth_image')}"
        )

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
        self._window = _MIN_WINDOW
        self._pause = 0
        self._columns = (
            JsonColumn("frame", ("hash",), _key_if_image),
            JsonColumn("size", (), _layout_if_sound),
            JsonColumn("start_time", ("stop_time", "real_time"), lambda _, text: _is_old_firmware(text)),
        )

    def read_known(self, messages: Messages, index: int, events: list[Parsed]) -> int:
        """The fast path: read consecutive standard images with NumPy, from message `index` on.

        Returns how many were read. With 0, the caller must use `read`.
        """
        if self._header is not None:
            return 0
        parts = messages.parts_of(index)
        if len(parts) < 4 or len(messages.bounds) - index <= _MIN_COUNT:
            return 0
        if self._pause:
            self._pause -= 1
            return 0
        view, starts, ends, _ = messages
        step, count = len(parts), messages.count_alike(index, self._window)
        found = []
        for position, column in zip((0, 1, 3), self._columns, strict=True):
            rows = slice(parts[position], parts[0] + step * count, step)
            found.append(column.read(view, starts[rows], ends[rows]))
            count = len(found[-1][0])
        (numbers, key), (claimed, layout), (ticks, doubtful) = found
        rows = slice(parts[2], parts[0] + step * count, step)
        offsets, sizes = starts[rows], ends[rows] - starts[rows]
        if len(disagreeing := np.flatnonzero(claimed[:count] != sizes)):
            count = int(disagreeing[0])
        # Check more messages at a time while they keep matching. After a short match, skip the fast path for
        # a while, so that an irregular stream wastes little work.
        self._window = min(_MAX_WINDOW, max(_MIN_WINDOW, 4 * count))
        self._pause = 0 if count >= _MIN_COUNT else 4 * _MIN_COUNT
        if count:
            firsts = range(parts[0], parts[0] + step * count, step) if self._fields else ()
            fields = list(
                zip(*(self._read_fields(messages, part, part + step) for part in firsts), strict=True)
            )
            kind = Kind(key, DEFAULT_CHANNEL, layout, doubtful)
            events.append(
                Frames.of_columns(
                    kind, numbers[:count], ticks[:count] / 1e9, offsets[:count], sizes[:count], fields
                )
            )
        return count

    def continues_header(self, first: dict[str, Any] | None) -> bool:
        """Whether a message that begins with `first` (None if it is no JSON object) is more of the header."""
        if self._header is None:
            return False
        if first is None:
            return self._header.awaits_table
        return kind_of(first) in _TABLES or not {"htype", "shape", "jsonversion"} & first.keys()

    def end_header(self, events: list[Parsed]) -> None:
        if self._header is not None and not self._header.announced:
            events.append(self._header.abandon())
        self._header = None

    def read(
        self, messages: Messages, index: int, first: dict[str, Any] | None, events: list[Parsed]
    ) -> None:
        parts = messages.parts_of(index)
        part, stop = parts.start, parts.stop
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
        key = _series_key(first)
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
    ) -> Frame:
        if stop - part < 3:
            raise FormatError(f"the image message has only {stop - part} of its 4 parts")
        detail = read_json(messages.part(part + 1))
        layout = _described_layout(detail)
        offset, size = messages.place(part + 2)
        # A size that is too small does no harm: the payload itself is checked as it is decoded.
        if (whole_number(detail.get("size")) or 0) > size + 12:
            raise FormatError(f"the payload has {size} bytes where its header says {detail['size']}")
        timing = messages.part(part + 3) if stop - part > 3 else memoryview(b" ")
        ticks = whole_number((json_object(timing) or {}).get("start_time"))
        kind = Kind(key, DEFAULT_CHANNEL, layout, _is_old_firmware(bytes(timing[-1:])))
        fields = self._read_fields(messages, part, stop) if self._fields else ()
        return Frame(kind, number, math.nan if ticks is None else ticks / 1e9, offset, size, fields)

    def _read_fields(self, messages: Messages, part: int, stop: int) -> tuple[float, ...]:
        header: dict[str, Any] = {}
        for index in (part, part + 1, part + 3):
            header.update((index < stop and json_object(messages.part(index))) or {})
        return self._fields.read(header, read_appendix(messages.part(part + 4)) if stop - part > 4 else None)
