"""The panels of one channel, brought up to date from the batches that the buffer still has."""

import itertools
import math

from ingestd.service.dashboard.buffer import Picture, Sample, Snapshot
from ingestd.service.dashboard.frame import frame_panel
from ingestd.service.dashboard.histories import Traces, Waterfall
from ingestd.service.dashboard.panel import Panel

# Faster streams are thinned to about this rate, so that the eye can follow waterfalls and time series.
POINTS_PER_S = 20
_FORGET_AFTER_S = 10.0

_Version = tuple[str | None, tuple[int, int]]
"""An analysis's hash and the frames' shape. Results that differ in these are not drawn together."""


class ChannelView:
    def __init__(self, channel: str) -> None:
        self.refreshed_at = -math.inf
        self._channel = channel
        self._serial = 0
        self._extended_at = -math.inf
        self._histories: dict[str, tuple[_Version, Traces | Waterfall]] = {}
        self._results: dict[tuple[str, str], Panel] = {}
        self._picture: Picture | None = None
        self._frame: list[Panel] = []

    @property
    def panels(self) -> list[Panel]:
        return [*self._frame, *self._results.values()]

    def refresh(self, snapshot: Snapshot, picture: Picture | None, now: float) -> None:
        if picture and picture is not self._picture:
            self._picture, self._frame = picture, [frame_panel(picture)]
        kept = snapshot.samples
        if new := [one for one in kept if one.serial > self._serial and one.channel == self._channel]:
            has_gap = now - self.refreshed_at > _FORGET_AFTER_S and kept[0].serial > self._serial + 1
            self._histories = {
                name: entry
                for name, entry in self._histories.items()
                if not has_gap and entry[0] == _version(new[-1], name)
            }
            self._results = {
                (kind, name): panel
                for (kind, name), panel in self._results.items()
                if name in self._histories and (kind != "maps" or (self._channel, name) in snapshot.maps)
            }
            for name in dict.fromkeys(name for sample in new for name in sample.results):
                self._extend_history(name, new, now)
            self._serial, self._extended_at = new[-1].serial, now
            for (channel, name), maps in snapshot.maps.items():
                if channel == self._channel and name in new[-1].results:
                    self._results["maps", name] = Panel(
                        "maps", name, new[-1], maps.header, {"images": maps.images}
                    )
        self.refreshed_at = now

    def _extend_history(self, name: str, samples: list[Sample], now: float) -> None:
        """Add new samples to the waterfall or traces of the analysis `name`, and render its panel."""
        version = _version(samples[-1], name)
        alike = itertools.takewhile(lambda one: _version(one, name) == version, reversed(samples))
        if not (own := [sample for sample in alike if name in sample.results][::-1]):
            return
        since_s = min(now - self._extended_at, 3600) if name in self._histories else 3600
        if name not in self._histories:
            is_curve = own[-1].settings["analyses"][name]["type"] == "azimuthal"
            self._histories[name] = version, Waterfall(name) if is_curve else Traces(name)
        if panel := self._histories[name][1].add(own, 1 + math.ceil(POINTS_PER_S * since_s)):
            self._results["history", name] = panel


def _version(sample: Sample, name: str) -> _Version:
    return sample.analysis_hashes.get(name), sample.shape
