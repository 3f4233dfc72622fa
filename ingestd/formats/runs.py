"""Runs of images, as the compiled core has read them. core/scan.h says what a run and its outline are."""

import ctypes
import enum
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ingestd.formats.chunks import open_chunks
from ingestd.formats.events import UNNUMBERED, BadFrame, Event, Frames, Kind, Messages, row_type
from ingestd.receive.table import Headers, ScannedRun

T = TypeVar("T")

_CACHED_OUTLINE_BYTES = 16 << 10
_FIXED_WORDS = 4


class Format(enum.IntEnum):
    DECTRIS_V1 = 1
    DECTRIS_V2 = 2
    ARRAY = 3
    SLS_RECEIVER = 4
    SLS_SYNCHRONIZER = 5


def cached_by_outline(read: Callable[..., T]) -> Callable[..., T]:
    """Cache what a function makes of an outline, since a series has few. Long ones would take up memory."""
    cached = functools.lru_cache(32)(read)
    return lambda outline, *others: (cached if len(outline) <= _CACHED_OUTLINE_BYTES else read)(
        outline, *others
    )


class Run(NamedTuple):
    """Consecutive messages with one outline."""

    scanned: ScannedRun
    messages: Messages
    length: int
    channels: int
    outline: bytes
    words: NDArray[np.int64]
    """The rows of `row_type`, as plain numbers, which NumPy copies more quickly."""

    @classmethod
    def of(cls, scanned: ScannedRun, messages: Messages, headers: Headers, field_count: int) -> "Run":
        rows = headers.row_words.reshape(-1, _FIXED_WORDS + field_count)
        words = rows[scanned.first_row : scanned.first_row + scanned.length * scanned.channels]
        outline = headers.outlines[scanned.outline_at : scanned.outline_at + scanned.outline_bytes]
        return cls(scanned, messages, scanned.length, scanned.channels, outline, words)

    @property
    def fault(self) -> str | None:
        """Why a CBOR message is malformed."""
        address = self.scanned.fault_address
        return ctypes.string_at(address).decode() if address else None

    @property
    def first_parts(self) -> range:
        return self.messages.parts_of(self.scanned.first)

    def numbers(self, channel: int = 0) -> NDArray[np.int64]:
        return self.words[channel :: self.channels, 0]

    def first_place(self, channel: int) -> tuple[int, int]:
        """The offset and size of the first message's payload."""
        return self.words.item(channel, 2), self.words.item(channel, 3)

    def table(self, channel: int = 0) -> NDArray[np.void]:
        words = self.words[channel :: self.channels].copy()
        return words.view(row_type(words.shape[1] - _FIXED_WORDS))[:, 0]

    def give(self, kind: Kind | BadFrame, events: list[Event], channel: int = 0) -> None:
        """Add one channel's frames to `events`, as being of this kind or as bad for this cause."""
        if isinstance(kind, Kind):
            self.give_table(Frames(kind, self.table(channel)), events)
        else:
            numbers = self.numbers(channel).tolist()
            events += (replace(kind, number=None if number == UNNUMBERED else number) for number in numbers)

    def attach_messages(self, bad_frames: list[BadFrame]) -> None:
        """Give each the message with its number. The first that has no number gets all such messages."""
        by_number: dict[int | None, list[int]] = {}
        for index, number in enumerate(self.numbers().tolist(), self.scanned.first):
            by_number.setdefault(None if number == UNNUMBERED else number, []).append(index)
        for bad in bad_frames:
            bad.messages = tuple(
                [bytes(self.messages.part(part)) for part in self.messages.parts_of(index)]
                for index in by_number.pop(bad.number, ())
            )

    def give_table(self, frames: Frames, events: list[Event]) -> None:
        events += open_chunks(frames, self.messages.view, not self.scanned.chunk_headers_differ)

    def give_joined(self, kind: Kind, payload: bytes, events: list[Event], channel: int = 0) -> None:
        """Like `give`, for one message whose payload came in pieces."""
        frames = Frames(kind._replace(joined=payload), self.table(channel))
        frames.offsets[0], frames.sizes[0] = 0, len(payload)
        self.give_table(frames, events)
