"""The panels of one channel, brought up to date from the batches that the buffer still has."""

import itertools
import math

from ingestd.service.dashboard.buffer import FIELDS, ChannelState, KeptSummary, Sample, Snapshot
from ingestd.service.dashboard.histories import Traces, Waterfall
from ingestd.service.dashboard.images import Images, Stack
from ingestd.service.dashboard.panel import Panel
from ingestd.service.dashboard.summaries import kinds_of, summary_panel

# Faster streams are thinned to about this rate, so that the eye can follow waterfalls and time series.
POINTS_PER_S = 20
_FORGET_AFTER_S = 10.0

_Version = tuple[str | None, tuple[int, int], tuple[str, ...]]
"""An analysis's hash, the frames' shape and the arrays' names. Only results alike in these go together."""


class ChannelView:
    def __init__(self, channel: str, images: Images) -> None:
        self.refreshed_at = -math.inf
        self._channel = channel
        self._images = images
        self._serial = 0
        self._extended_at = -math.inf
        self._histories: dict[str, tuple[_Version, Traces | Waterfall]] = {}
        self._results: dict[str, Panel] = {}
        self._summaries: dict[str, tuple[float, Panel, tuple[str, Stack] | None]] = {}

    @property
    def results(self) -> list[Panel]:
        return list(self._results.values())

    def refresh(self, snapshot: Snapshot, now: float) -> None:
        kept, state = snapshot.samples, snapshot.channels[self._channel]
        if new := [one for one in kept if one.serial > self._serial and one.channel == self._channel]:
            has_gap = now - self.refreshed_at > _FORGET_AFTER_S and kept[0].serial > self._serial + 1
            hashes = state.context.analysis_hashes
            self._histories = {
                name: entry
                for name, entry in self._histories.items()
                if not has_gap and entry[0][:2] == (hashes.get(name), state.shape)
            }
            self._results = {name: panel for name, panel in self._results.items() if name in self._histories}
            for name in dict.fromkeys(name for sample in new for name in sample.results):
                self._extend_history(name, new, state, now)
            self._serial, self._extended_at = new[-1].serial, now
        self.refreshed_at = now

    def summary(self, key: str, snapshot: Snapshot) -> Panel | None:
        """The panel with the key KIND:ANALYSIS, unless its analysis has changed since."""
        kind, _, name = key.partition(":")
        summary, context = (
            snapshot.summaries.get((self._channel, name)),
            snapshot.channels[self._channel].context,
        )
        if not (
            summary
            and _is_current(summary, context.analysis_hashes)
            and kind in kinds_of(name, summary.context)
        ):
            return None
        if key not in self._summaries or self._summaries[key][0] != summary.at:
            self._summaries[key] = summary.at, *summary_panel(kind, summary, self._images)
        _, panel, offer = self._summaries[key]
        if offer:
            self._images.offer(*offer)
        return panel

    def forget_summaries(self, snapshot: Snapshot) -> None:
        """Free the panels of summaries that the buffer no longer has."""
        times = {summary.at for summary in snapshot.summaries.values()}
        self._summaries = {key: entry for key, entry in self._summaries.items() if entry[0] in times}

    def _extend_history(self, name: str, samples: list[Sample], state: ChannelState, now: float) -> None:
        """Add new samples to the waterfall or traces of the analysis `name`, and render its panel."""
        own = [sample for sample in samples if name in sample.results]
        version = _version(own[-1], name)
        if version[:2] != (state.context.analysis_hashes.get(name), state.shape):
            return
        own = [*itertools.takewhile(lambda one: _version(one, name) == version, reversed(own))][::-1]
        since_s = min(now - self._extended_at, 3600)
        if name not in self._histories or self._histories[name][0] != version:
            is_curve = name != FIELDS and own[-1].context.analyses[name]["type"] == "azimuthal"
            self._histories[name], since_s = (version, Waterfall(name) if is_curve else Traces(name)), 3600
        flags = state.flags if own[-1].context.series_uid == state.context.series_uid else {}
        if panel := self._histories[name][1].add(own, 1 + math.ceil(POINTS_PER_S * since_s), flags):
            self._results[name] = panel


def _version(sample: Sample, name: str) -> _Version:
    names = tuple(array.name for array in sample.results[name][1])
    return sample.context.analysis_hashes.get(name), sample.shape, names


def _is_current(summary: KeptSummary, hashes: dict[str, str]) -> bool:
    return summary.context.analysis_hashes[summary.label.name] == hashes.get(summary.label.name)
