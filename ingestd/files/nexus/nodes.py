"""NeXus groups and fields made from JSON values, and read back."""

import json
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from ingestd.files.nexus.names import allot_path, mark_as_target, nexus_name, real_path, safe_name


def require_group(parent: h5py.Group, name: str, nx_class: str = "NXcollection") -> h5py.Group:
    if name in parent:
        return parent[real_path(parent, name)]
    group = parent.create_group(allot_path(parent, name))
    group.attrs["NX_class"] = nx_class
    if nexus_name(name) != name:
        mark_as_target(group)
    return group


def create_field(
    parent: h5py.Group, name: str, reserved: frozenset[str] = frozenset(), **options: Any
) -> h5py.Dataset:
    """`options` are those of h5py's `create_dataset`, and `reserved` is as in `allot_path`."""
    field = parent.create_dataset(allot_path(parent, name, reserved), **options)
    if nexus_name(name) != name:
        mark_as_target(field)
    return field


def write_note(parent: h5py.Group, name: str, value: Any) -> h5py.Group:
    note = require_group(parent, name, "NXnote")
    write_fields(note, {"type": "application/json", "data": json.dumps(value, indent=2)})
    return note


def read_note(parent: h5py.Group, name: str) -> Any:
    return json.loads(parent[name]["data"][()]) if name in parent else None


def read_fields(group: h5py.Group) -> dict[str, Any]:
    """A group becomes a map, and a scalar a Python value."""
    fields: dict[str, Any] = {}
    for name in group:
        item = group[name]
        if isinstance(item, h5py.Group):
            fields[name] = read_fields(item)
        else:
            value = item.asstr()[()] if h5py.check_string_dtype(item.dtype) else item[()]
            fields[name] = value.item() if isinstance(value, np.generic) else value
    return fields


def write_fields(group: h5py.Group, fields: Mapping[str, Any]) -> None:
    """A map becomes a group and a null is left out. A field that exists is replaced."""
    for key, value in fields.items():
        name = safe_name(key)
        if isinstance(value, Mapping):
            write_fields(require_group(group, name), value)
        elif value is not None:
            if name in group:
                for path in {real_path(group, name), f"{group.name}/{name}"}:
                    del group[path]
            create_field(group, name, data=_storable(value))


def write_counts(parent: h5py.Group, name: str, fields: Mapping[str, Any], signal: str) -> h5py.Group:
    """Write a group of frame counts and frame ranges, of which `signal` is the main count.

    A list of ranges can be empty. HyperSpy fails to load a file that has an empty array in any other class of
    group than NXdata, so that is its class.
    """
    group = require_group(parent, name, "NXdata")
    group.attrs["signal"] = signal
    write_fields(group, fields)
    return group


def _storable(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("\0", "")
    if isinstance(value, list):
        if all(isinstance(item, str) for item in value):
            return np.array(list(map(_storable, value)), h5py.string_dtype())
        return json.dumps(value)
    # A sender's series number can be anything.
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value
