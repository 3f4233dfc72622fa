"""Send streams at a chosen rate, doing as little as possible for each frame."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import zmq

from ingestd.simulator.sender import Sender, StoppedError
from ingestd.simulator.streams import Stream
from ingestd.simulator.streams.dectris_v2 import DectrisV2Stream

_LONGEST_SLEEP_S = 0.1
_LONGEST_CATCH_UP_S = 0.25
_HEAD_ROOM_BYTES = 4096


@dataclass
class Tally:
    """How much has been sent or received so far. Another thread may read it."""

    count: int = 0
    bytes: int = 0


class Pacer:
    """Spaces events at `rate` a second; None is as fast as they come."""

    def __init__(self, rate: float | None, stop: threading.Event) -> None:
        self._period_s = 1 / rate if rate else 0.0
        self._stop = stop
        self._due: float | None = None

    def wait(self) -> None:
        """Return when the next event is due, or raise `StoppedError`."""
        if self._period_s:
            now = time.monotonic()
            # Catch up after a short delay, but not after a long stall, which would cause a burst of frames.
            due = now if self._due is None else max(self._due, now - _LONGEST_CATCH_UP_S)
            self._due = due + self._period_s
            while (remaining_s := due - time.monotonic()) > 0 and not self._stop.is_set():
                time.sleep(min(remaining_s, _LONGEST_SLEEP_S))
        if self._stop.is_set():
            raise StoppedError


def play(
    ports: Sequence[tuple[Stream, Sender]],
    rate: float | None = None,
    tally: Tally | None = None,
    before_frame: Callable[[int, int], None] | None = None,
) -> None:
    """Send one series: each stream on its own sender, frame by frame in step.

    `before_frame` is called with the numbers of the series and of each frame, when that frame is due.
    If the first sender's `stop` is set the series ends early, as an aborted one does, in `StoppedError`.
    """
    tally = tally or Tally()
    first_stream, first_sender = ports[0]
    pacer = Pacer(rate, first_sender.stop)
    sources = [(_image_source(stream), sender.send) for stream, sender in ports]
    for stream, sender in ports:
        if start := stream.start():
            sender.send(start)
    try:
        for frame_number in range(first_stream.count):
            pacer.wait()
            if before_frame:
                before_frame(first_stream.series, frame_number)
            for image, send in sources:
                parts = image(frame_number)
                send(parts)
                tally.bytes += sum(map(len, parts))
            tally.count += 1
    finally:
        for stream, sender in ports:
            if end := stream.end():
                with contextlib.suppress(StoppedError):
                    sender.send(end)


def _image_source(stream: Stream) -> Callable[[int], Sequence[Any]]:
    payloads = stream.frames.payloads
    repeats = stream.count > len(payloads)
    if not repeats:
        return stream.image
    is_large = len(payloads[0]) >= zmq.COPY_THRESHOLD
    if isinstance(stream, DectrisV2Stream):
        if is_large:
            return _RewrittenImages(stream).image
        head, tails = stream.image_head, list(map(stream.image_data, range(len(payloads))))
        return lambda frame_number: [head(frame_number) + tails[frame_number % len(tails)]]
    if not is_large:
        return stream.image
    # Wrapping a buffer for libzmq costs more than sending it, so each is wrapped once.
    wrapped = {id(payload): zmq.Frame(payload) for payload in payloads}
    return lambda frame_number: [wrapped.get(id(part), part) for part in stream.image(frame_number)]


@dataclass
class _Buffer:
    memory: memoryview
    tracker: zmq.MessageTracker | None = None


class _RewrittenImages:
    """Makes large Stream V2 images without copying their pixels.

    Header and pixels share one part, so a buffer that libzmq has finished sending is reused, with only its
    header rewritten. A frame never has more buffers than the sender can queue messages.
    """

    def __init__(self, stream: DectrisV2Stream) -> None:
        self._stream = stream
        self._buffers: defaultdict[int, list[_Buffer]] = defaultdict(list)

    def image(self, frame_number: int) -> Sequence[Any]:
        head = self._stream.image_head(frame_number)
        if len(head) > _HEAD_ROOM_BYTES:
            return self._stream.image(frame_number)
        buffer = self._idle_buffer(frame_number)
        message = buffer.memory[_HEAD_ROOM_BYTES - len(head) :]
        message[: len(head)] = head
        part = zmq.Frame(message, track=True, copy=False)
        buffer.tracker = part.tracker
        return [part]

    def _idle_buffer(self, frame_number: int) -> _Buffer:
        buffers = self._buffers[frame_number % len(self._stream.frames.payloads)]
        for buffer in buffers:
            if buffer.tracker is None or buffer.tracker.done:
                return buffer
        buffers.append(
            _Buffer(memoryview(bytearray(_HEAD_ROOM_BYTES) + self._stream.image_data(frame_number)))
        )
        return buffers[-1]
