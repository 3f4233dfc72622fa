"""A series whose ports are joined into one channel, and the tracker that makes such series."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.assembly import Assembly
from ingestd.calibration.placing import PortHeader, module_of, place_ports
from ingestd.config.detector import Detector
from ingestd.formats.events import (
    DEFAULT_CHANNEL,
    PACKED_BITS,
    BadFrame,
    Frames,
    Kind,
    Layout,
    SeriesKey,
    Start,
    assembled_table,
)
from ingestd.series.connection import TrackedConnection
from ingestd.series.decisions import Decision, Joined, Released, Table
from ingestd.series.join import Join
from ingestd.series.membership import Item
from ingestd.series.series import Counters, Series
from ingestd.series.tracker import Rules, Tracker

# The frames of one decision keep each other's slots, so many at once would keep those from the ports.
_JOINED_BYTES = 32 << 20
_CHANNELS = (DEFAULT_CHANNEL,)


class _Part(NamedTuple):
    """One port's part of a frame."""

    token: int
    offset: int
    frames: Frames
    row: int


class _Whole(NamedTuple):
    number: int
    parts: dict[str, _Part]
    kind: tuple[Layout, bool | None] | None
    """The parts' layout and gain mode. None if there is no sound part."""
    is_damaged: bool


class AssembledSeries(Series):
    """Its one ledger counts whole frames. What the tracker asks about single messages goes to `by_port`."""

    def __init__(
        self,
        ports: Series,
        counters: Counters,
        rules: Rules,
        settings: Detector,
        known: dict[str, PortHeader],
    ) -> None:
        """`known` has what ports have said in earlier series, which places one that is silent in this."""
        super().__init__(ports.key, ports.start, counters, ports.opened_at, rules.every)
        self.due_channels = _CHANNELS
        self.counter_offset: int | None = None
        """That of its first part."""
        self._ports = ports
        self._settings = settings
        self._known = known
        self._join: Join[_Part | str] = Join(settings.wait, self._is_new)
        self._headers: dict[str, PortHeader] = {}
        self._layouts: dict[Layout, Layout | None] = {}
        self._blamed: set[str] = set()
        self._has_mixed_exposures = False
        self._add_due_ports()

    @property
    def by_port(self) -> Series:
        return self._ports

    @property
    def waits_for_ports(self) -> bool:
        return bool(self._join.waiting)

    def join(self, start: Start, connection: int) -> bool:
        is_joined = super().join(start, connection)
        if self.due_channels != _CHANNELS:
            self._ports.due_channels, self.due_channels = self.due_channels, _CHANNELS
            self._add_due_ports()
        return is_joined

    def count_continuing(self, channel: str, numbers: NDArray[np.int64], connection: int) -> int:
        return self._ports.count_continuing(channel, numbers, connection)

    def is_restarted_by(self, frames: Frames, senders: int) -> bool:
        return self._ports.is_restarted_by(frames, senders)

    def admit(self, frames: Frames, connection: int) -> bool:
        count = len(frames)
        has_new = self._ports.admit(frames, connection)
        if (repeats := count - len(frames)) and frames.channel in self._ports.ledgers:
            self.mark_repeated(DEFAULT_CHANNEL, repeats)
        return has_new

    def admit_bad(self, bad: BadFrame) -> None:
        port, number = bad.channel, bad.number
        if port is not None and number is not None:
            ledger = self._ports.ledgers.get(port)
            is_first = ledger is None or ledger.count_unseen(np.array([number]))
            self._ports.admit_bad(bad)
            if is_first and port in self._ports.ledgers:
                self._note_port(port, None)
                self._join.add(port, number, bad.cause, self.active_at)

    def add_parts(self, table: Table) -> int:
        """Have admitted parts wait for the rest of their frames. Returns how many were in time."""
        token, frames = table
        port, add, now, taken = frames.channel, self._join.add, self.active_at, 0
        self._note_port(port, frames.port)
        if self.counter_offset is None:
            self.counter_offset = frames.counter_offset
        for row, (number, offset) in enumerate(
            zip(frames.numbers.tolist(), frames.offsets.tolist(), strict=True)
        ):
            taken += add(port, number, _Part(token, offset, frames, row), now)
        self._counters.late += len(frames) - taken
        return taken

    def take_ready(self, now: float, *, is_closing: bool = False) -> tuple[list[Joined], list[int]]:
        """Enter the frames that need wait no longer. Also returns the token of each of their parts."""
        ready = self._join.take_ready(() if is_closing else self._headers, now)
        tokens = [part.token for _, parts in ready for part in parts.values() if isinstance(part, _Part)]
        wholes = itertools.starmap(self._judge, ready)
        alike = itertools.groupby(wholes, lambda whole: (whole.kind, whole.is_damaged))
        return [joined for _, run in alike for joined in self._enter_wholes(list(run))], tokens

    def _add_due_ports(self) -> None:
        for port in self._ports.due_channels:
            # That is the channel of a start message which lists no ports.
            if port != DEFAULT_CHANNEL:
                self._note_port(port, None)

    def _note_port(self, port: str, header: PortHeader | None) -> None:
        if port not in self._headers or (header and header != self._headers[port]):
            self._headers[port] = self._known[port] = header or self._known.get(port, PortHeader())
            self._layouts.clear()

    def _is_new(self, number: int) -> bool:
        return bool(self.ledgers[DEFAULT_CHANNEL].count_unseen(np.array([number])))

    def _judge(self, number: int, given: dict[str, _Part | str]) -> _Whole:
        """Leave out the parts that cannot be used, and warn of each port that the frame then lacks."""
        parts = {port: part for port, part in given.items() if isinstance(part, _Part)}
        kinds = [(part.frames.layout, part.frames.high_gain) for part in parts.values()]
        kind = kinds[0] if kinds else None
        if kind and kinds.count(kind) < len(kinds):
            kind = Counter(kinds).most_common(1)[0][0]
            parts = {port: parts[port] for port, own in zip(parts, kinds, strict=True) if own == kind}
        is_short = len(parts) < len(self._headers)
        for port in self._headers.keys() - parts.keys() - self._blamed if is_short else ():
            self._blamed.add(port)
            self.warn("ports", self._lack_of(port, number, given.get(port)))
        is_damaged = self._mixes_exposures(number, parts) or is_short
        return _Whole(number, parts, kind, is_damaged or any(part.frames.damaged for part in parts.values()))

    def _mixes_exposures(self, number: int, parts: dict[str, _Part]) -> bool:
        """Whether the parts differ in `frameNumber`, which is warned of.

        Each port counts `frameIndex` from the first frame that it has caught, and series need not differ in
        `fileIndex`, so the frame's number does not prove that. Such parts are kept, since it may also be only
        the modules' counters that differ.
        """
        offsets = {port: part.frames.counter_offset for port, part in parts.items()}
        if len(set(offsets.values()) - {None}) < 2:
            return False
        if not self._has_mixed_exposures:
            self._has_mixed_exposures = True
            [(usual, _)] = Counter(sorted(one for one in offsets.values() if one is not None)).most_common(1)
            odd = ", ".join(port for port, offset in offsets.items() if offset not in (None, usual))
            self.warn(
                "ports",
                f"Port {odd} gave frame {number} another frameNumber than the other ports, so frames may mix "
                "parts of different exposures: see `damaged`. Its receiver may have missed the first frames. "
                "If this recurs, give all modules the same nextframenumber.",
            )
        return True

    def _lack_of(self, port: str, number: int, given: _Part | str | None) -> str:
        if given is None:
            cause = f"did not send its part of frame {number} within {self._settings.wait:g} s of the others"
            remedy = "Check its module and its receiver or, if it is only late, raise detector.wait."
        else:
            fault = given if isinstance(given, str) else "its shape, depth or gain mode is not the others'"
            cause, remedy = f"sent an unusable part of frame {number} ({fault})", "Check its settings."
        return (
            f"Port {port} {cause}. Its pixels are invalid in the frames that lack it: see `damaged`. {remedy}"
        )

    def _enter_wholes(self, wholes: list[_Whole]) -> Iterator[Joined]:
        _, _, kind, is_damaged = wholes[0]
        if not kind or not (layout := self._assembled(kind[0])):
            cause = "the assembled frame would be too large" if kind else "no port sent a sound part"
            for whole in wholes:
                super().admit_bad(BadFrame(self.key, DEFAULT_CHANNEL, whole.number, cause))
            return
        assert layout.assembly
        own = Kind(self.key, DEFAULT_CHANNEL, layout, damaged=is_damaged, high_gain=kind[1])
        step = max(1, _JOINED_BYTES // layout.frame_bytes)
        for first in range(0, len(wholes), step):
            frames = Frames(own, _table(wholes[first : first + step], layout.assembly))
            if super().admit(frames, 0):
                yield Joined(self.uid, frames)

    def _assembled(self, layout: Layout) -> Layout | None:
        if layout not in self._layouts:
            types = (header.detector_type for header in self._headers.values())
            detector_type = next((one for one in types if one is not None), None)
            bits = PACKED_BITS.get(layout.codec, 8 * layout.dtype.itemsize)
            module = module_of(layout.shape, bits, detector_type, is_quad=bool(self.metadata.get("quad")))
            assembly, warnings = place_ports(self._settings, module, _grid(self.metadata), self._headers)
            for text in warnings:
                self.warn("modules", text)
            self.assembly = assembly or self.assembly
            # A sender that keeps changing its shape must not fill the memory.
            self._layouts = {layout: assembly and layout._replace(shape=assembly.shape, assembly=assembly)}
        return self._layouts[layout]


def _grid(metadata: dict[str, Any]) -> tuple[int, int] | None:
    match metadata.get("detshape"):
        case [int(across), int(down)] if across > 0:
            return down, across
    return None


def _table(wholes: list[_Whole], assembly: Assembly) -> NDArray[np.void]:
    """A frame's time and fields are those of its first port that has a part."""
    parts = [[whole.parts.get(port.name) for port in assembly.ports] for whole in wholes]
    firsts = [next(filter(None, own)) for own in parts]
    places = [[part[:2] if part else (-1, 0) for part in own] for own in parts]
    return assembled_table(
        np.concatenate([one.frames.rows[one.row : one.row + 1] for one in firsts]), places, assembly
    )


class AssemblingTracker(Tracker):
    """For an sls detector it gives `Joined` and not `Assigned`, and releases tables only after that."""

    def __init__(self, rules: Rules, counters: Counters, settings: Detector) -> None:
        super().__init__(rules, counters)
        self._settings = settings
        self._known_ports: dict[str, PortHeader] = {}
        self._waiting_parts: Counter[int] = Counter()
        self._to_release: list[int] = []

    @property
    def has_timers(self) -> bool:
        return super().has_timers or any(series.waits_for_ports for series in self.open)

    def _new_series(self, key: SeriesKey, start: Start | None, counters: Counters) -> Series:
        if key.family.name != "sls":
            series = super()._new_series(key, start, counters)
            series.warn(
                "modules",
                f"Its format is {key.family.name}, and only sls has ports to assemble. Leave out detector.",
            )
            return series
        ports = super()._new_series(key, start, Counters())
        self._known_ports = {
            name: one for name, one in self._known_ports.items() if name in ports.due_channels
        }
        return AssembledSeries(ports, counters, self._rules, self._settings, self._known_ports)

    def _place(self, item: Item, connection: TrackedConnection, *, may_wait: bool) -> None:
        # A part goes to the series that has its counter. A port that has missed a whole series would
        # otherwise stay one behind, for as long as series follow each other closely.
        if isinstance(item, Table) and (offset := item.frames.counter_offset) is not None:
            alike = [one for one in self._open_with(item.frames.key) if isinstance(one, AssembledSeries)]
            own = next((at for at, series in enumerate(alike) if series.counter_offset == offset), 0)
            for series in alike[:own]:
                if series.counter_offset is not None:
                    series.left_by.add(connection.number)
        super()._place(item, connection, may_wait=may_wait)

    def _assign(self, series: Series, table: Table) -> None:
        if not isinstance(series, AssembledSeries):
            super()._assign(series, table)
        elif taken := series.add_parts(table):
            self._waiting_parts[table.token] += taken

    def _close(self, series: Series, reason_without_end: str) -> None:
        self._join_ready(series, is_closing=True)
        super()._close(series, reason_without_end)

    def _act_on_timers(self) -> None:
        for series in self.open:
            self._join_ready(series)
        super()._act_on_timers()

    def _take_decisions(self) -> list[Decision]:
        decisions = super()._take_decisions()
        tokens = self._to_release + [one.token for one in decisions if isinstance(one, Released)]
        self._to_release = [token for token in tokens if token in self._waiting_parts]
        released = (Released(token) for token in tokens if token not in self._waiting_parts)
        return [*(one for one in decisions if not isinstance(one, Released)), *released]

    def _join_ready(self, series: Series, *, is_closing: bool = False) -> None:
        if isinstance(series, AssembledSeries) and series.waits_for_ports:
            joined, tokens = series.take_ready(self._now, is_closing=is_closing)
            self._decisions += joined
            self._waiting_parts -= Counter(tokens)


def new_tracker(rules: Rules, counters: Counters, detector: Detector | None) -> Tracker:
    return AssemblingTracker(rules, counters, detector) if detector else Tracker(rules, counters)
