"""The files of one series other than its data files, and the count of its frames that are safe."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ingestd.config.files import ALL_FRAMES, NO_FRAMES, Files, flag_of
from ingestd.errors import UserError
from ingestd.files.capture import CaptureWriter
from ingestd.files.keeping.flags import flags_in
from ingestd.files.keeping.headings import heading_for, peaks_analysis
from ingestd.files.keeping.kept_results import KeptResults
from ingestd.files.keeping.names import ChannelStems, release_stem, with_suffix
from ingestd.files.keeping.outcomes import (
    DataClosed,
    FileOutcome,
    Removed,
    Undecodable,
    Vetoed,
    WriteFailed,
    Written,
    cause_of,
)
from ingestd.files.keeping.stored_form import stored_source
from ingestd.files.new_files import create_file, sync
from ingestd.files.nxmx.crystfel import Peaks, geom_text
from ingestd.files.nxmx.master import MasterFile
from ingestd.pipeline.outcomes import Processed, Source
from ingestd.pipeline.reports import EndReport, StartReport
from ingestd.results.messages import SeriesMessage

logger = logging.getLogger(__name__)


class _Master:
    """A master file, which is made when it is first published, and what it has been told since."""

    def __init__(self) -> None:
        self.file: MasterFile | None = None
        self.has_failed = False
        self.news: list[Written | Removed | Peaks] = []
        self.counts: Counter[str] = Counter()
        """The frames that it shows, by data file."""


class KeptSeries:
    """For one thread at a time. A file that fails is left as it was, and `error` says why."""

    def __init__(
        self,
        start: StartReport,
        settings: Files,
        every: int | None,
        on_failure: Callable[["KeptSeries"], None],
    ) -> None:
        self.start = start
        self.channels = tuple(start.series.due_channels)
        self.opened_at = datetime.now(UTC)
        self.stem: Future[Path] = Future()
        self.is_ending = False
        """The call of `end` is queued."""
        self.error: str | None = None
        self.counts = dict.fromkeys(("written", "vetoed", "unwritten"), 0)
        self._settings = settings
        self._every = every if start.frames == ALL_FRAMES else None
        self._on_failure = on_failure
        self._stems: ChannelStems | None = None
        self._masters: dict[Source, _Master] = {}
        self._lost_files: set[str] = set()
        self._small_files: list[Path] = []
        self._results = KeptResults(self.stem, self.guarded)
        self._capture: CaptureWriter | None = None
        self._last_captured: list[bytes] = []
        self._end: EndReport | None = None
        self._ended_at = self.opened_at
        self._is_data_closed = False

    @property
    def is_due(self) -> bool:
        """Whether it has been told all, so that `close` is next."""
        return self._end is not None and self._is_data_closed

    @property
    def will_close_next(self) -> bool:
        """All that it needs is queued. Publishing its files first would only delay a step scan."""
        return self.is_ending and self._is_data_closed

    def record(self, outcome: FileOutcome) -> None:
        match outcome:
            case Written() | Removed():
                self._tell_master(outcome.source, outcome)
            case Vetoed():
                self.counts["vetoed"] += outcome.frame_count
            case WriteFailed():
                self.counts["unwritten"] += outcome.frame_count
                self._lost_files |= {outcome.lost_file} if outcome.lost_file else set()
                self.fail(outcome.cause)
            case Undecodable():
                self._capture_messages(outcome.messages)
            case DataClosed():
                self._is_data_closed = True

    def add_batch(self, batch: Processed) -> None:
        """Take the peaks of the frames that are kept."""
        if self.start.frames == NO_FRAMES:
            return
        self._masters.setdefault(source := stored_source(batch.source, self._settings), _Master())
        wanted = None if self.error else peaks_analysis(self.start, batch.source.channel)
        for label, columns, arrays in batch.results:
            if (label.name, label.type_name) == (wanted, "peaks"):
                peaks = Peaks.of(columns[0].values, {array.name: array.values for array in arrays})
                if (flag := flag_of(self.start.frames)) and (flags := flags_in(batch, flag)) is not None:
                    flags = (
                        flags[[at not in batch.corrupt for at in range(len(flags))]]
                        if batch.corrupt
                        else flags
                    )
                    peaks = peaks.chosen(flags)
                self._tell_master(source, peaks)

    def add_message(self, message: SeriesMessage) -> None:
        self._results.add(message)

    def end(self, report: EndReport, ended_at: datetime) -> None:
        self._end, self._ended_at = report, ended_at
        self._results.close()

    def publish_results(self) -> None:
        self._results.publish()

    def publish_masters(self) -> None:
        series = self.start.series
        span = (0, 0) if series.expected or series.key.family.counts_from_zero else None
        for source, master in self._masters.items():
            if master.news:
                self._change_master(source, lambda file: file.publish(span))

    def close(self) -> None:
        assert self._end
        span, lacking = self._end.series.frame_span, self._lacking(with_news=True)
        if lacking and not self.error:
            self.fail(f"{lacking} frames did not reach a data file")
        # A port that came late has only now said where it lies.
        assembly = self.start.series.assembly
        facts = {
            "complete": self._is_complete,
            "error": self.error,
            "assembly": assembly and assembly.to_json(),
        }
        for source in self._masters:
            self._change_master(source, lambda file: file.close(span, self._ended_at, facts))
        with self.guarded():
            if self._capture:
                self._capture.close()

    def sync(self) -> dict[str, Any]:
        """After `close`, wait for the disk. Returns the header of the `saved` message."""
        assert self._end
        files, self.counts["written"] = [], 0
        for path in filter(None, [self._results.path, *self._small_files]):
            files += [path] if self._is_safe(path) else []
        for master in self._masters.values():
            if master.file and master.file.is_visible and self._is_safe(master.file.path):
                files.append(master.file.path)
                for name, count in sorted(master.counts.items()):
                    with self.guarded():
                        (path := master.file.path.with_name(name)).stat()
                        files.append(path)
                        self.counts["written"] += 0 if name in self._lost_files else count
        if not self.stem.exception():
            release_stem(stem := self.stem.result())
            # A file is safe only once its name is, and the names of its folders.
            for folder in stem.relative_to(self._settings.folder).parents:
                self._is_safe(self._settings.folder / folder)
        if self.start.frames == NO_FRAMES:
            self.counts["vetoed"] += self._lacking(with_news=False)
        self.counts["unwritten"] = self._lacking(with_news=False)
        series = self._end.series
        header = {"series": series.key.number, "series_uid": series.uid, "config": self._end.config.name}
        verdict = {"complete": self._is_complete and not self.counts["unwritten"], "error": self.error}
        return header | {"files": list(map(str, files))} | self.counts | verdict

    def abandon(self) -> None:
        """Leave the files as they were last published."""
        self._results.abandon()
        for master in self._masters.values():
            if master.file:
                master.file.abandon()
        if not self.stem.exception():
            release_stem(self.stem.result())

    def fail(self, cause: str) -> None:
        if self.error is None:
            stem = None if not self.stem.done() or self.stem.exception() else self.stem.result()
            self.error = f"cannot write {stem or f'in {self._settings.folder}'}: {cause}"
            self._on_failure(self)

    @property
    def _is_complete(self) -> bool:
        return bool(self._end and self._end.ledger["complete"] and not self.error)

    def _lacking(self, *, with_news: bool) -> int:
        """How many sound frames are not known to be written or vetoed."""
        assert self._end
        if with_news and self.start.frames == NO_FRAMES:
            return 0
        known = self.counts["written"] + self.counts["vetoed"]
        for master in self._masters.values() if with_news else ():
            known += _frame_counts(master.news).total()
        return max(0, int(self._end.ledger["processed"] + self._end.ledger["dropped"]) - known)

    def _tell_master(self, source: Source, news: Written | Removed | Peaks) -> None:
        if not (master := self._masters.setdefault(source, _Master())).has_failed:
            master.news.append(news)
        elif isinstance(news, Written):
            self.counts["unwritten"] += len(news.frames)

    def _change_master(self, source: Source, publish: Callable[[MasterFile], None]) -> None:
        if (master := self._masters[source]).has_failed:
            return
        counts, master.has_failed = _frame_counts(master.news), True
        with self.guarded():
            file = master.file = master.file or self._new_master(source)
            for news in master.news:
                if isinstance(news, Written):
                    file.add_frames(news.file_name, news.first_frame, news.frames)
                elif isinstance(news, Removed):
                    file.mark_absent(news.frames)
                else:
                    file.add_peaks(news)
            publish(file)
            master.counts.update(counts)
            master.has_failed = False
        master.news = []
        self.counts["unwritten" if master.has_failed else "written"] += counts.total()
        if master.has_failed and master.file:
            master.file.abandon()

    def _new_master(self, source: Source) -> MasterFile:
        self._stems = self._stems or ChannelStems(self.stem.result(), self.channels)
        stem = self._stems.of(source.channel)
        # Frames of another shape or type than the channel's first get a master of their own.
        if number := [one for one in self._masters if one.channel == source.channel].index(source):
            stem = with_suffix(stem, f"_kind{number + 1}")
        heading = heading_for(self.start, source, self.opened_at, self._settings)
        if heading.has_peaks or flag_of(self.start.frames):
            has = {"has_mask": heading.mask is not None, "has_peaks": heading.has_peaks}
            text = geom_text(heading.experiment, heading.shape, heading.dtype, **has)
            self._small_files.append(create_file(with_suffix(stem, ".geom"), text.encode()))
        return MasterFile(with_suffix(stem, "_master.h5"), heading, self._settings, self._every)

    def _capture_messages(self, messages: list[list[bytes]]) -> None:
        with self.guarded():
            if self._capture is None:
                self._capture = CaptureWriter(path := with_suffix(self.stem.result(), "_corrupt.zmqcap"))
                self._small_files.append(path)
            for parts in messages:
                # A message comes once for each of its channels that is corrupt.
                if parts != self._last_captured:
                    self._capture.write(parts)
                self._last_captured = parts
            self._capture.flush()

    def _is_safe(self, path: Path) -> bool:
        with self.guarded():
            sync(path)
            return True
        return False

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Turn an exception into `error`."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, OSError | UserError):
                logger.exception("output.files: internal error")
            self.fail(cause_of(error))


def _frame_counts(all_news: list[Written | Removed | Peaks]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for news in all_news:
        if not isinstance(news, Peaks):
            counts[news.file_name] += len(news.frames) if isinstance(news, Written) else -len(news.frames)
    return counts
