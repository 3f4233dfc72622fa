"""Results and summaries as NXdata groups, which viewers know how to plot."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import h5py

from ingestd.files.nexus.columns import Column, column_layout
from ingestd.files.nexus.names import mark_as_target, safe_name
from ingestd.files.nexus.nodes import create_field, write_fields
from ingestd.files.nexus.units import write_unit
from ingestd.results.messages import AnalysisMessage, Result, Summary
from ingestd.results.tables import frame_order, has_rows, is_sorted, own_header

# The attribute that holds, as JSON, what NeXus's own fields cannot keep exactly: names, types and nulls.
DESCRIPTION = "ingestd_json"
# These have a meaning in NeXus, so a plug-in's header key of such a name is kept only in the JSON.
NEXUS_ATTRIBUTES = frozenset({"NX_class", "signal", "axes", "interpretation", "target", "default"})

_SIGNALS = {"azimuthal": "intensity", "accumulate": "mean", "image": "image", "peaks": "count"}
_SIGNALS |= {"regions": "sum", "stats": "sum", "xpcs": "g2", "dpc": "phase"}
# Which plot a file opens with, best first. Others come after these, and `stats` last.
_PREFERRED = (
    (Summary, "azimuthal"),
    (Result, "azimuthal"),
    (Summary, "xpcs"),
    (Summary, "dpc"),
    (Summary, "regions"),
    (Summary, "accumulate"),
    (Result, "peaks"),
    (Result, "image"),
    (Result, "regions"),
)


def preference(message: AnalysisMessage) -> int:
    """Lower is a better plot to open a file with."""
    kind = type(message), message.header.get("type")
    return _PREFERRED.index(kind) if kind in _PREFERRED else len(_PREFERRED) + (kind[1] == "stats")


def create_table(group: h5py.Group, first: Result, frame_fields: frozenset[str]) -> None:
    """Lay out an empty table for results such as `first`."""
    entries = first.header["arrays"]
    for entry in entries:
        array = first.arrays[entry["name"]]
        layout = column_layout(array) if has_rows(entry) else {"data": array}
        create_field(group, safe_name(entry["name"]), _field_names(first), **layout)
    per_frame = [entry["name"] for entry in entries if entry["per_frame"] and not entry.get("ragged")]
    own = [name for name in per_frame if name not in {"frame", "time", *frame_fields}]
    _describe(group, first, own or ["time"])


class ResultTable:
    """The results of one analysis on one channel, with a row for each frame, in a group of `create_table`."""

    def __init__(self, group: h5py.Group) -> None:
        entries: Sequence[Mapping[str, Any]] = json.loads(group.attrs[DESCRIPTION])["arrays"]
        self.group_name: str = group.name
        self._ragged = {entry["name"] for entry in entries if entry.get("ragged")}
        self._columns = {
            entry["name"]: Column(group[safe_name(entry["name"])]) for entry in entries if has_rows(entry)
        }

    def append(self, result: Result) -> None:
        for name, column in self._columns.items():
            column.append(result.arrays[name])

    def flush(self) -> None:
        for column in self._columns.values():
            column.flush()

    def sort(self) -> None:
        """Put the rows in frame order. Over several connections they arrive in any order."""
        self.flush()
        datasets = {name: column.dataset for name, column in self._columns.items()}
        if is_sorted(frames := datasets["frame"][()]):
            return
        counts = datasets["count"][()] if self._ragged and "count" in datasets else None
        if orders := frame_order(frames, counts, [len(datasets[name]) for name in self._ragged]):
            row_order, ragged_order = orders
            for name, column in self._columns.items():
                column.permute(ragged_order if name in self._ragged else row_order)


def write_summary(group: h5py.Group, summary: Summary) -> None:
    for name, array in summary.arrays.items():
        create_field(group, safe_name(name), _field_names(summary), data=array)
    _describe(group, summary, sorted(summary.arrays, key=lambda name: -min(summary.arrays[name].ndim, 2)))


def _field_names(message: AnalysisMessage) -> frozenset[str]:
    return frozenset(map(safe_name, message.arrays))


def _describe(group: h5py.Group, message: AnalysisMessage, candidates: list[str]) -> None:
    """Add units, the header's own keys, and what to plot against what."""
    for entry in message.header["arrays"]:
        field = group[safe_name(entry["name"])]
        if entry.get("unit"):
            write_unit(field, entry["unit"])
        if entry.get("ragged"):
            field.attrs["ragged"] = True
    header = own_header(message)
    for key, value in header.items():
        if key == "regions" and key not in group:
            write_fields(group, {key: value})
        elif key not in NEXUS_ATTRIBUTES:
            group.attrs[key] = value if isinstance(value, str) else json.dumps(value)
    # Shapes are left out, since they are those of the first batch only.
    arrays = [{key: entry[key] for key in entry if key != "shape"} for entry in message.header["arrays"]]
    group.attrs[DESCRIPTION] = json.dumps({"name": message.name, "header": header, "arrays": arrays})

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
    for name, position in (("radial", len(shape) - 1), ("azimuth", len(shape) - 2), ("lag", len(shape) - 2)):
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
        mark_as_target(group["sigma"])
    if len(shape) > 2 or axes == ["frame", "radial"]:
        # NeXus has this attribute on the field, and HyperSpy looks for it on the group.
        for item in (group, group[safe_name(signal)]):
            item.attrs["interpretation"] = "image" if len(shape) > 2 else "spectrum"
