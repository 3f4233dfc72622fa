"""What a saved file is said to lack, when its series ran under two configurations."""

import numpy as np

from ingestd.results.audit import Saved, audit_across_reloads

LEDGER = {"expected": 10, "processed": 10}


def rows(kind, *frames):
    return Saved(kind, np.array(frames, np.int64))


def test_an_analysis_that_ran_throughout_is_held_against_the_ledger():
    saved = {"old": {"a": rows("stats", 0, 1, 2, 3)}, "new": {"a": rows("stats", 5, 6, 7, 8)}}
    missed = audit_across_reloads("a", {"old": {"type": "stats"}}, LEDGER, saved, 0)
    assert missed["frames"].tolist() == [[4, 4], [9, 9]]


def test_the_others_are_held_against_the_frames_of_their_configuration():
    saved = {
        "old": {"a": rows("stats", *range(5)), "preview": rows("image", 0, 2)},
        "new": {"a": rows("stats", *range(5, 10)), "added": rows("peaks", 5, 6, 7), "preview": rows("image")},
    }
    assert audit_across_reloads("added", {}, LEDGER, saved, 0)["frames"].tolist() == [[8, 9]]
    preview = {"old": {"type": "image", "every": 2}}
    assert audit_across_reloads("preview", preview, LEDGER, saved, 0)["frames"].tolist() == [[4, 4]]


def test_a_later_summary_does_not_stand_for_a_lost_one():
    saved = {"old": {"a": rows("stats", 0)}, "new": {"total": Saved("accumulate", has_summary=True)}}
    missed = audit_across_reloads("total", {"old": {"type": "accumulate"}}, LEDGER, saved, 1)
    assert missed == {"summary": True, "messages": 1}
