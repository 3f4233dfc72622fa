"""What the configuration's sections, and each analysis's settings, are built from."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainSerializer,
    PlainValidator,
    Tag,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from ingestd.config.endpoint import Endpoint, expand_home
from ingestd.config.quantities import format_size, parse_count, parse_duration, parse_size

T = TypeVar("T")
Key = tuple[str | int, ...]


class SettingError(ValueError):
    """Raised by a section's validator to point the message at the line of one of its keys."""

    def __init__(self, message: str, *key: str | int) -> None:
        super().__init__(message)
        self.key: Key = key


class UnknownKeyError(SettingError):
    """A key that its section does not have."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a word that is not one of `choices`."""
    choices = list(choices)
    if near := _nearest(word, choices):
        return f"did you mean {near!r}?"
    return f"choose from {', '.join(choices)}"


def _nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[near[0]] if near else None


def alternatives(annotation: Any) -> Iterator[Any]:
    """The members of a union, without their metadata; any other type is its only member."""
    if get_origin(annotation) is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from alternatives(member)
    else:
        yield annotation


def _in_declared_spelling(value: Any, annotation: Any) -> Any:
    """Map `PULL` to the Literal "pull", also inside a list."""
    members = list(alternatives(annotation))
    if isinstance(value, list):
        item_types = [get_args(member)[0] for member in members if get_origin(member) is list]
        return [_in_declared_spelling(item, item_types[0]) for item in value] if item_types else value
    choices = [choice for member in members if get_origin(member) is Literal for choice in get_args(member)]
    if not isinstance(value, str) or value in choices:
        return value
    spelling = value.strip().casefold()
    match = next((choice for choice in choices if str(choice).casefold() == spelling), value)
    if match not in choices and choices and all(get_origin(member) is Literal for member in members):
        raise ValueError(f"{value!r} is not a choice here; {suggest(value, map(str, choices))}")
    return match


class Section(BaseModel):
    """A map of settings. Unknown keys are refused, and a key with no value takes its default."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        if given is None:
            return {}
        if not isinstance(given, dict):
            return given
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        tidied = {}
        for key, value in given.items():
            if key not in fields:
                if cls.model_config["extra"] == "forbid":
                    raise UnknownKeyError(f"unknown key; {suggest(str(key), fields)}", key)
                tidied[key] = value
            elif value is not None or NoneType in alternatives(fields[key].annotation):
                try:
                    tidied[key] = _in_declared_spelling(value, fields[key].annotation)
                except ValueError as error:
                    raise SettingError(str(error), key) from None
        return tidied


def as_list(value: Any) -> Any:
    """Let a lone value stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def size_between(least_bytes: int, most_bytes: int | None = None) -> AfterValidator:
    """Bounds for a `Size`, with a message in units that people read."""

    def check(size_bytes: int) -> int:
        if size_bytes < least_bytes:
            raise ValueError(f"must be at least {format_size(least_bytes)}, not {format_size(size_bytes)}")
        if most_bytes is not None and size_bytes > most_bytes:
            raise ValueError(f"must be at most {format_size(most_bytes)}, not {format_size(size_bytes)}")
        return size_bytes

    return AfterValidator(check)


def split_dataset(path: Path) -> tuple[Path, str | None]:
    """Divide `file.h5::/entry/mask` into the file and the path inside it."""
    file, separator, dataset = str(path).partition("::")
    return Path(file), dataset if separator else None


def folder_of(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", ".")).absolute()


def _existing_file(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError(f"expected the name of a file, not {value!r}")
    path = folder_of(info) / expand_home(str(value).strip())
    file, _ = split_dataset(path)
    if check_allowed := (info.context or {}).get("check_allowed"):
        check_allowed(file)
    try:
        if file.is_dir():
            raise ValueError(f"{file} is a folder; name a file")
        if not file.exists():
            raise ValueError(f"{file} does not exist{_missing_file_hint(str(value), file)}")
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    if not os.access(file, os.R_OK):
        raise ValueError(f"cannot read {file}: permission denied")
    return path


def _missing_file_hint(written: str, file: Path) -> str:
    if "\\" in written:
        return "; separate folders with / instead of \\"
    if file.parent.is_dir() and (near := _nearest(file.name, (p.name for p in file.parent.iterdir()), 0.8)):
        return f"; did you mean {near!r}?"
    return "" if written.startswith(("/", "~")) else "; relative paths start at the configuration's folder"


def _endpoint(value: object, info: ValidationInfo) -> Endpoint:
    return value if isinstance(value, Endpoint) else Endpoint.parse(str(value), folder_of(info))


_PER_CHANNEL = Tag("<per channel>")


def _form(value: object) -> str:
    return _PER_CHANNEL.tag if isinstance(value, Mapping) else "<all channels>"


_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})

Size = Annotated[int, BeforeValidator(parse_size), _NUMBER_OR_TEXT]
Duration = Annotated[float, BeforeValidator(parse_duration), _NUMBER_OR_TEXT]
Count = Annotated[int, BeforeValidator(parse_count), _NUMBER_OR_TEXT]
FilePath = Annotated[Path, BeforeValidator(_existing_file)]
Address = Annotated[
    Endpoint, PlainValidator(_endpoint), PlainSerializer(str), WithJsonSchema({"type": "string"})
]
Addresses = Annotated[list[Address], BeforeValidator(as_list)]

# The discriminator keeps a mistake from being reported once for each form.
PerChannel = Annotated[
    Annotated[T, Tag("<all channels>")] | Annotated[dict[str, T], _PER_CHANNEL],
    Discriminator(_form),
]
PerChannelFile = PerChannel[FilePath]


def is_per_channel(annotation: Any) -> bool:
    """Whether a key of this type takes a map of channels."""
    if get_origin(annotation) not in (Annotated, Union, UnionType):
        return False
    return any(member == _PER_CHANNEL or is_per_channel(member) for member in get_args(annotation))


def for_channel(value: T | dict[str, T] | None, channel: str) -> T | None:
    """A `PerChannel` setting's value for one channel; None if its map leaves that channel out."""
    return value.get(channel) if isinstance(value, dict) else value


def file_for(value: Path | dict[str, Path] | None, channel: str) -> Path | None:
    return for_channel(value, channel)


class AnalysisSettings(Section):
    """The keys that every analysis has. Each type adds its own in a subclass."""

    type: str
    """Which analysis this is. It may be left out if the name is a type."""
    channels: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """The channels to run on. Left out, it runs on all of them."""

    def _needs_one_device(self) -> str | None:
        """Why the workers of a cluster cannot share this analysis, if they cannot."""
        return None
