"""The ledger against a model made of plain sets."""

import pickle
from random import Random

import numpy as np
import pytest

from ingestd.series.ledger import (
    DUPLICATE_WINDOW,
    MAX_PAGES,
    PAGE_FRAMES,
    ChannelLedger,
    combine,
)
from ingestd.series.ranges import MAX_RANGES, Due


def ranges(frames):
    found = []
    for frame in sorted(frames):
        if found and found[-1][1] == frame - 1:
            found[-1][1] = frame
        else:
            found.append([frame, frame])
    return found


class Model:
    """Does to a ledger what it does to its sets."""

    def __init__(self, expected, every=1, phase=0):
        self.ledger, self.expected = ChannelLedger(expected, Due(every, phase)), expected
        self.every, self.phase = every, phase
        self.seen, self.failed, self.damaged = set(), set(), set()
        self.counts = dict.fromkeys(("received", "processed", "dropped", "corrupt", "duplicate"), 0)

    def admit(self, frames):
        duplicates = []
        for position, frame in enumerate(frames):
            duplicates += [position] * (frame in self.seen)
            self.seen.add(frame)
        assert self.ledger.admit(np.array(frames, np.int64)) == duplicates
        self.counts["received"] += len(frames)
        self.counts["duplicate"] += len(duplicates)

    def fail(self, frames, corrupt):
        frames = sorted(set(frames) - self.failed)
        self.ledger.fail(frames, corrupt=corrupt)
        self.failed.update(frames)
        self.counts["corrupt" if corrupt else "dropped"] += len(frames)

    def damage(self, frames):
        frames = sorted(set(frames) - self.damaged)
        self.ledger.mark_damaged(np.array(frames, np.int64))
        self.damaged.update(frames)

    def check(self):
        due = range(min(self.seen), max(self.seen) + 1) if self.expected is None else range(self.expected)
        absent = [frame for frame in due if frame not in self.seen and frame % self.every == self.phase]
        missing, failed, damaged = ranges(absent), ranges(self.failed), ranges(self.damaged)
        assert self.ledger.has_all_expected == (self.expected is not None and not absent)
        assert self.ledger.report(due.start, due.stop - 1) == self.counts | {
            "expected": self.expected,
            "missing": missing[:MAX_RANGES],
            "missing_count": len(absent),
            "failed": failed[:MAX_RANGES],
            "damaged": damaged[:MAX_RANGES],
            "damaged_count": len(self.damaged),
            "truncated": max(len(missing), len(failed), len(damaged)) > MAX_RANGES,
        }


@pytest.mark.parametrize("seed", range(60))
def test_any_order_with_gaps_duplicates_and_failures(seed):
    random = Random(seed)
    span = random.choice([5, 300, 3 * PAGE_FRAMES])
    expected = random.choice([None, None, 0, span // 2, span, 2 * span])
    base = random.choice([0, 10**12, 2**63 - span]) if expected is None else 0
    every = 1 if seed < 40 else random.choice([2, 3, 100])
    model = Model(expected, every, random.randrange(every) if every > 1 else 0)
    for _ in range(30):
        first = random.randrange(span)
        frames = [
            base + n for n in range(first, span, random.choice([1, 1, 3]))[: random.choice([1, 9, 900])]
        ]
        unseen = next((at for at, frame in enumerate(frames) if frame in model.seen), len(frames))
        assert model.ledger.count_unseen(np.array(frames)) == unseen
        if random.random() < 0.3:
            frames = random.choices(frames, k=len(frames))
        model.admit(frames)
        model.fail([frame for frame in frames if random.random() < 0.05], random.random() < 0.5)
        model.damage(frames[seed % 7 :: 11])
    model.check()
    if base == 0:
        model.expected = random.choice([span // 3, 2 * span])
        model.ledger.learn_expected(model.expected)
        model.check()


@pytest.mark.parametrize("gaps", [MAX_RANGES - 1, MAX_RANGES, MAX_RANGES + 1, MAX_RANGES + 300])
def test_lists_stop_at_their_limit_and_the_count_does_not(gaps):
    model = Model(None)
    model.admit(list(range(0, 2 * gaps + 1, 2)))
    model.check()
    model = Model(2 * gaps)
    model.admit(list(range(2 * gaps)))
    model.fail(range(0, 2 * gaps, 2), corrupt=True)
    model.check()
    model = Model(2 * gaps)
    model.admit(list(range(2 * gaps)))
    for first in range(0, 2 * gaps, 40):
        model.damage(range(first, min(first + 40, 2 * gaps), 2))
    model.check()


@pytest.mark.parametrize("every", [10, 3 * PAGE_FRAMES])
def test_a_long_series_of_every_nth_frame_lists_just_what_was_lost(every):
    count = 2 * DUPLICATE_WINDOW
    model, frames = Model(count, every, 7), range(7, count, every)
    model.admit([frame for frame in frames if frame not in (frames[3], frames[4], frames[-2])])
    model.check()


@pytest.mark.parametrize(("step", "announced"), [(50, False), (50, True), (5000, True)])
def test_a_series_longer_than_the_window(step, announced):
    count = DUPLICATE_WINDOW + 40 * PAGE_FRAMES
    model = Model(None)
    for first in range(0, count, 100 * step):
        frames = list(range(first, min(first + 100 * step, count), step))
        model.admit(frames)
        model.fail(frames[1:], corrupt=False)
    # A frame can still be on the device when its page is folded away.
    model.fail([0], corrupt=True)
    if announced:
        model.expected = count
        model.ledger.learn_expected(count)
    model.check()


def test_the_duplicate_window():
    ledger = ChannelLedger(None)
    newest = DUPLICATE_WINDOW + PAGE_FRAMES - 1
    ledger.admit(np.arange(newest + 1))
    assert ledger.admit(np.array([newest - DUPLICATE_WINDOW])) == [0]
    ledger.admit(np.arange(newest + 1, 3 * DUPLICATE_WINDOW))
    assert ledger.admit(np.array([5])) == []
    assert ledger.report(*ledger.span)["missing_count"] == 0


def test_the_largest_numbers():
    ledger = ChannelLedger(2**63 - 1)
    ledger.admit(np.array([2**63 - 1, 3, 2**63 - 2]))
    report = ledger.report(0, 2**63 - 2)
    assert (report["missing"], report["missing_count"]) == ([[0, 2], [4, 2**63 - 3]], 2**63 - 3)


def test_memory_does_not_grow_when_every_second_frame_is_lost():
    def lose_every_second(first, stop):
        for start in range(first, stop, 50_000):
            ledger.admit(np.arange(start, start + 50_000, 2))
        # Unlike the allocator's figures, this counts all that the ledger holds and nothing else.
        return len(pickle.dumps(ledger))

    ledger = ChannelLedger(8_000_000)
    early, late = lose_every_second(0, 2_000_000), lose_every_second(2_000_000, 8_000_000)
    assert late - early <= MAX_PAGES, "only the pages' numbers may take a byte more"
    assert late < MAX_PAGES * PAGE_FRAMES + 32 * MAX_RANGES
    report = ledger.report(0, 7_999_999)
    assert (report["missing_count"], report["truncated"]) == (4_000_000, True)
    assert report["missing"] == [[frame, frame] for frame in range(1, 2 * MAX_RANGES, 2)]


def test_the_top_level_sums_the_channels():
    channels = {name: ChannelLedger(6) for name in "abc"}
    for name, frames in zip("abc", ([0, 1, 4, 5], [0, 1, 1, 2, 5], range(6)), strict=True):
        channels[name].admit(np.array(frames))
    channels["a"].fail([4], corrupt=True)
    total = combine(channels, 6, (0, 5), Due(), whole=True)
    assert [total[key] for key in ("expected", "received", "duplicate", "missing_count")] == [18, 15, 1, 4]
    assert (total["missing"], total["failed"], total["complete"]) == ([[2, 4]], [[4, 4]], False)
    assert [one["complete"] for one in total["channels"].values()] == [False, False, True]
    assert not combine({"c": channels["c"]}, 6, (0, 5), Due(), whole=False)["complete"]
    assert combine({}, 6, (0, 5), Due(), whole=True)["missing"] == [[0, 5]]
