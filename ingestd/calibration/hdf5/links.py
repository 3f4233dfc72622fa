"""Follow soft and external links. h5py treats one that leads nowhere like a name that does not exist."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import h5py

from ingestd.errors import UserError

MAX_NESTING = 16  # HDF5's own limit for links

NoteFile = Callable[[Path], object]
"""Is given each place where a linked file is looked for, whether or not it is there."""


class AbsentError(UserError):
    """A link or a virtual dataset leads to something that cannot be opened. The text names both ends."""


def ignore_file(_file: Path) -> None:
    """The `NoteFile` of callers that do not need the places."""


def lookup(group: h5py.Group, path: str) -> Any:
    """The group or dataset at `path`, or None. Raises AbsentError if a link on the way leads nowhere."""
    try:
        return group[path]
    except (KeyError, OSError, RuntimeError, ValueError):
        return trace(group, path)


def trace(group: h5py.Group, path: str, note: NoteFile = ignore_file, nesting: int = 0) -> Any:
    """`lookup`, one link at a time, so that every file on the way is noted."""
    item = group["/"] if path.startswith("/") else group
    for name in path.split("/"):
        if name in ("", "."):
            continue
        if not isinstance(item, h5py.Group) or (link := item.get(name, getlink=True)) is None:
            return None
        if not isinstance(link, h5py.HardLink):
            _check_link(item, name, link, note, nesting)
        item = item[name]
    return item


def _check_link(group: h5py.Group, name: str, link: Any, note: NoteFile, nesting: int) -> None:
    origin = f"{group.file.filename}::{PurePosixPath(group.name, name)}"
    if nesting > MAX_NESTING:
        raise AbsentError(f"the link {origin} leads back to itself")
    if isinstance(link, h5py.SoftLink):
        if trace(group, link.path, note, nesting + 1) is None:
            raise AbsentError(f"{origin} links to {link.path}, which that file does not have")
        return
    with open_linked(link.filename, group.file, "HDF5_EXT_PREFIX", f"which {origin} links to", note) as file:
        if trace(file, link.path, note, nesting + 1) is None:
            raise AbsentError(f"{file.filename} has no {link.path}, which {origin} links to")


def open_linked(file_name: str, owner: h5py.File, variable: str, role: str, note: NoteFile) -> h5py.File:
    """Open a file that `owner` names. It is looked for where HDF5 looks, in the same order.

    `variable` is the environment variable with further folders, and `role` describes the file in an error.
    """
    written, own = Path(file_name), Path(owner.filename).absolute()
    prefixes = os.environ.get(variable, "").replace("${ORIGIN}", str(own.parent)).split(":")
    folders = [*map(Path, filter(None, prefixes)), own.parent, Path.cwd(), own.resolve().parent]
    if written.is_absolute():
        places = [written, *(folder / written.name for folder in folders)]
    else:
        places = [folder / written for folder in folders]
    cause = f"put it in the same folder, or name its folder in {variable}"
    for place in dict.fromkeys(places):
        note(place)
        try:
            # HDF5 refuses to open a file twice with different options, and gives linked files their owner's.
            options = owner.id.get_access_plist()
            return h5py.File(h5py.h5f.open(os.fsencode(place), h5py.h5f.ACC_RDONLY, options))
        except FileNotFoundError:
            continue
        except OSError as error:
            cause = str(error)
    raise AbsentError(f"cannot open {file_name}, {role}: {cause}")


def identity(item: h5py.Group | h5py.Dataset) -> tuple[bytes, Any]:
    """Equal for all paths to one object. Unlike h5py's own equality, it outlasts the closing of its file."""
    return os.path.realpath(h5py.h5f.get_name(item.id)), h5py.h5g.get_objinfo(item.id).objno


def members(group: h5py.Group, note: NoteFile = ignore_file) -> Iterator[tuple[str, Any]]:
    """The names in a group, each with its group or dataset, or with an AbsentError."""
    for name in group:
        if isinstance(name, str):  # h5py gives bytes for a name that is not UTF-8
            try:
                yield name, lookup(group, name) if note is ignore_file else trace(group, name, note)
            except AbsentError as error:
                yield name, error


def walk(group: h5py.Group, path: str, note: NoteFile = ignore_file) -> Iterator[tuple[str, Any]]:
    """Each dataset below the group at `path` once, with its path, and an AbsentError for each broken link."""
    seen = {identity(group)}

    def below(parent: h5py.Group, parent_path: PurePosixPath) -> Iterator[tuple[str, Any]]:
        for name, item in members(parent, note):
            if isinstance(item, AbsentError):
                yield str(parent_path / name), item
            elif (key := identity(item)) not in seen:
                seen.add(key)
                if isinstance(item, h5py.Group):
                    yield from below(item, parent_path / name)
                elif isinstance(item, h5py.Dataset):
                    yield str(parent_path / name), item

    return below(group, PurePosixPath("/", path))
