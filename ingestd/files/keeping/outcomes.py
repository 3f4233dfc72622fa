"""What a `FrameWriter` tells the `Keeper`. All of it is plain data that can cross a network."""

from typing import NamedTuple

from ingestd.files.nxmx.rows import Numbers
from ingestd.pipeline.outcomes import Source


class Written(NamedTuple):
    """Frames that a reader of this data file now finds, in the order in which they were written."""

    series_uid: str
    source: Source
    file_name: str
    first_frame: int | None
    """That of its first row, in a file where each frame's row follows from its number."""
    frames: Numbers


class Removed(NamedTuple):
    """Frames that were written, and have turned out to be corrupt."""

    series_uid: str
    source: Source
    file_name: str
    frames: Numbers


class Vetoed(NamedTuple):
    series_uid: str
    frame_count: int


class WriteFailed(NamedTuple):
    series_uid: str
    cause: str
    frame_count: int = 0
    """How many frames it has left unwritten."""
    lost_file: str | None = None
    """A data file that could not be synced, so that none of its frames is sure to be on disk."""


class Undecodable(NamedTuple):
    series_uid: str
    messages: list[list[bytes]]


class DataClosed(NamedTuple):
    """The series' data files are closed and synced. Nothing more will come for it."""

    series_uid: str


FileOutcome = Written | Removed | Vetoed | WriteFailed | Undecodable | DataClosed


def cause_of(error: BaseException) -> str:
    """For `WriteFailed`. It leaves out the path, which is often that of a hidden file."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error) or repr(error)
