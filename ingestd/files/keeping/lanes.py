"""The threads that write frames from the ring into data files, and the one that syncs those."""

import contextlib
import itertools
import logging
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ingestd.device.frame_group import FrameGroup
from ingestd.errors import DeviceError
from ingestd.files.keeping.names import ChannelStems
from ingestd.files.keeping.outcomes import DataClosed, FileOutcome, WriteFailed, cause_of
from ingestd.files.keeping.stack import Stack, StackPlan
from ingestd.files.keeping.stored_form import Reencoders, Treatment
from ingestd.files.nxmx.rows import Numbers
from ingestd.pipeline.outcomes import Source
from ingestd.util.threads import Worker, start_thread

# Each takes a descriptor.
_MOST_UNSYNCED_FILES = 32

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class SeriesPlan:
    """What the lanes share of one series."""

    uid: str
    stems: Future[ChannelStems] = field(default_factory=Future)
    """It has an OSError if the series got no name."""
    numbers: dict[Path, Iterator[int]] = field(
        default_factory=lambda: defaultdict(partial(itertools.count, 1))
    )
    open_lanes: set["Lane"] = field(default_factory=set)


@dataclass
class _Share:
    """One lane's part of a series."""

    stacks: dict[Source, Stack] = field(default_factory=dict)
    given: int = 0
    failure: str | None = None


class Syncer:
    """Syncs finished files on a thread of its own, so that writing goes on meanwhile."""

    def __init__(self, tell: Callable[[FileOutcome], None]) -> None:
        self._tell = tell
        self._worker = Worker("files-sync")
        self._room = threading.Semaphore(_MOST_UNSYNCED_FILES)

    def sync(self, series_uid: str, descriptor: int, file_name: str) -> None:
        def work() -> None:
            try:
                with contextlib.ExitStack() as then:
                    then.callback(self._room.release)
                    then.callback(os.close, descriptor)
                    os.fsync(descriptor)
            except OSError as error:
                self._tell(WriteFailed(series_uid, cause_of(error), lost_file=file_name))

        self._room.acquire()
        self._worker.submit(work)

    def conclude(self, series: SeriesPlan, lane: "Lane | None") -> None:
        """A lane has handed over its last file of the series."""

        def work() -> None:
            series.open_lanes -= {lane}
            if not series.open_lanes:
                self._tell(DataClosed(series.uid))

        self._worker.submit(work)

    def shut_down(self) -> None:
        self._worker.close()


class Lane:
    """One writing thread. Its public methods only queue work for it."""

    def __init__(
        self, number: int, syncer: Syncer, tell: Callable[[FileOutcome], None], commit_s: float
    ) -> None:
        self._syncer = syncer
        self._commit_s = commit_s
        self._tell = tell
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._shares: dict[SeriesPlan, _Share] = {}
        self._reencoders = Reencoders()
        self._bytes_in = self._bytes_out = 0
        start_thread(f"files-{number}", self._run)

    @property
    def unwritten_bytes(self) -> int:
        return self._bytes_in - self._bytes_out

    def write(
        self,
        series: SeriesPlan,
        group: FrameGroup,
        treatment: Treatment,
        frames_per_file: int,
        first_frame: int | None,
    ) -> None:
        """It releases the group's lease. The other arguments are as in `StackPlan`."""
        series.open_lanes.add(self)
        self._bytes_in += group.frames.extent
        self._jobs.put(partial(self._write, series, group, treatment, frames_per_file, first_frame))

    def remove(self, series: SeriesPlan, source: Source, frames: Numbers) -> None:
        def work(share: _Share) -> None:
            if source in share.stacks:
                share.stacks[source].remove(frames)

        self._jobs.put(partial(self._attempt, series, work))

    def close(self, series: SeriesPlan) -> None:
        def work() -> None:
            self._for_each_stack(series, Stack.close)
            del self._shares[series]
            self._syncer.conclude(series, self)

        self._jobs.put(work)

    def shut_down(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        commit_at = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                timeout_s = max(0.0, commit_at - time.monotonic()) if self._shares else None
                if (job := self._jobs.get(timeout=timeout_s)) is None:
                    return
                commit_at = commit_at if self._shares else time.monotonic() + self._commit_s
                job()
            if time.monotonic() >= commit_at:
                for series in self._shares:
                    self._for_each_stack(series, Stack.commit)
                commit_at = time.monotonic() + self._commit_s

    def _write(
        self,
        series: SeriesPlan,
        group: FrameGroup,
        treatment: Treatment,
        frames_per_file: int,
        first_frame: int | None,
    ) -> None:
        share = self._shares.setdefault(series, _Share())

        def work(share: _Share) -> None:
            share.given += len(group.frames)
            for frames, content in self._reencoders.stored_form(group, treatment):
                if (source := Source.of(frames)) not in share.stacks:
                    stem = series.stems.result().of(source.channel)
                    plan = StackPlan(
                        series.uid, source, stem, frames_per_file, first_frame, series.numbers[stem]
                    )
                    share.stacks[source] = Stack(plan, self._tell, partial(self._syncer.sync, series.uid))
                share.stacks[source].write(frames, content)

        if share.failure:
            self._tell(WriteFailed(series.uid, share.failure, len(group.frames)))
        self._attempt(series, work)
        self._bytes_out += group.frames.extent
        group.lease.release()

    def _for_each_stack(self, series: SeriesPlan, action: Callable[[Stack], None]) -> None:
        def work(share: _Share) -> None:
            for stack in share.stacks.values():
                action(stack)

        self._attempt(series, work)

    def _attempt(self, series: SeriesPlan, work: Callable[[_Share], None]) -> None:
        """After a failure this lane writes no more of the series, and goes on with the others."""
        if (share := self._shares[series]).failure:
            return
        try:
            work(share)
        except Exception as error:
            if not isinstance(error, OSError | DeviceError):
                logger.exception("output.files: internal error")
            share.failure = cause_of(error)
            for stack in share.stacks.values():
                stack.abandon()
            unwritten = share.given - sum(stack.written for stack in share.stacks.values())
            self._tell(WriteFailed(series.uid, share.failure, unwritten))
