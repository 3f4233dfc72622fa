"""What NXazint and NXcanSAS files have in common."""

from datetime import datetime
from typing import Any

import h5py

from ingestd.files.export.saved import Saved
from ingestd.files.nexus.nodes import require_group, write_fields
from ingestd.util.version import installed_version


def now() -> str:
    return datetime.now().astimezone().isoformat()


def describe_root(file: h5py.File, default: str) -> None:
    file.attrs.update(
        NX_class="NXroot",
        default=default,
        creator="ingestd",
        creator_version=installed_version(),
        file_time=now(),
    )


def add_group(parent: h5py.Group, name: str, nx_class: str, /, **fields: Any) -> h5py.Group:
    group = require_group(parent, name, nx_class)
    write_fields(group, fields)
    return group


def add_field(group: h5py.Group, name: str, values: Any, **attributes: Any) -> None:
    group.create_dataset(name, data=values).attrs.update(attributes)


def provenance(curves: Saved) -> str:
    """Where the curves come from, and what to know before trusting them."""
    which = "The curves" if curves.is_per_frame else f"The average of {curves.header('averaged')} frames"
    return "\n".join([f"{which} of {curves.origin}.", *(f"Warning: {text}" for text in curves.warnings)])
