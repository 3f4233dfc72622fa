"""Writes the reference of configuration keys and of commands from the code. `make docs` runs it."""

import inspect
import json
from collections.abc import Iterator
from enum import EnumType
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import WithJsonSchema
from pydantic.fields import FieldInfo

from ingestd.analyses.registry import SETTINGS_BY_TYPE, analysis_class, is_plug_in
from ingestd.cli.main import app
from ingestd.config.fields import AnalysisSettings, Section, alternatives, is_per_channel
from ingestd.config.quantities import format_size, parse_duration, parse_size
from ingestd.config.schema import Config

FOLDER = Path(__file__).parent / "reference"
# Higher bounds only keep a number within its type, and would tell a reader nothing.
_HIGHEST_BOUND_SHOWN = 2**23
_NOTICE = "<!-- `make docs` writes this page from {source}. Edit those, and not this file. -->"
_KEYS_INTRODUCTION = """\
One YAML file configures one daemon. It needs only `input.endpoints` and one output. `ingestd init` writes a
commented file to start from, and `ingestd check FILE` validates it. [values.md](values.md) says how to write
sizes, durations, addresses and file names, and [analyses.md](analyses.md) says what each analysis gives."""
_COMMANDS_INTRODUCTION = """\
`ingestd COMMAND --help` prints the same text, and `ingestd --version` prints the version. Only `run`,
`process`, `demo` and `doctor` need an OpenCL device, and `check` needs one to try your own kernels.
SIGINT and SIGTERM end a command cleanly. No command but `unit` overwrites a file."""


def pages() -> dict[Path, str]:
    return {
        FOLDER / "configuration.md": "\n\n".join(_configuration()) + "\n",
        FOLDER / "commands.md": "\n\n".join(_commands()) + "\n",
    }


def _configuration() -> Iterator[str]:
    yield from ("# Configuration keys", _NOTICE.format(source="the settings' docstrings"), _KEYS_INTRODUCTION)
    yield "## Top level"
    yield from _keys(Config.model_fields, "")
    yield from ("## analyses", "Every analysis has these keys, beside those of its type.")
    yield from _keys(AnalysisSettings.model_fields, "analyses")
    for name in SETTINGS_BY_TYPE:
        if not is_plug_in(name):
            fields = SETTINGS_BY_TYPE[name].model_fields
            own = {key: field for key, field in fields.items() if key not in AnalysisSettings.model_fields}
            yield from (f"### {name}", _docstring(analysis_class(name), f"the analysis {name}"))
            yield from _keys(own, name, level=4) if own else ["It has no keys of its own."]


def _keys(fields: dict[str, FieldInfo], path: str, level: int = 2) -> Iterator[str]:
    """A table of one section's keys, and then the sections within it."""
    rows, sections = [], []
    for key, field in fields.items():
        name, label, meaning = f"{path}.{key}".lstrip("."), f"`{key}`", field.description
        if within := _section_within(field):
            section, suffix = within
            label = f"[{label}](#{(name + suffix).replace('.', '').lower()})"
            meaning = meaning or _docstring(section, name).partition("\n\n")[0]
            if section is not AnalysisSettings:
                sections.append((name + suffix, section))
        if not meaning:
            raise ValueError(f"the key {name} needs a docstring")
        default = "" if within and not field.is_required() else _default(field)
        rows.append([label, default, " ".join([meaning, *_allowed(field, meaning)])])
    yield _table(["Key", "Default", "Meaning"], rows)
    for name, section in sections:
        yield from (f"{'#' * level} {name}", _docstring(section, name))
        yield from _keys(section.model_fields, name, min(level + 1, 4))


def _section_within(field: FieldInfo) -> tuple[type[Section], str] | None:
    """The section that a key holds, with what stands between the key and the section's keys."""
    if any(isinstance(item, WithJsonSchema) for item in field.metadata):
        return None  # it is written as text
    for member in alternatives(field.annotation):
        is_collection = get_origin(member) in (dict, list)
        for inner in alternatives(get_args(member)[-1] if is_collection else member):
            if inspect.isclass(inner) and issubclass(inner, Section):
                is_named = get_origin(member) is dict and inner is not AnalysisSettings
                return inner, ".NAME" if is_named else ""
    return None


def _constraints(field: FieldInfo) -> list[Any]:
    """The validators and bounds of a key's value, also where the value is optional."""
    found = list(field.metadata)
    for member in get_args(field.annotation) if get_origin(field.annotation) not in (tuple, list) else ():
        if get_origin(member) is Annotated:
            found += FieldInfo.from_annotation(member).metadata
    return found


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    parsers = [getattr(item, "func", None) for item in _constraints(field)]
    if value is None or value in ([], {}):
        return ""
    if parse_size in parsers:
        return format_size(value)
    if parse_duration in parsers:
        return f"{value:g} s"
    return f"`{value}`" if isinstance(value, str) else f"`{json.dumps(value)}`"


def _allowed(field: FieldInfo, meaning: str) -> Iterator[str]:
    """Sentences on the values that a key takes."""
    members = [member for member in alternatives(field.annotation) if member is not type(None)]
    if all(get_origin(member) is Literal for member in members):
        choices = [f"`{choice}`" for member in members for choice in get_args(member)]
        if len(choices) > 1 and not all(choice in meaning for choice in choices):
            yield f"It is {_one_of(choices)}."
    bounds = {
        name: getattr(item, name)
        for item in _constraints(field)
        for name in ("ge", "le")
        if hasattr(item, name)
    }
    if (highest := bounds.get("le", _HIGHEST_BOUND_SHOWN)) < _HIGHEST_BOUND_SHOWN:
        yield f"From {bounds['ge']:,} to {highest:,.0f}." if "ge" in bounds else f"At most {highest:,}."
    if is_per_channel(field.annotation):
        yield "It may be a map by channel."


def _commands() -> Iterator[str]:
    yield from ("# Commands", _NOTICE.format(source="the commands' help texts"), _COMMANDS_INTRODUCTION)
    commands = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    yield ", ".join(f"[{name}](#{name})" for name in commands)
    for name, command in commands.items():
        words, rows = ["ingestd", name], []
        annotations = inspect.get_annotations(inspect.unwrap(command.callback))
        for parameter in command.params:
            if not parameter.help:
                raise ValueError(f"{parameter.name} of the command {name} needs a help text")
            if parameter.param_type_name == "argument":
                names = [(parameter.metavar or parameter.name).upper() + "..." * (parameter.nargs == -1)]
                words.append(names[0] if parameter.required else f"[{names[0]}]")
            else:
                names = [*parameter.opts, *parameter.secondary_opts]
                words += [f"{names[0]} {parameter.name.upper()}"] * parameter.required
            meaning = _help(parameter, annotations[parameter.name])
            rows.append([", ".join(f"`{one}`" for one in names), _given(parameter), meaning])
        yield from (f"## {name}", f"```\n{' '.join(words)}\n```", inspect.cleandoc(command.help))
        if rows:
            yield _table(["Argument", "Default", "Meaning"], rows)


def _given(parameter: Any) -> str:
    """What a command takes where the parameter is left out."""
    if parameter.required:
        return "required"
    if parameter.secondary_opts:
        return f"`{(parameter.opts if parameter.default else parameter.secondary_opts)[0]}`"
    return "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"


def _help(parameter: Any, annotation: Any) -> str:
    sentences = [parameter.help]
    kinds: list[Any] = [kind for kind in alternatives(annotation) if isinstance(kind, EnumType)]
    choices = [one.value for kind in kinds for one in kind]
    if not all(choice in parameter.help for choice in choices):
        sentences.append(f"It is {_one_of([f'`{choice}`' for choice in choices])}.")
    if parameter.envvar:
        sentences.append(f"`{parameter.envvar}` sets it too.")
    return " ".join(sentences)


def _docstring(owner: type, what: str) -> str:
    if not owner.__doc__:
        raise ValueError(f"{owner.__name__} needs a docstring, to describe {what}")
    return inspect.cleandoc(owner.__doc__)


def _one_of(choices: list[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    first, *others = (
        f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in [headings, *rows]
    )
    return "\n".join([first, "|---" * len(headings) + "|", *others])


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text)
