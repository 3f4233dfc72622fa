"""Finished batches and summaries as plain data, with nothing in them that lives on a device."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.corrections import Shape
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    from ingestd.device.queues import Job
    from ingestd.pipeline.chains import Setup, Stage


class Origin(NamedTuple):
    """Which batch of which process."""

    serial: int
    worker: int = 0


class Source(NamedTuple):
    """The frames of a series that are gathered together, as long as the recipe stays."""

    channel: str
    shape: Shape
    dtype_name: str


class Label(NamedTuple):
    """An analysis, as its messages name it."""

    name: str
    type_name: str
    header: dict[str, Any]


class Rows(NamedTuple):
    """An analysis's share of a batch."""

    label: Label
    columns: list[Array]
    """`frame`, `time` and the `frame_fields`."""
    arrays: list[Array]


class Processed(NamedTuple):
    origin: Origin
    source: Source
    unit: str
    frames: NDArray[np.int64]
    corrupt: dict[int, str]
    """Causes, by position in `frames`."""
    results: list[Rows]
    gathered: list[Label]
    """The analyses whose summaries it went into."""
    latency_s: float


class Summarised(NamedTuple):
    label: Label
    source: Source
    arrays: list[Array]
    frames: int
    partial: bool
    """Other frames of the channel are not in it."""
    lost_frames: int = 0
    """Frames that were processed, and whose share went with a worker of a cluster."""


def label_of(stage: Stage) -> Label:
    return Label(stage.name, stage.type_name, stage.plan.header)


def source_of(channel: str, setup: Setup) -> Source:
    feed = setup.prepared.feed
    return Source(channel, feed.shape, feed.dtype.str)


def take_results(job: Job, channel: str, origin: Origin) -> Processed:
    """Name a finished job's arrays, and add them to the summaries that gather on the host."""
    setup = job.setup
    field_names = setup.prepared.recipe.field_names
    times = np.concatenate([run.frames.rows["time"] for run in job.runs])
    columns = [Array("frame", job.frames), Array("time", times, unit="s")]
    if field_names:
        fields = np.concatenate([run.frames.rows["fields"] for run in job.runs])
        columns += [Array(name, fields[:, index]) for index, name in enumerate(field_names)]
    results = []
    for stage, positions, rows in job.results:
        own = columns
        if positions is not None:
            own = [Array(column.name, column.values[positions], unit=column.unit) for column in columns]
        arrays = stage.plan.arrays(rows)
        results.append(Rows(label_of(stage), own, arrays))
        if summary := setup.summaries.get(stage.name):
            summary.add(own[0].values, arrays)
    gathered = [label_of(stage) for stage in setup.prepared.stages if stage.name in setup.summaries]
    source, unit = source_of(channel, setup), setup.prepared.feed.unit
    latency_s = time.monotonic() - job.runs[0].arrived_at
    return Processed(origin, source, unit, job.frames, job.corrupt, results, gathered, latency_s)


def summarise(channel: str, setup: Setup, frames: int, partial: bool) -> list[Summarised]:
    """Waits on the device."""
    source = source_of(channel, setup)
    return [
        Summarised(label_of(stage), source, setup.summaries[stage.name].finish(), frames, partial)
        for stage in setup.prepared.stages
        if stage.name in setup.summaries
    ]
