"""The compiled threads that read one socket into the ring, as seen from Python. core/receiver.h has them."""

import ctypes
import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from ingestd.receive.library import library
from ingestd.receive.ring import Claim, Lease
from ingestd.receive.scanner import Scanner
from ingestd.receive.span import Connection, Span
from ingestd.receive.table import take_table
from ingestd.util.threads import fulfil, start_thread

# A connection is held back when it is this many messages ahead of the parser. Otherwise the ring could hold
# millions of tiny messages, too many to enter in the ledgers when the daemon has to stop.
MAX_UNPARSED_MESSAGES = 24576

Pipe = tuple[int, int]
NO_PIPE: Pipe = (-1, -1)


class State(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in (
                *("bytes_received", "spliced_bytes", "needed_bytes", "wants_spare_slot"),
                *("is_ahead_of_parser", "is_mid_message", "has_ended", "error_number"),
            )
        ),
        ("fault", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("messages", "oversized", "pings", "ping_bytes")),
        ("ping", ctypes.c_uint8 * 24),
    )


class Receiver:
    """One thread owns it, from `start` to `close`. Any thread may `collect`.

    `wakeup` is an eventfd, which is written to when there is something to collect.
    """

    def __init__(
        self,
        sock: socket.socket,
        connection: Connection,
        claim: Claim,
        deliver: Callable[[Span], None],
        *,
        wakeup: int,
        field_paths: Sequence[str],
        slot_bytes: int,
        max_message_bytes: int,
        pipes: Sequence[Pipe] = (),
        is_automatic: bool = False,
    ) -> None:
        """Several `pipes` give as many threads. They are closed with the receiver."""
        self._connection = connection
        self._claim = claim
        self._deliver = deliver
        self._pipes = pipes
        self._scanner = Scanner(field_paths)
        self._core = library()
        sock.setblocking(False)
        self._address: int | None = self._core.receiver_new(
            sock.fileno(),
            wakeup,
            self._scanner.address,
            slot_bytes,
            max_message_bytes,
            len(pipes),
            is_automatic,
        )
        # The first member of the C structure. Polling it spares a call for each idle connection.
        self._has_tables = ctypes.c_int64.from_address(self._address or 0)
        self._lock = threading.Lock()
        self._leases: dict[int, Lease] = {}
        self._threads: list[Future[None]] = []
        self._before = Connection(**vars(connection))

    def start(self, pin: Callable[[int], None]) -> None:
        """Each thread first calls `pin` with its index."""

        def run(index: int, pipe: Pipe) -> None:
            pin(index)
            self._core.receiver_run(self._address, *pipe, index > 0)

        self.collect()
        for index, pipe in enumerate(self._pipes or [NO_PIPE]):
            self._threads.append(Future())
            name = f"receive-{self._connection.number}" + (f"-{index}" if index else "")
            start_thread(name, partial(fulfil, self._threads[-1], partial(run, index, pipe)))

    @property
    def has_tables(self) -> bool:
        with self._lock:
            return bool(self._has_tables.value)

    def wait(self, timeout_s: float) -> None:
        """Sleep until the threads need something or have ended."""
        self._core.receiver_wait(self._address, timeout_s)

    def collect(self, *, may_leave_table: bool = False) -> State:
        """Deliver the messages that have come, release the slots that were left, and give a spare one.

        With `may_leave_table`, giving a spare slot does not cut the current slot's messages into two spans.
        Each span costs the engine and the writing threads the same time, whatever its size.
        """
        state, connection, before = State(), self._connection, self._before
        with self._lock:
            if self._address is None:
                return state
            limit = connection.messages_parsed - before.messages + MAX_UNPARSED_MESSAGES
            arguments = self._address, limit, may_leave_table, ctypes.byref(state)
            while address := self._core.receiver_take(*arguments):
                table = take_table(address)
                if len(table.starts):
                    connection.messages += len(table.bounds) - 1
                    self._deliver(Span.of_table(connection, self._leases[table.slot_address].slot, table))
                if not table.is_slots_last:
                    break
                self._leases.pop(table.slot_address).release()
            connection.bytes_received = before.bytes_received + state.bytes_received
            connection.bytes_spliced = before.bytes_spliced + state.spliced_bytes
            is_keeping_up = self._claim.is_keeping_up
            if state.wants_spare_slot and (lease := self._claim.take_spare()):
                self._give(lease, is_keeping_up)
        return state

    def give(self, lease: Lease) -> None:
        """Give the threads the slot that they wait for."""
        with self._lock:
            self._give(lease, is_keeping_up=False)

    def close(self) -> State:
        """End the threads, deliver the last messages and release the slots. An unfinished one is lost."""
        self._core.receiver_stop(self._address)
        for thread in self._threads:
            thread.result()
        state = self.collect()
        with self._lock:
            self._has_tables = ctypes.c_int64(0)
            self._core.receiver_free(self._address)
            self._address = None
        while self._leases:
            self._leases.popitem()[1].release()
        for pipe in self._pipes:
            for end in pipe:
                os.close(end)
        return state

    def _give(self, lease: Lease, is_keeping_up: bool) -> None:
        array = lease.slot.array
        self._leases[address := array.ctypes.data] = lease
        self._core.receiver_give_slot(self._address, address, array.size, is_keeping_up)
