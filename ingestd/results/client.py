"""Read a daemon's results from Python."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable
from typing import Self

import zmq

from ingestd.errors import UserError
from ingestd.results.collector import SeriesQueue
from ingestd.results.messages import Message, Start, decode
from ingestd.results.reader_socket import KeyFile, ReaderSocket
from ingestd.results.series_data import SeriesData
from ingestd.results.topics import Topics

_SOCKET_TYPES = {"sub": zmq.SUB, "pull": zmq.PULL}
# A message can hold a batch of images: libzmq's default of 1000 would let a slow reader fill its memory.
QUEUED_MESSAGES = 100


class Client:
    """Iterate over a daemon's messages, with `for` or `async for`, or take whole series with `next_series`.

    The daemon need not be running yet, and the client reconnects by itself. Use it from one thread.

    Parameters
    ----------
    endpoint
        The daemon's `output.publish`, or its `output.push` with `socket="pull"`.
    topics
        Prefixes of the topics to give, such as `"result/iq/"` or `["summary/", "end"]`. The name of an
        analysis, such as `"iq"`, stands for its results and summaries. Left out: all but
        `progress/`, which comes only to those who name it.
    key, server_key
        For a daemon with `output.curve`: this reader's `NAME.key_secret`, and the daemon's `NAME.key`.
        If the daemon refuses the client, reading raises a `UserError` that says why.

    Attributes
    ----------
    lost
        How many messages of those topics have been missed so far.
    """

    def __init__(
        self,
        endpoint: str,
        socket: str = "sub",
        topics: str | Iterable[str] | None = None,
        *,
        key: KeyFile = None,
        server_key: KeyFile = None,
    ) -> None:
        if socket not in _SOCKET_TYPES:
            raise UserError(f"unknown socket {socket!r}: use sub for output.publish, or pull for output.push")
        self._topics = Topics(topics)
        self._prefixes = self._topics.prefixes
        self.lost = 0
        self._instance: str | None = None
        self._heard_from_start = False
        self._next_seq: dict[str, int] = {}
        self._wake_waiter: Callable[[], None] | None = None
        self._series = SeriesQueue(self._prefixes)

        self._reader = ReaderSocket(
            _SOCKET_TYPES[socket], endpoint, QUEUED_MESSAGES, key=key, server_key=server_key
        )
        self._socket = self._reader.socket
        if socket == "sub":
            for prefix in self._topics.subscriptions:
                self._socket.subscribe(prefix)

    def receive(self, timeout: float | None = None) -> Message:
        """Give the next message, or raise `TimeoutError` after `timeout` seconds without one."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            wait_ms = None if deadline is None else max(0, math.ceil(1000 * (deadline - time.monotonic())))
            if self._reader.poll(wait_ms) and (message := self._take()):
                return message
            if wait_ms == 0:
                raise TimeoutError(f"no message within {timeout} s")

    def next_series(self, timeout: float | None = None) -> SeriesData:
        """Give the next series to end, or raise `TimeoutError` if none does within `timeout` seconds.

        What has arrived of other series is kept for later calls, after a timeout too. A series whose start
        was missed is skipped. One that lacks results or its end is given, and its `warnings` say so.
        """
        if absent := [topic for topic in ("start", "end") if not topic.startswith(self._prefixes)]:
            raise UserError(
                f"next_series needs the topics 'start' and 'end': add {absent} to the client's topics"
            )
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        # Messages that are already here are read even after the deadline, so that `timeout=0` is of use.
        # Their number is limited, because a busy stream never pauses.
        overdue = 0
        with contextlib.suppress(TimeoutError):
            while not self._series.finished and overdue < QUEUED_MESSAGES:
                left = deadline - time.monotonic()
                overdue += left <= 0
                self._series.add(self.receive(None if timeout is None else max(left, 0)))
        if not self._series.finished:
            raise TimeoutError(f"no series ended within {timeout} s")
        return self._series.finished.popleft()

    def close(self) -> None:
        """Disconnect, and end any iteration."""
        if self._wake_waiter:
            self._wake_waiter()
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        if self._socket.closed:
            raise StopIteration
        return self.receive()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        while True:
            # Yield first: a busy stream must not starve other tasks, nor a cancellation lose a message.
            await asyncio.sleep(0)
            if self._socket.closed:
                raise StopAsyncIteration
            if not self._reader.poll(0):
                await self._activity()
            elif message := self._take():
                return message

    async def _activity(self) -> None:
        """Wait until libzmq signals an event, which need not be a message, or the client is closed."""
        if self._wake_waiter:
            raise RuntimeError("another task is already waiting on this client")
        loop, descriptors, woken = asyncio.get_running_loop(), self._reader.descriptors, asyncio.Event()

        def wake() -> None:
            # Only once: later a descriptor may be closed, and its number may belong to another file.
            if not woken.is_set():
                for descriptor in descriptors:
                    loop.remove_reader(descriptor)
                woken.set()

        for descriptor in descriptors:
            loop.add_reader(descriptor, wake)
        self._wake_waiter = wake
        try:
            await woken.wait()
        finally:
            wake()
            self._wake_waiter = None

    def _take(self) -> Message | None:
        """Read the message that is ready. A PULL socket gets every topic, so it may be unwanted."""
        message = decode([part.buffer for part in self._socket.recv_multipart(copy=False)])
        if isinstance(message, Start):
            self._topics.check_names(message)
        if not message.topic.startswith(self._prefixes):
            return None
        instance, seq = message.header["instance"], message.header["seq"]
        restarted = self._instance not in (None, instance)
        if restarted:
            self._next_seq.clear()
            self._heard_from_start = True
        self._instance = instance
        # What a daemon sent before this client existed is no loss.
        expected_seq = self._next_seq.get(message.topic, 0 if self._heard_from_start else seq)
        self._next_seq[message.topic] = seq + 1
        lost = max(0, seq - expected_seq)
        self.lost += lost
        return dataclasses.replace(message, lost=lost, restarted=restarted) if lost or restarted else message
