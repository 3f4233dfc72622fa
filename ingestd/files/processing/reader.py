"""The thread that fills the ring with stored frames while the device works on earlier ones."""

import math
import threading
from collections import deque
from typing import NamedTuple

from ingestd.files.frames.source import FrameSource, UnreadableFrameError
from ingestd.formats.events import BadFrame, Frames, Kind, SeriesKey
from ingestd.receive.ring import Lease, Ring
from ingestd.util.threads import Wakeup

READER = "reader"
"""The holder of the lease on a slot that is being filled, or waits in `filled`."""

_STOP_CHECK_S = 0.05


class FilledSlot(NamedTuple):
    lease: Lease
    events: list[Frames | BadFrame]


class Reader:
    """Starts at once. Take slots from `filled` and release their leases, and in the end call `stop`.

    It waits while the ring is full, so no more of a file than that is ever in memory.
    """

    def __init__(
        self, source: FrameSource, ring: Ring, key: SeriesKey, channels: dict[int, str], field_count: int
    ) -> None:
        """`channels` has the name of each channel that is wanted, by its index in the source."""
        self.filled: deque[FilledSlot] = deque()
        self.wakeup = Wakeup()
        """Wakes its waiter for each slot, and when reading ends."""
        self._source = source
        self._key = key
        self._channels = channels
        self._fields = [math.nan] * field_count
        claim = ring.join(READER)
        assert claim
        self._claim = claim
        self._is_stopped = False
        self._has_ended = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="ingestd-reader", daemon=True)
        self._thread.start()

    def is_exhausted(self) -> bool:
        """Whether every frame has been taken from `filled`. Raises the error that reading has ended with."""
        has_ended = self._has_ended
        if self._failure:
            raise self._failure
        return has_ended and not self.filled

    def stop(self) -> None:
        self._is_stopped = True
        self._thread.join()
        self._claim.leave()

    def _run(self) -> None:
        try:
            done = 0
            while done < self._source.count and not self._is_stopped:
                if lease := self._claim.take(_STOP_CHECK_S):
                    done += self._fill(lease, done)
                    self.wakeup.wake()
        except BaseException as error:
            self._failure = error
        self._has_ended = True
        self.wakeup.wake()

    def _fill(self, lease: Lease, first: int) -> int:
        """Read from image `first` on. Returns how many images that has dealt with."""
        events: list[Frames | BadFrame] = []
        try:
            runs = self._source.read(lease.slot.array, first)
        except UnreadableFrameError as error:
            index, number = self._source.place_of(error.number)
            if index in self._channels:
                events.append(BadFrame(self._key, self._channels[index], number, str(error)))
            self.filled.append(FilledSlot(lease, events))
            return 1
        for layout, images, offsets, sizes in runs:
            indices, numbers = self._source.place_of(images)
            for index, channel in self._channels.items():
                if (own := indices == index).any():
                    kind = Kind(self._key, channel, layout)
                    frames = Frames.of_columns(
                        kind, numbers[own], math.nan, offsets[own], sizes[own], self._fields
                    )
                    events += self._source.open_payloads(frames, lease.slot.view)
        self.filled.append(FilledSlot(lease, events))
        return sum(len(run.numbers) for run in runs)
