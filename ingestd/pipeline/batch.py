"""One batch: what each analysis does with it on the device, and its results for each series in it.

Every call into an analysis is guarded here, so that one which raises costs only its own results.
"""

import time
from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ingestd.analyses.gaps import GAPS, GAPS_WARNING
from ingestd.config.streams import stream_fields
from ingestd.device.feed import Batch
from ingestd.device.frame_group import FrameGroup
from ingestd.device.queues import Job, Task
from ingestd.pipeline.backlog import Part
from ingestd.pipeline.chains import Step
from ingestd.pipeline.failures import failure_cause
from ingestd.pipeline.given_fields import ConfigWithFields
from ingestd.pipeline.outcomes import AnalysisFailed, Origin, Outcome, Processed, Rows
from ingestd.pipeline.series_work import Setup
from ingestd.results.encoding import Array, check_arrays

_NO_FRAMES = np.empty(0, np.intp)
_USUAL_COLUMNS = ("frame", "time")


class BatchWork:
    def __init__(self, number: int, setup: Setup, parts: list[Part]) -> None:
        self.number = number
        self.setup = setup
        self.parts = parts
        self._failures: dict[str, str] = {}
        groups = [group for part in parts for group in part.groups]
        frames = _column(groups, "number")
        tasks = [
            # It is bound to the failures and not to this object, whose buffers a cycle would keep alive.
            Task(
                step.name,
                partial(_enqueue, step, setup, self._failures),
                step.buffers,
                step.downloads,
                self._select(step, frames),
            )
            for step in setup.steps
        ]
        chain = setup.chain
        self.job = Job(chain.feed, setup.validity, groups, frames, tasks, chain.lone_buffer, chain.limit.note)

    def gather_columns(self) -> None:
        """Collect the arrays that name the frames. Call it while the device works, when it delays nothing."""
        groups = self.job.groups
        self._columns = [Array("frame", self.job.frames), Array("time", _column(groups, "time"), unit="s")]
        config = self.parts[0].queue.chains.config
        self._field_names = {*config.field_names, *stream_fields(config.streams)}
        if isinstance(config, ConfigWithFields):
            self._field_names.update(config.values)
        if field_names := config.field_names:
            fields = _column(groups, "fields")
            self._columns += [Array(name, fields[:, index]) for index, name in enumerate(field_names)]
        self._bounds = [
            0,
            *accumulate(sum(len(group.frames) for group in part.groups) for part in self.parts),
        ]

    def outcomes(self) -> list[Outcome]:
        """Name the finished job's arrays, and add them to the summaries that gather on the host."""
        outcomes: list[Outcome] = []
        for index, part in enumerate(self.parts):
            outcomes += self._outcomes_of(part, slice(*self._bounds[index : index + 2]))
        return outcomes

    def _select(self, step: Step, frames: NDArray[np.int64]) -> NDArray[np.intp] | None:
        if not step.plan.selects:
            return None
        try:
            selection = np.asarray(step.plan.select(frames), np.intp)[: step.max_rows]
            if selection.ndim != 1 or (
                len(selection) and not 0 <= selection.min() <= selection.max() < len(frames)
            ):
                raise ValueError(f"select must return positions in the batch, which has {len(frames)} frames")
        except Exception as error:
            self._failures[step.name] = failure_cause(error)
            return _NO_FRAMES
        return selection

    def _outcomes_of(self, part: Part, span: slice) -> list[Outcome]:
        job, queue, setup = self.job, part.queue, part.queue.setup
        assert setup
        uid, config, frames = queue.series.info.uid, queue.chains.config.serial, job.frames[span]
        corrupt = {
            at - span.start: cause for at, cause in job.corrupt.items() if span.start <= at < span.stop
        }
        failures, results, warnings = setup.failures | self._failures, [], []
        for step, task, downloaded in zip(setup.steps, job.tasks, job.results, strict=True):
            running = setup.summaries.get(step.name)
            try:
                rows = None if step.name in self._failures else self._rows(step, task, downloaded, span)
                if rows and step.name == GAPS:
                    warnings += [GAPS_WARNING] if rows.arrays[0].values.any() else []
                elif rows:
                    results.append(rows)
                    warnings += step.plan._warnings
                    if running and not running.has_failed:
                        running.summary.add(rows.columns[0].values, rows.arrays)
            except Exception as error:
                failures[step.name] = failure_cause(error)
            if running:
                running.frames += len(frames) - len(corrupt)
                running.config = config
                running.has_failed |= step.name in failures
        processed = Processed(
            uid,
            config,
            Origin(len(job.frames), span.start),
            queue.source,
            job.feed.unit,
            frames,
            corrupt,
            results,
            [running.step.label for running in setup.summaries.values()],
            time.monotonic() - part.groups[0].arrived_at,
        )
        if not (failures or warnings):
            return [processed]
        new = failures.keys() - queue.series.failed_analyses
        failed = (AnalysisFailed(uid, name, failures[name]) for name in new)
        return [*failed, *queue.series.warn(warnings), processed]

    def _rows(self, step: Step, task: Task, downloaded: dict[str, NDArray[Any]], span: slice) -> Rows | None:
        """One analysis's results for the sound frames in a stretch of the batch, if it has any."""
        if not downloaded:
            return None
        job = self.job
        positions: slice | NDArray[np.intp] = span
        rows: slice | NDArray[np.intp] = span
        if task.selection is not None or job.corrupt:
            selected = np.arange(len(job.frames)) if task.selection is None else task.selection
            is_wanted = (selected >= span.start) & (selected < span.stop)
            if job.corrupt:
                is_wanted &= np.isin(selected, list(job.corrupt), invert=True)
            if not len(positions := selected[is_wanted]):
                return None
            # A slice, where possible, saves a copy of what may be whole images.
            rows = slice(None) if len(positions) == len(selected) else np.flatnonzero(is_wanted)
        own = self._columns
        if len(self.parts) > 1 or positions is not span:
            downloaded = {name: values[rows] for name, values in downloaded.items()}
            own = [Array(column.name, column.values[positions], unit=column.unit) for column in own]
        arrays = step.plan.arrays(downloaded)
        if step.is_plug_in:
            arrays = check_arrays(arrays, len(own[0].values), step.label.header)
        if self._field_names:
            arrays = _beside_fields(step, arrays, self._field_names.union(_USUAL_COLUMNS))
        return Rows(step.label, own, arrays)


def _beside_fields(step: Step, arrays: list[Array], columns: set[str]) -> list[Array]:
    """Settle a clash with the name of a frame field, where the configuration could not be refused for it."""
    if step.is_plug_in and (shared := columns.intersection(array.name for array in arrays)):
        raise ValueError(
            f"its array {shared.pop()!r} has the name of one of input.frame_fields or input.streams; "
            "rename the field"
        )
    # Configurations from before `stats` had `saturated` may have a field of that name.
    return [array for array in arrays if array.name not in columns or step.name == GAPS]


def _column(groups: list[FrameGroup], name: str) -> NDArray[Any]:
    pieces = [group.frames.rows[name] for group in groups]
    return pieces[0].copy() if len(pieces) == 1 else np.concatenate(pieces)


def _enqueue(
    step: Step, setup: Setup, failures: dict[str, str], batch: Batch, outputs: Mapping[str, cl.Buffer]
) -> None:
    try:
        if batch.rows:
            step.plan.enqueue(batch, outputs)
    except Exception as error:
        failures[step.name] = failure_cause(error)
        return
    try:
        if (running := setup.summaries.get(step.name)) and not running.has_failed:
            running.summary.enqueue(batch)
    except Exception as error:
        # The batch's results are still good.
        setup.failures[step.name] = failure_cause(error)
    if step.is_plug_in:
        # The download waits for the last event. A plug-in may have launched a kernel without recording one.
        batch.last_event = cl.enqueue_marker(batch.queue)
