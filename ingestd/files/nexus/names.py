"""The names of groups and fields, and links between them.

NeXus allows only letters, digits and underscores in a name. Analyses, channels and arrays may also have
hyphens and dots, and programs find them by those names. So such an item is stored under a name that NeXus
allows, and its own name is a link to it.
"""

import itertools
import re

import h5py

_LONGEST_NAME = 63
_RENAMED = "/entry/renamed"


def safe_name(text: str) -> str:
    """Make an HDF5 name of any text. HDF5 would take a slash or a lone dot for a path."""
    return re.sub(r"[^\w.-]|^\.|^$", "_", text)


def nexus_name(text: str) -> str:
    """Make a name that NeXus allows. Such a name comes back unchanged."""
    return re.sub(r"\W|^(?=\d)", "_", text, flags=re.ASCII)[:_LONGEST_NAME]


def channel_name(channel: str) -> str:
    name = safe_name(channel if channel[:1].isalpha() else f"channel_{channel}")
    # No release has written a HOST:PORT channel with its dots, so that name needs no link.
    return nexus_name(name) if ":" in channel else name


def allot_path(parent: h5py.Group, name: str, reserved: frozenset[str] = frozenset()) -> str:
    """Give the path at which to create the new member `name`, and link to it if that is elsewhere.

    `reserved` are the names that other members of `parent` are going to need.
    """
    if nexus_name(name) == name:
        return name
    if parent.attrs.get("NX_class") == "NXdata":
        home, wanted = parent, nexus_name(name)
    else:
        # Not beside the link, or a program that loops over analyses or channels would count it twice.
        home = parent.file.require_group(_RENAMED)
        home.attrs["NX_class"] = "NXcollection"
        place = parent.name.removeprefix(_RENAMED).removeprefix("/entry").lstrip("/")
        wanted = nexus_name(f"{place}/{name}")
    numbered = (f"{wanted[: _LONGEST_NAME - 8]}_{number}" for number in itertools.count(2))
    free = next(one for one in itertools.chain([wanted], numbered) if one not in home and one not in reserved)
    parent[name] = h5py.SoftLink(path := f"{home.name}/{free}")
    return path


def real_path(parent: h5py.Group, name: str) -> str:
    """Where the member `name` is stored."""
    link = parent.get(name, getlink=True)
    return str(link.path) if isinstance(link, h5py.SoftLink) else f"{parent.name}/{name}"


def mark_as_target(item: h5py.HLObject) -> None:
    """NeXus tells a linked item from its links by this attribute. `item` must be opened by its real path."""
    item.attrs["target"] = item.name


def link(parent: h5py.Group, name: str, item: h5py.HLObject) -> None:
    """Make `name` a link to `item`, in place of any earlier link of that name."""
    if name in parent:
        del parent[name]
    parent[name] = h5py.SoftLink(item.name)
    mark_as_target(item)


def free_name(stem: str, parent: h5py.Group) -> str:
    """`stem` or, if `parent` has that already, the first free one of STEM_2, STEM_3 and so on."""
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in parent)
