"""The two streams of PSI's slsDetectorPackage: slsReceiver's, and slsFrameSynchronizer's."""

import math
from typing import Any

from ingestd.calibration.placing import PortHeader
from ingestd.formats.events import (
    MAX_CHANNELS,
    BadFrame,
    Codec,
    End,
    Event,
    Family,
    FormatError,
    Kind,
    Layout,
    Messages,
    SeriesKey,
    Start,
    Unreadable,
    dtype_named,
    make_layout,
    whole_number,
)
from ingestd.formats.headers import json_object, plain, read_json
from ingestd.formats.runs import Run, cached_by_outline

FAMILY = Family("sls", has_start=False, ends_each_connection=True, counts_from_zero=True)
SYNCHRONIZED = Family("sls", counts_from_zero=True, names_series_in_start_only=True)

_SYNCHRONIZED_KEY = SeriesKey(SYNCHRONIZED, None)
_UNNUMBERED = "an sls image has no frameIndex"
_DEPTHS = {4: ("uint8", Codec.NIBBLES), 12: ("uint16", Codec.TWELVE_BITS)}
_SERIES_KEYS = ("fname", "fileIndex", "addJsonHeader", "detType", "detshape", "bitmode", "quad")


class _Progress:
    """Infers an acquisition's length from the `progress` of its last frames, since no message announces it.

    That shows frames which were lost at the very end, where no later frame can prove that they existed.
    """

    def __init__(self) -> None:
        self._last_two: list[tuple[int, float]] = []

    def note_run(self, run: Run) -> None:
        per_cent = run.scanned.progress_before_last, run.scanned.last_progress
        numbers = run.numbers()[-2:].tolist()
        self._last_two = [*self._last_two, *zip(numbers, per_cent[-len(numbers) :], strict=True)][-2:]

    @property
    def least_frames(self) -> int:
        """0 unless the last two frames agree."""
        if len({number for number, _ in self._last_two}) < 2:
            return 0
        lowest, highest = 0.0, math.inf
        for number, per_cent in self._last_two:
            if not 0.001 <= per_cent <= 100:
                return 0
            # It is printed with six digits.
            rounding = 5e-5 + 5e-6 * per_cent
            lowest = max(lowest, 100 * (number + 1) / (per_cent + rounding))
            highest = min(highest, 100 * (number + 1) / (per_cent - rounding))
        return (whole_number(math.ceil(lowest)) or 0) if math.ceil(lowest) <= highest else 0


class ReceiverStream:
    """One PUB socket for each port, no start message, and an end message on every port."""

    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._key: SeriesKey | None = None
        self._metadata: dict[str, Any] = {}
        self._port = PortHeader()
        self._progress = _Progress()
        self._last_index = self._last_counter = 0

    def read_images(self, run: Run, events: list[Event]) -> None:
        kind, numbers = _read_receivers_outline(run.outline, self._channel), run.numbers()
        # A PUB socket may drop the end message. A new series then shows in frameIndex starting again while
        # the detector's own counter, frameNumber, runs on. A run ends before such a frame.
        began_again = numbers.item(0) <= self._last_index and run.scanned.first_counter > self._last_counter
        if kind.key != self._key or began_again:
            self.end_series(events, inferred=True)
            header = read_json(run.messages.part(run.first_parts[0]))
            self._metadata = plain({name: header[name] for name in _SERIES_KEYS if name in header})
            self._port = _read_port(header)
        self._key, self._last_index, self._last_counter = kind.key, numbers.item(-1), run.scanned.last_counter
        self._progress.note_run(run)
        if isinstance(kind, Kind):
            offset = run.scanned.first_counter - numbers.item(0)
            # The core gives 0 for a counter that the header lacks.
            is_known = run.scanned.first_counter and offset == self._last_counter - self._last_index
            kind = kind._replace(
                metadata=self._metadata, port=self._port, counter_offset=offset if is_known else None
            )
        run.give(kind, events)

    def end_series(self, events: list[Event], *, inferred: bool = False) -> None:
        # slsReceiver can repeat its end message on request, so only the first one counts.
        if self._key is not None:
            events.append(End(self._key, inferred, self._progress.least_frames))
        self._key, self._progress = None, _Progress()


class SynchronizerStream:
    """One PUSH socket for all ports.

    A start or end message has a part for each receiver. An image has a header and pixels for each port.
    """

    def __init__(self) -> None:
        self._progress = _Progress()
        self._outline = b""
        self._kinds: dict[int, Kind] = {}
        """By position in the messages of that outline, with what the first of them says of each port."""

    def read_images(self, run: Run, events: list[Event]) -> None:
        self._progress.note_run(run)
        if run.outline != self._outline:
            self._outline, self._kinds = run.outline, {}
        for channel, kind in enumerate(_read_synchronizers_outline(run.outline)):
            if isinstance(kind, Unreadable):
                events += [kind] * run.length
            elif isinstance(kind, Kind):
                if channel not in self._kinds:
                    header = json_object(run.messages.part(run.first_parts[2 * channel])) or {}
                    counter = whole_number(header.get("frameNumber"))
                    offset = None if counter is None else counter - run.numbers(channel).item(0)
                    self._kinds[channel] = kind._replace(port=_read_port(header), counter_offset=offset)
                run.give(self._kinds[channel], events, channel)
            else:
                run.give(kind, events, channel)

    def read_series_message(
        self, messages: Messages, parts: range, header: dict[str, Any], events: list[Event]
    ) -> None:
        if header["htype"] == "header":
            events.append(_read_start([json_object(messages.part(part)) or {} for part in parts]))
        else:
            events.append(End(_SYNCHRONIZED_KEY, least_frames=self._progress.least_frames))
        self._progress, self._kinds = _Progress(), {}


@cached_by_outline
def _read_receivers_outline(text: bytes, channel: str) -> Kind | BadFrame:
    outline = read_json(memoryview(text))
    if "unnumbered" in outline:
        raise FormatError(_UNNUMBERED)
    key = SeriesKey(FAMILY, whole_number(outline.get("fileIndex")))
    try:
        layout = _layout(outline.get("shape"), outline.get("bitmode"))
        if "no_pixels" in outline:
            raise FormatError("the message has no pixels")
    except FormatError as error:
        return BadFrame(key, channel, None, str(error))
    return _marked(Kind(key, channel, layout), outline)


@cached_by_outline
def _read_synchronizers_outline(text: bytes) -> list[Kind | BadFrame | Unreadable]:
    outline = read_json(memoryview(text))
    if "too_many" in outline:
        raise FormatError(f"slsFrameSynchronizer's message has more than {MAX_CHANNELS} modules")
    return list(map(_read_module, outline["modules"]))


def _read_module(outline: dict[str, Any]) -> Kind | BadFrame | Unreadable:
    if (port := whole_number(outline.get("port"))) is None:
        return Unreadable("a module in slsFrameSynchronizer's message has no header with its port")
    if "unnumbered" in outline:
        return Unreadable(_UNNUMBERED)
    try:
        # Only the start message has the depth, and that may have gone to another connection.
        pixels = math.prod(_layout(outline.get("shape"), 8).shape)
        bits, remainder = divmod(8 * outline["size"], pixels)
        if remainder or bits not in (4, 8, 12, 16, 32):
            raise FormatError(f"{outline['size']} bytes are not {pixels} pixels of 4, 8, 12, 16 or 32 bits")
        layout = _layout(outline["shape"], bits)
    except FormatError as error:
        return BadFrame(_SYNCHRONIZED_KEY, str(port), None, str(error))
    return _marked(Kind(_SYNCHRONIZED_KEY, str(port), layout), outline)


def _marked(kind: Kind, outline: dict[str, Any]) -> Kind:
    return kind._replace(damaged="damaged" in outline, high_gain=outline.get("high_gain"))


def _read_port(header: dict[str, Any]) -> PortHeader:
    row, column, detector_type = (whole_number(header.get(name)) for name in ("row", "column", "detType"))
    cell = None if row is None or column is None else (row, column)
    return PortHeader(cell, bool(header.get("flipRows")), detector_type)


def _read_start(receivers: list[dict[str, Any]]) -> Start:
    listed = (one["udpPorts"] for one in receivers if isinstance(one.get("udpPorts"), list))
    ports = [port for own in listed for port in map(whole_number, own) if port is not None][:MAX_CHANNELS]
    metadata = {key: value for key, value in receivers[0].items() if key != "htype"} | {"udpPorts": ports}
    start = Start(SeriesKey(SYNCHRONIZED, whole_number(metadata.get("fileIndex"))), None, plain(metadata))
    start.channels = tuple(dict.fromkeys(map(str, ports))) or start.channels
    return start


def _layout(shape: Any, bits: Any) -> Layout:
    name, codec = _DEPTHS.get(whole_number(bits) or 0, (f"uint{bits}", Codec.RAW))
    return make_layout(shape[::-1] if isinstance(shape, list) else shape, dtype_named(name), codec)
