"""Frames that wait for the device, and the cutting of batches from them."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.device.frame_group import FrameGroup
from ingestd.device.queues import DeviceQueues
from ingestd.pipeline.series_work import FrameQueue, Setup
from ingestd.receive.ring import Slot

# Series in a batch cannot be dropped or finished, so those under way must stay below MAX_CLOSING_SERIES.
MAX_SERIES_IN_BATCH = 64
# How many queues of other channels are passed over in a row, in the search for the next series' frames.
_MAX_PASSED_OVER = 8


class Part(NamedTuple):
    """One queue's frames in a batch."""

    queue: FrameQueue
    groups: list[FrameGroup]


class Backlog:
    """Serves the oldest frames first. Its cost for a batch does not depend on how much waits."""

    def __init__(self, device_queues: DeviceQueues) -> None:
        self.slots: dict[Slot, int] = {}
        """How many waiting groups lie in each slot, the oldest slot first."""
        self._device_queues = device_queues
        self._heap: list[tuple[int, FrameQueue]] = []
        self._order = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._heap)

    @property
    def oldest(self) -> FrameQueue:
        return self._heap[0][1]

    def add(self, queue: FrameQueue, group: FrameGroup) -> None:
        group.order = next(self._order)
        if not queue.groups:
            heapq.heappush(self._heap, (group.order, queue))
        queue.groups.append(group)
        for slot in group.lease.slots:
            self.slots[slot] = self.slots.get(slot, 0) + 1

    def take_oldest(self) -> Part:
        """Remove all that waits in the oldest queue."""
        _, queue = heapq.heappop(self._heap)
        return Part(queue, [self._pop(queue) for _ in range(len(queue.groups))])

    def take_where(self, is_wanted: Callable[[FrameQueue, FrameGroup], bool]) -> list[Part]:
        """Remove the groups that meet a condition. This looks at all that wait."""
        parts = []
        for _, queue in self._heap:
            taken, kept = [], deque[FrameGroup]()
            while queue.groups:
                if is_wanted(queue, queue.groups[0]):
                    taken.append(self._pop(queue))
                else:
                    kept.append(queue.groups.popleft())
            queue.groups = kept
            parts += [Part(queue, taken)] if taken else []
        self._heap = sorted((queue.groups[0].order, queue) for _, queue in self._heap if queue.groups)
        return parts

    def take_batch(self, setup: Setup) -> list[Part]:
        """Remove the oldest frames, which have this setup, and as many others as fit into their batch.

        Short series share a batch where they can, since a launch costs more than a small frame does.
        """
        head = self.oldest
        room = _Room(self._device_queues, setup, head.groups[0])
        counts: list[tuple[FrameQueue, int]] = []
        visited, passed_over = [], 0
        while (
            self._heap
            and room.frames
            and len(counts) < MAX_SERIES_IN_BATCH
            and passed_over < _MAX_PASSED_OVER
        ):
            visited.append(queue := heapq.heappop(self._heap)[1])
            if queue.spec.channel != head.spec.channel:
                passed_over += 1
                continue
            may_join = queue is head or (queue.setup and setup.can_share_batch_with(queue.setup))
            if may_join and (count := room.admit(queue)):
                counts.append((queue, count))
                passed_over = 0
            else:
                # Going further would let a later series overtake this one.
                break
        parts, wanted = [], room.frames_with_room_for_results()
        for queue, count in counts:
            if wanted > 0:
                parts.append(Part(queue, self._pop_frames(queue, min(count, wanted))))
                wanted -= count
        for queue in visited:
            if queue.groups:
                heapq.heappush(self._heap, (queue.groups[0].order, queue))
        return parts

    def _pop_frames(self, queue: FrameQueue, count: int) -> list[FrameGroup]:
        groups = []
        while count:
            groups.append(
                self._pop(queue) if len(queue.groups[0].frames) <= count else queue.groups[0].split(count)
            )
            count -= len(groups[-1].frames)
        return groups

    def _pop(self, queue: FrameQueue) -> FrameGroup:
        group = queue.groups.popleft()
        for slot in group.lease.slots:
            self.slots[slot] -= 1
            if not self.slots[slot]:
                del self.slots[slot]
        return group


class _Room:
    """What is left of one batch's frames and bytes."""

    def __init__(self, device_queues: DeviceQueues, setup: Setup, first: FrameGroup) -> None:
        self._device_queues = device_queues
        self._setup = setup
        self._layout = first.frames.layout
        self._is_read_in_place = device_queues.is_read_in_place(first)
        self._bytes = device_queues.wire_bytes
        self._numbers: list[NDArray[np.int64]] = []
        self.frames = min(setup.max_frames, setup.chain.limit.frames, device_queues.max_frames(self._layout))

    def admit(self, queue: FrameQueue) -> int:
        """Count in the first frames of a queue. Returns how many fit."""
        # A channel's frames keep their order where their shape, type or settings change within the series.
        stop_order, admitted = math.inf, 0
        for other in queue.series.queues.values():
            if other is not queue and other.groups and other.spec.channel == queue.spec.channel:
                stop_order = min(stop_order, other.groups[0].order)
        for group in queue.groups:
            frames = group.frames
            if not self.frames or group.order > stop_order or frames.layout != self._layout:
                break
            if self._device_queues.is_read_in_place(group) != self._is_read_in_place:
                break
            count, extent = min(len(frames), self.frames), frames.extent
            if extent > self._bytes:
                ends = frames.offsets + frames.sizes - frames.offsets[0]
                # A batch's first frame goes in whatever its size.
                count = max(min(count, int(ends.searchsorted(self._bytes, "right"))), not self._numbers)
            self._numbers.append(frames.numbers[:count])
            admitted += count
            self.frames = self.frames - count if count == len(frames) else 0
            self._bytes -= extent
        return admitted

    def frames_with_room_for_results(self) -> int:
        """How many of the admitted frames can go, given the rows that selecting analyses have room for."""
        count = sum(map(len, self._numbers))
        for step in self._setup.steps:
            if step.plan.selects and count > step.max_rows:
                try:
                    selection = step.plan.select(np.concatenate(self._numbers)[:count])
                    count = max(1, int(selection[step.max_rows])) if len(selection) > step.max_rows else count
                except Exception:
                    # It is asked again for the batch, and a failure is reported then.
                    count = step.max_rows
        return count
