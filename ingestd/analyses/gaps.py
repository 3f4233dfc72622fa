"""Notices a PILATUS's module gaps being counted as photons. It runs beside the analyses that they enter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ingestd.analyses.base import Analysis, Output, Plan
from ingestd.config.fields import AnalysisSettings

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.feed import Batch, Feed

# No configured analysis can have this name.
GAPS = "<gaps>"
GAPS_WARNING = (
    "Whole rows or columns are -1, as a PILATUS's module gaps are, and they count as photons. "
    "Set corrections.valid_range: [0, null], which also leaves out its bad pixels of -2."
)


def may_count_gaps(analysis: Analysis[Any], channel: str, dtype: np.dtype[Any]) -> bool:
    """Whether -1 in the gaps of such frames would enter this analysis's results."""
    kind, geometry = analysis.settings.type, analysis._geometry(channel)
    is_frame_as_sent = kind == "image" and analysis.settings.bin == 1
    knows_gaps = kind == "azimuthal" and geometry is not None and geometry.gaps is not None
    return dtype.kind != "u" and not (is_frame_as_sent or knows_gaps)


class Gaps(Analysis[AnalysisSettings]):
    def __init__(self) -> None:
        super().__init__(AnalysisSettings(type=GAPS))

    def prepare(self, feed: Feed) -> Plan:
        return _GapsPlan(feed)


class _GapsPlan(Plan):
    def __init__(self, feed: Feed) -> None:
        super().__init__({"found": Output(np.uint32)})
        self._lines = sum(feed.shape)
        self._kernel = feed.kernel("gaps.cl", "find_valid_gaps")

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        batch.clear(outputs["found"], 4 * batch.count)
        self._kernel.over(batch, self._lines, batch.count, outputs["found"])
