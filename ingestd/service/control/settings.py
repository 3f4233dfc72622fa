"""The settings of a prepared series: the configuration in force, with a client's patches."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ingestd.analyses.registry import SETTINGS_BY_TYPE, runs_users_code
from ingestd.calibration.images import linked_files
from ingestd.config.certificates import SECRET_SUFFIX
from ingestd.config.fields import split_dataset
from ingestd.config.files import ALL_FRAMES
from ingestd.config.given import GivenDict
from ingestd.config.load import load_changes
from ingestd.config.schema import DEFAULT_ANALYSIS, Config
from ingestd.config.source import RELOADABLE, Stamps, stamps_of
from ingestd.errors import ConfigError
from ingestd.pipeline.processing_config import ProcessingConfig, nodes_of
from ingestd.service.control.request import RefusalError, SettingsPatch
from ingestd.service.reload import InForce


class SeriesSettings(NamedTuple):
    """What is None is as in force when the series opens."""

    processing: ProcessingConfig | None
    frames: str | None


class SettingsReader:
    """For one thread at a time. It reads files, which may be on a slow server."""

    def __init__(self, folder: Path, read: Callable[[Config], ProcessingConfig]) -> None:
        """`folder` is the configuration's."""
        self.last: SeriesSettings | None = None
        """It is given again while nothing changes, as in a step scan."""
        self._folder = folder
        self._read = read
        self._last_for: tuple[InForce, dict[str, Any], Stamps] | None = None

    def settings_for(self, in_force: InForce, patches: Sequence[SettingsPatch]) -> SeriesSettings:
        """Files that have changed since they were read are read again. Raises UserError."""
        unpatched = _patched(in_force.given, ())
        if (given := _patched(in_force.given, patches)) == unpatched and _are_unchanged(in_force.stamps):
            is_named = any(patch.analyses or patch.corrections for patch in patches)
            return SeriesSettings(in_force.processing if is_named else None, None)
        last_for = self._last_for
        if self.last and last_for and last_for[:2] == (in_force, given) and _are_unchanged(last_for[2]):
            return self.last
        _check_no_code(given["analyses"], unpatched["analyses"])
        config, frames = self._validated(given, in_force.config)
        named = _files_in(config)
        stamps = stamps_of([*named, *(file for path in named for file in linked_files(path))])
        self._check_allowed(stamps.keys() - in_force.stamps.keys(), in_force.config)
        processing = self._read(config)
        referenced = {file for one in processing.analyses.values() for file in one._referenced_files()}
        self._check_allowed(referenced - in_force.referenced, in_force.config)
        if not _are_unchanged(stamps):
            raise ConfigError("its files changed while they were read; prepare again once they are written")
        self._last_for, is_unchanged = (in_force, given, stamps), processing.name == in_force.processing.name
        self.last = SeriesSettings(in_force.processing if is_unchanged else processing, frames)
        return self.last

    def _validated(self, given: dict[str, Any], running: Config) -> tuple[Config, str | None]:
        sections, files = {key: given[key] for key in RELOADABLE}, running.output.files
        if files:
            sections["output"] = {
                "files": {"folder": files.folder, "frames": given["frames"] or files.frames}
            }
        elif given["frames"]:
            raise ConfigError("settings: output.files.frames: the daemon has no output.files")
        document = GivenDict(sections, "settings", self._folder)
        known = {split_dataset(path)[0] for path in _files_in(running)}
        # Before a file is looked for, so that the answer does not tell whether it exists.
        document.check_allowed = lambda file: self._check_allowed({file} - known, running)
        changed = load_changes(document, SETTINGS_BY_TYPE, running.input.field_keys)
        frames = changed.output.files.frames if changed.output.files and given["frames"] else None
        return running.model_copy(update={key: getattr(changed, key) for key in RELOADABLE}), frames

    def _check_allowed(self, files: Iterable[Path], running: Config) -> None:
        folders = [self._folder, *([running.output.files.folder] if running.output.files else [])]
        secrets = [one.token_file for one in (running.http, running.control) if one and one.token_file]
        secrets += [running.output.curve.key] if running.output.curve else []
        for file in files:
            real = Path(os.path.realpath(file))
            # The message about a file that cannot be parsed, or compiled, may quote it.
            if real.suffix == SECRET_SUFFIX or str(real) in map(os.path.realpath, secrets):
                raise RefusalError(403, f"{file} holds a secret, so a request may not name it")
            if not any(real.is_relative_to(os.path.realpath(folder)) for folder in folders):
                raise RefusalError(
                    403,
                    f"a request may name only files in {' and '.join(map(str, folders))}, and {file} is not",
                )


def _patched(base: dict[str, Any], patches: Sequence[SettingsPatch]) -> dict[str, Any]:
    given: dict[str, Any] = {
        "analyses": base.get("analyses") or {DEFAULT_ANALYSIS: None},
        "corrections": base.get("corrections") or {},
        "scan": base.get("scan"),
        "frames": None,
    }
    for patch in patches:
        given = _merged(given, {"analyses": patch.analyses, "corrections": patch.corrections})
        if "frames" in patch.output.files.model_fields_set:
            given["frames"] = patch.output.files.frames or ALL_FRAMES
    return given


def _merged(target: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merged(merged.get(key), value)
    return merged


def _type_of(name: str, keys: Any) -> str:
    written = keys.get("type") if isinstance(keys, dict) else None
    return str(name if written is None else written).strip().casefold()


def _check_no_code(analyses: dict[str, Any], configured: dict[str, Any]) -> None:
    """This comes before validation, which would import a plug-in."""
    for name, keys in analyses.items():
        if runs_users_code(_type_of(name, keys)) and (name not in configured or keys != configured[name]):
            raise RefusalError(
                403,
                f"analyses.{name}: a request can add or change only the built-in analyses other than kernel "
                f"and python, and {_type_of(name, keys)!r} is none of them; put it in the configuration, "
                "and reload",
            )


def _files_in(config: Config) -> set[Path]:
    return {node for node in nodes_of([getattr(config, key) for key in RELOADABLE]) if isinstance(node, Path)}


def _are_unchanged(stamps: Stamps) -> bool:
    return stamps_of(stamps) == stamps
