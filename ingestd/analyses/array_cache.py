"""A disk cache for arrays that are slow to compute. A missing or damaged file is simply computed again."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_BYTES = 2 << 30
MAX_FILES = 256

Arrays = dict[str, NDArray[Any]]

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", "/")) / ".cache"
    return Path(base) / "ingestd" / "matrices"


def cached(key: str, compute: Callable[[], Arrays]) -> Arrays:
    """The arrays cached under `key`. If there are none, call `compute` and cache its result."""
    file = cache_folder() / f"{key}.npz"
    if (arrays := _read(file, key)) is None:
        arrays = compute()
        try:
            _write(file, key, arrays)
        except OSError as error:
            logger.warning(
                "cannot write to %s (%s), so the matrix is built at every start; "
                "set XDG_CACHE_HOME to a writable folder",
                file.parent,
                error.strerror,
            )
    return arrays


def _read(file: Path, key: str) -> Arrays | None:
    try:
        # The archive's checksums catch a file that was changed, or cut short by a power failure.
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
            if archive.zip.testzip() is not None:
                return None
            arrays = dict(archive)
        if arrays.pop("contents").tolist() != [key, *arrays]:
            return None
    except Exception:  # a damaged archive can raise any type of exception
        return None
    with contextlib.suppress(OSError):
        os.utime(file)
    return arrays


def _write(file: Path, key: str, arrays: Arrays) -> None:
    size_bytes = sum(array.nbytes for array in arrays.values())
    if size_bytes > MAX_BYTES:
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    _make_room(file.parent, size_bytes)
    descriptor, name = tempfile.mkstemp(".partial", dir=file.parent)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            members: dict[str, Any] = {"contents": np.array([key, *arrays]), **arrays}
            np.savez(stream, **members)
        Path(name).replace(file)
    finally:
        Path(name).unlink(missing_ok=True)


def _make_room(folder: Path, size_bytes: int) -> None:
    """Remove the least recently used files until one more of `size_bytes` fits.

    The `.partial` files that killed writers have left behind age out in the same way.
    """
    files = []
    for file in (*folder.glob("*.npz"), *folder.glob("*.partial")):
        with contextlib.suppress(OSError):  # another daemon may be making room too
            facts = file.stat()
            files.append((facts.st_mtime_ns, facts.st_size, file))
    for count, (_, file_bytes, file) in enumerate(sorted(files, reverse=True), start=2):
        size_bytes += file_bytes
        if size_bytes > MAX_BYTES or count > MAX_FILES:
            with contextlib.suppress(OSError):
                file.unlink()
