"""Which results the daemon made and the file lacks.

Gaps in `seq` cannot say: the last message of a topic leaves none, and a gap may belong to another series.
So what was saved is compared with the ledger.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

# These give a row for each processed frame (or each `every`-th). A plug-in may choose its frames.
_ROW_FOR_EACH_FRAME = frozenset({"stats", "image", "azimuthal", "regions", "peaks", "kernel"})


@dataclass
class Saved:
    """What arrived of one analysis on one channel, under one configuration."""

    kind: str | None = None
    frames: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    has_summary: bool = False


def audit(
    settings: Mapping[str, Any], ledger: Mapping[str, Any], saved: Saved, lost_messages: int
) -> dict[str, Any]:
    """Say what is missed, if anything, of one analysis, given its settings and its channel's ledger."""
    kind, processed = settings.get("type"), ledger.get("processed", 0)
    missed: dict[str, Any] = {}
    if not processed:
        return missed
    if kind in _ROW_FOR_EACH_FRAME:
        every = settings.get("every", 1)
        due = _processed_frames(ledger, saved.frames)
        absent = np.setdiff1d(due[due % every == 0], saved.frames)
        # Where the ledger does not name every frame, it still counts them.
        count = max(len(absent), processed - len(saved.frames) if every == 1 else 0)
        if count:
            missed |= {"frame_count": count, "frames": _ranges(absent)}
        if len(due) != processed and every != 1 and lost_messages:
            missed["messages"] = lost_messages
    elif lost_messages or not (saved.has_summary or len(saved.frames)):
        missed["messages"] = max(lost_messages, 1)
    if _has_summary(settings) and not saved.has_summary:
        missed["summary"] = True
    return missed


def audit_across_reloads(
    name: str,
    known: Mapping[Any, Mapping[str, Any]],
    ledger: Mapping[str, Any],
    saved: Mapping[Any, Mapping[str, Saved]],
    lost_messages: int,
) -> dict[str, Any]:
    """`audit` for a series that ran under several configurations.

    The ledger does not say which frames had which, but the results of the channel's other analyses do.
    `saved` is by configuration, then by analysis. `known` has this analysis's settings by configuration,
    where they were published.
    """
    settings = {config: {"type": of[name].kind} for config, of in saved.items() if name in of} | dict(known)
    arrived = {config: saved[config].get(name, Saved()) for config in settings}
    steps = {config: _step(one) for config, one in settings.items()}
    missed: dict[str, Any] = {}
    if steps.keys() == saved.keys() and set(steps.values()) == {1}:
        missed = audit({"type": "stats"}, ledger, Saved(frames=_frames(arrived.values())), lost_messages)
    else:
        lacks = [np.empty(0, np.int64)]
        for config, step in steps.items():
            if step:
                due = _frames(saved[config].values())
                lacks.append(np.setdiff1d(due[due % step == 0], arrived[config].frames))
        if len(absent := np.unique(np.concatenate(lacks))):
            missed = {"frame_count": len(absent), "frames": _ranges(absent)}
        elif lost_messages:
            missed = {"messages": lost_messages}
    for config, one in settings.items():
        if _has_summary(one) and not arrived[config].has_summary and len(_frames(saved[config].values())):
            missed["summary"] = True
    return missed


def _step(settings: Mapping[str, Any]) -> int | None:
    """Every how many frames there is a row, if that is known."""
    if settings.get("type") not in _ROW_FOR_EACH_FRAME:
        return None
    return settings.get("every") if settings["type"] == "image" else 1


def _has_summary(settings: Mapping[str, Any]) -> bool:
    kind = settings.get("type")
    return kind == "accumulate" or (kind == "regions" and bool(settings.get("scan")))


def _frames(saved: Iterable[Saved]) -> NDArray[np.int64]:
    return np.unique(np.concatenate([np.empty(0, np.int64), *(one.frames for one in saved)]))


def _processed_frames(ledger: Mapping[str, Any], saved: NDArray[np.int64]) -> NDArray[np.int64]:
    """The frames known to have been processed. With no expected count, only those amid the saved ones."""
    none = np.empty(0, np.int64)
    if ledger.get("truncated") or not (ledger.get("expected") or len(saved)):
        return none
    first, stop = (
        (0, ledger["expected"]) if ledger.get("expected") else (int(saved.min()), int(saved.max()) + 1)
    )
    runs = []
    for gap_first, gap_last in [*sorted(ledger.get("missing", []) + ledger.get("failed", [])), [stop, stop]]:
        if first < min(gap_first, stop):
            runs.append((first, min(gap_first, stop)))
        first = max(first, gap_last + 1)
    if sum(run_stop - run_first for run_first, run_stop in runs) > ledger["processed"]:
        return none
    return np.concatenate([none, *(np.arange(*run, dtype=np.int64) for run in runs)])


def _ranges(frames: NDArray[np.int64]) -> NDArray[np.int64]:
    """Ascending numbers as inclusive [first, last] rows."""
    if not len(frames):
        return np.empty((0, 2), np.int64)
    breaks = np.diff(frames) > 1
    return np.column_stack([frames[np.r_[True, breaks]], frames[np.r_[breaks, True]]])
