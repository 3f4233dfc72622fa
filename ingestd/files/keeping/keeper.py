"""Names each series, writes its results and master files, and says when all its files are on disk.

There is one for a daemon, a whole cluster, or a call of `ingestd process`. It stands beside the ledgers.
"""

import errno
import logging
import os
import shutil
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from ingestd.config.files import NO_FRAMES, Files
from ingestd.config.name_template import fill_template
from ingestd.errors import UserError
from ingestd.files.keeping.headings import sample_of
from ingestd.files.keeping.kept_series import KeptSeries
from ingestd.files.keeping.names import OutsideError, claim_stem
from ingestd.files.keeping.outcomes import FileOutcome, Undecodable, cause_of
from ingestd.files.keeping.periods import update_period_s
from ingestd.pipeline.accounts import Named
from ingestd.pipeline.outcomes import Warned
from ingestd.pipeline.reports import BatchReport, EndReport, Report, StartReport, UndecodableReport
from ingestd.results.encoding import Envelopes, encode_message
from ingestd.results.messages import SeriesMessage, decode
from ingestd.util.limits import MAX_UNSAVED_SERIES
from ingestd.util.threads import Wakeup, Worker, start_thread
from ingestd.util.tuning import return_free_memory

_RESULTS_S, _FOLDER_S = 1.0, 0.5
# Each period is stretched, so that its work takes no more than this share of the time.
_PERIODIC_SHARE = 0.3
_MESSAGE_BYTES = 2048
# HDF5 takes about a megabyte for each open file. After so many series at once, that is given back.
_BURST_SERIES = 4

logger = logging.getLogger(__name__)


class Keeper:
    """No method waits for the disk, except the constructor, which raises UserError if it cannot write."""

    def __init__(
        self,
        settings: Files,
        every: int | None,
        queue_bytes: int,
        on_saved: Callable[[dict[str, Any]], None],
        connections: int = 1,
    ) -> None:
        """`on_saved` gets the header of each `saved` message, on a thread of the keeper's.

        `every` is that of the input, or None if frames that do not come are not lost.
        """
        self.notices: deque[Named | Warned] = deque()
        """For `Accounts.take_notice`."""
        self.wake: Callable[[], None] = lambda: None
        """Called when there are notices, or room for more."""
        self.jobs_done = 0
        self._settings = settings
        self._every = every
        self._masters_s = update_period_s(connections)
        self._queue_bytes = queue_bytes
        self._on_saved = on_saved
        self._envelopes = Envelopes()
        self._series: dict[str, KeptSeries] = {}
        self._writing: dict[KeptSeries, None] = {}
        # Frames must show in their master at once, however many results wait.
        self._frame_jobs: deque[tuple[KeptSeries, Callable[[], None], int]] = deque()
        self._result_jobs: deque[tuple[KeptSeries, Callable[[], None], int]] = deque()
        self._bytes_in = self._bytes_out = self._ended = self._saved = self._most_unsaved = 0
        self._lock = threading.Lock()
        self._totals = Counter(written=0, vetoed=0, unwritten=0)
        self._series_error: str | None = None
        self._folder_error: str | None = None
        self._last_saved: dict[str, Any] | None = None
        self._free_bytes: int | None = None
        self.latest_stem: Path | None = None
        """Where the files of the last series to open go."""
        self._is_shut_down, self._has_stopped = False, threading.Event()
        try:
            settings.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=settings.folder).close()
        except OSError as error:
            raise UserError(
                f"cannot write in {settings.folder} ({cause_of(error)}): choose another folder"
            ) from error
        self._look_at_folder()
        self._wakeup, self._namer, self._syncer = Wakeup(), Worker("files-name"), Worker("files-save")
        start_thread("files-keep", self._run)

    @property
    def fullness(self) -> float:
        """How full its queue is. From 1 on, no batch may start."""
        return (self._bytes_in - self._bytes_out) / self._queue_bytes

    @property
    def has_room_for_series(self) -> bool:
        return self._ended - self._saved < MAX_UNSAVED_SERIES and self.fullness < 2

    @property
    def is_settled(self) -> bool:
        return not self._series

    @property
    def error(self) -> str | None:
        """Why files cannot be written. That of a series lasts until a later one has been saved."""
        unsaved = (series.error for series in list(self._series.values()))
        return self._folder_error or next(filter(None, unsaved), self._series_error)

    def status(self) -> dict[str, Any]:
        with self._lock:
            totals, unsaved = self._totals.copy(), list(self._series.values())
        for series in unsaved:
            totals.update(series.counts)
        return {
            "folder": str(self._settings.folder),
            "free_bytes": self._free_bytes,
            "error": self.error,
            **totals,
            "unsaved_series": len(unsaved),
            "last_saved": self._last_saved,
        }

    def observe(self, reports: list[Report]) -> None:
        """It and `record` are for one thread at a time."""
        for report in reports:
            if isinstance(report, StartReport):
                self._open(report)
            series = self._series[report.series.uid]
            if isinstance(report, BatchReport):
                self._frame_jobs.append((series, partial(series.add_batch, report.batch), 0))
            elif isinstance(report, UndecodableReport) and series.start.frames != NO_FRAMES:
                self.record(Undecodable(report.series.uid, report.undecodable))
            for topic, header, arrays in report.messages():
                size = _MESSAGE_BYTES + sum(array.values.nbytes for array in arrays or ())
                content = topic, header | self._envelopes.next(topic), arrays
                self._queue(self._result_jobs, series, partial(_add_message, series, *content), size)
            if isinstance(report, EndReport):
                self._ended += 1
                series.is_ending = True
                self._queue(self._result_jobs, series, partial(series.end, report, datetime.now(UTC)), 0)
        if reports:
            self._wakeup.wake()

    def record(self, outcome: FileOutcome) -> None:
        series, messages = self._series[outcome.series_uid], getattr(outcome, "messages", ())
        size = sum(len(part) for parts in messages for part in parts)
        self._queue(self._frame_jobs, series, partial(series.record, outcome), size)
        self._wakeup.wake()

    def shut_down(self) -> None:
        """End the threads, and wait for them. The files of unfinished series are left incomplete."""
        self._is_shut_down = True
        self._wakeup.wake()
        self._has_stopped.wait()
        for series in self._series.values():
            series.abandon()
        self._namer.close()
        self._syncer.close()

    def _queue(self, jobs: deque[Any], series: KeptSeries, job: Callable[[], None], size: int) -> None:
        self._bytes_in += size
        jobs.append((series, job, size))

    def _open(self, start: StartReport) -> None:
        # The series of a step scan have the same mask and flat field, and can share them.
        with self._lock:
            latest = next(reversed(self._series.values()), None)
            if latest and latest.start.tables == start.tables:
                start.tables.update(latest.start.tables)
            series = KeptSeries(start, self._settings, self._every, self._note_failure)
            self._series[start.series.uid] = series
        self._namer.submit(partial(self._name, series))

    def _name(self, series: KeptSeries) -> None:
        uid = series.start.series.uid
        try:
            stem = self._claim(series)
        except Exception as error:
            series.stem.set_exception(OSError(cause_of(error)))
            series.fail(cause_of(error))
            self.notices.append(Named(uid, None, (), cause_of(error)))
        else:
            series.stem.set_result(stem)
            self.latest_stem = stem
            self.notices.append(Named(uid, stem, series.channels))
        self.wake()

    def _claim(self, series: KeptSeries) -> Path:
        start, settings, now = series.start, self._settings, series.opened_at.astimezone()
        number = start.series.key.number
        fields = {
            "series": "unnumbered" if number is None else number,
            "sample": sample_of(start, settings),
            "date": f"{now:%Y-%m-%d}",
            "time": f"{now:%H%M%S}",
        }
        template = (start.preparation and start.preparation.name) or settings.name
        steps = fill_template(template, fields, start.series.metadata)
        try:
            return claim_stem(settings.folder, steps, series.channels)
        except (OutsideError, FileExistsError, NotADirectoryError) as error:
            # The frames matter more than their place.
            stem = claim_stem(settings.folder, steps[-1:], series.channels)
            text = f"Its files are {stem}*, since {'/'.join(steps[:-1])} is no folder in {settings.folder}"
            self.notices.append(Warned(start.series.uid, f"{text}: {cause_of(error)}."))
            return stem

    def _note_failure(self, series: KeptSeries) -> None:
        logger.error("%s: %s", series.start.series, series.error)
        self.notices.append(Warned(series.start.series.uid, f"Not all of it is on disk: {series.error}."))
        self.wake()

    def _run(self) -> None:
        periodic: dict[Callable[[], None], float] = {
            partial(self._for_each, KeptSeries.publish_masters): self._masters_s,
            partial(self._for_each, KeptSeries.publish_results): _RESULTS_S,
            self._look_at_folder: _FOLDER_S,
        }
        due_at = dict.fromkeys(periodic, 0.0)
        while not self._is_shut_down:
            if jobs := self._frame_jobs or self._result_jobs:
                self._do(*jobs.popleft())
            else:
                self._wakeup.wait(
                    max(0.0, min(due_at.values()) - time.monotonic()) if self._writing else _FOLDER_S
                )
            for work, period_s in periodic.items():
                if (began := time.monotonic()) >= due_at[work]:
                    work()
                    due_at[work] = began + max(period_s, (time.monotonic() - began) / _PERIODIC_SHARE)
        self._has_stopped.set()

    def _do(self, series: KeptSeries, job: Callable[[], None], size: int) -> None:
        self._writing[series] = None
        with series.guarded():
            job()
        self._bytes_out += size
        self.jobs_done += 1
        if series.is_due:
            del self._writing[series]
            with series.guarded():
                series.close()
            self._syncer.submit(partial(self._save, series))

    def _for_each(self, work: Callable[[KeptSeries], None]) -> None:
        for series in self._writing:
            if not series.will_close_next:
                with series.guarded():
                    work(series)

    def _save(self, series: KeptSeries) -> None:
        header = series.sync()
        self._series_error, self._last_saved = series.error, header
        self._look_at_folder()
        with self._lock:
            self._totals.update(series.counts)
            series.counts = {}
        self._most_unsaved = max(self._most_unsaved, len(self._series))
        if len(self._series) == 1 and self._most_unsaved >= _BURST_SERIES:
            self._most_unsaved = 0
            return_free_memory()
        self._on_saved(header)
        with self._lock:
            del self._series[header["series_uid"]]
        self._saved += 1
        self.jobs_done += 1
        self.wake()

    def _look_at_folder(self) -> None:
        folder, cause = self._settings.folder, None
        try:
            self._free_bytes = shutil.disk_usage(folder).free
            if not os.access(folder, os.W_OK | os.X_OK):
                cause = "it is read-only"
            elif not self._free_bytes:
                cause = os.strerror(errno.ENOSPC)
        except OSError as error:
            self._free_bytes, cause = None, cause_of(error)
        before, self._folder_error = self._folder_error, cause and f"cannot write in {folder}: {cause}"
        if self._folder_error and self._folder_error != before:
            logger.error("output.files: %s", self._folder_error)
        elif before and not self._folder_error:
            logger.info("output.files: %s can be written in again", folder)


def _add_message(series: KeptSeries, *content: Any) -> None:
    """The wire format copies no array, and leaves the message just as `ingestd save` would get it."""
    message = decode([memoryview(part) for part in encode_message(*content)])
    assert isinstance(message, SeriesMessage)
    series.add_message(message)
