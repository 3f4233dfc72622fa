"""Exported files appear whole, and never in the place of another."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from ingestd.errors import UserError
from ingestd.files.new_files import claim_name, hidden_beside


class Written(NamedTuple):
    """What to tell the user."""

    what: str
    warnings: list[str]


def check_free(path: Path) -> None:
    if os.path.lexists(path):
        _refuse(path)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Gives a hidden path to write to, which becomes `path` if no exception is raised."""
    check_free(path)
    hidden = hidden_beside(path, "new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield hidden
        claim_name(hidden, path, lambda: _refuse(path))
    except (OSError, RuntimeError) as error:  # h5py raises the second when it closes a file on a full disk
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise UserError(f"cannot write {path} ({cause}): choose another place") from error
    finally:
        with suppress(OSError):
            hidden.unlink()


def _refuse(path: Path) -> NoReturn:
    raise UserError(f"{path} exists: remove it, or choose another name")
