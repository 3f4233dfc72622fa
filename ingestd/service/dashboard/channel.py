"""The panels of one channel, brought up to date from the batches that the tap still has."""

import itertools
import math

from ingestd.service.dashboard.buffer import DashboardBuffer, Picture, Sample
from ingestd.service.dashboard.frame import frame_panel
from ingestd.service.dashboard.histories import Traces, Waterfall
from ingestd.service.dashboard.maps import maps_panel
from ingestd.service.dashboard.panel import Panel

# Faster streams are thinned to about this, so that waterfalls and time series move at a pace to follow.
POINTS_PER_S = 20
_FORGET_AFTER_S = 10.0


class ChannelView:
    def __init__(self, channel: str) -> None:
        self.refreshed_at = -math.inf
        self._channel = channel
        self._serial = 0
        self._folded_at = -math.inf
        self._settings: tuple[str, tuple[int, int]] | None = None
        self._histories: dict[str, Traces | Waterfall] = {}
        self._results: dict[tuple[str, str], Panel] = {}
        self._picture: Picture | None = None
        self._frame: list[Panel] = []

    @property
    def panels(self) -> list[Panel]:
        return [*self._frame, *self._results.values()]

    def refresh(self, tap: DashboardBuffer, picture: Picture | None, now: float) -> None:
        if picture and picture is not self._picture:
            self._picture, self._frame = picture, [frame_panel(picture)]
        kept = tap.samples.copy()
        if new := [one for one in kept if one.serial > self._serial and one.channel == self._channel]:
            has_gap = now - self.refreshed_at > _FORGET_AFTER_S and kept[0].serial > self._serial + 1
            if has_gap or _settings_of(new[-1]) != self._settings:
                self._settings, self._histories, self._results = _settings_of(new[-1]), {}, {}
                self._folded_at = -math.inf
            new = [*itertools.takewhile(lambda one: _settings_of(one) == self._settings, reversed(new))][::-1]
            self._fold(new, 1 + math.ceil(POINTS_PER_S * min(now - self._folded_at, 3600)))
            self._serial, self._folded_at = new[-1].serial, now
            for name, maps in tap.summaries.get(self._channel, {}).copy().items():
                if name in new[-1].results:
                    self._results["maps", name] = maps_panel(name, new[-1], maps)
        self.refreshed_at = now

    def _fold(self, samples: list[Sample], most_points: int) -> None:
        for name in dict.fromkeys(name for sample in samples for name in sample.results):
            own = [sample for sample in samples if name in sample.results]
            if name not in self._histories:
                is_curve = own[-1].settings["analyses"][name]["type"] == "azimuthal"
                self._histories[name] = Waterfall(name) if is_curve else Traces(name)
            if panel := self._histories[name].add(own, most_points):
                self._results["history", name] = panel


def _settings_of(sample: Sample) -> tuple[str, tuple[int, int]]:
    return sample.config, sample.shape
