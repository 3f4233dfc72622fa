"""The NeXus file of one series."""

import contextlib
import json
from collections.abc import Hashable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ingestd.files.nexus import plots, provenance
from ingestd.files.nexus.maps import has_maps, write_maps
from ingestd.files.nexus.names import channel_name, link, safe_name
from ingestd.files.nexus.nodes import require_group, write_counts, write_fields, write_note
from ingestd.files.nexus.snapshots import SnapshotFile
from ingestd.files.nexus.xpcs import write_xpcs_entry
from ingestd.results.audit import ALL_TOPICS, Audit
from ingestd.results.messages import AnalysisMessage, End, Result, SeriesMessage, Start, Summary
from ingestd.results.tables import table_key
from ingestd.util.version import installed_version


def series_label(message: SeriesMessage) -> str:
    return "unnumbered" if message.series is None else safe_name(f"{message.series:06}")


class SeriesFile:
    """Takes the messages of one series, beginning with `first`. They are visible after `publish` or `close`.

    If `path` is taken, a number is added to its name. `topics` are the prefixes of the topics that it is
    given, so that others do not count as missed. After an exception from a method, call `abandon`.
    """

    def __init__(self, path: Path, first: SeriesMessage, topics: Iterable[str] = ALL_TOPICS) -> None:
        self._audit = Audit(topics)
        self._tables: dict[Hashable, plots.ResultTable] = {}
        self._suspended_tables: dict[Hashable, str] = {}
        self._best_plot: int | None = None
        #: Whether the file is known to hold all that the daemon made of the series. Set by `close`.
        self.complete = False
        self._storage = SnapshotFile(path)
        try:
            self._open("w")
            self._write_identity(first)
            self.add(first)
        except BaseException:
            self.abandon()
            raise

    @property
    def path(self) -> Path:
        """Where the file is. That is settled when it is first published."""
        return self._storage.path

    def add(self, message: SeriesMessage) -> None:
        audit, config_count = self._audit, len(self._audit.configs)
        audit.add(message)
        if len(audit.configs) > config_count:
            write_fields(self._entry, {"configurations": audit.configs})
        if isinstance(message, Start):
            self._add_start(message)
        elif isinstance(message, Result):
            self._add_result(message)
        elif isinstance(message, Summary):
            self._add_summary(message)
        elif isinstance(message, End):
            self._add_end(message)
        if isinstance(message, AnalysisMessage) and message.lost:
            lost = {message.name: audit.lost_messages[message.name]}
            write_fields(self._entry, {"saving": {"lost_messages": lost}})
        self._storage.check()

    def publish(self) -> None:
        self._flush_tables()
        self._file.flush()
        self._storage.publish()

    def suspend(self) -> None:
        """Publish, and give up the descriptor and HDF5's memory. Only `resume` or `abandon` may follow."""
        self._flush_tables()
        self._suspended_tables = {key: table.group_name for key, table in self._tables.items()}
        self._tables.clear()
        self._file.close()
        self._storage.publish()
        self._storage.suspend()

    def resume(self) -> None:
        self._storage.resume()
        self._open("r+")
        self._tables = {
            key: plots.ResultTable(self._file[name]) for key, name in self._suspended_tables.items()
        }

    def close(self) -> None:
        for table in self._tables.values():
            table.sort()
        missed, saving = self._audit.missed(), self._entry["saving"]
        for name, by_channel in missed.items():
            channels = require_group(require_group(saving, "missed"), safe_name(name))
            for channel, lacks in by_channel.items():
                write_counts(channels, channel_name(channel), lacks, signal=next(iter(lacks)))
        self.complete = bool(self._audit.start and self._audit.end and not missed)
        write_fields(saving, {"complete": self.complete})
        self._file.close()
        self._storage.publish(last=True)
        self._storage.close()

    def abandon(self) -> None:
        """Leave the file as it was last published."""
        self._storage.abandon()
        with contextlib.suppress(Exception):  # on a full disk, HDF5 fails to read back what it wrote
            self._file.close()
        with contextlib.suppress(OSError):  # NFS reports a failed write again here
            self._storage.close()

    def _open(self, mode: str) -> None:
        # The oldest superblock has no "open for writing" flag, which would lock readers out of a snapshot.
        self._file = h5py.File(self._storage, mode, libver=("earliest", "v110"))
        self._entry = require_group(self._file, "entry", "NXentry")

    def _flush_tables(self) -> None:
        for table in self._tables.values():
            table.flush()

    def _write_identity(self, first: SeriesMessage) -> None:
        self._file.attrs.update(
            NX_class="NXroot",
            default="entry",
            creator="ingestd",
            creator_version=installed_version(),
            file_time=datetime.now().astimezone().isoformat(),
            ingestd_format_version=provenance.FORMAT_VERSION,
        )
        fields = {
            "title": f"Series {series_label(first)}",
            "series": first.series,
            "entry_identifier": first.series_uid,
            "program_name": "ingestd",
            "start_time": _time_sent(first),
            "saving": {"complete": False, "start_seen": False, "end_seen": False},
        }
        write_fields(self._entry, fields)

    def _add_start(self, start: Start) -> None:
        provenance.write_start(self._entry, start)
        write_note(self._entry, "metadata", start.header.get("metadata"))
        if sample := (start.header.get("prepared") or {}).get("sample"):
            write_fields(require_group(self._entry, "sample", "NXsample"), {"name": sample})
        write_fields(self._entry, {"saving": {"start_seen": True}})

    def _add_result(self, result: Result) -> None:
        if (key := table_key(result)) not in self._tables:
            _, group = self._new_plot("results", result)
            given = self._audit.settings.get("input", {})
            from_streams = (stream["fields"] for stream in given.get("streams", {}).values())
            plots.create_table(group, result, frozenset(given.get("frame_fields", ())).union(*from_streams))
            self._tables[key] = plots.ResultTable(group)
        self._tables[key].append(result)

    def _add_summary(self, summary: Summary) -> None:
        part, group = self._new_plot("summaries", summary)
        plots.write_summary(group, summary)
        kind = summary.header.get("type")
        if kind == "xpcs":
            write_xpcs_entry(self._entry, summary)
        if has_maps(summary):
            parent = self._entry
            for name in ("maps", safe_name(summary.name), part):
                parent.attrs.setdefault("default", name)
                parent = require_group(parent, name)
            first = write_maps(parent, summary)
            # Programs find the stack of all regions under `data`, and an average is a plot of its own.
            if kind != "regions" and "averaged" not in summary.header and self._entry["data"] == group:
                link(self._entry, "data", first)

    def _add_end(self, end: End) -> None:
        fields: dict[str, Any] = {
            "end_time": _time_sent(end),
            "warnings": end.warnings or None,
            "saving": {"end_seen": True},
        }
        if self._audit.start and end.reloads:
            # The messages' own hashes leave out a configuration that came twice, or had no frames.
            fields["configurations"] = [one["config"] for one in self._audit.configurations]
        write_fields(self._entry, fields)
        _write_ledger(self._entry, "ledger", end.ledger).attrs[plots.DESCRIPTION] = json.dumps(end.ledger)
        provenance.write_reloads(self._entry, end)

    def _new_plot(self, section: str, message: AnalysisMessage) -> tuple[str, h5py.Group]:
        """Make `section/analysis/channel`, numbered if the arrays have changed. Gives its name, and it."""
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
            link(self._entry, "data", group)
            self._entry.attrs["default"] = "data"
        return name, group


def _time_sent(message: SeriesMessage) -> str:
    return datetime.fromtimestamp(message.header["sent"]).astimezone().isoformat()


def _write_ledger(parent: h5py.Group, name: str, ledger: Mapping[str, Any]) -> h5py.Group:
    ranges = {
        key: np.array(ledger.get(key, []), np.int64).reshape(-1, 2)
        for key in ("missing", "failed", "damaged")
    }
    group = write_counts(parent, name, {**ledger, **ranges, "channels": None}, signal="processed")
    if "channels" in ledger:
        channels = require_group(group, "channels")
        for channel, its_ledger in ledger["channels"].items():
            _write_ledger(channels, channel_name(channel), its_ledger)
    return group
