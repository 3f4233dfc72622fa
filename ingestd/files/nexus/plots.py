"""Results and summaries as NXdata groups, which viewers know how to plot."""

import json
from collections.abc import Hashable
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.files.nexus.columns import Column
from ingestd.files.nexus.nodes import safe_name, write_fields
from ingestd.results.messages import AnalysisMessage, Result, Summary

_SIGNALS = {"azimuthal": "intensity", "accumulate": "mean", "image": "image", "peaks": "count"}
_SIGNALS |= {"regions": "sum", "stats": "sum"}
# Which plot a file opens with, best first. Others come after these, and `stats` last.
_PREFERRED = (
    (Result, "azimuthal"),
    (Summary, "regions"),
    (Summary, "accumulate"),
    (Result, "peaks"),
    (Result, "image"),
    (Result, "regions"),
)
_COMMON_KEYS = frozenset({"version", "instance", "sent", "seq", "series", "series_uid", "arrays"})


def preference(message: AnalysisMessage) -> int:
    """Lower is a better plot to open a file with."""
    kind = type(message), message.header.get("type")
    return _PREFERRED.index(kind) if kind in _PREFERRED else len(_PREFERRED) + (kind[1] == "stats")


def layout(result: Result) -> Hashable:
    """Results of one configuration can share a table if this is equal."""
    return tuple(
        (entry["name"], entry["dtype"], *entry["shape"][_has_rows(entry) :])
        for entry in result.header["arrays"]
    )


class ResultTable:
    """The results of one analysis on one channel, with a row for each frame."""

    def __init__(self, group: h5py.Group, first: Result, frame_fields: frozenset[str]) -> None:
        self._columns: dict[str, Column] = {}
        self._ragged = {entry["name"] for entry in first.header["arrays"] if entry.get("ragged")}
        for entry in first.header["arrays"]:
            name, array = entry["name"], first.arrays[entry["name"]]
            if _has_rows(entry):
                self._columns[name] = Column(group, safe_name(name), array)
            else:
                group[safe_name(name)] = array
        own = [name for name in self._columns if name not in {"frame", "time", *frame_fields, *self._ragged}]
        _describe(group, first, own or ["time"])

    def append(self, result: Result) -> None:
        for name, column in self._columns.items():
            column.append(result.arrays[name])

    def flush(self) -> None:
        for column in self._columns.values():
            column.flush()

    def frames(self) -> NDArray[np.int64]:
        self.flush()
        return np.asarray(self._columns["frame"].dataset[()])

    def sort(self) -> None:
        """Put the rows in frame order: over several connections they arrive in any."""
        frames = self.frames()
        if np.all(frames[:-1] <= frames[1:]):
            return
        order = entry_order = np.argsort(frames, kind="stable")
        if self._ragged:
            if "count" not in self._columns:
                return
            counts = self._columns["count"].dataset[()].astype(np.intp)
            if any(len(self._columns[name].dataset) != counts.sum() for name in self._ragged):
                return  # moving the entries would be guesswork
            shifts = np.cumsum(counts)[order] - np.cumsum(counts[order])
            entry_order = np.arange(counts.sum()) + np.repeat(shifts, counts[order])
        for name, column in self._columns.items():
            column.permute(entry_order if name in self._ragged else order)


def write_summary(group: h5py.Group, summary: Summary) -> None:
    for name, array in summary.arrays.items():
        group[safe_name(name)] = array
    _describe(group, summary, sorted(summary.arrays, key=lambda name: -min(summary.arrays[name].ndim, 2)))


def _has_rows(entry: dict[str, Any]) -> bool:
    return bool(entry["per_frame"] or entry.get("ragged"))


def _describe(group: h5py.Group, message: AnalysisMessage, candidates: list[str]) -> None:
    """Add units, the header's own keys, and what to plot against what."""
    for entry in message.header["arrays"]:
        attributes = group[safe_name(entry["name"])].attrs
        if entry.get("unit"):
            attributes["units"] = entry["unit"]
        if entry.get("ragged"):
            attributes["ragged"] = True
    for key, value in message.header.items():
        if key == "regions" and key not in group:
            write_fields(group, {key: value})
        elif key not in _COMMON_KEYS:
            group.attrs[key] = value if isinstance(value, str) else json.dumps(value)

    signal = _SIGNALS.get(message.header.get("type", ""))
    if signal not in candidates:
        signal = next(iter(candidates), None)
    if signal is None or signal not in message.arrays:
        return
    shape = message.arrays[signal].shape
    group.attrs["signal"] = safe_name(signal)
    axes = ["."] * len(shape)
    if isinstance(message, Result):
        axes[0] = "frame"
    for name, position in (("radial", len(shape) - 1), ("azimuth", len(shape) - 2)):
        is_free = position >= 0 and axes[position] == "."
        if is_free and name in message.arrays and message.arrays[name].shape == (shape[position],):
            axes[position] = name
    if axes:
        group.attrs["axes"] = axes
    for position, name in enumerate(axes):
        if name != ".":
            group.attrs[f"{name}_indices"] = position
    if signal == "intensity" and "sigma" in group and "intensity_errors" not in group:
        group["intensity_errors"] = group["sigma"]
    if len(shape) > 2:
        group[safe_name(signal)].attrs["interpretation"] = "image"
    elif axes == ["frame", "radial"]:
        group[safe_name(signal)].attrs["interpretation"] = "spectrum"
