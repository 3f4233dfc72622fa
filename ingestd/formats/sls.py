"""The two streams of PSI's slsDetectorPackage: slsReceiver's, and slsFrameSynchronizer's."""

import math
from typing import Any

from ingestd.formats.events import (
    MAX_CHANNELS,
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
    Unreadable,
    dtype_named,
    make_layout,
    whole_number,
)
from ingestd.formats.headers import FrameFields, json_object, plain

FAMILY = Family("sls", has_start=False, ends_each_connection=True, counts_from_zero=True)
SYNCHRONIZED = Family("sls", counts_from_zero=True, names_series_in_start_only=True)

_CLOCK_HZ = 10_000_000
_JUNGFRAU = 3
_DEPTHS = {4: ("uint8", Codec.NIBBLES), 12: ("uint16", Codec.TWELVE_BITS)}
_SERIES_KEYS = ("fname", "fileIndex", "addJsonHeader", "detType", "detshape", "bitmode", "quad")


class _Progress:
    """Infers an acquisition's length from the `progress` of its last frames, since no message announces it.

    That shows frames which were lost at the very end, where no later frame can prove that they existed.
    """

    def __init__(self) -> None:
        self._before: tuple[int, Any] = (-1, None)
        self._last = self._before

    def note(self, number: int, per_cent: Any) -> None:
        if number != self._last[0]:
            self._before, self._last = self._last, (number, per_cent)

    @property
    def least_frames(self) -> int:
        """0 unless the last two frames agree."""
        lowest, highest = 0.0, math.inf
        for number, per_cent in (self._before, self._last):
            if not isinstance(per_cent, int | float) or not 0.001 <= per_cent <= 100:
                return 0
            # It is printed with six digits.
            rounding = 5e-5 + 5e-6 * per_cent
            lowest = max(lowest, 100 * (number + 1) / (per_cent + rounding))
            highest = min(highest, 100 * (number + 1) / (per_cent - rounding))
        return (whole_number(math.ceil(lowest)) or 0) if math.ceil(lowest) <= highest else 0


class ReceiverStream:
    """One PUB socket for each port, no start message, and an end message on every port."""

    def __init__(self, channel: str, fields: FrameFields) -> None:
        self._channel = channel
        self._fields = fields
        self._key: SeriesKey | None = None
        self._metadata: dict[str, Any] = {}
        self._progress = _Progress()
        self._last_index = self._last_counter = 0

    def read(self, messages: Messages, index: int, header: dict[str, Any], events: list[Parsed]) -> None:
        if not header.get("data", 1):
            # slsReceiver can repeat its end message on request, so only the first one counts.
            self._end_series(events, inferred=False)
            return
        number = _frame_number(header)
        key = SeriesKey(FAMILY, whole_number(header.get("fileIndex")))
        counter = whole_number(header.get("frameNumber")) or 0
        # A PUB socket may drop the end message. A new series then shows in frameIndex starting again while
        # the detector's own counter, frameNumber, runs on.
        began_again = number <= self._last_index and counter > self._last_counter
        if key != self._key or began_again:
            self._end_series(events, inferred=True)
            self._metadata = plain({name: header[name] for name in _SERIES_KEYS if name in header})
        self._key, self._last_index, self._last_counter = key, number, counter
        self._progress.note(number, header.get("progress"))

        parts = messages.parts_of(index)
        try:
            layout = _layout(header.get("shape"), header.get("bitmode"))
            if len(parts) < 2:
                raise FormatError("the message has no pixels")
        except FormatError as error:
            events.append(BadFrame(key, self._channel, number, str(error)))
            return
        kind = Kind(key, self._channel, layout, False, None, *_marks(header), self._metadata)
        events.append(_frame(kind, number, header, messages.place(parts[1]), self._fields))

    def _end_series(self, events: list[Parsed], *, inferred: bool) -> None:
        if self._key is not None:
            events.append(End(self._key, inferred, self._progress.least_frames))
        self._key, self._progress = None, _Progress()


def is_from_synchronizer(header: dict[str, Any]) -> bool:
    htype = header.get("htype")
    return (htype == "module" and "port" in header) or (
        htype in ("header", "series_end") and "udpPorts" in header
    )


class SynchronizerStream:
    """One PUSH socket for all ports.

    A start or end message has a part for each receiver. An image has a header and pixels for each port.
    """

    _KEY = SeriesKey(SYNCHRONIZED, None)

    def __init__(self, fields: FrameFields) -> None:
        self._fields = fields
        self._progress = _Progress()

    def read(self, messages: Messages, index: int, header: dict[str, Any], events: list[Parsed]) -> None:
        parts = messages.parts_of(index)
        if header["htype"] == "module":
            for part in parts[::2]:
                own = header if part == parts.start else json_object(messages.part(part))
                place = messages.place(part + 1) if part + 1 in parts else (0, 0)
                try:
                    events.append(self._read_module(own or {}, place))
                except FormatError as error:
                    events.append(Unreadable(str(error)))
            return
        if header["htype"] == "header":
            events.append(_read_start([json_object(messages.part(part)) or {} for part in parts]))
        else:
            events.append(End(self._KEY, least_frames=self._progress.least_frames))
        self._progress = _Progress()

    def _read_module(self, header: dict[str, Any], place: tuple[int, int]) -> Frame | BadFrame:
        if (port := whole_number(header.get("port"))) is None:
            raise FormatError("a module in slsFrameSynchronizer's message has no header with its port")
        number = _frame_number(header)
        self._progress.note(number, header.get("progress"))
        try:
            # Only the start message has the depth, and that may have gone to another connection.
            pixels = math.prod(_layout(header.get("shape"), 8).shape)
            bits, remainder = divmod(8 * place[1], pixels)
            if remainder or bits not in (4, 8, 12, 16, 32):
                raise FormatError(f"{place[1]} bytes are not {pixels} pixels of 4, 8, 12, 16 or 32 bits")
            layout = _layout(header["shape"], bits)
        except FormatError as error:
            return BadFrame(self._KEY, str(port), number, str(error))
        kind = Kind(self._KEY, str(port), layout, False, None, *_marks(header))
        return _frame(kind, number, header, place, self._fields)


def _read_start(receivers: list[dict[str, Any]]) -> Start:
    listed = (one["udpPorts"] for one in receivers if isinstance(one.get("udpPorts"), list))
    ports = [port for own in listed for port in map(whole_number, own) if port is not None][:MAX_CHANNELS]
    metadata = {key: value for key, value in receivers[0].items() if key != "htype"} | {"udpPorts": ports}
    start = Start(SeriesKey(SYNCHRONIZED, whole_number(metadata.get("fileIndex"))), None, plain(metadata))
    start.channels = tuple(dict.fromkeys(map(str, ports))) or start.channels
    return start


def _frame_number(header: dict[str, Any]) -> int:
    if (number := whole_number(header.get("frameIndex"))) is None:
        raise FormatError("an sls image has no frameIndex")
    return number


def _layout(shape: Any, bits: Any) -> Layout:
    name, codec = _DEPTHS.get(whole_number(bits) or 0, (f"uint{bits}", Codec.RAW))
    return make_layout(shape[::-1] if isinstance(shape, list) else shape, dtype_named(name), codec)


def _marks(header: dict[str, Any]) -> tuple[bool, bool | None]:
    """Whether the frame has lost packets, and whether it is a JUNGFRAU's in high gain."""
    # Before release 7 of the package, the word with the gain bit was called `debug`.
    word = header.get("detSpec3", header.get("debug")) if header.get("detType") == _JUNGFRAU else None
    return header.get("completeImage") == 0, bool(word & 1) if type(word) is int else None


def _frame(
    kind: Kind, number: int, header: dict[str, Any], place: tuple[int, int], fields: FrameFields
) -> Frame:
    ticks = whole_number(header.get("timestamp"))
    seconds = math.nan if ticks is None else ticks / _CLOCK_HZ
    values = fields.read(header, header.get("addJsonHeader")) if fields else ()
    return Frame(kind, number, seconds, *place, values)
