"""Digests of the files that settings name, by which a reload notices that one has changed."""

import hashlib
from pathlib import Path

from ingestd.config.fields import split_dataset
from ingestd.errors import ConfigError

_WHOLE_FILE_HASH_BYTES = 1 << 30


def file_digest(path: Path) -> str:
    file, dataset = split_dataset(path)
    try:
        facts = file.stat()
        # A mask may lie inside a data file of many gigabytes.
        if facts.st_size > _WHOLE_FILE_HASH_BYTES:
            return f"{facts.st_size} {facts.st_mtime_ns} {dataset}"
        with file.open("rb") as stream:
            return f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {dataset}"
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error
