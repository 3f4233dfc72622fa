"""`corrections.jungfrau.track`. It runs before the analyses, and changes the frames that they read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ingestd.analyses.base import Analysis, Plan
from ingestd.config.corrections import Jungfrau
from ingestd.config.fields import AnalysisSettings

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.feed import Batch, Feed

# No configured analysis can have this name.
DRIFT = "<drift>"
# A pixel counts as hit from half a photon on or, where the photons' energy is not given, from 3 keV.
_LIMIT_PHOTONS, _LIMIT_KEV = 0.5, 3.0


class Drift(Analysis[AnalysisSettings]):
    def __init__(self, conversion: Jungfrau) -> None:
        super().__init__(AnalysisSettings(type=DRIFT))
        self._conversion = conversion

    def prepare(self, feed: Feed) -> Plan:
        return DriftPlan(feed, self._conversion)


class DriftPlan(Plan):
    def __init__(self, feed: Feed, conversion: Jungfrau) -> None:
        super().__init__()
        calibration = feed.calibration
        assert conversion.track
        assert calibration.gain is not None
        limits = calibration.gain[0] * (_LIMIT_PHOTONS if conversion.photon_energy else _LIMIT_KEV)
        # The gain of a split pixel gives the signal of one of its places, and a photon is in all of them.
        limits /= 1 if calibration.shares is None else calibration.shares
        self.drifts = feed.device.allocate(4 * feed.pixel_count)
        """In ADU. It lasts from one series to the next."""
        self._limits = feed.device.upload(np.abs(limits))
        self._weight = 1 / conversion.track
        self._pixels = feed.pixel_count
        self._kernel = feed.kernel("drift.cl", "follow_drift", arguments=[None, None, None, np.float32])

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        self._kernel.over(batch, self._pixels, 1, batch.arguments[0], self.drifts, self._limits, self._weight)
