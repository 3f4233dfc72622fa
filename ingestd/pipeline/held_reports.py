"""Reports on their way out: results wait here for `input.streams`, and then pass the host stages.

There is one queue for all series. Whatever is behind a waiting batch came later, so the queue keeps every
order and still holds nothing for longer than `wait`. What waits for a Python function has left the queue.
"""

import math
import time
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.config.streams import stream_fields
from ingestd.pipeline.function_calls import Ending, FunctionCalls
from ingestd.pipeline.given_fields import ConfigWithFields
from ingestd.pipeline.host_stages import HostStages
from ingestd.pipeline.outcomes import Processed
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.pipeline.reports import BatchReport, Report, SummaryReport
from ingestd.pipeline.streams.join import StreamJoin
from ingestd.results.encoding import Array
from ingestd.series.series import Series
from ingestd.util.limits import LEDGER_GRACE_S, MAX_CLOSING_SERIES

HELD_BYTES = 256 << 20
_REPORT_BYTES = 4096


class Retiring(NamedTuple):
    """No more batches follow from the settings before `config`."""

    series: Series
    config: ProcessingConfig


Held = BatchReport | SummaryReport | Retiring | Ending


class HeldReports:
    def __init__(self, config: ProcessingConfig, every: int) -> None:
        streams = config.streams if config.is_live else {}
        self.joins = [StreamJoin(name, settings, every) for name, settings in streams.items()]
        self.ending: dict[str, Series] = {}
        """By uid, the series that the tracker has forgotten, and whose end waits here."""
        self.functions = FunctionCalls()
        self.stages: dict[Series, HostStages] = {}
        self._queue: deque[tuple[Held, float, int]] = deque()
        self._size_bytes = 0
        self._give_up_at = math.inf

    def __bool__(self) -> bool:
        return bool(self._queue or self.functions)

    def open(self, series: Series) -> None:
        self.stages[series] = HostStages(series)
        for join in self.joins:
            join.open(series)

    def ending_series(self, uid: str) -> Series | None:
        """A series that the tracker has forgotten, if its end has not gone out yet."""
        waiting = self.functions.ending.get(uid)
        return waiting[0].series if waiting else self.ending.get(uid)

    def put(self, held: Held) -> None:
        size_bytes = _size_bytes(held) if self.joins else 0
        self._queue.append((held, time.monotonic(), size_bytes))
        self._size_bytes += size_bytes
        if isinstance(held, Ending):
            self.ending[held.series.uid] = held.series

    def stop_waiting(self) -> None:
        """The daemon is stopping, so only values that are already on their way are waited for."""
        self._give_up_at = min(self._give_up_at, time.monotonic() + LEDGER_GRACE_S)

    def take(self, outputs_have_room: bool) -> list[Report]:
        """The reports that are ready."""
        reports: list[Report] = []
        while self._queue:
            held, since, size_bytes = self._queue[0]
            if isinstance(held, BatchReport):
                if (fields := self._fields_for(held, since)) is None:
                    break
                joined = held._replace(batch=_with_fields(held.batch, fields)) if fields else held
                reports.append(self.functions.divert(self.stages[held.series].process(joined)))
            elif isinstance(held, Retiring):
                reports += self.stages[held.series].finish(held.config)
            elif isinstance(held, Ending):
                # Before the ledger is made, which lists a stage that fails.
                reports += self.stages.pop(held.series).finish()
                for join in self.joins:
                    join.close(held.series)
                del self.ending[held.series.uid]
                reports += self.functions.end(held)
            else:
                reports.append(held)
            self._queue.popleft()
            self._size_bytes -= size_bytes
        return reports + self.functions.take(outputs_have_room)

    def _fields_for(self, report: BatchReport, since: float) -> dict[str, NDArray[np.float64]] | None:
        """The side streams' values for a batch's sound frames, or None if it is to wait."""
        series, config, batch = report
        frames = np.delete(batch.frames, list(batch.corrupt)) if batch.corrupt else batch.frames
        if not self.joins:
            given = config.look_up(series, frames) if isinstance(config, ConfigWithFields) else {}
            return given | {name: np.full(len(frames), np.nan) for name in stream_fields(config.streams)}
        now, found = time.monotonic(), []
        is_full = self._size_bytes > HELD_BYTES or len(self.ending) > MAX_CLOSING_SERIES
        for join in self.joins:
            values, is_final = join.look_up(series, frames)
            would_wait = not is_final and now < min(since + join.settings.wait, self._give_up_at)
            if would_wait and not is_full:
                return None
            found.append((join, values, would_wait))
        fields: dict[str, NDArray[np.float64]] = {}
        for join, values, would_wait in found:
            join.note_published(series, frames, values, is_early=would_wait)
            fields.update(zip(join.settings.fields, values, strict=True))
        return fields


def _with_fields(batch: Processed, fields: dict[str, NDArray[np.float64]]) -> Processed:
    """`fields` have a value for each sound frame. An analysis may have rows for only some of those."""
    results = []
    for rows in batch.results:
        own = rows.columns[0].values
        chosen: slice | NDArray[np.intp] = slice(None)
        if len(own) != batch.sound_count:
            sound = np.delete(batch.frames, list(batch.corrupt))
            order = sound.argsort()
            chosen = order[sound.searchsorted(own, sorter=order)]
        columns = [Array(name, values[chosen]) for name, values in fields.items()]
        results.append(rows._replace(columns=rows.columns + columns))
    return batch._replace(results=results)


def _size_bytes(held: Held) -> int:
    arrays: list[Array] = []
    if isinstance(held, BatchReport):
        arrays = [array for rows in held.batch.results for array in rows.columns + rows.arrays]
    elif isinstance(held, SummaryReport):
        arrays = held.summary.arrays
    return _REPORT_BYTES + sum(array.values.nbytes for array in arrays)
