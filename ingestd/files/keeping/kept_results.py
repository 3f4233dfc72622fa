"""The results file of a kept series."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path

from ingestd.files.keeping.names import with_suffix
from ingestd.files.nexus.series_file import SeriesFile
from ingestd.results.messages import SeriesMessage

# Hundreds of short series can be under way. Their messages wait in memory, within these limits, so that
# their files are written one after another and are not all open at once.
_WAITING_BYTES = 256 << 10
_WAITING_S = 0.5


class KeptResults:
    """After a failure, which goes to `guarded`, the file is left as it was last published."""

    def __init__(self, stem: Future[Path], guarded: Callable[[], AbstractContextManager[None]]) -> None:
        self.path: Path | None = None
        """Where the file is, once it has been closed."""
        self._stem = stem
        self._guarded = guarded
        self._file: SeriesFile | None = None
        self._waiting: list[SeriesMessage] = []
        self._size_bytes = 0
        self._first_result_at: float | None = None
        self._has_changed = self._has_failed = False

    def add(self, message: SeriesMessage) -> None:
        self._waiting.append(message)
        self._size_bytes += sum(array.nbytes for array in message.arrays.values())
        self._has_changed = True
        if message.arrays and self._first_result_at is None:
            self._first_result_at = time.monotonic()
        if self._file or self._size_bytes >= _WAITING_BYTES:
            self._change(lambda _: None)

    def publish(self) -> None:
        if (
            self._has_changed
            and self._first_result_at
            and time.monotonic() - self._first_result_at >= _WAITING_S
        ):
            self._has_changed = False
            self._change(SeriesFile.publish)

    def close(self) -> None:
        self._change(SeriesFile.close)
        self.path, self._file, self._has_changed = self._file.path if self._file else None, None, False

    def abandon(self) -> None:
        if self._file:
            self._file.abandon()
        self._file, self._has_failed = None, True

    def _change(self, then: Callable[[SeriesFile], None]) -> None:
        messages, self._waiting = self._waiting, []
        if self._has_failed:
            return
        with self._guarded():
            if self._file is None:
                self._file = SeriesFile(with_suffix(self._stem.result(), ".nxs"), messages.pop(0))
            for message in messages:
                self._file.add(message)
            then(self._file)
            return
        self.abandon()
