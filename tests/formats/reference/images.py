"""One message at a time, with whole-header parsers. It returns None for a message that is no plain image."""

import math
from typing import NamedTuple

from ingestd.formats import array, dectris_v1, dectris_v2, sls
from ingestd.formats.chunks import open_chunk, size_without_padding
from ingestd.formats.events import Codec, FormatError, Kind, SeriesKey, make_layout, whole_number
from ingestd.formats.headers import json_object, read_appendix, read_json
from tests.formats.reference import adzmq
from tests.formats.reference.cbor import Bytes, CborReader, Tag
from tests.formats.reference.fields import read_fields

UNREADABLE = "unreadable"
_V1_OTHERS = ("dheader", "dseries_end", "dimage_d", "dconfig", "dflatfield", "dpixelmask", "dcountrate_table")


class Image(NamedTuple):
    kind: Kind
    number: int | None
    floats: str
    """The time and the fields as text, in which NaN equals NaN."""
    payload: bytes


class Bad(NamedTuple):
    key: SeriesKey
    channel: str | None
    number: int | None


class NotJudged(Exception):
    """The two parsers may rightly differ on this message."""


def floats_as_text(*values):
    # Adding 0 makes -0.0 into 0.0, as Python does to JSON's integer -0.
    return repr([value + 0.0 for value in values])


def read_message(parts, paths):
    """A list of Image, Bad and UNREADABLE, with one entry for each channel."""
    parts = list(map(memoryview, parts))
    header = json_object(parts[0])
    header = adzmq.read_header(parts[0]) if header is None else header
    try:
        if header is None:
            is_cbor = len(parts) == 1 and parts[0] and parts[0][0] >> 5 in (5, 6)
            return _dectris_v2(parts[0], paths) if is_cbor else None
        htype = header.get("htype")
        if dectris_v1.kind_of(header) == "dimage":
            return [_dectris_v1(header, parts, paths)]
        if dectris_v1.kind_of(header) in _V1_OTHERS:
            return None
        if "jsonversion" in header:
            return None if header.get("data", 1) in (0, None) else [_sls_receiver(header, parts, paths)]
        if htype == "module" and "port" in header:
            return [_sls_module(parts[at : at + 2], paths) for at in range(0, len(parts), 2)]
        if htype not in ("header", "series_end") and (htype == "image" or "shape" in header):
            return [_array(header, parts, paths)]
    except FormatError:
        return [UNREADABLE]
    return None


def _frame_number(header, name):
    if (number := whole_number(header.get(name))) is None and name in header:
        raise FormatError
    return number


def _seconds(ticks, frequency):
    return math.nan if whole_number(ticks) is None else float(whole_number(ticks)) / frequency


def _image(key, channel, number, seconds, fields, describe, **marks):
    """`describe` gives the layout and the payload, or raises FormatError."""
    try:
        layout, payload = describe()
        kind = Kind(key, channel, open_chunk(payload, layout), **marks)
    except FormatError:
        return Bad(key, channel, number)
    return Image(kind, number, floats_as_text(seconds, *fields), bytes(payload))


def _dectris_v1(first, parts, paths):
    def describe():
        if len(parts) < 3 or not isinstance(detail := read_json(parts[1]), dict):
            raise FormatError
        if (whole_number(detail.get("size")) or 0) > len(parts[2]) + 12:
            raise FormatError
        return dectris_v1._layout(detail), parts[2]

    header = {
        key: value for part in parts[:2] + parts[3:4] for key, value in (json_object(part) or {}).items()
    }
    timing = parts[3] if len(parts) > 3 else memoryview(b" ")
    seconds = _seconds((json_object(timing) or {}).get("start_time"), 1e9)
    fields = read_fields(paths, header, read_appendix(parts[4]) if len(parts) > 4 else None)
    key, is_old = SeriesKey(dectris_v1.FAMILY, whole_number(first.get("series"))), timing[-1:] == b"\n"
    return _image(key, "0", _frame_number(first, "frame"), seconds, fields, describe, clock_doubtful=is_old)


def _dectris_v2(part, paths):
    reader = CborReader(part, 0, len(part))
    try:
        image = reader.read()
    except FormatError as error:
        # Only keys that mean something are checked for coming twice.
        if "twice" in str(error):
            raise NotJudged from None
        key, number = dectris_v2._series_key(reader.top), whole_number(reader.top.get("image_id"))
        if reader.top.get("type") != "image" or number is None or key.number is None:
            raise
        return [Bad(key, None, number)]
    if image.get("type") != "image":
        return None
    key, number, data = dectris_v2._series_key(image), _frame_number(image, "image_id"), image.get("data")
    if not isinstance(data, dict) or not 0 < len(data) <= 256:
        return [Bad(key, None, number)]
    rational = image.get("start_time")
    match rational.value if isinstance(rational, Tag) else rational:
        case [ticks, frequency] if type(ticks) is type(frequency) is int and frequency > 0:
            seconds = float(ticks) / float(frequency)
        case _:
            seconds = math.nan
    fields = read_fields(paths, image, image.get("user_data"))
    return [
        _image(key, str(name)[:256], number, seconds, fields, lambda item=item: _typed_array(item, part))
        for name, item in data.items()
    ]


def _typed_array(item, part):
    match item:
        case Tag(40 | 1040 as order, [shape, Tag(type_tag, content)]) if type_tag in dectris_v2._TYPED_ARRAYS:
            codec, element_bytes = Codec.RAW, 0
        case _:
            raise FormatError
    match content:
        case Tag(56500, [str(name), int(modifier), content]) if name in dectris_v2._ALGORITHMS:
            codec, element_bytes = dectris_v2._ALGORITHMS[name], 0 if name == "lz4" else modifier
        case Tag():
            raise FormatError
    if not isinstance(content, Bytes):
        raise FormatError
    dtype, source = dectris_v2._TYPED_ARRAYS[type_tag], memoryview(content.joined or part)
    layout = make_layout(shape, dtype, codec, element_bytes, column_major=order == 1040)
    return layout, source[content.offset : content.offset + content.size]


def _array(header, parts, paths):
    def describe():
        layout, filled = array._layout(header), [part for part in parts[1:] if part]
        if not filled:
            raise FormatError
        if layout.codec is Codec.RAW and len(filled[0]) < layout.frame_bytes:
            return layout, memoryview(b"".join(filled))
        if layout.codec in (Codec.BSLZ4, Codec.BSZSTD) and len(filled[0]) == layout.frame_bytes:
            return layout, filled[0][: size_without_padding(filled[0], layout)]
        return layout, filled[0]

    number = None if header.get("frame") is None else _frame_number(header, "frame")
    key = array.STINS if header.get("htype") == "image" else array.PLAIN
    return _image(key, "0", number, math.nan, read_fields(paths, header), describe)


def _sls(key, channel, header, paths, describe):
    if (number := whole_number(header.get("frameIndex"))) is None:
        return UNREADABLE
    word = whole_number(header.get("detSpec3", header.get("debug"))) if header.get("detType") == 3 else None
    marks = {
        "damaged": header.get("completeImage") == 0,
        "high_gain": None if word is None else bool(word & 1),
    }
    fields = read_fields(paths, header, header.get("addJsonHeader"))
    return _image(key, channel, number, _seconds(header.get("timestamp"), 1e7), fields, describe, **marks)


def _sls_receiver(header, parts, paths):
    def describe():
        if len(parts) < 2:
            raise FormatError
        return sls._layout(header.get("shape"), header.get("bitmode")), parts[1]

    return _sls(SeriesKey(sls.FAMILY, whole_number(header.get("fileIndex"))), "0", header, paths, describe)


def _sls_module(parts, paths):
    def describe():
        pixels, size = math.prod(sls._layout(header.get("shape"), 8).shape), sum(map(len, parts[1:]))
        for bits in (4, 8, 12, 16, 32):
            if bits * pixels == 8 * size:
                return sls._layout(header["shape"], bits), parts[1]
        raise FormatError

    header = json_object(parts[0]) or {}
    if (port := whole_number(header.get("port"))) is None:
        return UNREADABLE
    return _sls(SeriesKey(sls.SYNCHRONIZED, None), str(port), header, paths, describe)
