"""The maps in a summary as NXdata images of their own, with names and with the scan's axes."""

from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.files.nexus.names import free_name, safe_name
from ingestd.files.nexus.nodes import require_group
from ingestd.results.messages import Summary


def has_maps(summary: Summary) -> bool:
    """A plug-in's header may have a key `scan` with a meaning of its own."""
    return summary.header.get("type") in ("regions", "azimuthal", "dpc") and "scan" in summary.header


def write_maps(parent: h5py.Group, summary: Summary) -> h5py.Group:
    """Write a group for each map into `parent`, and return the first."""
    scan, groups = summary.header["scan"], []
    units = {entry["name"]: entry.get("unit") for entry in summary.header["arrays"]}
    for title, array, image in _images(summary):
        name = free_name(safe_name(title), parent)
        parent.attrs.setdefault("default", name)
        groups.append(group := require_group(parent, name, "NXdata"))
        group["title"] = f"{summary.name}: {title}".replace("\0", "")
        # In an image, a 0 where there was no frame would pass for a measurement.
        group["data"] = np.where(summary.arrays["measured"], image, np.nan)
        if units[array]:
            group["data"].attrs["units"] = units[array]
        describe_images(group, scan["origin"], scan["step"], scan["unit"])
    return groups[0]


def describe_images(
    group: h5py.Group, origin: Sequence[float], step: Sequence[float], unit: str | None
) -> None:
    """Make `data` the signal of `group`, with the scan's y and x as its first two axes."""
    data = group["data"]
    group.attrs.update(signal="data", axes=["y", "x", *["."] * (data.ndim - 2)], y_indices=0, x_indices=1)
    for axis, name in enumerate("yx"):
        group[name] = origin[axis] + step[axis] * np.arange(data.shape[axis], dtype=float)
        if unit:
            group[name].attrs.update(units=unit, long_name=f"{name} ({unit})")
    # NeXus has this attribute on the field, and HyperSpy looks for it on the group.
    for item in (group, data):
        item.attrs["interpretation"] = "image"


def _images(summary: Summary) -> Iterator[tuple[str, str, NDArray[Any]]]:
    """Each map's name, the array that it is from, and its values."""
    arrays, header = summary.arrays, summary.header
    if header["type"] == "azimuthal":
        yield from ((name, name, arrays[name]) for name in header["maps"])
    elif header["type"] == "dpc":
        yield "phase", "phase", arrays["phase"]
        yield from ((f"field_{name}", "field", arrays["field"][:, :, axis]) for axis, name in enumerate("yx"))
    else:
        yield from (
            (name, "sum", image) for name, image in zip(header["regions"], arrays["sum"], strict=True)
        )
        for region, centers in zip(header["regions"], arrays.get("center_of_mass", ()), strict=False):
            for axis, name in enumerate("yx"):
                yield f"{region}_com_{name}", "center_of_mass", centers[:, :, axis]
