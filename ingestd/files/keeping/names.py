"""The names of a series' files."""

import contextlib
import errno
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from ingestd.config.name_template import channel_in_name
from ingestd.files.new_files import free_number

_SERIES_SUFFIXES = (".nxs", "_corrupt.zmqcap")
_CHANNEL_SUFFIXES = ("_master.h5", "_data_000001.h5", ".geom")


class OutsideError(OSError):
    """A link in the folder leads out of it."""


class ChannelStems:
    """With one channel, its files have the series' stem. With several, each adds its own name."""

    def __init__(self, stem: Path, due_channels: Collection[str]) -> None:
        self._stem = stem
        self._has_several = len(due_channels) > 1
        self._first: str | None = None

    def of(self, channel: str) -> Path:
        self._first = channel if self._first is None else self._first
        is_named = self._has_several or channel != self._first
        return with_suffix(self._stem, f"_{channel_in_name(channel)}" if is_named else "")


def with_suffix(stem: Path, suffix: str) -> Path:
    return stem.with_name(stem.name + suffix)


def check_inside(folder: Path, steps: Sequence[str]) -> None:
    """Raises OutsideError if these folders, as far as they exist, lead out of `folder`."""
    inside = Path(os.path.realpath(folder))
    for count in range(1, len(steps) + 1):
        if not Path(os.path.realpath(path := folder.joinpath(*steps[:count]))).is_relative_to(inside):
            raise OutsideError(errno.EACCES, f"{path} is a link that leads out of {folder}")


def claim_stem(folder: Path, steps: Sequence[str], channels: Collection[str]) -> Path:
    """Make the folders of a name, and reserve a stem that no file has. Call `release_stem` in the end.

    `folder` itself is not made: if it has gone, it may be the mount point of a disk that is not mounted.
    """
    *folders, wanted = steps
    check_inside(folder, folders)
    for step in folders:
        (folder := folder / step).mkdir(exist_ok=True)

    def is_unused(stem: Path) -> bool:
        stems = ChannelStems(stem, channels)
        paths = [with_suffix(stem, suffix) for suffix in _SERIES_SUFFIXES]
        paths += [with_suffix(stems.of(name), end) for name in channels or [""] for end in _CHANNEL_SUFFIXES]
        return not any(map(os.path.lexists, paths))

    def is_free(number: int) -> bool:
        return not os.path.lexists(_lock(stem := folder / f"{wanted}-{number}")) and is_unused(stem)

    stem = folder / wanted
    while True:
        # The lock keeps two series apart before either has a file, also those of two daemons.
        with contextlib.suppress(FileExistsError):
            _lock(stem).touch(exist_ok=False)
            if is_unused(stem):
                return stem
            release_stem(stem)
        stem = folder / f"{wanted}-{free_number(is_free)}"


def release_stem(stem: Path) -> None:
    with contextlib.suppress(OSError):
        _lock(stem).unlink()


def _lock(stem: Path) -> Path:
    return stem.with_name(f".{stem.name}.lock")
