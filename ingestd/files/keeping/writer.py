"""Decides which of a data path's frames go to disk, and by which thread."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ingestd.config.files import NO_FRAMES, Files, flag_of
from ingestd.config.quantities import GIB, MIB
from ingestd.device.frame_group import FrameGroup
from ingestd.files.keeping.flags import flags_in
from ingestd.files.keeping.lanes import Lane, SeriesPlan, Syncer
from ingestd.files.keeping.names import ChannelStems
from ingestd.files.keeping.outcomes import DataClosed, FileOutcome, Undecodable, Vetoed
from ingestd.files.keeping.periods import update_period_s
from ingestd.files.keeping.stored_form import Treatment
from ingestd.files.keeping.verdicts import VERDICT, AwaitingVerdict, Held
from ingestd.formats.events import Frames
from ingestd.pipeline.accounts import Named
from ingestd.pipeline.chains import ChainCache
from ingestd.pipeline.outcomes import Dropped, Finished, Outcome, Processed, Source, Warned
from ingestd.receive.ring import Slot
from ingestd.receive.span import Span
from ingestd.series.decisions import Opened
from ingestd.series.series import SeriesInfo

FILES = "files"
"""The holder of the leases on frames that wait for the disk."""
LANES_PER_CONNECTION = 3
"""One thread writes to the page cache at less than half the rate that one connection can bring."""
_MOST_CONNECTIONS = 8
_KEEPING_UP_BYTES = 4 * MIB
# Both are uncompressed. Lanes take turns by file where each has a range of frames, and they then work at the
# same time only if the ring holds most of a file.
_APPENDED_FILE_BYTES, _RANGE_FILE_BYTES = 4 * GIB, 2 * GIB
_MOST_FRAMES_PER_FILE = 1 << 18
# Smaller frames are too many for a master to list one by one.
_LEAST_SPREAD_BYTES = MIB


@dataclass
class _Series:
    info: SeriesInfo
    plan: SeriesPlan
    frames: str
    counts_from_zero: bool
    flag: tuple[str, str] | None
    awaiting: dict[str, AwaitingVerdict] = field(default_factory=lambda: defaultdict(AwaitingVerdict))
    homes: dict[Source, tuple[int, int]] = field(default_factory=dict)
    """For each kind of frame, the connection and the number of its first."""


class FrameWriter:
    """It belongs to the thread that drives the Processor, and never waits for the disk."""

    def __init__(
        self, settings: Files, wake: Callable[[], None], *, connections: int = 1, gets_all_frames: bool = True
    ) -> None:
        """`wake` is called from other threads when there are outcomes.

        `gets_all_frames` is false for a cluster's worker, and for a stream of every n-th frame.
        """
        self.unfinished = 0
        """How many series have had no `DataClosed`."""
        self._settings = settings
        self._wake = wake
        self._connections = connections
        self._gets_all_frames = gets_all_frames
        self._series: dict[str, _Series] = {}
        self._unnamed: dict[str, SeriesPlan] = {}
        self._outcomes: deque[FileOutcome] = deque()
        self._syncer = Syncer(self._tell)
        self._lanes: dict[tuple[int, int], Lane] = {}

    @property
    def has_outcomes(self) -> bool:
        return bool(self._outcomes)

    def open(self, opened: Opened) -> None:
        uid, key, start = opened.series
        counts_from_zero = key.family.counts_from_zero or bool(start and start.expected)
        self._unnamed[uid] = plan = SeriesPlan(uid)
        self._series[uid] = _Series(
            opened.series, plan, opened.frames, counts_from_zero, flag_of(opened.frames)
        )
        self.unfinished += 1

    def name(self, named: Named) -> None:
        plan = self._unnamed.pop(named.series_uid, None)
        if plan and named.stem:
            plan.stems.set_result(ChannelStems(named.stem, named.channels))
        elif plan:
            plan.stems.set_exception(OSError(named.failure))

    def add(self, series_uid: str, group: FrameGroup, span: Span | None, chains: ChainCache) -> None:
        """Without a flag they are written at once, so that a slow device does not keep them from the disk."""
        if (series := self._series[series_uid]).frames != NO_FRAMES:
            held = Held(group.frames, group.lease.share(VERDICT), span, chains)
            series.awaiting[held.frames.channel].add(held)
            if not series.flag:
                self._write(series, held, held.frames)

    def note(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Act on a Processor's outcomes. Returns warnings, which are to be recorded before them."""
        warnings: list[Outcome] = []
        for outcome in outcomes:
            series = self._series.get(outcome.series_uid)
            if series and isinstance(outcome, Processed):
                warnings += self._note_batch(series, outcome)
            elif series and isinstance(outcome, Dropped):
                for held, _ in series.awaiting[outcome.channel].take(outcome.frames):
                    self._keep_in_doubt(series, held)
            elif series and isinstance(outcome, Finished):
                self._close(outcome.series_uid)
        return warnings

    def give_up_verdicts(self, slots: Collection[Slot]) -> None:
        """Let go of these slots without waiting for the device. Their frames are kept."""
        for series in self._series.values():
            for awaiting in series.awaiting.values():
                for held in awaiting.take_where(lambda held: any(slot in slots for slot in held.lease.slots)):
                    self._keep_in_doubt(series, held)

    def close_all(self) -> None:
        """Close the series that will get no `Finished`. No more names will come either."""
        for uid in list(self._series):
            self._close(uid)
        for uid in list(self._unnamed):
            self.name(Named(uid, None, (), "the daemon stopped before the files had a name"))

    def take_outcomes(self) -> list[FileOutcome]:
        outcomes = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
        self.unfinished -= sum(isinstance(outcome, DataClosed) for outcome in outcomes)
        return outcomes

    def shut_down(self) -> None:
        """End the threads. No series may be unfinished."""
        for lane in self._lanes.values():
            lane.shut_down()
        self._syncer.shut_down()

    def _tell(self, outcome: FileOutcome) -> None:
        self._outcomes.append(outcome)
        self._wake()

    def _note_batch(self, series: _Series, batch: Processed) -> list[Warned]:
        uid, corrupt = batch.series_uid, np.zeros(len(batch.frames), bool)
        corrupt[list(batch.corrupt)] = True
        flags = flags_in(batch, series.flag) if series.flag else None
        kept: NDArray[np.bool_] = ~corrupt if flags is None else flags & ~corrupt
        vetoed = 0
        for held, positions in series.awaiting[batch.source.channel].take(batch.frames):
            if batch.corrupt and (messages := held.messages_of(corrupt[positions])):
                self._outcomes.append(Undecodable(uid, messages))
            if series.flag:
                vetoed += int(np.count_nonzero(~(kept[positions] | corrupt[positions])))
                self._write(series, held, held.chosen(kept[positions]))
        if vetoed:
            self._outcomes.append(Vetoed(uid, vetoed))
        for lane in series.plan.open_lanes if batch.corrupt else ():
            lane.remove(series.plan, batch.source, batch.frames[corrupt])
        if not series.flag or flags is not None:
            return []
        text = (
            f"{series.frames} is no array with one number a frame, so every frame is kept. "
            "Correct output.files.frames."
        )
        return [Warned(uid, text)]

    def _keep_in_doubt(self, series: _Series, held: Held) -> None:
        if series.flag:
            self._write(series, held, held.frames)

    def _write(self, series: _Series, held: Held, frames: Frames) -> None:
        if not len(frames):
            return
        frame_bytes, connection = frames.layout.frame_bytes, held.span.connection.number if held.span else 0
        home, first = series.homes.setdefault(Source.of(frames), (connection, frames.numbers.item(0)))
        # Linux lets one thread at a time write to a file, so each connection gets files of its own.
        is_spread = (
            self._connections > 1 and frame_bytes >= _LEAST_SPREAD_BYTES and not frames.layout.assembly
        )
        is_spread &= not (series.flag or self._settings.frames_per_file)
        is_appended = is_spread or series.flag or not self._gets_all_frames
        file_bytes = _APPENDED_FILE_BYTES if is_appended else _RANGE_FILE_BYTES
        per_file = self._settings.frames_per_file or min(_MOST_FRAMES_PER_FILE, file_bytes // frame_bytes)
        first_frame = None if is_appended else 0 if series.counts_from_zero else first - first % per_file
        owner = (connection if is_spread else home) % _MOST_CONNECTIONS
        treatment = Treatment(series.info, held.chains, self._settings.pixels == "photons")
        turns: Iterable[tuple[int, Frames]] = [(0, frames)]
        # A lane that encodes frames anew has large buffers on the device, so it gets no second one.
        if not (treatment.wants_photons or frames.layout.assembly):
            if first_frame is not None:
                turns = _by_turn_of_file(frames, first_frame, per_file)
            elif is_spread:
                turns = [(self._freest_turn(owner), frames)]
        for turn, own in turns:
            if (owner, turn) not in self._lanes:
                commit_s = update_period_s(self._connections)
                self._lanes[owner, turn] = Lane(len(self._lanes), self._syncer, self._tell, commit_s)
            group = FrameGroup(own, held.lease.share(FILES))
            self._lanes[owner, turn].write(series.plan, group, treatment, per_file, first_frame)

    def _freest_turn(self, owner: int) -> int:
        """The first lane while that keeps up, since each further one adds files."""
        lanes = (self._lanes.get((owner, turn)) for turn in range(LANES_PER_CONNECTION))
        waiting = [max(_KEEPING_UP_BYTES, lane.unwritten_bytes if lane else 0) for lane in lanes]
        return waiting.index(min(waiting))

    def _close(self, series_uid: str) -> None:
        series = self._series.pop(series_uid)
        for awaiting in series.awaiting.values():
            for held in awaiting.take_where(lambda _: True):
                self._keep_in_doubt(series, held)
        if not (lanes := list(series.plan.open_lanes)):
            self._syncer.conclude(series.plan, None)
        for lane in lanes:
            lane.close(series.plan)


def _by_turn_of_file(frames: Frames, first_frame: int, per_file: int) -> Iterator[tuple[int, Frames]]:
    """Lanes take turns by file. One can then begin the next file while another is still behind."""
    turns = (frames.numbers - first_frame) // per_file % LANES_PER_CONNECTION
    for turn in range(LANES_PER_CONNECTION):
        if count := np.count_nonzero(is_own := turns == turn):
            yield turn, frames if count == len(frames) else Frames(frames.kind, frames.rows[is_own])
