"""Reads each of `input.streams` on a thread of its own."""

import contextlib
import logging
import math
import time
from collections.abc import Callable

import zmq
from zmq.utils.monitor import recv_monitor_message

from ingestd.config.quantities import format_size
from ingestd.pipeline.streams.join import STORED_BYTES, StreamJoin
from ingestd.pipeline.streams.messages import PAGE_FRAMES, parse_messages
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import in_thread
from ingestd.util.zmq_sockets import attach

MAX_MESSAGE_BYTES = 4 << 20
_QUEUED_MESSAGES, _QUEUED_BLOCKS = 16, 128
# A message's copies, its frame numbers and the arrays that cut them take up to this many times its size.
_PARSED_GROWTH = 24
# The reader needs the GIL for each message and block, and so does the engine. So it works in short turns, and
# rests after each. The time that the engine takes to store its blocks counts as the reader's own.
_TURN_S, _TURN_BYTES, _BUSY_SHARE = 0.001, 256 << 10, 1 / 3
_POLL_MS, _RETRY_S = 100, 0.3
_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED

log = RateLimitedLog(logging.getLogger(__name__))


def stream_bound_bytes(field_count: int) -> int:
    """The most memory that one stream takes."""
    blocks = _QUEUED_BLOCKS * PAGE_FRAMES * 8 * (field_count + 1)
    # A field that a message leaves out takes 8 bytes for each 2 of its frames.
    parsing = (_PARSED_GROWTH + 4 * field_count) * (MAX_MESSAGE_BYTES + _TURN_BYTES)
    return STORED_BYTES + blocks + (_QUEUED_MESSAGES + 2) * MAX_MESSAGE_BYTES + parsing


class StreamReader:
    """Fills a join's `arrivals`, and calls `wake`. A sender that is too fast is held back by ZeroMQ."""

    def __init__(self, join: StreamJoin, wake: Callable[[], None]) -> None:
        self._key = f"input.streams.{join.name}"
        self._settings = join.settings
        self._arrivals = join.arrivals
        self._wake = wake
        self._is_stopped = False
        self._retry_at = math.inf
        self._busy_s = 0.0

    async def serve(self) -> None:
        try:
            await in_thread("side-stream", self._run)
        finally:
            self._is_stopped = True

    def _run(self) -> None:
        with zmq.Context() as context:
            context.linger = 0
            while not self._is_stopped:
                with context.socket(zmq.SUB if self._settings.socket == "sub" else zmq.PULL) as socket:
                    socket.maxmsgsize, socket.rcvhwm = MAX_MESSAGE_BYTES, _QUEUED_MESSAGES
                    # So that a sender whose host has lost power is noticed, and dialled again.
                    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 5, 1
                    if self._settings.socket == "sub":
                        socket.subscribe(b"")
                    with socket.get_monitor_socket(_EVENTS) as monitor:
                        attach(socket, str(self._settings.endpoint), bind=False)
                        self._read(socket, monitor)
                        socket.disable_monitor()

    def _read(self, socket: zmq.Socket[bytes], monitor: zmq.Socket[bytes]) -> None:
        """Returns when libzmq has given the sender up for good, as it does after an oversized message."""
        poller, self._retry_at = zmq.Poller(), math.inf
        for one in (socket, monitor):
            poller.register(one, zmq.POLLIN)
        while not self._is_stopped:
            ready = dict(poller.poll(_POLL_MS))
            if monitor in ready:
                self._note_event(recv_monitor_message(monitor)["event"])
            elif socket in ready:
                self._hand_over(self._receive(socket))
            elif time.monotonic() >= self._retry_at:
                self._refuse(
                    f"it is larger than {format_size(MAX_MESSAGE_BYTES)}, or its socket does not suit "
                    f"`socket: {self._settings.socket}`"
                )
                return

    def _note_event(self, event: int) -> None:
        self._arrivals.connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        self._arrivals.connects += self._arrivals.connected
        self._retry_at = time.monotonic() + _RETRY_S if event == zmq.EVENT_DISCONNECTED else math.inf

    def _receive(self, socket: zmq.Socket[bytes]) -> list[bytes]:
        messages, size_bytes, until = [], 0, time.monotonic() + _TURN_S
        with contextlib.suppress(zmq.Again):
            while size_bytes < _TURN_BYTES and time.monotonic() < until:
                # The parts before the last are a topic.
                if not (part := socket.recv(zmq.NOBLOCK, copy=False)).more:
                    messages.append(part.bytes)
                    size_bytes += len(part)
        return messages

    def _refuse(self, cause: str) -> None:
        self._arrivals.last_error = cause
        self._arrivals.malformed += 1
        log.warn(self._key, f"{self._key}: a message is left out, since {cause}")

    def _hand_over(self, messages: list[bytes]) -> None:
        began_s, blocks = time.thread_time(), self._arrivals.blocks
        parsed, causes = parse_messages(messages, self._settings.fields)
        # Parsing leaves the GIL to the engine, so it calls for no rest.
        self._busy_s += time.thread_time() - began_s
        for cause in causes:
            self._refuse(cause)
        self._arrivals.messages += len(messages)
        for block in parsed:
            while len(blocks) >= _QUEUED_BLOCKS and not self._is_stopped:
                self._rest(_TURN_S)
            if self._is_stopped:
                return
            blocks.append(block)
        self._rest(0)

    def _rest(self, least_s: float) -> None:
        self._wake()
        before_s, self._busy_s = self._busy_s, time.thread_time() + self._arrivals.storing_s
        time.sleep(max(least_s, (self._busy_s - before_s) * (1 / _BUSY_SHARE - 1)))
