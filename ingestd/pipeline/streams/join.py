"""Decides which series a side stream's values belong to, and looks them up for its frames.

The values with one label (a `series` number, or none) form a sequence of runs, and the series that could take
them form another. The two are paired in order. Where the pairing is in doubt, the frames get NaN.
"""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cachetools import FIFOCache
from numpy.typing import NDArray

from ingestd.config.streams import SideStream
from ingestd.pipeline.streams.messages import PAGE_FRAMES, Block
from ingestd.pipeline.streams.run import Run
from ingestd.series.series import Series

STORED_BYTES = 64_000_000
MAX_RUNS = 1024
_LEAST_KEEP_S = 10.0


@dataclass
class Arrivals:
    """What a join shares with the thread that reads its stream."""

    blocks: deque[Block] = field(default_factory=deque)
    connected: bool = False
    connects: int = 0
    messages: int = 0
    malformed: int = 0
    last_error: str | None = None
    storing_s: float = 0.0
    """The CPU time that storing blocks has taken. The reader writes all the rest."""


@dataclass(eq=False)
class _Claim:
    """A series whose end has not been published."""

    series: Series
    connects: int
    """How often the stream had connected when the series opened."""
    run: Run | None = None
    may_have_lost_run: bool = False
    """A run just before it was taken for the late one of an earlier series."""
    warned_of: set[str] = field(default_factory=set)


class StreamJoin:
    """For the thread that keeps the ledgers, except for `arrivals` and `status`."""

    def __init__(self, name: str, settings: SideStream, every: int = 1) -> None:
        self.name = name
        self.settings = settings
        self.arrivals = Arrivals()
        self._every = every
        self._keep_s = max(_LEAST_KEEP_S, settings.wait)
        self._page_bytes = 8 * PAGE_FRAMES * len(settings.fields)
        self._now = self._expired_at = 0.0
        self._claims: dict[Series, _Claim] = {}
        self._runs: dict[Run, None] = {}
        """All that may have pages, the oldest first."""
        self._current: dict[int | None, Run] = {}
        self._early: list[Run] = []
        self._unserved: FIFOCache[int | None, tuple[_Claim, float]] = FIFOCache(MAX_RUNS)
        """For each label, the last series if it has ended without a run, and when."""
        self._late_at: float | None = None
        self._last_label: int | None = None
        self._pages = self._malformed = self._values = self._joined = self._missing = 0

    def status(self) -> dict[str, Any]:
        arrivals = self.arrivals
        return {
            "endpoint": str(self.settings.endpoint),
            "connected": arrivals.connected,
            "messages": arrivals.messages,
            "malformed": arrivals.malformed,
            "last_error": arrivals.last_error,
            "received": self._values,
            "joined": self._joined,
            "missing": self._missing,
            "stored_bytes": self._pages * self._page_bytes,
        }

    def open(self, series: Series) -> None:
        claim = self._claims[series] = _Claim(series, self.arrivals.connects)
        claim.may_have_lost_run = self._late_at is not None and self._now - self._late_at < self._keep_s
        self._late_at = None
        for label in dict.fromkeys([series.key.number, None]):
            if (run := self._current.get(label)) and run.series:
                self._count_restarts(run)
                run.has_successor = True
            if not claim.run and (early := next((one for one in self._early if one.label == label), None)):
                self._early.remove(early)
                self._pair(claim, early)

    def close(self, series: Series) -> None:
        """Its end is being published."""
        claim = self._claims.pop(series)
        for label in {series.key.number, None} if series.ledgers else ():
            if claim.run:
                self._unserved.pop(label, None)
            else:
                self._unserved[label] = claim, self._now
        if claim.run:
            self._forget_if_unused(claim.run)

    def advance(self, elapsed_s: float) -> None:
        """Let time pass, and store the blocks that have arrived."""
        self._now += elapsed_s
        if self._now - self._expired_at >= 1:
            self._expire()
        arrivals = self.arrivals
        if count := len(arrivals.blocks):
            began_s = time.thread_time()
            for _ in range(count):
                self._add(arrivals.blocks.popleft())
            arrivals.storing_s += time.thread_time() - began_s
        if self._malformed != (malformed := arrivals.malformed):
            self._malformed = malformed
            for claim in self._claims.values():
                text = f"sent a message that was left out, since {arrivals.last_error}. Correct its sender."
                self._warn(claim, "malformed", text)

    def look_up(self, series: Series, frames: NDArray[np.int64]) -> tuple[NDArray[np.float64], bool]:
        """A row of values for each field, and whether waiting would change nothing."""
        claim, values = self._claims[series], np.full((len(self.settings.fields), len(frames)), np.nan)
        if not len(frames):
            return values, True
        if (run := claim.run or self._continued_run(claim)) is None:
            return values, False
        if run.is_ambiguous:
            return values, True
        run.read_into(values, frames)
        return values, not (run.may_be_resent or np.isnan(values).any())

    def note_published(
        self, series: Series, frames: NDArray[np.int64], values: NDArray[np.float64], *, is_early: bool
    ) -> None:
        """Count what `look_up` gave, and warn of what it lacks. `is_early`: there was no room to wait."""
        claim, lacking = self._claims[series], np.isnan(values)
        missing = frames[lacking.any(axis=0)]
        self._joined += len(frames) - len(missing)
        self._missing += len(missing)
        if claim.run and claim.run.has_conflicts:
            self._warn_of_conflict(claim)
        if len(missing):
            kind, cause = self._why_missing(claim, is_early=is_early)
            names = ", ".join(np.array(self.settings.fields)[lacking.any(axis=1)])
            text = (
                f"gave no {names} for some frames, the first being {missing.min()}, so they have NaN. {cause}"
            )
            self._warn(claim, f"{kind} {names}", text)

    def _why_missing(self, claim: _Claim, *, is_early: bool) -> tuple[str, str]:
        run, arrivals = claim.run, self.arrivals
        if (run.is_ambiguous or run.is_cut) if run else claim.may_have_lost_run:
            return "ambiguous", "Values came that may be another series'. Send `series` in each message."
        if run and run.has_overflowed:
            return "overflow", "Too many values came ahead of their frames to be kept. Send them later."
        if is_early:
            return "full", "Too many results were waiting for values. Send them sooner, or lower its `wait`."
        if not (run or arrivals.connected):
            return "late", f"Nothing is connected at {self.settings.endpoint}. Start its sender."
        cause = f"They did not come within {self.settings.wait:g} s. Check its sender, or raise its `wait`"
        if self._last_label is None:
            cause += ", and send `series` in each message"
        elif not run:
            cause += f"; its last values were for series {self._last_label}"
        return "late", f"{cause}."

    def _warn_of_conflict(self, claim: _Claim) -> None:
        text = (
            "sent different values for one frame, and the first were kept. If the others were for the next "
            "series, send `series` in each message."
        )
        self._warn(claim, "conflict", text)

    def _warn(self, claim: _Claim, kind: str, text: str) -> None:
        if kind not in claim.warned_of:
            claim.warned_of.add(kind)
            claim.series.warn("streams", f"input.streams.{self.name} {text}")

    def _add(self, block: Block) -> None:
        first, self._last_label = block.frames.item(0), block.series
        self._values += len(block.frames)
        if (run := self._current.get(block.series)) is None:
            run = self._begin_run(block)
        elif first <= run.highest:
            run = self._run_for_old_frames(run, block)
        elif run.label is None and run.has_successor and first - run.last > self._every:
            # The stream may have been away, and be back in the midst of the next series.
            run.is_cut |= not run.is_whole_at(first - 1)
        if not (run.is_ambiguous or run.is_cut) and self._has_page(run, first // PAGE_FRAMES):
            run.store(block)
        run.last, run.heard_at = block.frames.item(-1), self._now
        run.highest = max(run.highest, run.last)

    def _run_for_old_frames(self, run: Run, block: Block) -> Run:
        """Values for frames that the run has passed: a repeat, stragglers, or the next series' run."""
        first, (overlaps, differs) = block.frames.item(0), run.compare(block)
        claim = self._claims.get(run.series) if run.series else None
        if first <= run.last:
            is_restart = run.is_restarting = first <= run.first
            if run.may_be_resent and is_restart and differs and not run.has_successor:
                self._drop_pages(run)
                run.may_be_resent = run.is_restarting = False
                run.first, run.highest = first, -1
                return run
            # The rest of a series that still waits may come out of order, twice, or a field at a time.
            is_rest = bool(claim and run.pages) and not differs
            if overlaps:
                is_rest &= not run.is_whole_at(run.highest)
            else:
                is_rest &= first == run.first or not (run.has_successor or (is_restart and run.label is None))
            is_over = run.has_successor or bool(run.series and run.series.is_closed)
            is_repeat = overlaps and not differs
            if is_over and not is_rest and (is_restart or (run.has_successor and not is_repeat)):
                is_resent = is_repeat and self._now - run.heard_at < self._keep_s
                following = self._begin_run(block)
                following.may_be_resent = is_resent and following.series is None
                return following
        if differs:
            run.has_conflicts = True
            if claim:
                self._warn_of_conflict(claim)
        if run.is_restarting and (differs or (run.is_ambiguous and not run.may_be_late)):
            run.restarts = run.restarts + 1 if run.restarted_after == run.highest else 1
            run.is_restarting, run.restarted_after = False, run.highest
        return run

    def _count_restarts(self, run: Run) -> None:
        """Other values that began again when a run was whole may have been those of the next series.

        Each such run takes its turn, or those after it would be paired with series that are too early.
        """
        restarts, run.restarts = run.restarts, 0
        if restarts and run.is_whole_at(run.restarted_after) and self._now - run.heard_at < self._keep_s:
            for _ in range(min(restarts, MAX_RUNS)):
                doubtful = Run(run.label, run.first, run.heard_at, is_ambiguous=True, last=run.last)
                doubtful.highest = run.last
                self._early.append(doubtful)
                self._make_current(doubtful)

    def _begin_run(self, block: Block) -> Run:
        label = block.series
        if earlier := self._current.get(label):
            self._count_restarts(earlier)
        run = Run(label, block.frames.item(0), self._now)
        claims = [one for one in self._claims.values() if label in (None, one.series.key.number)]
        # A series that an earlier run has passed over gets none.
        served = max((index for index, one in enumerate(claims) if one.run), default=-1)
        waiting = [one for one in claims[served + 1 :] if one.series.ledgers or not one.series.is_closed]
        unserved, since = self._unserved.pop(label, (None, 0.0))
        if served >= 0 or self._now - since >= self._keep_s:
            unserved = None
        if waiting:
            claim = waiting[0]
            run.may_be_late = unserved is not None and unserved.connects == self.arrivals.connects
            may_be_early = claim.may_have_lost_run and claim.series.is_closed and label is None
            run.is_ambiguous = len(waiting) > 1 or run.may_be_late or may_be_early
            run.has_successor = claim is not claims[-1]
            self._pair(claim, run)
        elif unserved:
            run.series, run.is_ambiguous, run.may_be_late = unserved.series, True, True
            self._late_at = self._now if label is None else self._late_at
        else:
            run.is_ambiguous = any(one.label == label for one in self._early)
            self._early.append(run)
        self._make_current(run)
        return run

    def _pair(self, claim: _Claim, run: Run) -> None:
        claim.run, run.series = run, claim.series

    def _continued_run(self, claim: _Claim) -> Run | None:
        """Where frame numbers go on from one series to the next, so does the run."""
        run = self._current.get(None)
        if run and run.series and run.is_whole_at(claim.series.frame_span[0] - 1):
            self._pair(claim, run)
            run.has_successor = claim is not next(reversed(self._claims.values()))
        return claim.run

    def _make_current(self, run: Run) -> None:
        earlier, self._current[run.label] = self._current.get(run.label), run
        self._runs[run] = None
        if earlier:
            self._forget_if_unused(earlier)
        if len(self._runs) > MAX_RUNS + len(self._claims):
            self._forget(next(one for one in self._runs if one.series not in self._claims))

    def _expire(self) -> None:
        self._expired_at = self._now
        for run in [one for one in self._runs if self._now - one.heard_at >= self._keep_s]:
            # The last run without a label is kept, so that its rest is never taken for a new one.
            is_last = run.series is not None and run is self._current.get(None)
            if not (is_last or run.series in self._claims):
                self._forget(run)

    def _forget_if_unused(self, run: Run) -> None:
        if run.series and run.series not in self._claims and self._current.get(run.label) is not run:
            self._forget(run)

    def _forget(self, run: Run) -> None:
        self._drop_pages(run)
        self._runs.pop(run, None)
        if run.series is None:
            self._early.remove(run)
        if self._current.get(run.label) is run:
            del self._current[run.label]

    def _drop_pages(self, run: Run) -> None:
        self._pages -= len(run.pages)
        run.pages.clear()

    def _has_page(self, run: Run, number: int) -> bool:
        """Make the page if it is new and there is room."""
        if number not in run.pages:
            if (self._pages + 1) * self._page_bytes > STORED_BYTES and not self._make_room(run):
                run.has_overflowed = True
                return False
            run.pages[number] = np.full((len(self.settings.fields), PAGE_FRAMES), np.nan)
            self._pages += 1
        return True

    def _make_room(self, needy: Run) -> bool:
        """Free a page that frames have passed. Failing that, a series that is here goes before the rest."""
        stored = [run for run in self._runs if run.pages]
        for run in stored:
            oldest = next(iter(run.pages))
            if oldest < run.asked_page or (
                run is not needy and run.series and run.series not in self._claims
            ):
                del run.pages[oldest]
                self._pages -= 1
                return True
        if early := next((run for run in stored if run.series is None and run is not needy), None):
            self._drop_pages(early)
            early.has_overflowed = True
        return early is not None
