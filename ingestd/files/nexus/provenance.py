"""What made a file's results: the software, the configurations and the source file, in `/entry/process`."""

from collections.abc import Mapping
from typing import Any

import h5py

from ingestd.files.nexus.names import link
from ingestd.files.nexus.nodes import read_fields, read_note, require_group, write_fields, write_note
from ingestd.results.messages import Configuration, End, Start

FORMAT_VERSION = 1


def write_start(entry: h5py.Group, start: Start) -> None:
    process = _require_process(entry)
    version = start.versions.get("ingestd")
    write_fields(process, {"version": version, "versions": start.versions or None})
    if version:
        entry["program_name"].attrs["version"] = version
    if isinstance(source := start.metadata.get("source_file"), str):
        write_fields(require_group(process, "source", "NXnote"), {"file_name": source})
    link(process, "configuration_1", _write_configuration(entry, "configuration", start.configuration, 1))


def write_reloads(entry: h5py.Group, end: End) -> None:
    for number, configuration in enumerate(end.reloads, 2):
        _write_configuration(_require_process(entry), f"configuration_{number}", configuration, number)


def read_versions(entry: h5py.Group) -> dict[str, str]:
    return read_fields(entry["process/versions"]) if "process/versions" in entry else {}


def read_configurations(entry: h5py.Group) -> list[Configuration]:
    """The first is lacking if the start was missed, and the others if the end was."""
    found = [_read_configuration(entry, "configuration")] if "configuration" in entry else []
    number = 2
    while (name := f"process/configuration_{number}") in entry:
        found.append(_read_configuration(entry, name))
        number += 1
    return found


def _require_process(entry: h5py.Group) -> h5py.Group:
    process = require_group(entry, "process", "NXprocess")
    if "program" not in process:
        write_fields(process, {"program": "ingestd"})
    return process


def _write_configuration(parent: h5py.Group, name: str, content: Configuration, number: int) -> h5py.Group:
    note = write_note(parent, name, content["settings"])
    write_fields(note, {"hash": content["config"], "sequence_index": number})
    for index, (path, text) in enumerate(content["poni"].items(), 1):
        fields = {"file_name": path, "type": "text/plain", "data": text}
        write_fields(require_group(note, f"poni_{index}", "NXnote"), fields)
    return note


def _read_configuration(parent: h5py.Group, name: str) -> Configuration:
    fields: Mapping[str, Any] = read_fields(parent[name])
    return {
        "config": fields.get("hash"),
        "settings": read_note(parent, name) or {},
        "poni": {note["file_name"]: note["data"] for key, note in fields.items() if key.startswith("poni_")},
    }
