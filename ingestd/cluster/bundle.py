"""A configuration with the files that it names, for workers that cannot see those files."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from ingestd.analyses.registry import is_plug_in
from ingestd.calibration.images import extract_hdf5, has_dataset, is_hdf5
from ingestd.calibration.jungfrau import SWISSFEL_PLANES, is_own_pedestal
from ingestd.config.fields import split_dataset
from ingestd.config.schema import Config
from ingestd.config.source import RELOADABLE
from ingestd.errors import ConfigError
from ingestd.pipeline.processing_config import ProcessingConfig, nodes_of

_FOLDER_PREFIX = "ingestd-files-"


class Bundle(NamedTuple):
    config: Config
    files: dict[Path, bytes]
    """The files' contents, keyed by absolute path, with any `::dataset` suffix."""
    referenced: set[Path]
    """The files that no setting names, but another file does, such as a .poni file's spline."""
    identity: tuple[int, dict[str, str], dict[str, int]]
    """The coordinator's `serial`, `analysis_hashes` and `unchanged_since`, which all workers must share."""


class PackedConfig(ProcessingConfig):
    """The coordinator's settings, with the bundle that carries them to its workers."""

    def __init__(self, config: Config, previous: ProcessingConfig | None = None) -> None:
        super().__init__(config, previous)
        files = {_plain(path): _needed_part(path) for path in _paths_in(config.corrections)}
        referenced = set()
        for analysis in self.analyses.values():
            named = _paths_in(analysis.settings)
            for path in named:
                # Send a plug-in's file whole unless a dataset is named, since the plug-in may read any part.
                # So does `azimuthal` with a background.
                kind = analysis.settings.type
                is_whole = (is_plug_in(kind) or kind == "azimuthal") and split_dataset(path)[1] is None
                if is_whole or _plain(path) not in files:
                    files[_plain(path)] = _content(path) if is_whole else _needed_part(path)
            for file in map(_plain, analysis._referenced_files()):
                referenced.add(file)
                files[file] = _content(file)
                # Also put a copy beside each file that the settings name. If the path in a .poni file does
                # not exist on the worker, the spline is looked for beside the .poni file.
                for path in named:
                    files.setdefault(_plain(path).with_name(file.name), files[file])
        identity = self.serial, self.analysis_hashes, self.unchanged_since
        self.bundle = Bundle(config, files, referenced, identity)


class UnpackedConfig(ProcessingConfig):
    """A worker's settings. Their files are on this host's disk only while this constructor reads them."""

    _runs_functions = False

    def __init__(self, bundle: Bundle) -> None:
        with tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX) as root:
            places = {}
            for number, (path, content) in enumerate(bundle.files.items(), 1):
                # Whole files share folder 0, so relative paths between them still work. Each dataset
                # extracted from an HDF5 file gets a numbered folder, since several may have the same file
                # name.
                places[path] = Path(f"{root}/{number if split_dataset(path)[1] is not None else 0}{path}")
                file, _ = split_dataset(places[path])
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            moved = {
                key: _with_paths(getattr(bundle.config, key), lambda path: places[_plain(path)])
                for key in RELOADABLE
            }
            super().__init__(bundle.config.model_copy(update=moved))
            self.serial, self.analysis_hashes, self.unchanged_since = bundle.identity
            wanted = [bundle.files[file] for file in bundle.referenced]
            for analysis in self.analyses.values():
                for file in analysis._referenced_files():
                    if file.read_bytes() not in wanted:
                        raise ConfigError(
                            f"this host's {file} differs from the coordinator's; remove or update it"
                        )


def with_original_paths(text: str) -> str:
    """Remove the worker's temporary folder from the paths in `text`, so that the user recognises them."""
    return re.sub(rf"{re.escape(tempfile.gettempdir())}/{_FOLDER_PREFIX}\w+/\d+", "", text)


def _paths_in(settings: BaseModel) -> list[Path]:
    return list(dict.fromkeys(node for node in nodes_of(settings) if isinstance(node, Path)))


def _plain(path: Path) -> Path:
    """Make `path` absolute and resolve any `..`, which could lead out of the worker's temporary folder."""
    file, dataset = split_dataset(path)
    return Path(os.path.normpath(file.absolute()) + ("" if dataset is None else f"::{dataset}"))


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error


def _needed_part(path: Path) -> bytes:
    """The bytes to send for `path`: the whole file or, for HDF5, a new file with only the image.

    An HDF5 image may lie inside a data file of many gigabytes, or in other files behind links. A file of
    `ingestd pedestal` goes whole, since a worker needs its ports and its attributes.
    """
    file, dataset = split_dataset(path)
    if not is_hdf5(file) or is_own_pedestal(file):
        return _content(file)
    if dataset is None and has_dataset(file, SWISSFEL_PLANES):
        dataset = SWISSFEL_PLANES
    return extract_hdf5(file, dataset)


def _with_paths(value: Any, move: Callable[[Path], Path]) -> Any:
    if isinstance(value, Path):
        return move(value)
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return value.model_copy(update={name: _with_paths(getattr(value, name), move) for name in fields})
    if isinstance(value, dict):
        return {key: _with_paths(item, move) for key, item in value.items()}
    return type(value)(_with_paths(item, move) for item in value) if type(value) in (list, tuple) else value
