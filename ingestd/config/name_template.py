"""The template of a series' name, as in `{sample}/run_{series:04}`."""

import contextlib
import re
import string
from collections.abc import Mapping
from typing import Any

_FIELDS = ("series", "sample", "date", "time")
_METADATA = "metadata."
_FORMAT = re.compile(r"[0<>^+]{0,2}\d{0,2}(\.\d)?[dfgs]?")
_LONGEST_TEMPLATE = 512
# A file's name may have 255 bytes. A channel, a suffix and the marks of a hidden file are still to be added.
_LONGEST_STEP_BYTES = 150
_LONGEST_CHANNEL_BYTES = 48
_UNKNOWN = "unknown"


def check_template(template: str) -> str:
    """Raises ValueError unless every name that it gives lies below the folder."""
    if len(template) > _LONGEST_TEMPLATE or not template.isprintable() or "::" in template:
        raise ValueError(f"a name has up to {_LONGEST_TEMPLATE} printable characters, and no ::")
    try:
        pieces = list(string.Formatter().parse(template))
    except ValueError:
        raise ValueError(f"the braces in {template!r} do not pair up") from None
    for _, field, spec, conversion in pieces:
        if field is not None and field not in _FIELDS and not field.startswith(_METADATA):
            raise ValueError(
                f"there is no field {{{field}}}; choose from {', '.join(_FIELDS)} and metadata.PATH"
            )
        if conversion or not _FORMAT.fullmatch(spec or ""):
            raise ValueError(f"the format of {{{field}}} is not known; write it as in {{series:04}}")
    for step in "".join(text + "x" * (field is not None) for text, field, _, _ in pieces).split("/"):
        if not step or step.startswith(".") or len(step.encode()) > _LONGEST_STEP_BYTES:
            raise ValueError(
                f"{template!r} is no name below the folder: between slashes it needs 1 to "
                f"{_LONGEST_STEP_BYTES} bytes that do not begin with a dot"
            )
    return template


def fill_template(template: str, fields: Mapping[str, Any], metadata: Mapping[str, Any]) -> list[str]:
    """The folders and the stem of a name. No value can add a folder, or lead out of one."""
    name = ""
    for text, field, spec, _ in string.Formatter().parse(template):
        name += text
        if field is not None:
            value = fields[field] if field in fields else _look_up(metadata, field.removeprefix(_METADATA))
            with contextlib.suppress(ValueError, TypeError, OverflowError):  # such as {series:04} of a word
                value = value if isinstance(value, str) else format(value, spec or "")
            name += _harmless(str(value)) or _UNKNOWN
    return [_shortened(step, _LONGEST_STEP_BYTES) for step in name.split("/")]


def channel_in_name(channel: str) -> str:
    return _shortened(_harmless(channel), _LONGEST_CHANNEL_BYTES)


def _look_up(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, str | int | float) else _UNKNOWN


def _harmless(text: str) -> str:
    return re.sub(r"[^\w.+-]|^\.|\.(?=\.)", "_", text)


def _shortened(text: str, size_bytes: int) -> str:
    return text.encode()[:size_bytes].decode(errors="ignore")
