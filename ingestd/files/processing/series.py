"""One stored series through the daemon's Accounts and Processor, to the messages that a daemon would send."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.errors import DeviceError
from ingestd.files.frames.source import FrameSource
from ingestd.files.nxmx.rows import runs_of
from ingestd.files.processing.keeping import Keeping
from ingestd.files.processing.reader import Reader
from ingestd.files.processing.settings import Settings
from ingestd.files.processing.workspace import Workspace
from ingestd.formats.events import BadFrame, End, Family, Mask, SeriesKey, Start
from ingestd.pipeline.accounts import Accounts
from ingestd.pipeline.chains import FrameSpec
from ingestd.pipeline.outcomes import Dropped, Processed
from ingestd.pipeline.processor import Processor
from ingestd.pipeline.reports import EndReport
from ingestd.pipeline.tables import PendingTables
from ingestd.results import messages
from ingestd.results.collector import SeriesCollector
from ingestd.results.encoding import Envelopes, encode_message
from ingestd.results.series_data import SeriesData
from ingestd.series.decisions import ConnectionState, Event
from ingestd.series.ranges import MAX_RANGES
from ingestd.series.series import SeriesInfo
from ingestd.series.tracker import Rules

# The tracker is never told that time has passed, so none of its timers runs out.
_RULES = Rules(start_wait=1, end_wait=1, idle_timeout=1)
_CONNECTION = 0
_CORRUPT_FRAMES_NAMED = 10
_SHORTEST_PAUSE_S = 0.0001
_LONGEST_PAUSE_S = 0.002

Deliver = Callable[[messages.SeriesMessage], None]


def process_series(
    source: FrameSource,
    settings: Settings,
    workspace: Workspace,
    deliver: Deliver,
    on_progress: Callable[[int], None] = lambda _: None,
    keeping: Keeping | None = None,
) -> None:
    """Give each message of the series to `deliver`, from its start to its end.

    `on_progress` is called every few milliseconds with the number of frames done, counting those of every
    channel, and may raise to give up.
    With `keeping`, it returns once the series' files are on disk.
    Raises UserError before the first message if the settings do not suit the frames.
    """
    channels = settings.channels_of(source)
    key = SeriesKey(Family("file", flags_invalid_pixels=source.has_detector_group), None)
    masks = {
        name: Mask.of(mask) for index, name in channels.items() if (mask := source.mask_of(index)) is not None
    }
    listed = source.listed
    expected = source.frame_count if listed is None else listed.length if listed.is_whole else None
    start = Start(key, expected, source.metadata, tuple(channels.values()), masks, assembly=source.assembly)
    specs = [FrameSpec.of(SeriesInfo("", key, start), name, source.layout) for name in start.channels]
    with workspace.processor_for(source, specs, settings) as (processor, ring):
        reader = Reader(source, ring, key, channels, len(settings.processing.field_names))
        try:
            _Loop(source, settings, processor, deliver, keeping).run(start, reader, on_progress)
        finally:
            reader.stop()
            if keeping:
                # Before the ring is given up, since frames are written straight from it.
                keeping.finish()


def collect_series(source: FrameSource, settings: Settings, workspace: Workspace) -> SeriesData:
    """Process a series, and keep all its results in memory."""
    collectors: list[SeriesCollector] = []

    def deliver(message: messages.SeriesMessage) -> None:
        if isinstance(message, messages.Start):
            collectors.append(SeriesCollector(message))
        else:
            collectors[0].add(message)

    process_series(source, settings, workspace, deliver)
    return collectors[0].finish()


class _Loop:
    """Does for one series what the engine does for a daemon's connections."""

    def __init__(
        self,
        source: FrameSource,
        settings: Settings,
        processor: Processor,
        deliver: Deliver,
        keeping: Keeping | None,
    ) -> None:
        self._processor = processor
        self._deliver = deliver
        self._keeping = keeping
        self._tables = PendingTables(processor, keeping.writer if keeping else None)
        self._accounts = Accounts(_RULES, settings.processing)
        self._accounts.tracker.update(_CONNECTION, ConnectionState())
        if keeping:
            self._accounts.preparations.add(keeping.preparation)
        self._envelopes = Envelopes()
        self._warnings = source.warnings_under(settings.config.corrections)
        self._skipped_channels = settings.skipped_channels(source)
        self._listed = source.listed
        self._names_channels = len(source.channels) > 1
        self._corrupt: list[str] = []

    def run(self, start: Start, reader: Reader, on_progress: Callable[[int], None]) -> None:
        self._accounts.functions.wake = reader.wakeup.wake
        with contextlib.closing(self._accounts.functions):
            self._run(start, reader, on_progress)

    def _run(self, start: Start, reader: Reader, on_progress: Callable[[int], None]) -> None:
        accounts, is_closed, active_at = self._accounts, False, time.monotonic()
        self._put([start])
        accounts.tracker.open[0].skipped_channels = self._skipped_channels
        while accounts.tracker.series or accounts.has_waiting_reports:
            while reader.filled:
                lease, events = reader.filled.popleft()
                active_at = time.monotonic()
                self._put(
                    [
                        event
                        if isinstance(event, BadFrame)
                        else self._tables.register(event, lease.slot, active_at)
                        for event in events
                    ]
                )
                lease.release()
            if not is_closed and reader.is_exhausted():
                is_closed = True
                self._put([End(start.key)])
                accounts.close_all()
            if self._keeping:
                self._keeping.exchange(accounts)
            self._tables.carry_out(accounts.take_commands())
            has_outcomes = self._poll()
            on_progress(accounts.counters.processed + accounts.counters.corrupt)
            self._report()
            if has_outcomes:
                active_at = time.monotonic()
            else:
                # The device is polled: often just after something has happened, and seldom in a long batch.
                reader.wakeup.wait(
                    min(_LONGEST_PAUSE_S, _SHORTEST_PAUSE_S + (time.monotonic() - active_at) / 8)
                )

    def _put(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, BadFrame):
                self._note_corrupt(event.channel, event.number, event.cause)
        self._accounts.tracker.put(_CONNECTION, events)
        while self._accounts.tracker.queued(_CONNECTION):
            self._accounts.advance(0)

    @property
    def _disk_has_room(self) -> bool:
        return not self._keeping or self._keeping.keeper.fullness < 1

    def _poll(self) -> bool:
        keeping = self._keeping
        outcomes = self._processor.poll(may_launch=self._disk_has_room and self._accounts.functions.has_room)
        if keeping:
            outcomes = keeping.writer.note(outcomes) + outcomes
        for outcome in outcomes:
            if isinstance(outcome, Dropped):
                # The settings are known to suit the frames, which leaves only this reason to drop them.
                raise DeviceError(
                    f"{self._processor.device_queues.device.name} has too little memory for the summaries: "
                    "lower ring.batch_size, or leave out an analysis"
                )
            if isinstance(outcome, Processed):
                for position, cause in sorted(outcome.corrupt.items()):
                    self._note_corrupt(outcome.source.channel, outcome.frames.item(position), cause)
            self._accounts.record(outcome)
        return bool(outcomes)

    def _note_corrupt(self, channel: str | None, number: int | None, cause: str) -> None:
        if len(self._corrupt) < _CORRUPT_FRAMES_NAMED:
            where = f" of channel {channel}" if self._names_channels else ""
            self._corrupt.append(f"Frame {number}{where} is corrupt, and has no results: {cause}.")

    def _report(self) -> None:
        reports = self._accounts.take_reports(outputs_have_room=self._disk_has_room)
        for report in reports:
            if isinstance(report, EndReport):
                if self._listed and not self._listed.is_whole:
                    _go_by_list(report.ledger, self._listed.length, self._listed.lost)
                warnings = report.series.warnings
                warnings[:0] = self._warnings + self._corrupt
                if unnamed := report.ledger["corrupt"] - len(self._corrupt):
                    warnings.append(f"{unnamed} more frames are corrupt: see the ledger's `failed`.")
            for topic, header, arrays in report.messages():
                # The wire format copies no array, and leaves the message just as a client would get it.
                parts = encode_message(topic, header | self._envelopes.next(topic), arrays)
                message = messages.decode([memoryview(part) for part in parts])
                assert isinstance(message, messages.SeriesMessage)
                self._deliver(message)
        if self._keeping:
            self._keeping.keeper.observe(reports)


def _go_by_list(ledger: dict[str, Any], count: int, lost: NDArray[np.int64]) -> None:
    """In a file of hits, a gap between two frames is no loss. Only the file's own list tells what is."""
    missing = runs_of(lost)[:MAX_RANGES].tolist() if len(lost) else []
    is_complete = ledger["processed"] == count and not ledger["failed_analyses"]
    is_truncated = len(missing) == MAX_RANGES or len(ledger["failed"]) == MAX_RANGES
    for one in (ledger, *ledger["channels"].values()):
        one.update(expected=count, missing=missing, missing_count=len(lost))
        one.update(complete=is_complete, truncated=is_truncated)
