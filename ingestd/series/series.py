"""A series, with its start message and ledgers, and the daemon-wide counters that all series add to."""

from __future__ import annotations

import logging
import math
import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.assembly import Assembly
from ingestd.formats.events import (
    DEFAULT_CHANNEL,
    MAX_CHANNELS,
    UNNUMBERED,
    BadFrame,
    Frames,
    SeriesKey,
    Start,
)
from ingestd.series.ledger import ChannelLedger, combine
from ingestd.series.ranges import Due
from ingestd.util.logs import RateLimitedLog, encodable

MAX_WARNINGS = 64
_MORE_WARNINGS = "Further warnings were left out."

log = RateLimitedLog(logging.getLogger(__name__))


@dataclass
class Counters:
    """Totals since the daemon started. docs/reference/results.md defines them."""

    received: int = 0
    processed: int = 0
    dropped: int = 0
    corrupt: int = 0
    duplicate: int = 0
    damaged: int = 0
    late: int = 0
    unreadable: int = 0
    series: int = 0
    failed_analyses: int = 0
    payload_bytes: int = 0
    payload_bytes_copied: int = 0


class SeriesInfo(NamedTuple):
    """What is known of a series when it opens, and all that is needed to process its frames."""

    uid: str
    key: SeriesKey
    start: Start | None

    def __str__(self) -> str:
        return f"series {self.uid[:8] if self.key.number is None else self.key.number}"


class Series:
    def __init__(
        self, key: SeriesKey, start: Start | None, counters: Counters, now: float, every: int = 1
    ) -> None:
        self.key = key
        self.start = start
        self.metadata = start.metadata if start else {}
        self.uid = uuid.uuid4().hex
        self.info = SeriesInfo(self.uid, key, start)
        self.expected = start.expected if start else None
        self.ledgers: dict[str, ChannelLedger] = {}
        """One for each channel that has sent frames."""
        self.due_channels = start.channels if start else ()
        """Those that the start message announces or, with a socket for each channel, that are configured."""
        self.assembly: Assembly | None = start.assembly if start else None
        """Where its ports lie in its frames, if those are assembled."""
        self.prepared_scan: Any = None
        """The scan that a client has prepared it with."""
        self.skipped_channels: Collection[str] = ()
        """Those that the user has left out, by choosing one channel of stored frames."""
        self.least_frames = 0
        """See `End`."""
        self.warnings: list[str] = []
        """What a scientist must know before trusting this series' results."""
        self.absent_fields: list[int] | None = None
        """The positions of the `frame_fields` that have been NaN in every frame. None before the first."""
        self.ports: set[str] = set()
        """The endpoints that have carried its messages. Only kept where there are several."""
        self.shapes_by_port: dict[str, dict[str, tuple[int, int]]] = {}
        """For each channel, the shape of the first frames on each of those endpoints."""
        self.has_two_detectors = False
        self.has_damage_warning = False
        self.lacks_its_mask = False
        """The mask in its start message is unreadable, and the settings would have applied it."""
        self.end_missed = False
        """Its end was inferred from the next series, and no end message came."""
        self.superseded = False
        self.may_lack_frames = False
        """A cluster's worker was down while the series was open.

        Without `expected`, the ledger cannot show frames that were lost before the first or after the last.
        """
        self.reason: str | None = None
        """Why the series closed, or None while it is open. A closed series takes no more frames."""
        self.opened_at = self.active_at = now
        self.heard_at = time.monotonic()
        """When its last message was entered, on the monotonic clock. `active_at` is on the tracker's clock.

        It is compared with the time at which a sender reconnected.
        """
        self.is_disorderly = False
        """Frame numbers have repeated or gone backwards, and that did not turn out to be a new series."""
        self.start_connections: set[int] = set()
        self.heard_on: set[int] = set()
        """Connections that have carried its frames or its end."""
        self.ended_on: set[int] = set()
        self.left_by: set[int] = set()
        """Connections that have moved on to a later series."""
        self.failed_analyses: list[str] = []
        self.last_corruption = ""
        """Why the last of its corrupt frames was corrupt."""
        self._due = Due(every)
        self._counters = counters
        self._last_frame_on: dict[tuple[int, str], int] = {}

    def __str__(self) -> str:
        return str(self.info)

    @property
    def by_port(self) -> Series:
        """The series as it was sent, before any ports were joined."""
        return self

    @property
    def waits_for_ports(self) -> bool:
        """Whether it has frames that still lack the part of a port, and have not been given up on."""
        return False

    @property
    def started(self) -> bool:
        """Whether it has its start message and any mask that it needs. True in formats without a start."""
        return not self.lacks_its_mask if self.start else not self.key.family.has_start

    @property
    def ended(self) -> bool:
        return bool(self.ended_on)

    @property
    def is_ending(self) -> bool:
        """Whether its end or a newer start has come.

        It then closes with its last frame, or after `end_wait`.
        """
        return self.ended or self.superseded

    @property
    def is_closed(self) -> bool:
        return self.reason is not None

    @property
    def silent_channels(self) -> list[str]:
        """The due channels that have sent no frame."""
        silent = sorted(name for name in self.due_channels if name not in self.ledgers)
        # Some senders call their channels by other names in the start message than in images.
        is_renamed = len(self.ledgers) >= len(self.due_channels) and self.key.family.has_start
        return [] if is_renamed or (len(silent) == 1 and not self.ledgers) else silent

    @property
    def channels(self) -> list[str]:
        return [*self.ledgers, *self.silent_channels]

    @property
    def frame_span(self) -> tuple[int, int]:
        """The first and last frame that every channel should have. One channel's frames prove the others'."""
        if self.expected is not None:
            return 0, self.expected - 1
        spans = [span for ledger in self.ledgers.values() if (span := ledger.span)] or [(0, -1)]
        first = 0 if self.key.family.counts_from_zero else min(first for first, _ in spans)
        return first, max(self.least_frames - 1, *(last for _, last in spans))

    @property
    def has_all_expected(self) -> bool:
        if not self.ledgers:
            return self.expected == 0
        return all(ledger.has_all_expected for ledger in self.ledgers.values()) and not self.silent_channels

    @property
    def may_have_successor(self) -> bool:
        """Whether a message with this key could belong to a new series whose start has not come yet."""
        if self.key.unique_id is not None and not self.has_all_expected:
            return False
        return self.ended or not self.is_disorderly

    def join(self, start: Start, connection: int) -> bool:
        """Accept a start message with this series' key. Returns False if it must belong to a new series.

        A start is accepted if it is a copy from another connection, or this series' own start arriving late.
        """
        is_unique = self.key.unique_id is not None
        if connection in self.start_connections or (not is_unique and connection in self.heard_on):
            return False
        if self.start is None:
            if self.superseded and not is_unique:
                return False
            self.expected, self.due_channels = start.expected, start.channels
            for ledger in self.ledgers.values():
                ledger.learn_expected(start.expected)
        # A sender with several sockets may put different metadata into each copy of the start. With a unique
        # id to go by, the metadata is therefore not compared.
        elif self.start != (replace(start, metadata=self.start.metadata) if is_unique else start):
            return False
        self.start_connections.add(connection)
        return True

    def count_continuing(self, channel: str, numbers: NDArray[np.int64], connection: int) -> int:
        """How many of these frames, counted from the first, continue this series.

        The count stops at a frame number that goes backwards, was seen before, or is beyond `expected`.
        """
        if numbers.item(0) == UNNUMBERED:
            return len(numbers)
        if numbers.item(0) <= self._last_frame_on.get((connection, channel), -1):
            return 0
        if len(backwards := np.flatnonzero(numbers[1:] <= numbers[:-1])):
            numbers = numbers[: backwards[0] + 1]
        if self.expected:
            numbers = numbers[: numbers.searchsorted(self.expected)]
        return self.ledgers[channel].count_unseen(numbers) if channel in self.ledgers else len(numbers)

    def continues(self, earlier: Series) -> bool:
        """Whether it may be the rest of a series that has closed, in a format that has no start message."""
        return self.key == earlier.key and not self.start and self.frame_span[0] > earlier.frame_span[1]

    def is_restarted_by(self, frames: Frames, senders: int) -> bool:
        """Whether the first of these frames repeats a number from the series' very beginning."""
        ledger, first = self.ledgers.get(frames.channel), frames.numbers[:1]
        if ledger is None or ledger.span is None or first.item() == UNNUMBERED:
            return False
        return first.item() < ledger.span[0] + senders and not ledger.count_unseen(first)

    def is_continued_by(self, bad: BadFrame, connection: int) -> bool:
        numbers = np.array([UNNUMBERED if bad.number is None else bad.number])
        return all(self.count_continuing(name, numbers, connection) for name in self._channels_of(bad))

    def repeats_other_connection(self, frames: Frames, connection: int) -> bool:
        """Whether these frames follow in order on their own connection, and yet some have come before."""
        numbers, ledger = frames.numbers, self.ledgers.get(frames.channel)
        if ledger is None or numbers.item(0) <= self._last_frame_on.get((connection, frames.channel), -1):
            return False
        return bool((numbers[1:] > numbers[:-1]).all()) and ledger.count_unseen(numbers) < len(numbers)

    def admit(self, frames: Frames, connection: int) -> bool:
        """Enter frames in the ledger and take the duplicates out. Returns whether any are left to process."""
        numbers = frames.numbers
        ledger = self._ledger(frames.channel, numbers.item(0), len(frames))
        if ledger is None:
            return False
        if (numbers.item() if len(numbers) == 1 else numbers.min()) == UNNUMBERED:
            numbers[:] = np.where(numbers == UNNUMBERED, ledger.arrivals + np.arange(len(frames)), numbers)
        self._last_frame_on[connection, frames.channel] = numbers.item(-1)
        clock_known = self.start.clock_known if self.start else None
        if clock_known is False or (clock_known is None and frames.clock_doubtful):
            frames.rows["time"] = math.nan
        if duplicates := self._enter(ledger, frames.numbers):
            frames.rows = np.delete(frames.rows, duplicates)
        if frames.damaged:
            ledger.mark_damaged(frames.numbers)
            self._counters.damaged += len(frames)
        if self.absent_fields != [] and len(frames):
            fields = frames.rows["fields"]
            absent = range(fields.shape[1]) if self.absent_fields is None else self.absent_fields
            self.absent_fields = [index for index in absent if np.isnan(fields[:, index]).all()]
        return len(frames) > 0

    def admit_bad(self, bad: BadFrame) -> None:
        for channel in self._channels_of(bad):
            if (ledger := self._ledger(channel, bad.number, 1)) is not None:
                number = ledger.arrivals if bad.number is None else bad.number
                if not self._enter(ledger, np.array([number])):
                    self.mark_corrupt(channel, number, bad.cause)

    def settle(self, channel: str, frames: NDArray[np.int64], corrupt: dict[int, str]) -> None:
        """Enter a finished batch in the ledger. `corrupt` maps positions in `frames` to causes."""
        self.mark_processed(channel, len(frames) - len(corrupt))
        for position, cause in sorted(corrupt.items()):
            self.mark_corrupt(channel, frames.item(position), cause)

    def mark_processed(self, channel: str, count: int) -> None:
        self.ledgers[channel].processed += count
        self._counters.processed += count

    def mark_corrupt(self, channel: str, frame: int, cause: str) -> None:
        self.ledgers[channel].fail([frame], corrupt=True)
        self._counters.corrupt += 1
        self.last_corruption = cause
        log.warn("corrupt", f"{self}, channel {channel}, frame {frame} is corrupt: {cause}")

    def mark_dropped(self, channel: str, frames: Sequence[int]) -> None:
        self.ledgers[channel].fail(frames, corrupt=False)
        self._counters.dropped += len(frames)

    def mark_repeated(self, channel: str, count: int) -> None:
        """Count duplicates that another ledger has found."""
        if (ledger := self._ledger(channel, None, count)) is not None:
            for counts in (ledger, self._counters):
                counts.received += count
                counts.duplicate += count

    def mark_analysis_failed(self, name: str, cause: str) -> None:
        if name not in self.failed_analyses:
            self.failed_analyses.append(name)
            self._counters.failed_analyses += 1
            self.warn(
                "analysis",
                f"The analysis {name!r} failed, so its results or its summary are incomplete: {cause}",
            )

    def warn(self, kind: str, text: str) -> None:
        """Add a sentence to `warnings` and log it, unless it is there already. The log limits each `kind`."""
        text = encodable(text)
        text = _MORE_WARNINGS if len(self.warnings) >= MAX_WARNINGS and text not in self.warnings else text
        if text not in self.warnings:
            self.warnings.append(text)
            log.warn(kind, f"{self}: {text}")

    @property
    def highest_frames(self) -> dict[str, int]:
        """By channel, and -1 for a due channel that has sent none."""
        return {name: (one.span or (0, -1))[1] for name, one in self._all_ledgers().items()}

    def count_missing_up_to(self, frame: int) -> dict[str, int]:
        """By channel, how many frames have not come, of those up to this one."""
        first, last = self.frame_span
        return {
            name: one.count_missing_up_to(first, min(last, frame))
            for name, one in self._all_ledgers().items()
        }

    def progress(self) -> dict[str, Any]:
        """What the status says of an open series. Its cost does not depend on the number of frames."""
        ledgers = self._all_ledgers().values()
        first, last = self.frame_span
        last = min(last, max((span[1] for ledger in ledgers if (span := ledger.span)), default=-1))
        return {
            "series": self.key.number,
            "series_uid": self.uid,
            "metadata": self.metadata,
            "expected": self.expected,
            "received": sum(ledger.received for ledger in ledgers),
            "processed": sum(ledger.processed for ledger in ledgers),
            "missing_count": sum(ledger.count_missing(first, last) for ledger in ledgers),
            "damaged_count": sum(ledger.damaged for ledger in ledgers),
            "warnings": self.warnings[:],
        }

    def report(self) -> dict[str, Any]:
        has_its_end = (self.ended and not self.end_missed) or not self.key.family.has_end
        is_in_doubt = self.has_two_detectors or (self.may_lack_frames and self.expected is None)
        is_whole = self.started and has_its_end and not (is_in_doubt or self.failed_analyses)
        ledger = combine(self._all_ledgers(), self.expected, self.frame_span, self._due, whole=is_whole)
        return ledger | {
            "started": self.started,
            "reason": self.reason,
            "failed_analyses": [*self.failed_analyses],
        }

    def _all_ledgers(self) -> dict[str, ChannelLedger]:
        return self.ledgers | {name: ChannelLedger(self.expected, self._due) for name in self.silent_channels}

    def _channels_of(self, bad: BadFrame) -> list[str]:
        if bad.channel is not None:
            return [bad.channel]
        return list(self.ledgers or (self.start.channels if self.start else [DEFAULT_CHANNEL]))

    def _ledger(self, channel: str, number: int | None, frame_count: int) -> ChannelLedger | None:
        """A channel's ledger, for `frame_count` frames that begin with `number`."""
        if channel not in self.ledgers:
            if len(self.ledgers) == MAX_CHANNELS:
                self._counters.unreadable += frame_count
                log.warn("channels", f"{self} has more than {MAX_CHANNELS} channels; '{channel}' is left out")
                return None
            if not self.ledgers and number not in (None, UNNUMBERED):
                # A sender of every n-th frame need not begin with frame 0.
                self._due = Due(self._due.every, (number or 0) % self._due.every)
            self.ledgers[channel] = ChannelLedger(self.expected, self._due)
        return self.ledgers[channel]

    def _enter(self, ledger: ChannelLedger, numbers: NDArray[np.int64]) -> list[int]:
        duplicates = ledger.admit(numbers)
        self._counters.received += len(numbers)
        if duplicates:
            self._counters.duplicate += len(duplicates)
            log.warn("duplicate", f"{self}: frame {numbers[duplicates[0]]} came before, and is left out")
        return duplicates
