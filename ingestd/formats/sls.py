"""slsReceiver's stream: one PUB socket for each port, no start message, and an end message on every port."""

import math
from typing import Any

from ingestd.formats.events import (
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
    dtype_named,
    make_layout,
    whole_number,
)
from ingestd.formats.headers import FrameFields

FAMILY = Family("sls", has_start=False, ends_each_connection=True)

_CLOCK_HZ = 10_000_000


class Sls:
    def __init__(self, channel: str, fields: FrameFields) -> None:
        self._channel = channel
        self._fields = fields
        self._key: SeriesKey | None = None
        self._last_index = self._last_counter = 0

    def read(self, messages: Messages, index: int, header: dict[str, Any], events: list[Parsed]) -> None:
        if not header.get("data", 1):
            # slsReceiver can repeat its end message on request, so only the first one counts.
            if self._key is not None:
                events.append(End(self._key))
            self._key = None
            return
        number = whole_number(header.get("frameIndex"))
        if number is None:
            raise FormatError("an sls image has no frameIndex")
        key = SeriesKey(FAMILY, whole_number(header.get("fileIndex")))
        counter = whole_number(header.get("frameNumber")) or 0
        # A PUB socket may drop the end message. A new series then shows in frameIndex starting again while
        # the detector's own counter, frameNumber, runs on.
        began_again = number <= self._last_index and counter > self._last_counter
        if self._key is not None and (key != self._key or began_again):
            events.append(End(self._key, inferred=True))
        self._key, self._last_index, self._last_counter = key, number, counter

        parts = messages.parts_of(index)
        try:
            layout = _layout(header)
            if len(parts) < 2:
                raise FormatError("the message has no pixels")
        except FormatError as error:
            events.append(BadFrame(key, self._channel, number, str(error)))
            return
        ticks = whole_number(header.get("timestamp"))
        seconds = math.nan if ticks is None else ticks / _CLOCK_HZ
        fields = self._fields.read(header, header.get("addJsonHeader")) if self._fields else ()
        events.append(
            Frame(Kind(key, self._channel, layout), number, seconds, *messages.place(parts[1]), fields)
        )


def _layout(header: dict[str, Any]) -> Layout:
    shape, bits = header.get("shape"), header.get("bitmode")
    shape = shape[::-1] if isinstance(shape, list) else shape
    if bits == 4:
        return make_layout(shape, dtype_named("uint8"), Codec.NIBBLES)
    return make_layout(shape, dtype_named(f"uint{bits}"), Codec.RAW)
