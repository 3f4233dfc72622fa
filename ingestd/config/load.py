"""A configuration file, or a dict, into checked settings."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.json_schema import models_json_schema

from ingestd.config.document import Document
from ingestd.config.fields import AnalysisSettings, Key, Section, SettingError, suggest
from ingestd.config.files import flag_of
from ingestd.config.given import Given, GivenDict
from ingestd.config.messages import Mistake, mistakes_in, report
from ingestd.config.schema import DEFAULT_ANALYSIS, BaseConfig, Config
from ingestd.config.streams import UsesFields
from ingestd.errors import ConfigError

C = TypeVar("C", bound=BaseConfig)
Fields = Mapping[str, Key]
"""As `Input.field_keys`."""
_NO_FIELDS: Fields = {}


class SettingsByType(Mapping[str, type[AnalysisSettings]]):
    """The settings class of each analysis type that a configuration may name."""

    @abstractmethod
    def reserved_names(self, settings: AnalysisSettings) -> Collection[str]:
        """The arrays in this analysis's results, as far as no frame field may have their names."""


def load_config(
    source: Path | Given, settings_by_type: SettingsByType, fields_in_force: Fields | None = None
) -> Config:
    """Read and check the file. A ConfigError has one line for each mistake.

    `fields_in_force` are the fields of a running daemon, which a reload does not change.
    """
    document = source if isinstance(source, Given) else Document(source)
    if not isinstance(document.value, dict):
        raise ConfigError(
            f"{document.name}: holds no settings; the least that works is\n"
            "  input: {endpoints: tcp://127.0.0.1:31001}\n"
            "  output: {publish: tcp://127.0.0.1:5560}"
        )
    return _check(Config, document, settings_by_type, fields_in_force)


def load_changes(document: Given, settings_by_type: SettingsByType, fields_in_force: Fields) -> BaseConfig:
    """Check some sections of a running daemon's configuration by themselves."""
    return _check(BaseConfig, document, settings_by_type, fields_in_force)


def load_base_config(source: Path | Mapping[str, Any], settings_by_type: SettingsByType) -> BaseConfig:
    """Like `load_config`, but `input` and `output` may be left out. With both, all rules are checked."""
    document = Document(source) if isinstance(source, Path) else GivenDict(source)
    if not isinstance(given := document.value, dict):
        raise ConfigError(
            f"{source}: holds no settings; the least that works is\n  analyses: {{stats: {{}}}}"
        )
    return _check(
        Config if given.get("input") and given.get("output") else BaseConfig, document, settings_by_type
    )


def _check(
    model: type[C], document: Given, settings_by_type: SettingsByType, fields_in_force: Fields | None = None
) -> C:
    context = {"folder": document.folder, "check_allowed": document.check_allowed}
    analyses, mistakes = _load_analyses(document, settings_by_type, context)
    try:
        config = model.model_validate(document.value | {"analyses": analyses}, context=context)
    except ValidationError as error:
        raise ConfigError(report(mistakes + mistakes_in(error, document), document)) from None
    mistakes = mistakes or _flag_mistakes(config, settings_by_type, fields_in_force or {})
    # Without `input`, the fields of stored frames may yet be given.
    if config.input or fields_in_force is not None:
        in_force = config.input.field_keys if config.input and fields_in_force is None else fields_in_force
        mistakes += _unknown_fields(config, in_force or ())
    if mistakes := mistakes + _name_clashes(config, settings_by_type, fields_in_force or {}):
        raise ConfigError(report(mistakes, document))
    return config


def _unknown_fields(config: BaseConfig, fields: Collection[str]) -> list[Mistake]:
    """The fields that analyses and the scan name, and that are not among `fields`."""
    named: list[tuple[Key, str]] = [
        (("analyses", name, key), field)
        for name, settings in config.analyses.items()
        if isinstance(settings, UsesFields)
        for key, used in settings._fields_used().items()
        for field in used
    ]
    named += [(("scan", key), field) for key, field in config.scan.fields.items()] if config.scan else []
    return [Mistake(key, no_such_field(field, fields)) for key, field in named if field not in fields]


def no_such_field(field: str, fields: Collection[str]) -> str:
    remedy = "add it to input.frame_fields or input.streams, which takes a restart"
    return f"frames have no field {field!r}; {suggest(field, fields) if fields else remedy}"


def _flag_mistakes(
    config: BaseConfig, settings_by_type: SettingsByType, fields_in_force: Fields
) -> list[Mistake]:
    files = config.output.files
    cause = files and flag_mistake(files.frames, config, settings_by_type, fields_in_force)
    return [Mistake(("output", "files", "frames"), cause)] if cause else []


def flag_mistake(
    frames: str, config: BaseConfig, settings_by_type: SettingsByType, fields_in_force: Fields = _NO_FIELDS
) -> str | None:
    """Why `frames` names no array of these analyses, if it does not. Only its code knows a plug-in's."""
    if not (flag := flag_of(frames)):
        return None
    name, array = flag
    if name not in config.analyses:
        return f"there is no analysis {name!r}; {suggest(name, config.analyses)}"
    if config.analyses[name].type == "python":
        return (
            f"analyses.{name} is a Python function, which may be slow or skip frames, and frames cannot wait "
            "for it to be kept or not; use an array of a built-in analysis or of a kernel"
        )
    arrays = sorted(settings_by_type.reserved_names(config.analyses[name]))
    fields = {**(config.input.field_keys if config.input else {}), **fields_in_force}
    if "streams" in fields.get(array, ())[:2]:
        return (
            f"{array!r} comes from input.streams, and frames cannot wait for it to be kept or not; "
            "use an analysis's own array, or one of input.frame_fields"
        )
    # `saturated` is an array of `stats` whose name is not reserved.
    if arrays and array not in (*arrays, *fields, "saturated"):
        return f"analyses.{name} has no array {array!r}; {suggest(array, arrays)}"
    return None


def _name_clashes(
    config: BaseConfig, settings_by_type: SettingsByType, fields_in_force: Fields
) -> list[Mistake]:
    """A result holds the frame fields beside its own arrays, so it cannot have both under one name."""
    owners = {
        array: name
        for name, settings in config.analyses.items()
        for array in settings_by_type.reserved_names(settings)
    }
    fields = config.input.field_keys if config.input else {}
    mistakes = []
    for field in filter(owners.__contains__, dict.fromkeys([*fields, *fields_in_force])):
        if field in fields:
            cause = f"the results of analyses.{owners[field]} have an array {field!r} too"
            remedy = f"choose another name, such as {field}_field"
            mistakes.append(Mistake(fields[field], f"{cause}; {remedy}"))
        else:
            cause = f"its results have an array {field!r}, like a frame field that is still in force"
            mistakes.append(Mistake(("analyses", owners[field]), f"{cause}; restart the daemon"))
    return mistakes


def _load_analyses(
    document: Given, settings_by_type: SettingsByType, context: dict[str, Any]
) -> tuple[dict[str, AnalysisSettings], list[Mistake]]:
    given = document.value.get("analyses") or {DEFAULT_ANALYSIS: {"type": DEFAULT_ANALYSIS}}
    if not isinstance(given, dict):
        return {}, [Mistake(("analyses",), "expected a name for each, as in totals: {type: stats}")]
    analyses, mistakes = {}, []
    for name, keys in given.items():
        try:
            type_name = _analysis_type(name, keys, settings_by_type)
            analyses[name] = settings_by_type[type_name].model_validate(
                (keys or {}) | {"type": type_name}, context=context
            )
        except SettingError as error:
            mistakes.append(Mistake(("analyses", name, *error.key), str(error)))
        except ValidationError as error:
            mistakes += mistakes_in(error, document, under=("analyses", name))
    return analyses, mistakes


def _analysis_type(name: str, keys: object, settings_by_type: SettingsByType) -> str:
    """The type as the registry spells it. An analysis that is named after its type need not repeat it."""
    if keys is not None and not isinstance(keys, dict):
        raise SettingError("expected settings under the analysis's name, as in totals: {type: stats}")
    written = (keys or {}).get("type")
    wanted = str(name if written is None else written).strip().casefold()
    for type_name in settings_by_type:
        if type_name.casefold() == wanted:
            return type_name
    known = list(settings_by_type)
    if written is None:
        raise SettingError(f"is missing; choose from {', '.join(known)}", "type")
    raise SettingError(f"there is no analysis {written!r}; {suggest(str(written), known)}", "type")


def json_schema(settings_by_type: SettingsByType) -> dict[str, Any]:
    """A JSON Schema of the configuration, with every installed analysis, for editors."""
    settings = dict(settings_by_type)
    models: list[type[Section]] = [Config, *settings.values()]
    references, schema = models_json_schema([(model, "validation") for model in models])
    definitions = schema["$defs"]
    root = definitions.pop("Config")
    root["properties"]["analyses"]["additionalProperties"] = {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"enum": list(settings)}},
        "allOf": [
            {"if": {"properties": {"type": {"const": type_name}}}, "then": references[model, "validation"]}
            for type_name, model in settings.items()
        ],
    }
    # A lone value may stand for these lists.
    for section, key in (("Input", "endpoints"), ("Output", "forward")):
        definitions[section]["properties"][key]["type"] = ["array", "string"]
    root["properties"]["scan"]["anyOf"].append({"type": ["array", "string"]})
    for key in ("http", "control"):
        root["properties"][key]["anyOf"].append({"type": ["string", "integer"]})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}
