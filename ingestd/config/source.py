"""The configuration's files on disk, and whether they have changed since they were read."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ingestd.config.document import Document
from ingestd.config.endpoint import expand_home
from ingestd.config.fields import Key, split_dataset
from ingestd.config.load import SettingsByType, load_config
from ingestd.config.schema import Config
from ingestd.errors import ConfigError

RELOADABLE = ("corrections", "analyses", "scan")

Stamps = dict[Path, tuple[int, ...] | None]


class ConfigSource:
    """All methods touch files, which may be on a slow server: keep them off the event loop."""

    def __init__(self, path: Path, settings_by_type: SettingsByType) -> None:
        self.path = path
        self._settings_by_type = settings_by_type
        self._fields_in_force: dict[str, Key] | None = None
        self.stamps_when_read: Stamps = {}
        self.given: dict[str, Any] = {}
        """The last configuration that was loaded without a mistake, as it was written."""

    def load(self) -> Config:
        """Each file is stamped before it is read, so that no change can fall between the two."""
        stamps = stamps_of([self.path])
        try:
            config = load_config(
                document := Document(self.path), self._settings_by_type, self._fields_in_force
            )
        except ConfigError:
            # The mistake may be a file that is still to be copied into place.
            self.stamps_when_read = stamps_of(self._possible_files()) | stamps
            raise
        self.given = document.value
        if self._fields_in_force is None:
            self._fields_in_force = config.input.field_keys
        sections = [config.corrections.model_dump(), *(one.model_dump() for one in config.analyses.values())]
        named = [leaf for leaf in _leaves(sections) if isinstance(leaf, Path)]
        self.stamps_when_read = stamps_of(named) | stamps
        return config

    def stamps_now(self) -> Stamps:
        return {file: _stamp(file) for file in self.stamps_when_read}

    def _possible_files(self) -> Iterator[Path]:
        """Every word of a refused configuration that could name a file."""
        with contextlib.suppress(ConfigError):
            given = Document(self.path).value
            for leaf in _leaves([given.get(key) for key in RELOADABLE] if isinstance(given, dict) else []):
                with contextlib.suppress(ValueError):
                    if isinstance(leaf, str):
                        yield self.path.parent / expand_home(leaf.strip())
                        # As in mine.py:analyse.
                        yield self.path.parent / expand_home(leaf.partition(":")[0].strip())


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _leaves(child)
    else:
        yield value


def stamps_of(paths: Iterable[Path]) -> Stamps:
    return {file: _stamp(file) for file, _ in map(split_dataset, paths)}


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        if not stat.S_ISREG(file.stat().st_mode):
            return None
        # Opening makes an NFS client ask the server; `stat` alone may answer from its cache for a minute.
        with file.open("rb", buffering=0) as stream:
            facts = os.fstat(stream.fileno())
    except (OSError, ValueError):
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
