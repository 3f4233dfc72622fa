"""Find out which of the daemon's results for a series never reached a reader.

Gaps in `seq` are not enough: losing the last message of a topic leaves no gap, and a gap may belong to
another series. So the rows and summaries that arrived are compared with the ledger.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.results.messages import (
    AnalysisMessage,
    Configuration,
    End,
    Result,
    SeriesMessage,
    Start,
    Summary,
)

ALL_TOPICS = ("",)

# These give a row for each processed frame (or each `every`-th). A plug-in may choose its frames.
_ROW_FOR_EACH_FRAME = frozenset(
    {"stats", "image", "azimuthal", "regions", "dpc", "peaks", "kernel", "python"}
)
_UNMERGED_BYTES = 64 << 10
_RANGES_NAMED = 5

#: By analysis, then by channel: any of `frame_count`, `frames`, `summary` and `messages`.
Missed = dict[str, dict[str, dict[str, Any]]]


class _FrameNumbers:
    """Frame numbers, merged into ranges so that a long series takes little memory."""

    def __init__(self) -> None:
        self._ranges = np.empty((0, 2), np.int64)
        self._unmerged = bytearray()

    def add(self, frames: NDArray[Any]) -> None:
        self._unmerged += frames.astype(np.int64, copy=False).tobytes()
        if len(self._unmerged) > max(_UNMERGED_BYTES, self._ranges.nbytes):
            singles = np.frombuffer(self._unmerged, np.int64).repeat(2).reshape(-1, 2)
            self._ranges, self._unmerged = _merge(np.concatenate([self._ranges, singles])), bytearray()

    def numbers(self) -> NDArray[np.int64]:
        lengths = self._ranges[:, 1] - self._ranges[:, 0] + 1
        merged = np.arange(lengths.sum()) + np.repeat(self._ranges[:, 1] - (lengths.cumsum() - 1), lengths)
        return np.concatenate([merged, np.frombuffer(self._unmerged, np.int64)])


@dataclass
class _Arrived:
    """What arrived of one analysis on one channel, under one `config`."""

    kind: str | None = None
    analysis_config: str | None = None
    rows: _FrameNumbers = field(default_factory=_FrameNumbers)
    has_summary: bool = False
    summarised_frames: float = 0


class Audit:
    """Takes the messages of one series. `topics` are the prefixes that the reader asked for."""

    def __init__(self, topics: Iterable[str] = ALL_TOPICS) -> None:
        self.start: Start | None = None
        self.end: End | None = None
        #: The `config` hashes in force during the series, in order. A reload adds one.
        self.configs: list[Any] = []
        #: The gaps in `seq` that showed during the series, by analysis.
        self.lost_messages: Counter[str] = Counter()
        self._topics = tuple(topics)
        # By channel, then analysis, then config.
        self._arrived: defaultdict[str, dict[str, dict[Any, _Arrived]]] = defaultdict(dict)

    @property
    def settings(self) -> dict[str, Any]:
        """The daemon's settings when the series started."""
        return self.start.settings if self.start else {}

    @property
    def configurations(self) -> list[Configuration]:
        """Those that the start and the end describe, in order."""
        return ([self.start.configuration] if self.start else []) + (self.end.reloads if self.end else [])

    @property
    def _has_scan(self) -> bool:
        prepared = (self.start and self.start.header.get("prepared")) or {}
        return bool(prepared.get("scan") or self.settings.get("scan"))

    def add(self, message: SeriesMessage) -> None:
        header = message.header
        if (config := header.get("config")) not in self.configs:
            self.configs.append(config)
        if isinstance(message, Start):
            self.start = message
        elif isinstance(message, End):
            self.end = message
        elif isinstance(message, AnalysisMessage):
            self.lost_messages[message.name] += message.lost
            by_config = self._arrived[message.channel].setdefault(message.name, {})
            if config not in by_config:
                by_config[config] = _Arrived(header.get("type"), header.get("analysis_config"))
            arrived = by_config[config]
            if isinstance(message, Result):
                arrived.rows.add(message.arrays["frame"])
            elif isinstance(message, Summary):
                arrived.has_summary = True
                arrived.summarised_frames += header.get("frames", math.inf) + header.get("lost_frames", 0)

    def missed(self) -> Missed:
        """What is known to be lacking. Without both the start and the end, nothing says what was due."""
        if self.start is None or self.end is None:
            return {}
        missed: Missed = {}
        ledger, at_start = self.end.ledger, self.settings.get("analyses") or {}
        for channel, its_ledger in ledger.get("channels", {}).items():
            if not its_ledger.get("processed"):
                continue
            due = {
                name: one for name, one in at_start.items() if channel in (one.get("channels") or [channel])
            }
            for name in {*due, *self._arrived[channel]}:
                if name in ledger.get("failed_analyses", ()):
                    # The daemon made only some of its results, and does not say which.
                    found = {"messages": lost} if (lost := self.lost_messages[name]) else {}
                else:
                    found = self._missed_of(name, channel, due.get(name), its_ledger)
                if found:
                    missed.setdefault(name, {})[channel] = found
        return missed

    def _missed_of(
        self, name: str, channel: str, at_start: Mapping[str, Any] | None, ledger: Mapping[str, Any]
    ) -> dict[str, Any]:
        arrived, lost = self._arrived[channel].get(name, {}), self.lost_messages[name]
        settings = self._settings_by_config(arrived, at_start)
        # If nothing at all arrived, a reload is no excuse: some analysis must have given something.
        ran_throughout = len(settings) == len(self.configs) or not self._arrived[channel]
        wants_rows, wants_summary = (
            f"{kind}/{name}/".startswith(self._topics) for kind in ("result", "summary")
        )
        steps = {config: _step(one) for config, one in settings.items()}
        missed: dict[str, Any] = {}

        if wants_rows and any(steps.values()):
            step, *other_steps = set(steps.values())
            if ran_throughout and step and not other_steps:
                every = self.settings.get("input", {}).get("every", 1)
                missed = _rows_against_ledger(_rows(arrived.values()), step, ledger, lost, every)
            else:
                missed = self._rows_against_other_analyses(channel, arrived, steps, lost)
        elif any(one.get("type") != "accumulate" for one in settings.values()):
            # Nothing says what this analysis should give, except that it gives something.
            is_silent = wants_rows and wants_summary and ran_throughout and not arrived
            if lost or is_silent:
                missed = {"messages": max(lost, 1)}

        summarising = [
            config
            for config, one in settings.items()
            # A reload that has changed an analysis may also have removed the scan.
            if _has_summary(one, has_scan=self._has_scan and one is at_start)
            or (_step(one) and config in arrived and arrived[config].has_summary)
        ]
        if wants_summary and summarising:
            # One summary can span several configs, so frames are counted, and not summaries.
            if ran_throughout and len(summarising) == len(settings):
                due = ledger["processed"]
            else:
                due = sum(len(self._frames_under(channel, config)) for config in summarising)
            summarised = sum(one.summarised_frames for one in arrived.values())
            if summarised < due:
                missed["summary"] = True
            if lost and not missed.get("frame_count") and summarised < ledger["processed"]:
                missed["messages"] = lost
        return missed

    def _settings_by_config(
        self, arrived: Mapping[Any, _Arrived], at_start: Mapping[str, Any] | None
    ) -> dict[Any, Mapping[str, Any]]:
        """An analysis's settings under each config that it is known to have run with.

        Once a reload has changed them, only its type is known.
        """
        settings: dict[Any, Mapping[str, Any]] = {
            config: {"type": one.kind, "every": None if one.kind in ("image", "python") else 1}
            for config, one in arrived.items()
        }
        if at_start is not None:
            first = self.configs[0]
            settings[first] = at_start
            if first in arrived and (unchanged := arrived[first].analysis_config):
                settings |= {
                    config: at_start for config in arrived if arrived[config].analysis_config == unchanged
                }
        return settings

    def _rows_against_other_analyses(
        self, channel: str, arrived: Mapping[Any, _Arrived], steps: Mapping[Any, int | None], lost: int
    ) -> dict[str, Any]:
        """The ledger does not say which frames had which config, but the rows of other analyses do."""
        lacking = [np.empty(0, np.int64)]
        for config, step in steps.items():
            if step:
                due = self._frames_under(channel, config)
                lacking.append(np.setdiff1d(due[due % step == 0], _rows([arrived.get(config, _Arrived())])))
        if len(absent := np.unique(np.concatenate(lacking))):
            return {"frame_count": len(absent), "frames": _ranges(absent)}
        return {"messages": lost} if lost else {}

    def _frames_under(self, channel: str, config: Any) -> NDArray[np.int64]:
        """The frames of which any analysis gave a row under this config."""
        return np.unique(_rows(one[config] for one in self._arrived[channel].values() if config in one))


def describe_losses(missed: Missed, *, start_seen: bool, end_seen: bool) -> list[str]:
    """Say in sentences what a reader's copy of a series lacks."""
    sentences = []
    if not start_seen:
        sentences.append(
            "The start of this series was not received: it has no metadata or settings, "
            "and results may be lacking."
        )
    if not end_seen:
        sentences.append(
            "The end of this series was not received: it has no ledger, and results may be lacking."
        )
    for name, channels in sorted(missed.items()):
        for channel, lacks in sorted(channels.items()):
            subject = f"Analysis {name!r} on channel {channel!r}"
            if count := lacks.get("frame_count"):
                ranges = [
                    f"{a}" if a == b else f"{a} to {b}" for a, b in lacks["frames"][: _RANGES_NAMED + 1]
                ]
                ranges[_RANGES_NAMED:] = ["..."] * (len(ranges) > _RANGES_NAMED)
                which = f" ({', '.join(ranges)})" if ranges else ""
                sentences.append(f"{subject} lacks the results of {count} of the processed frames{which}.")
            if lacks.get("summary"):
                sentences.append(f"{subject} lacks a summary.")
            elif count := lacks.get("messages"):
                sentences.append(
                    f"{subject} may lack results: at least {count} of its messages did not arrive."
                )
    return sentences


def _step(settings: Mapping[str, Any]) -> int | None:
    """Every how many frames there is a row, if that is known."""
    step: int | None = settings.get("every", 1) if settings.get("type") in _ROW_FOR_EACH_FRAME else None
    return step


def _has_summary(settings: Mapping[str, Any], *, has_scan: bool) -> bool:
    match settings.get("type"):
        case "regions":
            return has_scan or bool(settings.get("scan"))
        case "dpc":
            return has_scan
        case "azimuthal":
            return bool(settings.get("average") or (has_scan and settings.get("maps")))
        case kind:
            return kind in ("accumulate", "xpcs")


def _rows(arrived: Iterable[_Arrived]) -> NDArray[np.int64]:
    return np.concatenate([np.empty(0, np.int64), *(one.rows.numbers() for one in arrived)])


def _rows_against_ledger(
    rows: NDArray[np.int64], step: int, ledger: Mapping[str, Any], lost: int, sent_every: int
) -> dict[str, Any]:
    missed: dict[str, Any] = {}
    # With `input.every`, a frame that the ledger does not list as missing need not have been sent.
    due = _processed_frames(ledger, rows) if sent_every == 1 else rows[:0]
    absent = np.setdiff1d(due[due % step == 0], rows)
    # Where the ledger does not name every frame, it still counts them.
    if count := max(len(absent), ledger["processed"] - len(rows) if step == 1 else 0):
        missed |= {"frame_count": count, "frames": _ranges(absent)}
    if len(due) != ledger["processed"] and step != 1 and lost:
        missed["messages"] = lost
    return missed


def _processed_frames(ledger: Mapping[str, Any], rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """The frames known to have been processed. With no expected count, only those amid `rows` are known."""
    none = np.empty(0, np.int64)
    if ledger.get("truncated") or not (ledger.get("expected") or len(rows)):
        return none
    first, stop = (
        (0, ledger["expected"]) if ledger.get("expected") else (int(rows.min()), int(rows.max()) + 1)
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
    """Frame numbers as inclusive [first, last] rows."""
    return _merge(frames.repeat(2).reshape(-1, 2))


def _merge(ranges: NDArray[np.int64]) -> NDArray[np.int64]:
    """Sort inclusive ranges and join those that touch. A number that is there twice stays twice."""
    if not len(ranges):
        return ranges
    firsts, lasts = ranges[np.argsort(ranges[:, 0])].T
    breaks = firsts[1:] - lasts[:-1] != 1
    return np.column_stack([firsts[np.r_[True, breaks]], lasts[np.r_[breaks, True]]])
