"""The running summaries of one series, merged from the snapshots of all workers."""

import time
from collections.abc import Iterable

from ingestd.cluster.member import Member
from ingestd.pipeline.outcomes import Outcome, Snapshots, Source, Summarised
from ingestd.pipeline.processing_config import ProcessingConfig


class SnapshotGathering:
    def __init__(self, series_uid: str, config: ProcessingConfig, members: Iterable[Member]) -> None:
        self.awaited = set(members)
        """The workers that have been asked, and have neither answered nor died."""
        self._series_uid = series_uid
        self._config = config
        self._answers: list[Snapshots] = []

    def add(self, member: Member, answer: Snapshots) -> None:
        self.awaited.discard(member)
        self._answers.append(answer)

    def merge(self) -> list[Outcome]:
        """It takes long for large summaries, so it has a thread of its own."""
        began = time.thread_time()
        merged: dict[tuple[Source, str], Summarised] = {}
        for share in (share for answer in self._answers for share in answer.summaries):
            key = share.source, share.label.name
            if earlier := merged.get(key):
                frames = earlier.frames, share.frames
                arrays = self._config.analyses[share.label.name].merge(earlier.arrays, share.arrays, frames)
                assert arrays, "`check` refuses a built-in summary that cannot be merged"
                share = share._replace(arrays=arrays, frames=sum(frames))
            merged[key] = share
        slowest_s = max((answer.cpu_s for answer in self._answers), default=0)
        return [Snapshots(self._series_uid, list(merged.values()), slowest_s + time.thread_time() - began)]
