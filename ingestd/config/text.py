"""Text files as editors on any system save them."""

import codecs
import re
from pathlib import Path

from ingestd.errors import ConfigError

MAX_TEXT_BYTES = 4 * 2**20

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text with plain newlines and no byte-order mark, or a ConfigError."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    text = _decode(data)
    if "\0" in text or len(data) > MAX_TEXT_BYTES:
        raise ConfigError(f"{path} is not a text file of up to 4 MiB; is it the right file?")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        # What Windows editors call ANSI; mostly an Å or a µ in a comment.
        return data.decode("cp1252", errors="replace")
