"""A configuration with the files that it names, for workers that cannot see those files."""

import io
import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from ingestd.config.fields import split_dataset
from ingestd.config.files import read_array
from ingestd.config.schema import Config
from ingestd.errors import ConfigError
from ingestd.recipe import Recipe, nodes_of

_generations = itertools.count()


class Bundle(NamedTuple):
    generation: int
    """Rises with each reading of the configuration."""
    config: Config
    files: dict[Path, bytes]
    referenced: set[Path]
    """Those that only another file names."""


class PackedRecipe(Recipe):
    """The coordinator's."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # The coordinator gathers scan maps from the results, so none has to travel and none can be lost.
        analyses = {
            name: settings.model_copy(update={"scan": None}) if settings.type == "regions" else settings
            for name, settings in config.analyses.items()
        }
        files, referenced = _read_files(self.files), set()
        for analysis in self.analyses.values():
            named = [node for node in nodes_of(analysis.settings) if isinstance(node, Path)]
            for file in map(_plain, analysis._referenced_files()):
                referenced.add(file)
                # Where a .poni file's own path leads nowhere, the place beside it is tried.
                for other in named:
                    files.setdefault(_plain(other).with_name(file.name), files[file])
        self.generation = next(_generations)
        self.bundle = Bundle(
            self.generation, config.model_copy(update={"analyses": analyses}), files, referenced
        )


class UnpackedRecipe(Recipe):
    """A worker's. A recipe reads its files at once, so they are on this host's disk only for that long."""

    def __init__(self, bundle: Bundle) -> None:
        self.generation = bundle.generation
        with tempfile.TemporaryDirectory(prefix="ingestd-") as self._root:
            for file, content in bundle.files.items():
                self._moved(file).parent.mkdir(parents=True, exist_ok=True)
                self._moved(file).write_bytes(content)
            sections = {
                key: _with_paths(getattr(bundle.config, key), self._moved)
                for key in ("corrections", "analyses")
            }
            try:
                super().__init__(bundle.config.model_copy(update=sections))
            except ConfigError as error:
                raise ConfigError(self.with_original_paths(str(error))) from error
            wanted = [bundle.files[file] for file in bundle.referenced]
            for analysis in self.analyses.values():
                for file in analysis._referenced_files():
                    if file.read_bytes() not in wanted:
                        raise ConfigError(
                            f"this host's {file} differs from the coordinator's; remove or update it"
                        )

    def with_original_paths(self, text: str) -> str:
        return text.replace(self._root, "")

    def _moved(self, path: Path) -> Path:
        file, dataset = split_dataset(path)
        return Path(f"{self._root}{_plain(file)}" + ("" if dataset is None else f"::{dataset}"))


def _plain(file: Path) -> Path:
    """Without `..`, which would lead out of the worker's folder."""
    return Path(os.path.normpath(file.absolute()))


def _read_files(paths: list[Path]) -> dict[Path, bytes]:
    datasets: dict[Path, list[str | None]] = {}
    for file, dataset in map(split_dataset, dict.fromkeys(paths)):
        datasets.setdefault(file, []).append(dataset)
    try:
        return {_plain(file): _needed_part(file, names) for file, names in datasets.items()}
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from error


def _needed_part(file: Path, datasets: list[str | None]) -> bytes:
    """A mask may lie inside a data file of many gigabytes, or behind a link to another file."""
    if None in datasets:
        return file.read_bytes()
    import h5py

    content = io.BytesIO()
    with h5py.File(content, "w") as extract:
        for dataset in datasets:
            if dataset not in extract:
                extract[dataset] = read_array(Path(f"{file}::{dataset}"))
    return content.getvalue()


def _with_paths(value: Any, move: Callable[[Path], Path]) -> Any:
    if isinstance(value, Path):
        return move(value)
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return value.model_copy(update={name: _with_paths(getattr(value, name), move) for name in fields})
    if isinstance(value, dict):
        return {key: _with_paths(item, move) for key, item in value.items()}
    return type(value)(_with_paths(item, move) for item in value) if type(value) in (list, tuple) else value
