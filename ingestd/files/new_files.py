"""Giving a new file its name, without ever replacing another."""

import bisect
import os
import secrets
from collections.abc import Callable
from pathlib import Path


def hidden_beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.{suffix}")


def claim_name(hidden: Path, path: Path, next_path: Callable[[], Path]) -> Path:
    """Rename `hidden` to `path` or, if that is taken, to the first free one that `next_path` gives."""
    while True:
        try:
            os.link(hidden, path)  # unlike a rename, this fails if the name is taken
        except OSError:
            if not os.path.lexists(path):  # no hard links here
                hidden.rename(path)
                return path
            path = next_path()
        else:
            hidden.unlink()
            return path


def free_number(is_free: Callable[[int], bool]) -> int:
    """A number from 2 on to add to a name. It is found by bisection, since a step scan can use thousands."""
    free = 2
    while not is_free(free):
        free *= 2
    return bisect.bisect_left(range(free), True, lo=free // 2 + 1, key=is_free)


def free_name(taken: Path) -> Path:
    def numbered(number: int) -> Path:
        return taken.with_stem(f"{taken.stem}-{number}")

    return numbered(free_number(lambda number: not os.path.lexists(numbered(number))))


def create_file(path: Path, content: bytes) -> Path:
    """Write a small file, which appears whole. If `path` is taken, a number is added to its name."""
    hidden = hidden_beside(path, "new")
    try:
        with hidden.open("xb") as file:
            file.write(content)
        return claim_name(hidden, path, lambda: free_name(path))
    finally:
        hidden.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
