"""A series in brief, as the page's table and its banner need it. All of it runs on the engine's thread."""

import time
from collections import deque
from typing import Any, NamedTuple

from ingestd.series.ledger import COUNTS
from ingestd.series.series import Series
from ingestd.service.open_series import warnings_in_brief

# Frames on other connections can overtake a frame, so it counts as missing only after this long.
OVERDUE_S = 0.7
# A sender has stalled after this long without a frame, or after so many times its recent pauses.
STALL_S, STALL_PAUSES = 1.2, 2.5
# Until a second frame has come, only the start message can say how slow the series is.
FIRST_PAUSE_S = 10.0
_PAUSE_MEMORY = 4
_KEPT_RANGES = 6
_MAX_TEXT_LENGTH = 120
_LOSSES = ("missing_count", "corrupt", "dropped", "damaged_count")


class _Mark(NamedTuple):
    """The highest frame numbers at one moment."""

    at: float
    of_series: int
    by_port: dict[str, int]


class SeriesWatch:
    def __init__(self, series: Series) -> None:
        self._series = series
        detector = series.metadata.get("detector_description") or series.metadata.get("description")
        self._identity = {
            "uid": series.uid,
            "number": None if series.key.number is None else str(series.key.number),
            "began": time.time(),
            "detector": detector[:_MAX_TEXT_LENGTH] if isinstance(detector, str) else None,
        }
        self._marks: deque[_Mark] = deque()
        self._opened_at = time.monotonic()
        self._frame_at: float | None = None
        self._pause_s = self._pause_ended_at = 0.0

    def so_far(self, now: float) -> dict[str, Any]:
        series, ledgers = self._series, self._series.ledgers
        counts = {name: sum(getattr(ledger, name) for ledger in ledgers.values()) for name in COUNTS}
        overdue, silent = self._overdue(now)
        channels = {
            name: {"corrupt": one.corrupt, "dropped": one.dropped, "damaged_count": one.damaged}
            for name, one in ledgers.items()
        }
        for name, count in overdue.items():
            channels.setdefault(name, {})["missing_count"] = count
        is_due = not (series.is_closed or series.is_ending or series.has_all_expected)
        own = {
            "reason": None,
            "expected": None if series.expected is None else series.expected * max(1, len(series.channels)),
            "missing_count": sum(overdue.values()),
            "damaged_count": sum(ledger.damaged for ledger in ledgers.values()),
            "silent": silent,
            "quiet_s": now - series.heard_at if is_due else 0,
            "patience_s": self._patience_s(now),
            "open_s": now - self._opened_at,
            "pause_s": self._pause_s,
            "may_be_over": series.expected is None and not series.key.family.has_end,
        }
        return self._common(channels) | counts | own

    def closed(self, ledger: dict[str, Any], now: float) -> dict[str, Any]:
        shown = (*COUNTS, "expected", "missing_count", "damaged_count", "complete", "started", "reason")
        ranges = {name: ledger[name] for name in ("missing", "failed", "damaged")}
        return (
            self._common(ledger["channels"])
            | {name: ledger[name] for name in (*shown, "failed_analyses")}
            | {name: listed[:_KEPT_RANGES] for name, listed in ranges.items()}
            | {"has_more_ranges": max(map(len, ranges.values())) > _KEPT_RANGES, "closed_at": now}
        )

    def _common(self, channels: dict[str, dict[str, Any]]) -> dict[str, Any]:
        series = self._series
        return self._identity | {
            "heard_at": series.heard_at,
            "warnings": warnings_in_brief(series.warnings),
            "warning_count": len(series.warnings),
            "corruption": series.last_corruption[:_MAX_TEXT_LENGTH],
            "channel_count": len(channels),
            "channels_with": {
                loss: [name for name, own in channels.items() if own.get(loss)] for loss in _LOSSES
            },
        }

    def _overdue(self, now: float) -> tuple[dict[str, int], dict[str, int]]:
        """How many frames each channel lacks, and by how many each port that has fallen silent is behind."""
        series, marks = self._series, self._marks
        highest = series.by_port.highest_frames
        marks.append(_Mark(now, max(series.highest_frames.values(), default=-1), highest))
        while len(marks) > 1 and now - marks[1].at >= OVERDUE_S:
            marks.popleft()
        if now - (then := marks[0]).at < OVERDUE_S:
            return {}, {}
        lead = max(then.by_port.values(), default=-1)
        silent = {
            port: max(highest.values()) - frame
            for port, frame in highest.items()
            if frame < lead and frame == then.by_port.get(port, -1)
        }
        return series.count_missing_up_to(then.of_series), silent

    def _patience_s(self, now: float) -> float:
        """For how long the sender may be quiet, going by its longest recent pause."""
        series = self._series
        if series.ledgers and series.heard_at != self._frame_at:
            pause_s = series.heard_at - (self._frame_at or series.heard_at)
            if pause_s > self._pause_s or now - self._pause_ended_at > _PAUSE_MEMORY * self._pause_s:
                self._pause_s, self._pause_ended_at = pause_s, now
            self._frame_at = series.heard_at
        frame_time = series.metadata.get("frame_time")
        announced_s = frame_time if isinstance(frame_time, int | float) and 0 < frame_time < 1e6 else 0
        has_pace = any(ledger.received > 1 for ledger in series.ledgers.values())
        return max(STALL_S if has_pace else FIRST_PAUSE_S, STALL_PAUSES * max(self._pause_s, announced_s))
