"""Text files as editors on any system save them."""

import re
from pathlib import Path

import charset_normalizer

from ingestd.errors import ConfigError

MAX_TEXT_BYTES = 4 * 2**20

# Almost any bytes are valid UTF-16. So it is tried only after a byte-order mark ("utf_16"), or if there are
# zero bytes, as there are in each of its ASCII characters.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ENCODINGS_WITH_ZEROS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def read_text(path: Path) -> str:
    """The file's text with plain newlines and no byte-order mark, or a ConfigError."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    encodings = _ENCODINGS_WITH_ZEROS if b"\0" in data else _ENCODINGS
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=encodings, threshold=1, preemptive_behaviour=False
    )
    # Not `best()`, which prefers Windows-1252 for some valid UTF-8, such as a file name with an Å in it.
    reading = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if reading is None or "\0" in (text := str(reading)) or len(data) > MAX_TEXT_BYTES:
        raise ConfigError(
            f"{path} is not a text file of up to 4 MiB in UTF-8, UTF-16 or Windows-1252; "
            "if it is the right file, save it as UTF-8"
        )
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
