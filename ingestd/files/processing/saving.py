"""Write a stored series' results to a NeXus file as they come, so that they need not fit in memory."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from ingestd.errors import UserError
from ingestd.files.nexus.series_file import SeriesFile
from ingestd.results.messages import End, SeriesMessage


class WritingError(UserError):
    """The output folder takes no more, so it is no use to go on with other series."""


def make_folder(folder: Path) -> None:
    """Fail now, and not after the first series has been prepared."""
    with _writing_in(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


class ResultFile:
    """Takes a series' messages. The file appears with the last one, so a series that is given up leaves none.

    Attributes
    ----------
    path
        Where it is. If the name was taken when it appeared, this has a number added.
    end
        The last message, once it has come.
    """

    end: End

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: SeriesFile | None = None

    def add(self, message: SeriesMessage) -> None:
        with _writing_in(self.path.parent):
            if self._file is None:
                self._file = SeriesFile(self.path, message)
                return
            self._file.add(message)
            if isinstance(message, End):
                self._file.close()
                self.path, self.end, self._file = self._file.path, message, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file:
            self._file.abandon()


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WritingError(
            f"cannot write in {folder} ({error.strerror or error}): make room there, or choose another folder"
        ) from error
