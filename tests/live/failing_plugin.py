"""A plug-in that fails in the place that its settings name, for frames of 5 x 12 pixels from number 4 on."""

import numpy as np

from ingestd.plugin import Analysis, AnalysisSettings, Array, Output, Plan, Summary

SOURCE = "kernel void one(BATCH, global int *ones) { ones[get_global_id(1)] = 1; }"


class Settings(AnalysisSettings):
    place: str


class Failing(Analysis):
    Settings = Settings

    def prepare(self, feed):
        return FailingPlan(feed, self.settings.place if feed.shape == (5, 12) else None)

    def merge(self, first, second, frames):
        return [Array("count", first[0].values + second[0].values, per_frame=False)]


class FailingPlan(Plan):
    selects = True

    def __init__(self, feed, place):
        super().__init__({"ones": Output(np.int32)})
        self.place, self.is_armed = place, True
        self.fail_in("prepare")
        self.is_armed, self.series_begun = False, 0
        self.kernel = feed.user_kernel(SOURCE, "one", file="one.cl")

    def fail_in(self, place):
        if self.is_armed and place == self.place:
            raise ValueError(f"a mistake in {place}")

    def select(self, frames):
        self.is_armed = frames.max() >= 4
        self.fail_in("select")
        return np.arange(len(frames))

    def enqueue(self, batch, outputs):
        self.fail_in("enqueue")
        self.kernel(batch, (1, batch.count), (1, 1), outputs["ones"])

    def arrays(self, rows):
        self.fail_in("arrays")
        if self.is_armed and self.place == "wrong rows":
            return [Array("ones", rows["ones"][1:])]
        if self.is_armed and self.place == "no array":
            return [Array("ones", rows["ones"].tolist())]
        return super().arrays(rows)

    def begin_series(self):
        # The first call belongs to the trial run.
        self.series_begun += 1
        if self.series_begun > 1 and self.place == "begin_series":
            raise ValueError("a mistake in begin_series")
        return Count(self)


class Count(Summary):
    def __init__(self, plan):
        self.plan, self.count = plan, 0

    def enqueue(self, batch):
        self.plan.fail_in("summary.enqueue")

    def add(self, frames, arrays):
        self.plan.fail_in("summary.add")
        self.count += len(frames)

    def finish(self):
        self.plan.fail_in("summary.finish")
        return [Array("count", np.array(self.count), per_frame=False)]
