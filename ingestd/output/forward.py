"""`output.forward`: every input message, sent on from where it lies in the ring."""

import bisect
import itertools
import threading

from ingestd.config.access import OutputCurve
from ingestd.config.endpoint import Endpoint
from ingestd.output.outlet import OutgoingMessages, Pieces, without_first_bytes
from ingestd.output.push_outlet import PushOutlet
from ingestd.receive.span import Span

FORWARD = "forward"
"""The holder of the leases on messages that are still to be forwarded."""


class Forwarder:
    """Sends each span to one of the forward outputs, chosen by the span's connection.

    A slot stays leased until its messages are written, so a slow or absent reader holds the input back.
    """

    def __init__(self, endpoints: list[Endpoint], curve: OutputCurve | None) -> None:
        self.outlets = [
            PushOutlet(endpoint, "output.forward", curve, carries_raw_data=True) for endpoint in endpoints
        ]
        self._lock = threading.Lock()
        self._accepted = 0
        self.forwarded = 0

    @property
    def unforwarded(self) -> int:
        with self._lock:
            return self._accepted - self.forwarded

    def put(self, span: Span) -> None:
        with self._lock:
            self._accepted += len(span.message_ends)
        self.outlets[span.connection.forward_index % len(self.outlets)].put(_ForwardedSpan(self, span))

    def _count(self, messages: int) -> None:
        with self._lock:
            self.forwarded += messages


class _ForwardedSpan(OutgoingMessages):
    __slots__ = ("_forwarder", "_lease", "_span")

    def __init__(self, forwarder: Forwarder, span: Span) -> None:
        pieces: Pieces
        if span.contiguous:
            pieces = [span.slot.view[span.begin : span.ends[-1]]]
        else:
            pieces = [piece for message in span.wire_messages() for piece in message]
        super().__init__(pieces, count=len(span.message_ends))
        self._forwarder = forwarder
        self._span = span
        self._lease = span.slot.lease(FORWARD)

    def sent(self) -> None:
        self._forwarder._count(self.count)
        self._lease.release()

    def interrupted(self, written_bytes: int) -> None:
        """Drop the messages that were written whole.

        The next reader gets the rest, from a message's start.
        """
        span = self._span
        if span.contiguous:
            ends = [int(span.ends[stop - 1]) - span.begin for stop in span.message_ends]
        else:
            ends = list(itertools.accumulate(sum(map(len, message)) for message in span.wire_messages()))
        before = ends[-1] - self.size
        whole = bisect.bisect_right(ends, before + written_bytes)
        if (left := len(ends) - whole) < self.count:
            self._forwarder._count(self.count - left)
            self.count = left
            self.pieces = without_first_bytes(self.pieces, ends[whole - 1] - before)
            self.size = ends[-1] - ends[whole - 1]
