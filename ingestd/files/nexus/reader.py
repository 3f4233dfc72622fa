"""Read a file that `save` wrote."""

import builtins
import json
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from ingestd.errors import UserError
from ingestd.files.nexus.names import channel_name, safe_name
from ingestd.files.nexus.nodes import read_fields, read_note
from ingestd.files.nexus.plots import DESCRIPTION, NEXUS_ATTRIBUTES
from ingestd.files.nexus.provenance import FORMAT_VERSION, read_configurations, read_versions
from ingestd.results.audit import Missed, describe_losses
from ingestd.results.messages import with_damaged
from ingestd.results.series_data import Arrays, SeriesData, sort_by_frame

_TEXT_KEYS = frozenset({"channel", "config", "type"})


def open(path: str | os.PathLike[str], analyses: str | Iterable[str] | None = None) -> SeriesData:
    """Read a NeXus file of ingestd's into memory. With `analyses`, only the arrays of those are read."""
    path = os.fspath(path)
    wanted = None if analyses is None else {analyses} if isinstance(analyses, str) else set(analyses)
    try:
        builtins.open(path, "rb").close()  # noqa: PTH123  (HDF5 buries this cause in a long message)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if not h5py.is_hdf5(path):
        raise UserError(f"{path} is not an HDF5 file: name one that `ingestd save` wrote")
    try:
        with h5py.File(path, "r") as file:
            _check_version(path, file.attrs.get("ingestd_format_version"))
            return _read_entry(file["entry"], wanted)
    except (OSError, RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"cannot read {path}, which is damaged or in use by a writer: {error}") from error


def _check_version(path: str, version: Any) -> None:
    if version is None:
        raise UserError(f"{path} does not hold ingestd's results: name a file that `ingestd save` wrote")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has version {version} of the format, and this ingestd reads up to version "
            f"{FORMAT_VERSION}: install a newer release"
        )


def _read_entry(entry: h5py.Group, wanted: Collection[str] | None) -> SeriesData:
    saving = read_fields(entry["saving"])
    settings = read_note(entry, "configuration") or {}
    configurations = read_configurations(entry)
    configured = [name for one in configurations for name in one["settings"].get("analyses") or ()]
    in_results, in_summaries = (list(_plots(entry, part, configured)) for part in ("results", "summaries"))
    descriptions = [description for _, description in in_results + in_summaries]
    names = [*configured, *(description["name"] for description in descriptions)]
    if unknown := sorted(set(wanted or ()) - set(names)):
        known = ", ".join(map(repr, sorted(set(names)))) or "none"
        raise UserError(f"{entry.file.filename} has no analysis {unknown[0]!r}; it has: {known}")
    results, summaries = (
        [_read_arrays(*plot) for plot in plots if wanted is None or plot[1]["name"] in wanted]
        for plots in (in_results, in_summaries)
    )

    channels = [str(description["header"]["channel"]) for description in descriptions]
    ledger = with_damaged(_read_ledger(entry["ledger"], channels)) if saving["end_seen"] else {}
    missed: Missed = {
        _analysis_called(name, names): {
            _channel_called(channel, ledger["channels"]): lacks for channel, lacks in by_channel.items()
        }
        for name, by_channel in saving.get("missed", {}).items()
    }
    warnings = list(entry["warnings"].asstr()) if "warnings" in entry else []
    warnings += describe_losses(missed, start_seen=saving["start_seen"], end_seen=saving["end_seen"])
    return SeriesData(
        series=int(entry["series"][()]) if "series" in entry else None,
        series_uid=entry["entry_identifier"].asstr()[()],
        metadata=read_note(entry, "metadata") or {},
        settings=settings,
        configurations=configurations,
        versions=read_versions(entry),
        ledger=ledger,
        warnings=warnings + sort_by_frame(results),  # only a finished file is sorted already
        results=results,
        summaries=summaries,
    )


def _plots(
    entry: h5py.Group, section: str, configured: list[str]
) -> Iterator[tuple[h5py.Group, dict[str, Any]]]:
    """Each NXdata group of a section with its description. The parts of a channel come in order."""
    # Groups are looked up by name, since h5py's `get` and `items` would take a damaged one for absent.
    for name in entry[section] if section in entry else ():  # noqa: SIM401
        analysis = entry[section][name]
        for channel in sorted(analysis, key=lambda channel: (len(channel), channel)):  # -9 before -10
            group = analysis[channel]
            if DESCRIPTION in group.attrs:
                yield group, json.loads(group.attrs[DESCRIPTION])
            else:
                yield group, _infer_description(group, _analysis_called(name, configured))


def _read_arrays(group: h5py.Group, description: dict[str, Any]) -> Arrays:
    entries = description["arrays"]
    arrays = {entry["name"]: group[safe_name(entry["name"])][...] for entry in entries}
    if "frame" in arrays and len({len(arrays[entry["name"]]) for entry in entries if entry["per_frame"]}) > 1:
        raise ValueError(f"the arrays of {group.name} differ in their number of rows")
    return Arrays(description["name"], description["header"], entries, arrays)


def _infer_description(group: h5py.Group, name: str) -> dict[str, Any]:
    """Work out the description of a group in a file of ingestd 0.1.0, which stored none."""
    header = {
        key: value if key in _TEXT_KEYS else _json_or_text(value)
        for key, value in group.attrs.items()
        if key not in NEXUS_ATTRIBUTES and isinstance(value, str)
    }
    if (signal := group.attrs.get("signal")) and signal not in group:
        raise ValueError(f"{group.name} has lost its array {signal}")
    entries = []
    for key in group:
        dataset = group[key]
        if key == "regions" and h5py.check_string_dtype(dataset.dtype):
            header[key] = list(dataset.asstr())
        elif key != "intensity_errors" or dataset != group.get("sigma"):
            ragged, grows = bool(dataset.attrs.get("ragged")), dataset.maxshape[:1] == (None,)
            unit = dataset.attrs.get("units")
            entries.append({"name": key, "unit": unit, "per_frame": grows and not ragged, "ragged": ragged})
    return {"name": name, "header": header, "arrays": entries}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _read_ledger(group: h5py.Group, channels: Iterable[str]) -> dict[str, Any]:
    if DESCRIPTION in group.attrs:
        return dict(json.loads(group.attrs[DESCRIPTION]))

    # A file of ingestd 0.1.0 has only the fields, which leave out nulls and change channel names.
    def restore(fields: dict[str, Any]) -> dict[str, Any]:
        plain = {
            key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in fields.items()
        }
        expected = plain.get("expected")  # a number beyond 64 bits is stored as text
        return plain | {"expected": None if expected is None else int(expected)}

    ledger = restore(read_fields(group))
    by_name = {
        _channel_called(name, channels): restore(one) for name, one in ledger.get("channels", {}).items()
    }
    return ledger | {"channels": by_name}


def _analysis_called(group_name: str, known: Iterable[str]) -> str:
    return next((name for name in known if safe_name(name) == group_name), group_name)


def _channel_called(group_name: str, known: Iterable[str]) -> str:
    guesses = (*known, group_name.removeprefix("channel_"))
    return next((name for name in guesses if channel_name(name) == group_name), group_name)
