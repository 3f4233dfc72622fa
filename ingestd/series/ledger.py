"""What became of every frame of a series, in any order of arrival and in bounded memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.formats.events import MAX_FRAME_NUMBER
from ingestd.series.ranges import EVERY_FRAME, MAX_RANGES, NO_RANGES, Due, Ranges, gaps_in, ranges_of, union

PAGE_FRAMES = 1 << 14
MAX_PAGES = 64
DUPLICATE_WINDOW = (MAX_PAGES - 1) * PAGE_FRAMES
COUNTS = ("received", "processed", "dropped", "corrupt", "duplicate")

_ARRIVED, _FAILED = 1, 2
_FEW_FRAMES = 24
_DAMAGED_PIECES = 256


def _by_page(ascending: NDArray[np.int64]) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
    """Split frame numbers by page.

    Yields the page, its first position in `ascending`, and offsets within it.
    """
    start = 0
    while start < len(ascending):
        number = ascending.item(start) // PAGE_FRAMES
        stop = int(ascending.searchsorted(number * PAGE_FRAMES + (PAGE_FRAMES - 1), "right"))
        yield number, start, ascending[start:stop] - number * PAGE_FRAMES
        start = stop


class ChannelLedger:
    """The ledger of one channel of a series.

    Recent frames have a state byte each, in pages. To bound memory, the least recently used page is compacted
    into lists of ranges, and duplicates of its frames are then no longer noticed.
    """

    def __init__(self, expected: int | None, due: Due = EVERY_FRAME) -> None:
        self.expected = expected
        self.due = due
        self.has_undue_frames = False
        self.damaged = 0
        self._damaged: list[Ranges] = []
        self._damaged_is_whole = True
        self.received = self.processed = self.dropped = self.corrupt = self.duplicate = 0
        self.arrivals = 0
        """Like `received`, but `forget` does not lower it. Unnumbered frames are numbered from it."""
        self._distinct_expected = 0
        self._first: int | None = None
        self._last = -1
        self._pages: dict[int, bytearray] = {}
        self._seen = self._failed = NO_RANGES
        self._seen_is_whole = self._failed_is_whole = True
        self._known_up_to = MAX_FRAME_NUMBER

    @property
    def has_all_expected(self) -> bool:
        return self.expected is not None and not self.count_missing(0, self.expected - 1)

    @property
    def span(self) -> tuple[int, int] | None:
        """The lowest and highest frame that has come."""
        return None if self._first is None else (self._first, self._last)

    def count_missing(self, first: int, last: int) -> int:
        """How many due frames have not come, in a span that covers all those below `expected` that have."""
        return max(0, self.due.count_among(first, last) - self._distinct_expected)

    def count_missing_up_to(self, first: int, last: int) -> int:
        """Like `count_missing`, for a span that ends among the recent frames."""
        highest = self._last if self.expected is None else min(self._last, self.expected - 1)
        if highest <= last:
            return self.count_missing(first, last)
        if not (missing := self.count_missing(first, highest)):
            return 0
        later = self.due.count_among(last + 1, highest)
        for number, page in self._pages.items():
            start, stop = (max(0, frame + 1 - number * PAGE_FRAMES) for frame in (last, highest))
            if start < min(stop, PAGE_FRAMES):
                later -= int(np.count_nonzero(np.frombuffer(page, np.uint8)[start:stop]))
        return max(0, missing - max(0, later))

    def is_near_its_end(self, slack: int) -> bool:
        """Whether the sender has plausibly sent its last frame. Always true without `expected`.

        That is so if the frames expected after the highest one seen outnumber those missing before it by at
        most `slack`.
        """
        if self.expected is None:
            return True
        return (
            self.due.count_among(self._last + 1, self.expected - 1)
            <= self.count_missing(0, self._last) + slack
        )

    def learn_expected(self, expected: int | None) -> None:
        """Set `expected` from a start message that came after the series had opened without one."""
        limits = [limit for limit in (self.expected, expected) if limit is not None]
        self.expected = expected
        if expected is not None and self._last >= min(limits):
            seen = self._all_seen()
            self._distinct_expected = self.due.count_in(seen[seen[:, 0] < expected].clip(max=expected - 1))

    def count_unseen(self, ascending: NDArray[np.int64]) -> int:
        """How many of these frames, counted from the first, can be admitted before one is a duplicate."""
        for number, start, offsets in _by_page(ascending):
            page = self._pages.get(number)
            if page and len(seen := np.flatnonzero(np.frombuffer(page, np.uint8)[offsets])):
                return start + int(seen[0])
        return len(ascending)

    def admit(self, frames: NDArray[np.int64]) -> list[int]:
        """Count frames as received. Returns the positions of those that are duplicates."""
        if len(frames) > _FEW_FRAMES and (frames[1:] > frames[:-1]).all():
            duplicates, lowest, highest = self._mark_ascending(frames), frames.item(0), frames.item(-1)
        else:
            listed = frames.tolist()
            duplicates, lowest, highest = self._mark_each(listed), min(listed), max(listed)
        self._first = lowest if self._first is None else min(self._first, lowest)
        self._last = max(self._last, highest)
        self.received += len(frames)
        self.arrivals += len(frames)
        self.duplicate += len(duplicates)
        if self.due.every == 1 and (self.expected is None or highest < self.expected):
            self._distinct_expected += len(frames) - len(duplicates)
        else:
            self._distinct_expected += self._count_expected(np.delete(frames, duplicates))
            self.has_undue_frames |= not self.due.flags(frames).all()
        return duplicates

    def mark_damaged(self, frames: NDArray[np.int64]) -> None:
        """Note admitted frames that their sender has marked as incomplete."""
        self.damaged += len(frames)
        self._damaged.append(np.column_stack([frames, frames]))
        if len(self._damaged) > _DAMAGED_PIECES:
            self._join_damaged()

    def fail(self, frames: Sequence[int], *, corrupt: bool) -> None:
        """Mark admitted frames as corrupt or, with `corrupt` false, as dropped."""
        for frame in frames:
            self._page(frame // PAGE_FRAMES)[frame % PAGE_FRAMES] = _FAILED
        if corrupt:
            self.corrupt += len(frames)
        else:
            self.dropped += len(frames)

    def forget(self, frames: NDArray[np.int64]) -> None:
        """Undo `admit` for these distinct frames, as if they had never come.

        A cluster does this for frames that were lost with a worker.
        """
        frames = np.sort(frames)
        self.received -= len(frames)
        self._distinct_expected -= self._count_expected(frames)
        for number, _, offsets in _by_page(frames):
            if page := self._pages.get(number):
                np.frombuffer(page, np.uint8)[offsets] = 0
        if len(self._seen):
            first, last = self._seen.item(0), self._seen.item(-1)
            unseen = union([gaps_in(self._seen, first, last), np.column_stack([frames, frames])])
            self._seen = gaps_in(unseen, first, last)

    def report(self, first: int, last: int) -> dict[str, Any]:
        """`first` and `last` are the frames that are known to have existed. See `count_missing`."""
        counts = {"expected": self.expected, **{name: getattr(self, name) for name in COUNTS}}
        counts |= {
            "damaged": self._join_damaged().tolist() if self.damaged else [],
            "damaged_count": self.damaged,
        }
        count = self.count_missing(first, last)
        # A shortcut for the usual case, with nothing missing or failed. The search below would be a third of
        # the cost of a one-frame series.
        if not (count or self.dropped or self.corrupt or self.damaged or len(self._seen)):
            return counts | {"missing": [], "missing_count": 0, "failed": [], "truncated": False}
        gaps = gaps_in(self._all_seen(), first, min(last, self._known_up_to))
        missing, found = self.due.ranges_in(gaps), self.due.count_in(gaps)
        count = found if self._seen_is_whole else max(count, found)
        failed = union([self._failed, *self._page_ranges(_FAILED)])
        is_whole = self._failed_is_whole and self._damaged_is_whole and len(failed) <= MAX_RANGES
        return counts | {
            "missing": missing.tolist(),
            "missing_count": count,
            "failed": failed[:MAX_RANGES].tolist(),
            "truncated": self.due.count_in(missing) < count or not is_whole,
        }

    def _count_expected(self, frames: NDArray[np.int64]) -> int:
        due = self.due.flags(frames)
        return int(np.count_nonzero(due if self.expected is None else due & (frames < self.expected)))

    def _join_damaged(self) -> Ranges:
        ranges = union(self._damaged)
        self._damaged_is_whole &= len(ranges) <= MAX_RANGES
        self._damaged = [ranges[:MAX_RANGES].copy()]
        return self._damaged[0]

    def _mark_each(self, frames: list[int]) -> list[int]:
        duplicates = []
        for position, frame in enumerate(frames):
            page = self._page(frame // PAGE_FRAMES)
            if page[frame % PAGE_FRAMES]:
                duplicates.append(position)
            else:
                page[frame % PAGE_FRAMES] = _ARRIVED
        return duplicates

    def _mark_ascending(self, frames: NDArray[np.int64]) -> list[int]:
        duplicates: list[int] = []
        for number, start, offsets in _by_page(frames):
            page = np.frombuffer(self._page(number), np.uint8)
            before = page[offsets]
            page[offsets] = np.maximum(before, _ARRIVED)
            duplicates += (np.flatnonzero(before) + start).tolist()
        return duplicates

    def _all_seen(self) -> Ranges:
        return union([self._seen, *self._page_ranges(_ARRIVED)])

    def _page_ranges(self, at_least: int) -> list[Ranges]:
        return [
            ranges_of(np.frombuffer(page, np.uint8) >= at_least, number * PAGE_FRAMES)
            for number, page in self._pages.items()
        ]

    def _page(self, number: int) -> bytearray:
        page = self._pages.pop(number, None) or bytearray(PAGE_FRAMES)
        if len(self._pages) == MAX_PAGES:
            self._compact_page(next(iter(self._pages)))
        self._pages[number] = page
        return page

    def _compact_page(self, number: int) -> None:
        states = np.frombuffer(self._pages.pop(number), np.uint8)
        # Frames that are not due count as seen, or each frame that is would take a range of its own.
        is_settled = (states >= _ARRIVED) | ~self.due.flags(np.arange(PAGE_FRAMES) + number * PAGE_FRAMES)
        seen = union([self._seen, ranges_of(is_settled, number * PAGE_FRAMES)])
        failed = union([self._failed, ranges_of(states == _FAILED, number * PAGE_FRAMES)])
        if len(seen) > MAX_RANGES + 1:
            self._seen_is_whole = False
            self._known_up_to = min(self._known_up_to, int(seen[MAX_RANGES, 1]))
        self._failed_is_whole &= len(failed) <= MAX_RANGES
        self._seen, self._failed = seen[: MAX_RANGES + 1].copy(), failed[:MAX_RANGES].copy()


def combine(
    channels: dict[str, ChannelLedger], expected: int | None, span: tuple[int, int], due: Due, *, whole: bool
) -> dict[str, Any]:
    """Combine the channels' ledgers into the report of a series, whose frames are due throughout `span`.

    With `whole` false, the series is reported as incomplete even if every frame was processed.
    """
    by_channel = {name: ledger.report(*span) for name, ledger in channels.items()}
    reports = list(by_channel.values()) or [ChannelLedger(expected, due).report(*span)]
    for report in reports:
        report["complete"] = whole and not (
            report["missing_count"] or report["dropped"] or report["corrupt"] or report["damaged_count"]
        )
    total: dict[str, Any] = {"expected": None if expected is None else expected * len(reports)}
    for name in (*COUNTS, "missing_count", "damaged_count"):
        total[name] = sum(report[name] for report in reports)
    total["truncated"] = any(report["truncated"] for report in reports)
    for name in ("missing", "failed", "damaged"):
        listed = [np.array(report[name], np.int64) for report in reports if report[name]]
        ranges = union(listed) if listed else NO_RANGES
        total[name] = ranges[:MAX_RANGES].tolist()
        total["truncated"] |= len(ranges) > MAX_RANGES
    return total | {"complete": all(report["complete"] for report in reports), "channels": by_channel}
