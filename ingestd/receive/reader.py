"""The sans-IO ZMTP reader: `buffer` says where the next bytes go, and `advance` is told how many arrived.

Wire bytes lie back to back in a slot, and a message never spans two. To keep payloads from being moved,
the reader has three read modes:

- With large messages it reads no further than the next part header, so that it knows a part's size before
  it chooses the slot.
- When large messages come back to back, the caller may ask for a coalesced read of several. The reader
  allows that only in the first half of a slot.
- With a run of small messages it reads far ahead, which saves system calls, and stops doing so well before
  the end of the slot.
"""

import struct
from typing import Protocol

import numpy as np

from ingestd.receive.ring import Lease, Slot
from ingestd.receive.span import Connection, Positions, Span
from ingestd.receive.zmtp import (
    COMMAND,
    LONG,
    LONG_HEADER_BYTES,
    MAX_COMMAND_BYTES,
    MORE,
    ProtocolError,
    split_command,
)

MAX_PARTS = 1024
SMALL_MESSAGE_BYTES = 128 << 10
READ_AHEAD_BYTES = 4 << 20
# While the slots' consumers keep up, a connection moves to a new slot after this many bytes. It thus stays in
# the part of a slot where reads may be coalesced, and in memory that the CPU may still have cached. With a
# backlog, slots are filled to the end.
WARM_BYTES = 32 << 20
_READ_AHEAD_MESSAGES = 4096
# Reading ahead begins after this many small messages in a row.
_SMALL_RUN = 8
_BULK_SCAN_BYTES = 64 << 10
_TRAILER_BYTES = 64 << 10

# Oversized messages are read into this buffer. All connections share it, since nobody reads it.
_DISCARDED = memoryview(bytearray(1 << 20))

_unpack_length = struct.Struct(">Q").unpack_from


class Sink(Protocol):
    """Gives the reader its slots, and takes its messages and commands. Taking a slot may block."""

    def take_slot(self) -> Lease: ...
    def take_overflow(self, size_bytes: int) -> Lease: ...
    def has_spare_slot(self) -> bool: ...
    def deliver(self, span: Span) -> None: ...
    def on_command(self, name: bytes, data: bytes) -> None: ...
    def on_oversized(self) -> None: ...


class MessageReader:
    def __init__(self, connection: Connection, sink: Sink, slot_bytes: int, max_message_bytes: int) -> None:
        self._connection = connection
        self._sink = sink
        self._slot_bytes = slot_bytes
        self._max_message_bytes = max_message_bytes
        self._lease: Lease | None = None
        self._slot: Slot | None = None
        self._begin = 0  # offset of the first byte that has not been delivered
        self._cursor = 0  # offset of the first part header that has not been stepped over
        self._filled = 0
        self._part_end = 0  # offset at which the unfinished part ends; 0 until its header is in
        self._part_has_more = False
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._contiguous = True
        self._copied_end = 0
        self._small_run = 0
        self._largest_small = 0
        self._last_large = 0
        self._coalesce_limit = 0
        self._read_ahead_bytes = _BULK_SCAN_BYTES
        self._skipping = False
        self._bytes_to_discard = 0
        self.bytes_due = 0
        """How many bytes the next read may block for: the rest of a part, or a whole coalesced read."""

    @property
    def mid_message(self) -> bool:
        return self._filled > self._begin or self._skipping or self._bytes_to_discard > 0

    def buffer(self, coalesce_bytes: int = 0) -> memoryview:
        """The memory to read the next bytes into. `coalesce_bytes` above 0 asks for a coalesced read."""
        if self._bytes_to_discard:
            self.bytes_due = 0
            return _DISCARDED[: self._bytes_to_discard]
        slot = self._slot_with_room()
        filled, self._coalesce_limit = self._filled, 0
        if self._part_end:
            self.bytes_due = self._part_end - filled
            stop = self._part_end + LONG_HEADER_BYTES
        else:
            self.bytes_due = 0
            stop = self._cursor + LONG_HEADER_BYTES
        if self._small_run >= _SMALL_RUN and slot.index is not None:
            stop = max(stop, min(filled + self._read_ahead_bytes, self._read_ahead_limit()))
        elif coalesce_bytes and slot.index is not None and 0 < self._last_large <= self._slot_bytes // 8:
            limit = min(self._slot_bytes // 2, WARM_BYTES if self._begin < WARM_BYTES else self._slot_bytes)
            # Beyond `limit`, read only to the next part header, so that the connection can change slots
            # between two messages without moving any bytes.
            stop = min(max(stop, min(filled + coalesce_bytes, limit)), self._slot_bytes)
            self.bytes_due, self._coalesce_limit = stop - filled, limit
        return slot.view[filled:stop]

    def advance(self, count: int) -> None:
        """Take in the `count` bytes that were read into the last `buffer`, and deliver whole messages."""
        if self._bytes_to_discard:
            self._bytes_to_discard -= count
            return
        self._filled += count
        if self._filled >= self._part_end:
            if (
                self._small_run >= _SMALL_RUN
                and self._filled - self._cursor >= _BULK_SCAN_BYTES
                and not self._skipping
            ):
                self._bulk_scan()
            while self._skip_parts() if self._skipping else self._scan():
                pass

    def close(self) -> None:
        """Release the slot. An unfinished message in it is lost."""
        if self._lease is not None:
            self._lease.release()
            self._lease = self._slot = None

    def _use_slot(self, lease: Lease) -> Slot:
        self._lease, self._slot = lease, lease.slot
        return lease.slot

    def _bulk_scan(self) -> None:
        """Do what `_scan` would for a long stretch of ordinary messages, with less work for each part."""
        assert self._slot is not None
        if self._filled - self._begin > self._max_message_bytes:
            return
        view, cursor, last = self._slot.view, self._cursor, self._filled - LONG_HEADER_BYTES
        found: list[int] = []
        while cursor <= last:
            found.append(cursor)
            cursor += 9 + _unpack_length(view, cursor + 1)[0] if view[cursor] & 2 else 2 + view[cursor + 1]
        heads = np.array(found, np.int64)
        flags = self._slot.array[heads[:-1]]
        message_ends = np.flatnonzero(flags & MORE == 0) + (len(self._ends) + 1)
        if not len(message_ends) or flags.max() >= COMMAND:
            return
        if max(message_ends[0], (message_ends[1:] - message_ends[:-1]).max(initial=0)) > MAX_PARTS:
            return
        count = int(message_ends[-1]) - len(self._ends)
        starts = heads[:count] + np.where(flags[:count] & LONG, LONG_HEADER_BYTES, 2)
        ends = heads[1 : count + 1]
        if self._ends:
            starts, ends = np.concatenate([self._starts, starts]), np.concatenate([self._ends, ends])
        self._starts, self._ends, self._cursor = [], [], found[count]
        self._deliver(starts, ends, message_ends)

    def _scan(self) -> bool:
        """Step over complete parts and deliver complete messages. Returns whether to scan again."""
        assert self._slot is not None
        view, filled, cursor = self._slot.view, self._filled, self._cursor
        starts, ends = self._starts, self._ends
        limit = self._max_message_bytes
        message_ends: list[int] = []
        message_begin, first_part = self._begin, 0
        flags = start = end = 0
        while cursor + 2 <= filled:
            flags = view[cursor]
            if flags & LONG:
                start = cursor + LONG_HEADER_BYTES
                if start > filled:
                    break
                end = start + _unpack_length(view, cursor + 1)[0]
            else:
                start = cursor + 2
                end = start + view[cursor + 1]
            if end > filled or flags >= COMMAND:
                break
            if end - message_begin > limit and self._size_from(first_part) + end - start > limit:
                break
            if flags & MORE:
                if len(ends) - first_part + 1 >= MAX_PARTS:
                    break
                starts.append(start)
                ends.append(end)
            else:
                starts.append(start)
                ends.append(end)
                first_part = len(ends)
                message_ends.append(first_part)
                message_begin = end
            cursor = end
        self._cursor = cursor
        self._part_end = 0
        if message_ends:
            self._starts, self._ends = starts[first_part:], ends[first_part:]
            self._deliver(starts[:first_part], ends[:first_part], message_ends)
        return cursor < start <= filled and self._handle_part(flags, start, end)

    def _handle_part(self, flags: int, start: int, end: int) -> bool:
        """Handle the part at which `_scan` stopped: it is incomplete, a command, or over a limit.

        Returns whether to scan again.
        """
        if flags >= COMMAND:
            return self._handle_command(flags, start, end)
        size = self._size_from(0) + end - start
        too_many_parts = flags & MORE and len(self._ends) + 1 >= MAX_PARTS
        if size > self._max_message_bytes or too_many_parts:
            self._sink.on_oversized()
            self._starts, self._ends = [], []
            self._skipping = True
            return True
        self._part_end, self._part_has_more = end, bool(flags & MORE)
        if size > SMALL_MESSAGE_BYTES:
            self._small_run, self._largest_small, self._last_large = 0, 0, size
        elif size > self._largest_small:
            self._largest_small = size
        return False

    def _handle_command(self, flags: int, start: int, end: int) -> bool:
        assert self._slot is not None
        if flags & ~(COMMAND | LONG):
            raise ProtocolError(f"a part has the flags {flags:#04x}")
        if end - start > MAX_COMMAND_BYTES:
            raise ProtocolError(f"a command claims {end - start} bytes")
        if end > self._filled:
            self._part_end, self._part_has_more = end, False
            return False
        self._sink.on_command(*split_command(bytes(self._slot.view[start:end])))
        if self._filled - end <= LONG_HEADER_BYTES:
            # Cut the command out of the slot, so that heartbeats on an idle or stalled link do not fill it.
            rest = bytes(self._slot.view[end : self._filled])
            self._filled = self._cursor + len(rest)
            self._slot.view[self._cursor : self._filled] = rest
        elif self._ends:
            self._cursor, self._contiguous = end, False
        else:
            self._cursor = self._begin = end
        return True

    def _skip_parts(self) -> bool:
        """Step over one part of an oversized message, which is discarded. Returns whether to scan again."""
        assert self._slot is not None
        view, cursor = self._slot.view, self._cursor
        self._begin, self._part_end, self._contiguous = cursor, 0, True
        if cursor + 2 > self._filled:
            return False
        flags = view[cursor]
        start = cursor + (LONG_HEADER_BYTES if flags & LONG else 2)
        if start > self._filled:
            return False
        end = start + int.from_bytes(view[cursor + 1 : start], "big")
        if flags >= COMMAND:
            return self._handle_command(flags, start, end)
        self._skipping = bool(flags & MORE)
        if end > self._filled:
            self._bytes_to_discard = end - self._filled
            self._filled = cursor
            return False
        self._cursor = self._begin = end
        return True

    def _size_from(self, first_part: int) -> int:
        return sum(self._ends[first_part:]) - sum(self._starts[first_part:])

    def _deliver(self, starts: Positions, ends: Positions, message_ends: Positions) -> None:
        assert self._slot is not None
        span = Span(self._connection, self._slot, self._begin, starts, ends, message_ends, self._contiguous)
        span.copied_end = self._copied_end
        span.more_follows = self._filled == self._coalesce_limit > ends[-1]
        self._begin = int(ends[-1])
        self._contiguous = True
        usual_bytes = (self._begin - span.begin) // len(message_ends)
        self._read_ahead_bytes = min(
            READ_AHEAD_BYTES, 2 * self._read_ahead_bytes, _READ_AHEAD_MESSAGES * usual_bytes
        )
        is_small = usual_bytes <= SMALL_MESSAGE_BYTES
        self._small_run = self._small_run + len(message_ends) if is_small else 0
        self._sink.deliver(span)

    def _read_ahead_limit(self) -> int:
        return self._slot_bytes - max(self._slot_bytes // 8, 2 * self._largest_small)

    def _slot_with_room(self) -> Slot:
        """The slot to read into: the current one, or a new one if the message cannot or should not stay."""
        slot = self._slot
        if slot is None:
            return self._use_slot(self._sink.take_slot())
        begin = self._begin
        needed = self._part_end or self._cursor + LONG_HEADER_BYTES
        between_messages = self._filled - begin <= LONG_HEADER_BYTES
        if slot.index is None:
            stays = begin == 0 and needed <= len(slot.view)
        elif begin == 0:
            stays = needed <= self._slot_bytes
        elif between_messages and begin >= WARM_BYTES and self._sink.has_spare_slot():
            stays = False
        elif between_messages and self._small_run >= _SMALL_RUN and begin > self._slot_bytes // 2:
            stays = needed <= self._read_ahead_limit()
        else:
            # Leave room for small parts that may follow the payload. If they did not fit, the whole payload
            # would have to be copied to another slot.
            trailer = min(_TRAILER_BYTES, self._slot_bytes // 16) if self._part_has_more else 0
            stays = needed + (trailer if self._part_end else 0) <= self._slot_bytes
        return slot if stays else self._move(slot, needed - begin)

    def _move(self, old: Slot, needed_bytes: int) -> Slot:
        """Copy the unfinished message to the start of a new slot, and release the old slot."""
        overflow_bytes = self._max_message_bytes + MAX_PARTS * LONG_HEADER_BYTES + READ_AHEAD_BYTES
        if needed_bytes > overflow_bytes:
            raise ProtocolError("a message is drowned in commands")
        shift = self._begin
        # Copy to a temporary array first, so that the old slot is not held while we wait for a new one.
        carried = old.array[shift : self._filled].copy()
        self.close()
        fits = needed_bytes <= self._slot_bytes
        slot = self._use_slot(self._sink.take_slot() if fits else self._sink.take_overflow(overflow_bytes))
        slot.array[: carried.size] = carried
        self._begin, self._filled, self._copied_end = 0, carried.size, carried.size
        self._cursor -= shift
        self._part_end = max(0, self._part_end - shift)
        self._starts = [start - shift for start in self._starts]
        self._ends = [end - shift for end in self._ends]
        return slot
