"""The PVs of the daemon's state, its counters, and the latest series."""

import time
from collections import deque
from typing import Any

from ingestd.service.epics.latest import Snapshot
from ingestd.service.epics.reading import Alarm, Reading, Severity, as_int64
from ingestd.service.open_series import warnings_in_brief

_COUNTERS = ("received", "processed", "dropped", "corrupt", "duplicate", "damaged", "late")
_RATE_WINDOW_S = 1.0


class StatusReadings:
    def __init__(self) -> None:
        self._processed: deque[tuple[float, int]] = deque()
        self._progress: dict[str, dict[str, Any]] = {}

    def read(self, status: dict[str, Any], snapshot: Snapshot, fault: str | None) -> dict[str, Reading]:
        """`status` must be taken after `snapshot`. `fault` says why the daemon is not healthy."""
        # A series leaves the status before its ledger is published. Its last counts stand in meanwhile.
        known = self._progress | {one["series_uid"]: one for one in status["series"]}
        self._progress = {uid: one for uid, one in known.items() if uid in snapshot.open_uids}
        counters, last_ledger = status["counters"], status["last_ledger"]
        missing = snapshot.missing_frames + sum(one["missing_count"] for one in self._progress.values())
        lost = missing + counters["dropped"] + counters["corrupt"]
        uid = snapshot.series and snapshot.series.uid
        is_closed = last_ledger and last_ledger["series_uid"] == uid
        series = last_ledger if is_closed else self._progress.get(uid or "", {})
        # A ledger sums `expected` over the channels, as it does every count. An open series' is for one.
        channels = 1 if is_closed or not snapshot.series else max(1, len(snapshot.series.due_channels))
        warnings = warnings_in_brief(series.get("warnings", []))
        is_connected = all(one["connected"] for one in status["connections"])
        refusal = status["last_reload"] and status["last_reload"]["error"]
        return {
            "State": Reading(status["state"], alarm=alarm_if(fault, Severity.MAJOR)),
            "Uptime": Reading(int(status["uptime_s"]), "s"),
            "Config": Reading(status["config"], alarm=alarm_if(refusal and f"reload refused: {refusal}")),
            "Connected": Reading(is_connected, alarm=alarm_if(not is_connected and "a sender is absent")),
            **{name.title(): Reading(as_int64(counters[name]), "frames") for name in _COUNTERS},
            "Missing": Reading(min(missing, 2**63 - 1), "frames"),
            "Lost": Reading(min(lost, 2**63 - 1), "frames"),
            "Rate": Reading(self._rate(counters["processed"]), "frames/s"),
            "Series": Reading(snapshot.series.number if snapshot.series else -1),
            "SeriesExpected": Reading(
                as_int64(series["expected"] * channels if series.get("expected") else None), "frames"
            ),
            "SeriesProcessed": Reading(series.get("processed", 0), "frames"),
            "Warnings": Reading(warnings, alarm=alarm_if(warnings and warnings[0])),
            "Complete": _completeness(status),
            "Acquiring": Reading(bool(snapshot.open_uids)),
        }

    def _rate(self, processed: int) -> float:
        self._processed.append((now := time.monotonic(), processed))
        while len(self._processed) > 2 and now - self._processed[1][0] >= _RATE_WINDOW_S:
            self._processed.popleft()
        since, before = self._processed[0]
        return (processed - before) / max(now - since, _RATE_WINDOW_S)


def alarm_if(cause: Any, severity: Severity = Severity.MINOR) -> Alarm:
    return Alarm(severity, cause) if cause else Alarm()


def _completeness(status: dict[str, Any]) -> Reading:
    """Of the last series that was saved, or without `output.files` the last that closed."""
    last = status["files"]["last_saved"] if status["files"] else status["last_ledger"]
    if last is None:
        return Reading(False, alarm=Alarm(Severity.INVALID, "no series yet"))
    cause = not last["complete"] and (last.get("error") or "the last series is incomplete")
    return Reading(bool(last["complete"]), alarm=alarm_if(cause, Severity.MAJOR))
