"""NeXus groups and fields made from JSON values, and read back."""

import json
import re
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np


def safe_name(text: str) -> str:
    """Make an HDF5 name of any text. HDF5 would take a slash or a lone dot for a path."""
    return re.sub(r"[^\w.-]|^\.|^$", "_", text)


def channel_name(channel: str) -> str:
    return safe_name(channel if channel[:1].isalpha() else f"channel_{channel}")


def require_group(parent: h5py.Group, name: str, nx_class: str = "NXcollection") -> h5py.Group:
    if name not in parent:
        parent.create_group(name).attrs["NX_class"] = nx_class
    return parent[name]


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
                del group[name]
            group[name] = _storable(value)


def _storable(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("\0", "")
    if isinstance(value, list):
        if all(isinstance(item, str) for item in value):
            return np.array(list(map(_storable, value)), h5py.string_dtype())
        return json.dumps(value)
    # A sender's series number can be anything.
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value
