"""How many frames a batch may have, judging by the time that the last one took."""

import math

from ingestd.device.queues import Timing


class BatchLimit:
    """Keeps batches far shorter than `device_timeout`, so that a slow kernel is not taken for a hung one."""

    def __init__(self, timeout_s: float, frames: int) -> None:
        self.frames = frames
        self._timeout_s = timeout_s
        self._shortest_s = math.inf

    def note(self, timing: Timing) -> None:
        seconds = max(timing.seconds("compute"), 1e-9)
        self._shortest_s = min(self._shortest_s, seconds)
        # On a GPU many frames may take no longer than one, so a batch may always take twice the shortest.
        allowed_s = min(max(self._timeout_s / 100, 2 * self._shortest_s), self._timeout_s / 3)
        # It grows by steps, since a kernel's cost may depend on the pixels and the first frames may be blank.
        ceiling = max(self.frames, 2 * timing.frames)
        self.frames = max(1, min(ceiling, round(timing.frames * allowed_s / seconds)))
