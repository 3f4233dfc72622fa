"""Digests of the files that settings name, by which a reload notices that one has changed."""

import hashlib
from pathlib import Path

from ingestd.calibration.images import is_dioptas_mask, linked_files
from ingestd.config.fields import split_dataset
from ingestd.errors import ConfigError

# A mask may lie inside a data file of many gigabytes. Beyond this, size and time stand for the content.
_MOST_HASHED_BYTES = 1 << 30


def file_digest(path: Path) -> str:
    """It covers the files behind an HDF5 file's links and virtual datasets too."""
    file, dataset = split_dataset(path)
    words, bytes_left = [], _MOST_HASHED_BYTES
    try:
        for one in (file, *filter(Path.is_file, linked_files(path))):
            facts = one.stat()
            if facts.st_size > bytes_left:
                words.append(f"{facts.st_size} {facts.st_mtime_ns}")
                continue
            bytes_left -= facts.st_size
            with one.open("rb") as stream:
                words.append(hashlib.file_digest(stream, "sha256").hexdigest())
        # The same bytes under another suffix give another mask.
        if file.stat().st_size and is_dioptas_mask(file):
            words.append("flipped")
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename or file}: {error.strerror}") from error
    return f"{' '.join(words)} {dataset}"
