"""A run: the values that a side stream has sent for one series, stored by frame number."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ingestd.pipeline.streams.messages import PAGE_FRAMES, Block
from ingestd.series.series import Series


@dataclass(eq=False)
class Run:
    label: int | None
    """The `series` of its messages."""
    first: int
    """The frame that it began with."""
    heard_at: float
    series: Series | None = None
    has_successor: bool = False
    """A series that could take values with this label has opened after its own."""
    is_ambiguous: bool = False
    """It may be another series', so it gives no values. It still takes its turn among the runs."""
    may_be_late: bool = False
    """It is ambiguous since the series before got none, so the true run may follow it."""
    may_be_resent: bool = False
    """It began before its series, just as the run before did. Another run may yet take its place."""
    is_cut: bool = False
    """It takes no further values."""
    has_overflowed: bool = False
    has_conflicts: bool = False
    last: int = -1
    highest: int = -1
    is_restarting: bool = False
    """The stream has gone back to `first`, and so far has only repeated itself."""
    restarts: int = 0
    """How often it has gone back to `first` with other values, since `highest` was `restarted_after`."""
    restarted_after: int = -1
    asked_page: int = -1
    pages: dict[int, NDArray[np.float64]] = field(default_factory=dict)
    """A row for each field. NaN is a value that has not come."""

    def compare(self, block: Block) -> tuple[bool, bool]:
        """Whether it already has some of a block's values, and whether any of those differ."""
        if (page := self.pages.get(block.frames.item(0) // PAGE_FRAMES)) is None:
            return False, False
        known = page[:, block.frames % PAGE_FRAMES]
        shared = ~(np.isnan(known) | np.isnan(block.values))
        return bool(shared.any()), bool((shared & (known != block.values)).any())

    def store(self, block: Block) -> None:
        """Its page must exist. The first value for a frame is kept."""
        first, count = block.frames.item(0), len(block.frames)
        page, start = self.pages[first // PAGE_FRAMES], first % PAGE_FRAMES
        if first > self.highest and block.frames.item(-1) - first == count - 1:
            page[:, start : start + count] = block.values
        else:
            known = page[:, places := block.frames % PAGE_FRAMES]
            page[:, places] = np.where(np.isnan(known), block.values, known)

    def read_into(self, values: NDArray[np.float64], frames: NDArray[np.int64]) -> None:
        """Copy what it has for these frames into the columns of `values`."""
        numbers, places = np.divmod(frames, PAGE_FRAMES)
        cuts = (np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()
        for first, stop in zip([0, *cuts], [*cuts, len(frames)], strict=True):
            if (page := self.pages.get(numbers.item(first))) is not None:
                values[:, first:stop] = page.take(places[first:stop], axis=1)
        self.asked_page = numbers.item(0)

    def is_whole_at(self, frame: int) -> bool:
        """Whether its series has had no frame beyond this one."""
        ledgers = self.series.ledgers.values() if self.series else ()
        return max((span[1] for ledger in ledgers if (span := ledger.span)), default=math.inf) <= frame
