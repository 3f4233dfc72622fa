"""Validation failures as lines that name the file, the line, the key and the remedy."""

import re
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ingestd.config.fields import Key, SettingError, UnknownKeyError, alternatives
from ingestd.config.given import Given, dotted
from ingestd.config.schema import Config

MAX_REPORTED = 10

_EXAMPLES = {
    "input": "with endpoints: tcp://127.0.0.1:31001 under it",
    "endpoints": "as in endpoints: tcp://127.0.0.1:31001",
}


@dataclass(frozen=True)
class Mistake:
    key: Key
    message: str


def mistakes_in(error: ValidationError, document: Given, under: Key = ()) -> list[Mistake]:
    """`under` is the key of the value that was validated."""
    return [_mistake(details, document, under) for details in error.errors()]


def report(mistakes: list[Mistake], document: Given) -> str:
    # A union fails once for each of its members: those belong on one line.
    messages: dict[Key, list[str]] = {}
    for mistake in sorted(mistakes, key=lambda mistake: _line(mistake.key, document)):
        if mistake.message not in messages.setdefault(mistake.key, []):
            messages[mistake.key].append(mistake.message)
    lines = []
    for key, alternative_messages in messages.items():
        line = _line(key, document)
        place = f"{document.name}:{line}" if line else document.name
        lines.append(": ".join(filter(None, (place, dotted(key), "; or ".join(alternative_messages)))))
    if len(lines) > MAX_REPORTED:
        lines[MAX_REPORTED:] = [f"and {len(lines) - MAX_REPORTED} more"]
    return "\n".join(lines)


def _mistake(details: ErrorDetails, document: Given, under: Key) -> Mistake:
    cause = details.get("ctx", {}).get("error")
    location = details["loc"] + (cause.key if isinstance(cause, SettingError) else ())
    key = under
    for step in location:
        # Pydantic's locations also name the members of unions, which are not in the file.
        if (*key, step) in document.lines:
            key = (*key, step)
    is_absent = location and key[-1:] != location[-1:] and isinstance(location[-1], str)
    if is_absent and (details["type"] == "missing" or isinstance(cause, SettingError)):
        key = (*key, location[-1])
    if isinstance(cause, UnknownKeyError) and (hint := _misplaced_key_hint(key)):
        return Mistake(key, f"unknown key; {hint}")
    return Mistake(key, str(cause) if cause else _reword(details))


def _misplaced_key_hint(key: Key) -> str | None:
    name = str(key[-1])
    if re.match(r"\w+:\S", name):
        return "put a space after the colon"
    if key[0] == "analyses":
        return None
    if name in Config.model_fields:
        return "it belongs at the top level, with no indentation"
    sections = [
        repr(section)
        for section, field in Config.model_fields.items()
        for model in alternatives(field.annotation)
        if isinstance(model, type) and issubclass(model, BaseModel) and name in model.model_fields
    ]
    return f"it belongs under {' or '.join(sections)}, one level in" if sections else None


def _reword(details: ErrorDetails) -> str:
    kind, given = details["type"], details["input"]
    if kind == "missing":
        if isinstance(details["loc"][-1], int):
            return f"the list {given} is too short"
        return ", ".join(filter(None, ("is missing; add it", _EXAMPLES.get(str(details["loc"][-1])))))
    if kind in ("model_type", "dict_type"):
        return f"expected 'key: value' lines, with a space after each colon, not {_shown(given)}"
    if kind in ("list_type", "tuple_type"):
        return f"expected a list in [brackets], not {_shown(given)}"
    if kind in ("bool_type", "bool_parsing"):
        return f"expected true or false, not {_shown(given)}"
    if kind == "too_short" and not given:
        return "is empty; list at least one, or leave the key out"
    message = re.sub(r"^\w+ should", "must", details["msg"]).partition(", unable to")[0]
    message = message.replace(" after validation", "")
    return message if kind in ("too_short", "too_long") else f"{message}, not {_shown(given)}"


def _shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "a map" if isinstance(value, dict) else "a list"
    return "an empty value" if value is None else repr(value)[:80]


def _line(key: Key, document: Given) -> int:
    """The line of the key or, if that is absent, of its section; 0 if there is neither."""
    while key and key not in document.lines:
        key = key[:-1]
    return document.lines.get(key, 0)
