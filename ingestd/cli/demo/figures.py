"""What the demo shows, gathered from the daemon's messages."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from ingestd.results.messages import End, Message, Result, Status

_RATE_WINDOW_S = 1.0


@dataclass
class Figures:
    frame_bytes: int
    frames: int = 0
    ring: dict[str, Any] | None = None
    ledger: dict[str, Any] | None = None
    series_ended: int = 0
    curve: tuple[NDArray[Any], NDArray[Any]] | None = None
    """q and the latest frame's intensity."""
    wire_bytes_per_frame: float = 0.0
    # (time on the daemon's clock, frames so far)
    _first: tuple[float, int] | None = None
    _recent: deque[tuple[float, int]] = field(default_factory=deque)

    def add(self, message: Message) -> None:
        if isinstance(message, Status):
            self.ring, counters = message.header["ring"], message.header["counters"]
            if counters["received"]:
                self.wire_bytes_per_frame = counters["bytes_received"] / counters["received"]
        elif isinstance(message, End):
            self.ledger = message.ledger
            self.series_ended += 1
        elif isinstance(message, Result) and message.name == "iq":
            self.curve = message.arrays["radial"], message.arrays["intensity"][-1]
            self.frames += len(message.arrays["frame"])
            self._recent.append(now := (message.header["sent"], self.frames))
            self._first = self._first or now
            while len(self._recent) > 2 and now[0] - self._recent[1][0] > _RATE_WINDOW_S:
                self._recent.popleft()

    def speed(self, *, overall: bool = False) -> str:
        """The rates as text, over the last second or, with `overall`, since the first result."""
        rate = 0.0
        if self._first:
            (began, before), (ended, after) = self._first if overall else self._recent[0], self._recent[-1]
            rate = (after - before) / (ended - began) if ended > began else 0.0
        text = f"{rate:,.0f} frames/s, {rate * self.frame_bytes / 1e9:.2f} GB/s of pixels"
        wire = self.wire_bytes_per_frame
        return f"{text}, {rate * wire / 1e9:.2f} GB/s on the wire" if wire else text
