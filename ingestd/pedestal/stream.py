"""Hands the frames of one endpoint or capture to their ports, and counts those that never came."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ingestd.formats.events import BadFrame, End, FormatError, Frames, Messages, SeriesKey, Start
from ingestd.formats.host_decode import decode_into
from ingestd.formats.parser import Parser
from ingestd.pedestal.darks import Darks, Header

# Before release 7 of slsDetectorPackage, `detSpec3` was called `debug`.
_FIELDS = {name: f"header.{name}" for name in ("detSpec3", "debug", "row", "column")}


@dataclass
class DarkRun:
    """The ports of a run, in the order in which they became known."""

    ports: dict[str, Darks] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def port(self, name: str) -> Darks:
        if name not in self.ports:
            self.ports[name] = Darks(name)
        return self.ports[name]


class DarkStream:
    """One sender's messages.

    Parameters
    ----------
    origin
        The endpoint or file, for messages.
    port
        The channel of slsReceiver's frames, which do not name their own.
    format, every
        As in the configuration's `input`.
    """

    def __init__(self, run: DarkRun, origin: str, port: str, format: str, every: int) -> None:
        self.origin = origin
        self.series_ended = 0
        self._run, self._port, self._every = run, port, every
        self._parser = Parser(format, port, _FIELDS)
        self._ports: dict[str, Darks] = {}
        self._numbers: defaultdict[str, set[int]] = defaultdict(set)
        self._key: SeriesKey | None = None
        self._expected = 0
        self._unreadable, self._first_cause = 0, ""

    @property
    def ports(self) -> list[Darks]:
        return list(self._ports.values())

    @property
    def has_all_stages(self) -> bool:
        """Whether any of its ports has. They share their messages, so no other can still catch up."""
        return any(not port.missing_stages for port in self.ports)

    def read(self, parts: Sequence[bytes | memoryview], is_last: Callable[[], bool] = lambda: False) -> bool:
        """Take one message. At the end of a series, `is_last` is asked; returns whether it said yes."""
        sizes = np.array([len(part) for part in parts], np.int64)
        ends = sizes.cumsum()
        view = memoryview(b"".join(parts))
        for event in self._parser.parse(Messages(view, ends - sizes, ends, np.array([0, len(parts)])))[0]:
            if isinstance(event, Frames):
                self._read_frames(event, view)
            elif isinstance(event, Start):
                self._end_series()
                self._expected = event.expected or 0
                if event.key.family.name == "sls":
                    # The synchronizer announces its ports, so one that never sends a frame is known too.
                    for name in event.metadata["udpPorts"]:
                        self._port_named(str(name))
            elif isinstance(event, End):
                # If the end message was lost, the next series' first frame follows. It is not wanted then.
                if self._end_series(event.least_frames) and is_last():
                    return True
            elif isinstance(event, BadFrame):
                self._key = event.key
                port = self._port_named(event.channel or self._port)
                if self._is_new(port, event.number):
                    port.damaged += 1
            else:
                self._unreadable += 1
                self._first_cause = self._first_cause or event.cause
        return False

    def close(self) -> None:
        if self._end_series():
            self._run.warnings.append(f"the last series of {self.origin} had no end, so it may be cut short")
        if self._unreadable:
            self._run.warnings.append(
                f"unreadable messages of {self.origin}: {self._unreadable}; the first: {self._first_cause}"
            )
        if not self._ports:
            self._run.port(self._port)

    def _port_named(self, name: str) -> Darks:
        return self._ports.setdefault(name, self._run.port(name))

    def _is_new(self, port: Darks, number: int | None) -> bool:
        if number is None or number < 0:
            return True
        if number in self._numbers[port.name]:
            port.repeated += 1
            return False
        self._numbers[port.name].add(number)
        return True

    def _read_frames(self, frames: Frames, view: memoryview) -> None:
        if self._key not in (None, frames.key):
            self._end_series()
        self._key = frames.key
        port, layout = self._port_named(frames.channel), frames.layout
        source = view if frames.joined is None else memoryview(frames.joined)
        for number, _, offset, size, fields in frames.rows.tolist():
            if not self._is_new(port, number):
                continue
            if frames.damaged:
                port.damaged += 1
                continue
            pixels = np.empty(layout.frame_bytes, np.uint8)
            try:
                decode_into(pixels, source[offset : offset + size], layout)
            except FormatError:
                port.damaged += 1
            else:
                port.add(pixels.view(layout.dtype).reshape(layout.shape), _header(frames.high_gain, *fields))

    def _end_series(self, least_frames: int = 0) -> bool:
        """Returns whether one was open."""
        if self._key is None:
            return False
        numbers = set().union(*self._numbers.values())
        first = 0 if self._key.family.counts_from_zero else min(numbers, default=0)
        length = max(max(numbers, default=-1) + 1 - first, least_frames, self._expected)
        for port in self.ports:
            port.lost += max(-(-length // self._every) - len(self._numbers[port.name]), 0)
        self._numbers.clear()
        self._key, self._expected = None, 0
        self.series_ended += 1
        return True


def _header(high_gain: bool | None, word: float, old_word: float, row: float, column: float) -> Header:
    place = (int(row), int(column)) if math.isfinite(row + column) else None
    word = old_word if math.isnan(word) else word
    # The parser gives the gain mode only for a JUNGFRAU. Other detectors use the word for other things.
    if high_gain is None or not math.isfinite(word):
        return Header(place=place)
    return Header(high_gain, int(word) >> 12 & 3, int(word) >> 8 & 15, place)
