"""Write each of a daemon's messages to the file of its series."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from ingestd.errors import UserError
from ingestd.files.nexus.series_file import SeriesFile, series_label
from ingestd.results.audit import ALL_TOPICS
from ingestd.results.collector import MAX_UNFINISHED_SERIES
from ingestd.results.messages import End, Message, Progress, SeriesMessage, Start

# The results of up to 64 series can come before the first of their ends. Each open file takes a descriptor.
_MAX_OPEN_FILES = 80
_PUBLISHING_SHARE = 0.2


class Saver:
    """Writes a file for each series into `folder`, and calls `on_closed` as each is finished.

    In a step scan hundreds of series start before the first has a result. So a start waits in memory until
    its file is needed, and only the files that were used last are held open.

    Parameters
    ----------
    topics
        The prefixes of the topics that it is given, so that others do not count as missed.
    period_s
        How often files are brought up to date. On a slow disk it is less often.
    """

    def __init__(
        self,
        folder: Path,
        on_closed: Callable[[SeriesFile], None],
        topics: Iterable[str] = ALL_TOPICS,
        period_s: float = 1.0,
    ) -> None:
        self._folder = folder
        self._on_closed = on_closed
        self._topics = tuple(topics)
        self._period_s = period_s
        # All three are keyed by `series_uid`, with the series that has been idle longest first.
        self._unfinished: dict[str, SeriesFile | Start] = {}
        self._open: dict[str, SeriesFile] = {}
        self._changed: dict[str, None] = {}
        self._publish_at = 0.0
        with self._guarded():
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()  # fail now, not when the first series is under way

    def add(self, message: Message) -> None:
        with self._guarded():
            if message.restarted:
                self._close(*self._unfinished)
            if not isinstance(message, SeriesMessage) or isinstance(message, Progress):
                return
            uid = message.series_uid
            if uid in self._unfinished:
                self._file_of(uid).add(message)
                self._unfinished[uid] = self._unfinished.pop(uid)
            elif isinstance(message, Start):
                self._unfinished[uid] = message
            else:
                self._create(message)
            self._changed[uid] = None
            if isinstance(message, End):
                self._close(uid)
            elif len(self._unfinished) > MAX_UNFINISHED_SERIES:
                self._close(next(iter(self._unfinished)))

    def publish_if_due(self) -> None:
        began = time.monotonic()
        if self._changed and began >= self._publish_at:
            with self._guarded():
                while self._changed:
                    uid = next(iter(self._changed))
                    self._file_of(uid).publish()
                    del self._changed[uid]
            self._publish_at = began + max(self._period_s, (time.monotonic() - began) / _PUBLISHING_SHARE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._guarded():
            self._close(*self._unfinished)

    def _file_of(self, uid: str) -> SeriesFile:
        """Give the file of a series, open. It is created or resumed if need be."""
        file = self._unfinished[uid]
        if isinstance(file, Start):
            return self._create(file)
        if self._open.pop(uid, None) is None:
            self._make_room()
            file.resume()
        self._open[uid] = file
        return file

    def _create(self, first: SeriesMessage) -> SeriesFile:
        self._make_room()
        file = SeriesFile(self._folder / f"series_{series_label(first)}.nxs", first, self._topics)
        self._unfinished[first.series_uid] = self._open[first.series_uid] = file
        return file

    def _make_room(self) -> None:
        if len(self._open) >= _MAX_OPEN_FILES:
            uid = next(iter(self._open))
            self._open.pop(uid).suspend()
            self._changed.pop(uid, None)

    def _close(self, *uids: str) -> None:
        for uid in uids:
            file = self._file_of(uid)
            file.close()
            del self._unfinished[uid], self._open[uid]
            self._changed.pop(uid, None)
            self._on_closed(file)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """After a failure no file is written to again, so that none is published half changed."""
        try:
            yield
        except Exception as error:
            self._open.clear()
            self._changed.clear()
            while self._unfinished:
                if isinstance(file := self._unfinished.popitem()[1], SeriesFile):
                    file.abandon()
            if isinstance(error, OSError):
                raise UserError(
                    f"cannot write in {self._folder} ({error.strerror or error}): "
                    "make room there, or choose another folder"
                ) from error
            raise
