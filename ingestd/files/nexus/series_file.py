"""The NeXus file of one series."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ingestd.files.nexus import plots
from ingestd.files.nexus.nodes import channel_name, require_group, safe_name, write_fields, write_note
from ingestd.files.nexus.snapshots import SnapshotFile
from ingestd.results.audit import Saved, audit, audit_across_reloads
from ingestd.results.messages import AnalysisMessage, End, Result, SeriesMessage, Start, Summary
from ingestd.util.version import installed_version

FORMAT_VERSION = 1


class SeriesFile:
    """Takes the messages of one series. What they hold is visible after `publish` or `close`.

    `analyses` are those that were asked for; none means all. After an exception, call `abandon`.
    """

    def __init__(self, folder: Path, first: SeriesMessage, analyses: Collection[str]) -> None:
        label = "unnumbered" if first.series is None else f"{first.series:06}"
        self._storage = SnapshotFile(folder / f"series_{safe_name(label)}.nxs")
        # The oldest superblock has no "open for writing" flag, which would lock readers out of a snapshot.
        self._file = h5py.File(self._storage, "w", libver=("earliest", "v110"))
        self._analyses = analyses
        self._settings: Mapping[str, Any] = {}
        self._ledger: Mapping[str, Any] | None = None
        self._start_seen = False
        self._tables: dict[tuple[str, str, Any, Hashable], plots.ResultTable] = {}
        self._saved: defaultdict[tuple[str, str, Any], Saved] = defaultdict(Saved)
        # The hashes in force during the series, in order: a reload adds one.
        self._configs: list[Any] = []
        self._lost_messages: Counter[str] = Counter()
        self._best_plot: int | None = None
        #: Whether the file is known to hold all that the daemon made of the series. Set by `close`.
        self.complete = False

        self._file.attrs.update(
            NX_class="NXroot",
            default="entry",
            creator="ingestd",
            creator_version=installed_version(),
            file_time=datetime.now().astimezone().isoformat(),
            ingestd_format_version=FORMAT_VERSION,
        )
        self._entry = require_group(self._file, "entry", "NXentry")
        identity = {"title": f"Series {label}", "series": first.series, "entry_identifier": first.series_uid}
        write_fields(self._entry, {**identity, "program_name": "ingestd", "start_time": _time_sent(first)})
        write_fields(self._entry, {"saving": {"complete": False, "start_seen": False, "end_seen": False}})

    @property
    def path(self) -> Path:
        return self._storage.path

    def add(self, message: SeriesMessage) -> None:
        config = message.header.get("config")
        if config not in self._configs:
            self._configs.append(config)
            if len(self._configs) > 1:
                write_fields(self._entry, {"configurations": self._configs})
        if isinstance(message, AnalysisMessage):
            self._saved[message.name, message.channel, config].kind = message.header.get("type")
        if isinstance(message, Start):
            self._add_start(message)
        elif isinstance(message, Result):
            self._add_result(message)
        elif isinstance(message, Summary):
            plots.write_summary(self._new_plot("summaries", message), message)
            self._saved[message.name, message.channel, config].has_summary = True
        elif isinstance(message, End):
            self._ledger = message.ledger
            write_fields(
                self._entry, {"end_time": _time_sent(message), "ledger": _ledger_fields(self._ledger)}
            )
            write_fields(self._entry, {"saving": {"end_seen": True}})
        if isinstance(message, AnalysisMessage) and message.lost:
            self._lost_messages[message.name] += message.lost
            write_fields(
                self._entry, {"saving": {"lost_messages": {message.name: self._lost_messages[message.name]}}}
            )
        self._storage.check()

    def publish(self) -> None:
        for table in self._tables.values():
            table.flush()
        self._file.flush()
        self._storage.publish()

    def close(self) -> None:
        for (name, channel, config, _), table in self._tables.items():
            saved = self._saved[name, channel, config]
            saved.frames = np.concatenate([saved.frames, table.frames()])
            table.sort()
        missed = self._missed()
        self.complete = self._start_seen and self._ledger is not None and not missed
        write_fields(self._entry, {"saving": {"complete": self.complete, "missed": missed or None}})
        self._file.close()
        self._storage.publish(last=True)
        self._storage.close()

    def abandon(self) -> None:
        """Leave the file as it was last published."""
        self._storage.abandon()
        with contextlib.suppress(Exception):  # HDF5 may read back what a full disk never took
            self._file.close()
        self._storage.close()

    def _add_start(self, start: Start) -> None:
        self._start_seen = True
        self._settings = start.header.get("settings") or {}
        write_fields(
            write_note(self._entry, "configuration", self._settings), {"hash": start.header.get("config")}
        )
        write_note(self._entry, "metadata", start.header.get("metadata"))
        write_fields(self._entry, {"saving": {"start_seen": True}})

    def _add_result(self, result: Result) -> None:
        key = result.name, result.channel, result.header.get("config"), plots.layout(result)
        if key not in self._tables:
            frame_fields = frozenset(self._settings.get("input", {}).get("frame_fields", ()))
            self._tables[key] = plots.ResultTable(self._new_plot("results", result), result, frame_fields)
        self._tables[key].append(result)

    def _new_plot(self, section: str, message: AnalysisMessage) -> h5py.Group:
        """Make `section/analysis/channel`, numbered if the arrays have changed within the series."""
        analyses = require_group(self._entry, section)
        channels = require_group(analyses, safe_name(message.name))
        name, number = channel_name(message.channel), 1
        while name in channels:
            number += 1
            name = f"{channel_name(message.channel)}-{number}"
        group = require_group(channels, name, "NXdata")
        analyses.attrs.setdefault("default", safe_name(message.name))
        channels.attrs.setdefault("default", name)
        if message.arrays and (self._best_plot is None or plots.preference(message) < self._best_plot):
            self._best_plot = plots.preference(message)
            write_fields(self._entry, {"data": h5py.SoftLink(group.name)})
            self._entry.attrs["default"] = "data"
        return group

    def _missed(self) -> dict[str, dict[str, Any]]:
        missed: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        ledgers = (self._ledger or {}).get("channels", {})
        at_start = self._settings.get("analyses") or {}
        # Without the start message, nothing says what was due.
        names = {*at_start, *(name for name, _, _ in self._saved if self._start_seen)}
        for name in names.intersection(self._analyses or names):
            for channel, ledger in ledgers.items():
                settings = at_start.get(name)
                runs_here = settings is not None and channel in (settings.get("channels") or ledgers)
                if found := self._audit(name, channel, settings if runs_here else None, ledger):
                    missed[name][channel_name(channel)] = found
        return missed

    def _audit(
        self, name: str, channel: str, at_start: Mapping[str, Any] | None, ledger: Mapping[str, Any]
    ) -> dict[str, Any]:
        first, lost = self._configs[0], self._lost_messages[name]
        saved: dict[Any, dict[str, Saved]] = {config: {} for config in self._configs}
        for (analysis, its_channel, config), one in self._saved.items():
            if its_channel == channel:
                saved[config][analysis] = one
        if len(saved) == 1:
            return audit(at_start, ledger, saved[first].get(name, Saved()), lost) if at_start else {}
        if at_start is None and not any(name in analyses for analyses in saved.values()):
            return {}
        return audit_across_reloads(name, {first: at_start} if at_start else {}, ledger, saved, lost)


def _time_sent(message: SeriesMessage) -> str:
    return datetime.fromtimestamp(message.header["sent"]).astimezone().isoformat()


def _ledger_fields(ledger: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(ledger)
    for name in ("missing", "failed"):
        fields[name] = np.array(ledger.get(name, []), np.int64).reshape(-1, 2)
    if "channels" in ledger:
        fields["channels"] = {
            channel_name(name): _ledger_fields(one) for name, one in ledger["channels"].items()
        }
    return fields
