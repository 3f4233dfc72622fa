"""One set of summaries for a series, from the shares of all workers."""

import logging
from collections import Counter
from concurrent.futures import Future
from functools import partial

from ingestd.analyses.base import Summary
from ingestd.analyses.scan_maps import ScanMaps
from ingestd.pipeline.outcomes import Label, Processed, Source, Summarised
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import Worker

log = RateLimitedLog(logging.getLogger(__name__), interval_s=600, burst=1)


class Gathering:
    """For the frames of one source under one recipe. Shares are merged as they come, on `merger`."""

    def __init__(self, recipe: ProcessingConfig, source: Source, merger: Worker) -> None:
        self.recipe = recipe
        self.maps: dict[str, Summary] = {}
        self._source = source
        self._merger = merger
        self._processed = 0
        self._labels: dict[str, Label] = {}
        self._frames_shared: Counter[str] = Counter()
        self._shares: dict[str, list[Summarised]] = {}
        self._merges: list[Future[None]] = []

    @property
    def is_empty(self) -> bool:
        return not self._labels

    @property
    def has_shares(self) -> bool:
        return bool(self._merges)

    def add_batch(self, batch: Processed) -> None:
        self._processed += len(batch.frames) - len(batch.corrupt)
        self._labels |= {label.name: label for label in batch.gathered}
        for label, columns, arrays in batch.results:
            if label.type_name == "regions" and (scan := self.recipe.analyses[label.name].settings.scan):
                if label.name not in self.maps:
                    self.maps[label.name], self._labels[label.name] = ScanMaps(scan, arrays), label
                self.maps[label.name].add(columns[0].values, arrays)

    def add_share(self, share: Summarised) -> None:
        self._labels[share.label.name] = share.label
        self._frames_shared[share.label.name] += share.frames
        self._merges.append(self._merger.submit(partial(self._merge, share)))

    def finish(self, is_partial: bool) -> list[Summarised]:
        """On `merger`, once no more can come."""
        for merge in self._merges:
            merge.result()
        summaries = []
        for name in filter(self._labels.__contains__, self.recipe.analyses):
            label = self._labels[name]
            if maps := self.maps.get(name):
                summaries.append(Summarised(label, self._source, maps.finish(), self._processed, is_partial))
                continue
            lost = self._processed - self._frames_shared[name]
            shares = self._shares.get(name) or [Summarised(label, self._source, [], 0, True)]
            is_whole = not (is_partial or lost or len(shares) > 1)
            summaries += [share._replace(partial=not is_whole, lost_frames=lost) for share in shares]
        return summaries

    def _merge(self, share: Summarised) -> None:
        name = share.label.name
        shares = self._shares.setdefault(name, [])
        if shares:
            frames = shares[0].frames, share.frames
            if (
                merged := self.recipe.analyses[name].merge(shares[0].arrays, share.arrays, frames)
            ) is not None:
                shares[0] = share._replace(arrays=merged, frames=sum(frames))
                return
            log.warn(name, f"analyses.{name} has no `merge`, so each worker publishes a summary of its own")
        shares.append(share)
