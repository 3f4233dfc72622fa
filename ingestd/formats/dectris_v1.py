"""DECTRIS Stream V1: multipart messages of JSON and pixels."""

import contextlib
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.formats.events import (
    DEFAULT_CHANNEL,
    BadFrame,
    Codec,
    End,
    Event,
    Family,
    FormatError,
    Kind,
    Layout,
    Mask,
    Messages,
    SentTable,
    SeriesKey,
    Start,
    announced_layout,
    dtype_named,
    make_layout,
    whole_number,
)
from ingestd.formats.headers import json_object, plain, read_appendix, read_json
from ingestd.formats.runs import Run, cached_by_outline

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


def kind_of(header: dict[str, Any] | None) -> str:
    """A part's htype without its version, such as `dimage` for `dimage-1.0`. Empty if it has none."""
    htype = header.get("htype") if header else None
    return htype.rpartition("-")[0] if isinstance(htype, str) else ""


def _series_key(first: dict[str, Any]) -> SeriesKey:
    return SeriesKey(FAMILY, whole_number(first.get("series")))


class _Header:
    """Builds a `Start` from a series header, part by part, since a sender may split it over messages."""

    def __init__(self, first: dict[str, Any], keeps_tables: bool) -> None:
        self._keeps_tables = keeps_tables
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
            elif kind_of(table) == "dflatfield":
                with contextlib.suppress(FormatError):
                    self._read_table("flatfield", {"type": "float32"} | table, part)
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
            values = self._read_table("pixel_mask", {"type": "uint32"} | table, part)
            self.start.masks[DEFAULT_CHANNEL] = Mask.of(values)
        except FormatError as error:
            self.start.mask_fault = str(error)

    def _read_table(self, name: str, table: dict[str, Any], part: memoryview) -> NDArray[Any]:
        shape, dtype = table.get("shape"), dtype_named(table["type"])
        layout = make_layout(shape[::-1] if isinstance(shape, list) else shape, dtype, Codec.RAW)
        if len(part) != layout.frame_bytes:
            raise FormatError(f"it has {len(part)} bytes where its shape and type need {layout.frame_bytes}")
        if self._keeps_tables and not self.announced:
            self.start.tables[name] = {DEFAULT_CHANNEL: SentTable(layout, bytes(part))}
        return np.frombuffer(part, dtype).reshape(layout.shape)


class SeriesMessages:
    """Reads one connection's start and end messages."""

    def __init__(self, *, keeps_tables: bool = False) -> None:
        self._keeps_tables = keeps_tables
        self._header: _Header | None = None

    @property
    def awaits_table(self) -> bool:
        return self._header is not None and self._header.awaits_table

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

    def read(
        self, messages: Messages, parts: range, first: dict[str, Any] | None, events: list[Event]
    ) -> range:
        """Returns the parts that are left: some senders put the first image into the header's message."""
        if first is not None and kind_of(first) == "dheader":
            self._header, parts = _Header(first, self._keeps_tables), parts[1:]
        if (header := self._header) is not None:
            while parts and (
                header.awaits_table or kind_of(json_object(messages.part(parts[0]))) != "dimage"
            ):
                header.add(messages.part(parts[0]))
                parts = parts[1:]
            if header.is_usable and not header.announced:
                header.announced = True
                events.append(header.start)
            return parts
        assert first is not None
        if kind_of(first) != "dseries_end":
            raise FormatError(
                f"a message begins with {first.get('htype')!r:.40}, which belongs inside another"
            )
        events.append(End(_series_key(first)))
        return parts[:0]


def read_images(run: Run, events: list[Event]) -> None:
    outline, kind = _read_outline(run.outline)
    if "irregular" in outline:
        try:
            _check_parts(run, outline, kind)
        except FormatError as error:
            kind = BadFrame(kind.key, DEFAULT_CHANNEL, None, str(error))
    run.give(kind, events)


@cached_by_outline
def _read_outline(text: bytes) -> tuple[dict[str, Any], Kind | BadFrame]:
    outline = read_json(memoryview(text))
    if "frame" in outline:
        raise FormatError(f"the frame {outline['frame']!r:.40} is no frame number")
    key = _series_key(outline)
    try:
        return outline, Kind(key, DEFAULT_CHANNEL, _layout(outline), "old_firmware" in outline)
    except FormatError as error:
        return outline, BadFrame(key, DEFAULT_CHANNEL, None, str(error))


def _layout(outline: dict[str, Any]) -> Layout:
    shape, type_name, encoding = outline.get("shape"), outline.get("type"), str(outline.get("encoding", "<"))
    if not (isinstance(shape, list) and isinstance(type_name, str)):
        raise FormatError("the image's second part gives no shape and type")
    found = _ENCODING.fullmatch(encoding)
    codec = _CODECS.get((found[1] is not None, found[2])) if found else None
    if not found or codec is None or int(found[1] or 0) % 8:
        raise FormatError(f"the encoding '{encoding:.40}' is not supported")
    dtype = dtype_named(type_name)
    return make_layout(
        shape[::-1], dtype.newbyteorder(">") if found[3] == ">" else dtype, codec, int(found[1] or 0) // 8
    )


def _check_parts(run: Run, outline: dict[str, Any], kind: Kind | BadFrame) -> None:
    if len(parts := run.first_parts) < 3:
        raise FormatError(f"the image message has only {len(parts)} of its 4 parts")
    read_json(run.messages.part(parts[1]))
    if isinstance(kind, Kind):
        size = len(run.messages.part(parts[2]))
        raise FormatError(f"the payload has {size} bytes where its header says {outline.get('size')}")
