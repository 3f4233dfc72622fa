"""`xpcs` as an analysis, with its plan and its summary."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ingestd.analyses.base import Analysis, Plan, Summary
from ingestd.analyses.xpcs.curves import g2_and_sigma, lags_within
from ingestd.analyses.xpcs.order import FrameOrder, Store
from ingestd.analyses.xpcs.regions import LabelledRegions, RingRegions, make_blocks
from ingestd.analyses.xpcs.settings import XpcsSettings
from ingestd.calibration.geometry import Geometry
from ingestd.config.fields import file_for
from ingestd.errors import UserError
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.analyses.xpcs.correlator import State
    from ingestd.device.feed import Batch, Feed

_LABELS_NAMED = 8


class Xpcs(Analysis[XpcsSettings]):
    Settings = XpcsSettings

    def __init__(self, settings: XpcsSettings) -> None:
        super().__init__(settings)
        self._files = settings.labels or settings.poni or {}
        self._regions = {
            path: LabelledRegions(path) if settings.labels else RingRegions(path, settings)
            for path in (self._files.values() if isinstance(self._files, dict) else [self._files])
        }

    def frame_shape(self, channel: str) -> tuple[int, int] | None:
        return regions.shape if (regions := self._regions_for(channel)) else None

    def _geometry(self, channel: str) -> Geometry | None:
        return regions.geometry if (regions := self._regions_for(channel)) else None

    def _referenced_files(self) -> list[Path]:
        geometries = [regions.geometry for regions in self._regions.values() if regions.geometry]
        return [file for geometry in geometries for file in geometry.referenced_files]

    def prepare(self, feed: Feed) -> Plan:
        if (regions := self._regions_for(feed.channel)) is None:
            key = "labels" if self.settings.poni is None else "poni"
            raise UserError(f"{key} has no file for this channel; add one, or list the others under channels")
        return _XpcsPlan(feed, self.settings, regions)

    def _regions_for(self, channel: str) -> LabelledRegions | RingRegions | None:
        path = file_for(self._files, channel)
        return None if path is None else self._regions[path]


class _XpcsPlan(Plan):
    def __init__(self, feed: Feed, settings: XpcsSettings, regions: LabelledRegions | RingRegions) -> None:
        # This module is loaded with the configuration, which must not import PyOpenCL.
        from ingestd.analyses.xpcs.correlator import Correlator

        region_of = regions.region_of(feed.shape)
        if (masked := feed.calibration.masked) is not None:
            region_of = np.where(masked, np.int16(-1), region_of)
        self.device, self.settings, self.axes = feed.device, settings, regions.axes
        self.labels = regions.axes[0].values
        blocks = make_blocks(region_of, len(self.labels))
        self.block_regions = blocks.regions
        self.correlator = Correlator(feed, settings, blocks)
        super().__init__(header={"window": self.correlator.window})

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        """Does nothing: there is no result for a single frame."""

    def begin_series(self) -> Summary:
        return _RunningCorrelation(self)


class _RunningCorrelation(Summary):
    def __init__(self, plan: _XpcsPlan) -> None:
        self._plan = plan
        self._correlator = plan.correlator
        self._order = FrameOrder(plan.correlator.window)
        self._state = plan.correlator.new_state()
        self._copy: State | None = None
        self._frame_count = 0
        self._dark_labels: list[int] = []

    def enqueue(self, batch: Batch) -> None:
        correlator = self._correlator
        with correlator.lock:
            self._frame_count += batch.count
            rows, launches = self._order.take(batch.frames)
            if launches:
                correlator.upload_places(batch, rows)
            for launch in launches:
                if isinstance(launch, Store):
                    correlator.store(batch, self._state, launch)
                else:
                    batch.last_event = correlator.correlate(batch.queue, self._state, launch)

    def finish(self) -> list[Array]:
        arrays, _ = self._curves(self._state)
        self._correlator.recycle(self._state)
        return arrays

    def _snapshot(self) -> tuple[list[Array], int]:
        """Correlates the waiting frames on a copy, since others may yet come between them."""
        self._copy = self._copy or self._correlator.state_beside(self._state)
        return self._curves(self._copy)

    def _curves(self, state: State) -> tuple[list[Array], int]:
        plan, correlator = self._plan, self._correlator
        with correlator.lock:
            length, frame_count = self._order.length, self._frame_count
            done = correlator.conclude(self._state, state, self._order.remaining())
        plan.device.wait(done)
        lags = lags_within(length, plan.settings.buffers, plan.settings.levels)
        g2, sigma = g2_and_sigma(correlator.download_sums(state, max(1, len(lags))), plan.block_regions)
        self._dark_labels = plan.labels[~np.isfinite(g2[0])].tolist()
        return [
            Array("lag", lags, per_frame=False, unit="frames"),
            Array("g2", g2[: len(lags)], per_frame=False),
            Array("sigma", sigma[: len(lags)], per_frame=False),
            *plan.axes,
        ], frame_count

    @property
    def _warnings(self) -> list[str]:
        order, texts = self._order, []
        if order.late_count:
            texts.append(
                f"g2 leaves out {order.late_count} of the frames, which came too late for the window of "
                f"{order.window}. Set window above {order.most_behind}, or use fewer connections."
            )
        if order.spacing > 1:
            texts.append(
                f"Only one frame in {order.spacing} came, so g2 is NaN at some lags, and at others it is "
                f"that of a nearby multiple of {order.spacing}. Have the sender stream every frame."
            )
        if labels := self._dark_labels:
            named = ", ".join(map(str, labels[:_LABELS_NAMED])) + ", ..." * (len(labels) > _LABELS_NAMED)
            texts.append(
                f"g2 is not a number in the regions labelled {named}, which have no valid pixel, no counts, "
                "or an infinite value. Check the regions and the mask."
            )
        return texts
