"""Deal a daemon's messages out to the files of their series."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Self

from ingestd.errors import UserError
from ingestd.files.nexus.series_file import SeriesFile
from ingestd.results.messages import End, Message, SeriesMessage

# Series overlap, but only briefly. More open files than this means that their end messages were missed.
_MOST_OPEN_FILES = 16
_PUBLISHING_SHARE = 0.2


class Saver:
    """Writes a file for each series into `folder`, and calls `on_closed` as each is finished.

    Parameters
    ----------
    analyses
        The analyses whose messages it is given; none means all.
    period_s
        How often files are brought up to date. On a slow disk it is less often.
    """

    def __init__(
        self,
        folder: Path,
        on_closed: Callable[[SeriesFile], None],
        analyses: Collection[str] = (),
        period_s: float = 1.0,
    ) -> None:
        self._folder = folder
        self._on_closed = on_closed
        self._analyses = analyses
        self._period_s = period_s
        self._files: dict[str, SeriesFile] = {}  # the longest idle first
        self._changed: set[str] = set()
        self._publish_at = 0.0
        with self._guarded():
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()  # fail now, not when the first series is under way

    def add(self, message: Message) -> None:
        with self._guarded():
            if message.restarted:
                self._close(*self._files)
            if not isinstance(message, SeriesMessage):
                return
            uid = message.series_uid
            file = self._files.pop(uid, None) or SeriesFile(self._folder, message, self._analyses)
            self._files[uid] = file
            self._changed.add(uid)
            file.add(message)
            if isinstance(message, End):
                self._close(uid)
            elif len(self._files) > _MOST_OPEN_FILES:
                self._close(next(iter(self._files)))

    def publish_if_due(self) -> None:
        began = time.monotonic()
        if self._changed and began >= self._publish_at:
            with self._guarded():
                while self._changed:
                    self._files[self._changed.pop()].publish()
            self._publish_at = began + max(self._period_s, (time.monotonic() - began) / _PUBLISHING_SHARE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._guarded():
            self._close(*self._files)

    def _close(self, *uids: str) -> None:
        for uid in uids:
            self._files[uid].close()
            self._changed.discard(uid)
            self._on_closed(self._files.pop(uid))

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """After a failure no file is written to again, so that none is published half changed."""
        try:
            yield
        except Exception as error:
            while self._files:
                self._files.popitem()[1].abandon()
            if isinstance(error, OSError):
                raise UserError(
                    f"cannot write in {self._folder} ({error.strerror or error}): "
                    "make room there, or choose another folder"
                ) from error
            raise
