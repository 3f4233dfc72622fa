"""What the banner says: whether all is well and, if not, each fault with its count and its source."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ingestd.config.quantities import format_size
from ingestd.live.load import Load
from ingestd.service.dashboard.series_watch import STALL_PAUSES

Brief = dict[str, Any]
"""A series, as `SeriesWatch` describes it."""

RECENT_S = 10.0
"""A fault that is over stays on show for at least this long."""
LOW_SPACE_BYTES = 1 << 30
_UNRESPONSIVE_S = 2.0
_LINGER_S = 2.0
_NAMED = 3
_LIMITS = {
    "receive": "The limit is a receiving thread, which has filled its core. Raise input.connections.",
    "engine": "The limit is the engine's thread: headers, results and any decoding on the host.",
    "prepare": "The limit is preparing: kernels or a geometry are being built for new frames.",
    "upload": "The limit is the upload to the device. Send compressed frames, or check the PCIe link.",
    "compute": "The limit is compute on the device. Run fewer analyses, or use a faster device.",
    "download": "The limit is the download of results. Publish fewer or smaller images.",
    "files": "The limit is the disk of output.files.",
    "push": "The limit is the reader of output.push, which is slow or absent.",
    "forward": "The limit is the writer on output.forward, which is slow or absent.",
    "coordinator": "The limit is the coordinator, which all results pass through. Publish smaller ones.",
}
_LOSSES = {"corrupt": "corrupt", "dropped": "dropped", "missing_count": "missing", "damaged_count": "damaged"}
_SKIPPED = {
    "unreadable": (
        "Unreadable messages",
        "message",
        "could not be read. The log says why; check input.format.",
    ),
    "oversized": ("Messages too large", "message", "had to be skipped. Raise input.max_message_size."),
    "late": ("Late frames", "frame", "came too late for the series, and went unprocessed."),
}


class Finding(NamedTuple):
    tone: Literal["bad", "warn", "good", ""]
    title: str
    detail: str


class Facts(NamedTuple):
    now: float
    status: dict[str, Any]
    is_healthy: bool
    load: Load
    series: list[Brief]
    """The newest first."""
    unresponsive_s: float
    """For how long the engine, or its device, has got nothing done."""
    unsent_bytes: dict[str, int]
    """What waits for the readers of `push` and `forward`."""
    addresses: dict[str, str]
    """Of those outputs."""


@dataclass
class _Run:
    """Messages of one kind and source that were skipped, without a long pause between them."""

    count: int
    last_at: float
    series_count: int
    """How many series had opened by the last of them."""


class Judge:
    """Messages that belong to no series are only counted, so `note` must see the status every second."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], int] = {}
        self._runs: dict[tuple[str, str], _Run] = {}

    def note(self, status: dict[str, Any], now: float) -> None:
        totals = {("late", _input_of(status)): status["counters"]["late"]}
        for connection in status["connections"]:
            for kind in ("unreadable", "oversized"):
                key = kind, connection["endpoint"]
                totals[key] = totals.get(key, 0) + connection[kind]
        series_count = status["counters"]["series"]
        self._runs = {
            key: run
            for key, run in self._runs.items()
            if now - run.last_at < RECENT_S or run.series_count == series_count
        }
        for key, total in totals.items():
            if (rise := total - self._totals.get(key, 0)) > 0:
                earlier = run.count if (run := self._runs.get(key)) else 0
                self._runs[key] = _Run(earlier + rise, now, series_count)
        self._totals = totals

    def findings(self, facts: Facts) -> list[Finding]:
        """The gravest first. Without a fault there is one, which says what the daemon is doing."""
        self.note(facts.status, facts.now)
        found = [
            *_daemon(facts),
            *self._skipped(facts),
            *(
                finding
                for series in facts.series
                if not series["reason"]
                for finding in _running(series, facts)
            ),
            *_outputs(facts),
            *_load(facts),
            *_closed(facts),
            *_warnings(facts),
            *_surroundings(facts),
        ]
        # Several series may have the same fault, and the newest speaks for them.
        by_title: dict[str, Finding] = {}
        for finding in found:
            by_title.setdefault(finding.title, finding)
        return sorted(by_title.values(), key=lambda one: one.tone != "bad") or [_activity(facts)]

    def _skipped(self, facts: Facts) -> Iterator[Finding]:
        is_running = any(not series["reason"] for series in facts.series)
        for kind, (title, noun, fate) in _SKIPPED.items():
            if runs := {source: run for (own, source), run in self._runs.items() if own == kind}:
                count = sum(run.count for run in runs.values())
                is_recent = is_running or any(facts.now - run.last_at < RECENT_S for run in runs.values())
                text = f"{_plural(count, noun)} from {_listed(list(runs))} {fate}"
                yield Finding("bad" if is_recent else "warn", title, text)


def series_with_warnings(series: list[Brief]) -> list[Brief]:
    """Of the running series and the last one that has closed."""
    last = next((one for one in series if one["reason"]), None)
    return [one for one in series if one["warning_count"] and (one is last or not one["reason"])]


def _daemon(facts: Facts) -> Iterator[Finding]:
    status = facts.status
    if error := status["files"] and status["files"]["error"]:
        yield Finding("bad", "Not writing", f"The daemon {error}.")
    elif not facts.is_healthy:
        yield Finding("bad", "Not healthy", "The pipeline has failed or hangs. See the daemon's log.")
    if status["state"] != "running":
        yield Finding("warn", "Stopping", "The frames that have come are being finished.")
    elif facts.unresponsive_s >= _UNRESPONSIVE_S:
        text = f"Processing on {status['device']} has not moved for {facts.unresponsive_s:.0f} s."
        yield Finding("bad", "Not processing", text)


def _running(series: Brief, facts: Facts) -> Iterator[Finding]:
    name, status = _name(series), facts.status
    # While the daemon holds the input back, what has not come may be waiting at its sender.
    is_held_back = bool(status["ring"]["holding_back"] or facts.load.held_back)
    may_lag = is_held_back and len(status["connections"]) > 1
    if (silent := series["silent"]) and not may_lag:
        behind = _plural(max(silent.values()), "frame")
        text = (
            f"{name}: nothing comes for channel {_listed(list(silent))}, which is {behind} behind the others."
        )
        yield Finding("bad", "Module silent", text)
    for key, word in _LOSSES.items():
        if series[key] and not (key == "missing_count" and may_lag):
            title = "Dropping frames" if key == "dropped" else f"Frames {word}"
            yield Finding("bad", title, f"{name}: {_loss(series, key, facts)}.")
    if (
        series["received"]
        and series["quiet_s"] > series["patience_s"]
        and not (is_held_back or series["may_be_over"])
    ):
        source = _input_of(status)
        gone = "" if any(one["connected"] for one in status["connections"]) else " It is no longer connected."
        text = (
            f"{name} has stopped at {_progress(series)}: nothing from {source} for {series['quiet_s']:.0f} s."
        )
        yield Finding("warn", "Sender stalled", text + gone)


def _loss(series: Brief, key: str, facts: Facts) -> str:
    source = f"from {_input_of(facts.status)}"
    if series["channel_count"] > 1:
        source = f"in channel {_listed(series['channels_with'][key])}"
    cause = ""
    if key == "corrupt":
        cause = f" ({series['corruption']})"
    elif key == "dropped":
        cause = " (the daemon cannot keep up)" if facts.load.limit else " (see the warnings and the log)"
    return f"{_plural(series[key], f'{_LOSSES[key]} frame')} {source}{cause}"


def _outputs(facts: Facts) -> Iterator[Finding]:
    status = facts.status
    for name, address in facts.addresses.items():
        if not status["readers"].get(name):
            unsent = facts.unsent_bytes[name]
            waiting = f"{format_size(unsent)} wait" if unsent else "Nothing waits yet"
            is_full = facts.load.limit == name
            outlook = "Its queue is full." if is_full else "Once its queue is full, processing stops."
            text = f"{waiting} for a reader on {address}. {outlook}"
            yield Finding("bad" if is_full else "warn", f"No reader on output.{name}", text)
    files = status["files"]
    if (
        files
        and not files["error"]
        and files["free_bytes"] is not None
        and files["free_bytes"] < LOW_SPACE_BYTES
    ):
        yield Finding(
            "warn", "Disk nearly full", f"{format_size(files['free_bytes'])} are free in {files['folder']}."
        )


def _load(facts: Facts) -> Iterator[Finding]:
    if limit := facts.load.limit:
        yield Finding("warn", "At its limit" if limit == "receive" else "Falling behind", _LIMITS[limit])


def _closed(facts: Facts) -> Iterator[Finding]:
    closed = [one for one in facts.series if one["reason"]]
    recent = closed[:1] + [one for one in closed[1:] if facts.now - one["closed_at"] < RECENT_S]
    if series := next((one for one in recent if not one["complete"]), None):
        causes = [_loss(series, key, facts) for key in _LOSSES if series[key]]
        causes += [f"{name} raised an error" for name in series["failed_analyses"]]
        causes += [] if series["started"] else ["it had no start"]
        ending = {"superseded": "it had no end", "timeout": "it timed out", "aborted": "it was aborted"}
        causes += [ending[series["reason"]]] if series["reason"] in ending else []
        text = f"{_name(series)}: {'; '.join(causes) or 'see its warnings'}."
        yield Finding("bad" if series is facts.series[0] else "warn", "Series incomplete", text)


def _warnings(facts: Facts) -> Iterator[Finding]:
    for series in series_with_warnings(facts.series):
        yield Finding(
            "warn", "Warnings", f"{_name(series)} has {_plural(series['warning_count'], 'warning')}."
        )


def _surroundings(facts: Facts) -> Iterator[Finding]:
    status = facts.status
    if down := [
        f"{one['worker']} on {one['host']}" for one in status.get("workers", ()) if one["state"] != "running"
    ]:
        yield Finding("warn", "Worker down", f"Worker {_listed(down)} does not answer.")
    connections = status["connections"]
    if absent := list(dict.fromkeys(one["endpoint"] for one in connections if not one["connected"])):
        title = "Input not connected" if any(one["connected"] for one in connections) else "No detector"
        yield Finding("warn", title, f"No sender is connected on {_listed(absent)}.")
    if absent := [
        f"{name} ({one['endpoint']})" for name, one in status["streams"].items() if not one["connected"]
    ]:
        yield Finding("warn", "Stream not connected", f"No sender is connected for {_listed(absent)}.")
    if (reload := status["last_reload"]) and reload["error"]:
        yield Finding("warn", "Reload refused", reload["error"][:300])
    if reload and reload["needs_restart"]:
        yield Finding(
            "warn", "Restart needed", f"A reload cannot change {', '.join(reload['needs_restart'])}."
        )


def _activity(facts: Facts) -> Finding:
    if not facts.series:
        return Finding("", "Idle", "Connected, and waiting for frames.")
    series = next((one for one in facts.series if not one["reason"]), facts.series[0])
    origin = f" from {series['detector']}" if series["detector"] else ""
    text = f"{_name(series)}: {_progress(series)}{origin}."
    if series["reason"]:
        is_active = facts.now - series["heard_at"] < _linger_s(facts.series)
        return (
            Finding("good", "Keeping up", text)
            if is_active
            else Finding("", "Idle", f"{text} It is complete.")
        )
    if not series["received"]:
        return Finding("", "Armed", f"{_name(series)} has begun, and waits for its first frame{origin}.")
    if series["quiet_s"] > series["patience_s"]:
        return Finding("", "Waiting", f"{text} None for {series['quiet_s']:.0f} s.")
    if not series["processed"] and series["open_s"] > _LINGER_S:
        return Finding("", "Preparing", f"{text} None has been processed yet.")
    return Finding("good", "Keeping up", text)


def _linger_s(series: list[Brief]) -> float:
    """A step scan is a series for each frame, and the daemon is not idle between its steps."""
    is_step_scan = len(series) > 1 and all(one["received"] <= one["channel_count"] for one in series[:2])
    step_s = series[0]["began"] - series[1]["began"] if is_step_scan else 0
    return max(_LINGER_S, STALL_PAUSES * step_s if step_s < 3 * RECENT_S else 0)


def _name(series: Brief) -> str:
    return f"Series {series['number'] or series['uid'][:8]}"


def _progress(series: Brief) -> str:
    if series["expected"] is None:
        return _plural(series["received"], "frame")
    return f"{series['received']:,} of {_plural(series['expected'], 'frame')}"


def _input_of(status: dict[str, Any]) -> str:
    return _listed(list(dict.fromkeys(one["endpoint"] for one in status["connections"]))) or "the input"


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {more} more" if more > 0 else "")
