"""`projection`: each frame summed onto its rows or its columns, and the mean of that over a series."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ingestd.plugin import Analysis, AnalysisSettings, Array, Batch, Feed, Output, Plan, Summary

KERNEL_FILE = Path(__file__).with_name("projection.cl")


class ProjectionSettings(AnalysisSettings):
    onto: Literal["rows", "columns"] = "columns"
    """There is a value for each of these."""


class Projection(Analysis[ProjectionSettings]):
    Settings = ProjectionSettings

    def prepare(self, feed: Feed) -> Plan:
        return ProjectionPlan(feed, self.settings.onto)

    def merge(self, first: list[Array], second: list[Array], frames: tuple[int, int]) -> list[Array]:
        if not all(frames):
            return first if frames[0] else second
        first[0].values = np.average([first[0].values, second[0].values], axis=0, weights=frames)
        return first


class ProjectionPlan(Plan):
    def __init__(self, feed: Feed, onto: str) -> None:
        self.lines = feed.shape[0 if onto == "rows" else 1]
        self.unit = feed.unit
        super().__init__({"profile": Output(np.float32, (self.lines,), self.unit)}, header={"onto": onto})
        source = KERNEL_FILE.read_text()
        self.kernel = feed.user_kernel(source, "project", file=KERNEL_FILE, ONTO_ROWS=onto == "rows")

    def enqueue(self, batch: Batch, outputs: Mapping[str, Any]) -> None:
        self.kernel.over(batch, self.lines, batch.count, outputs["profile"])

    def begin_series(self) -> Summary:
        return MeanProfile(self.lines, self.unit)


class MeanProfile(Summary):
    def __init__(self, lines: int, unit: str) -> None:
        self.total = np.zeros(lines)
        self.frame_count = 0
        self.unit = unit

    def add(self, frames: NDArray[np.int64], arrays: list[Array]) -> None:
        [profile] = arrays
        self.total += profile.values.sum(axis=0, dtype=np.float64)
        self.frame_count += len(frames)

    def finish(self) -> list[Array]:
        # Every frame of a series may have been corrupt.
        mean = self.total / (self.frame_count or np.nan)
        return [Array("mean_profile", mean, per_frame=False, unit=self.unit)]
