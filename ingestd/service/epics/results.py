"""The PVs `NAME:ARRAY`: the latest row of each result."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from ingestd.config.name_template import channel_in_name
from ingestd.results.encoding import Array
from ingestd.service.epics.latest import SeriesFacts, Snapshot, Table
from ingestd.service.epics.reading import Alarm, Origin, Reading, Severity, as_int64
from ingestd.service.epics.server import Source


def result_sources(snapshot: Snapshot, configured: Collection[str]) -> dict[str, Source]:
    """`configured` are the analyses in force."""
    if (series := snapshot.series) is None:
        return {}
    by_analysis: dict[str, dict[str, Table]] = defaultdict(dict)
    for (name, channel), table in snapshot.tables.items():
        if name in configured or name in series.prepared_analyses:
            by_analysis[name][channel] = table
    sources: dict[str, Source] = {}
    for name, tables in by_analysis.items():
        for suffix, channel in channels_by_suffix(
            {key: one.series_uid for key, one in tables.items()}, series
        ):
            rows = tables[channel].rows
            for array in rows.columns + rows.arrays:
                sources[f"{name}:{array.name}{suffix}"] = partial(last_row, tables[channel], channel, array)
    return sources


def channels_by_suffix(last_uids: Mapping[str, str], series: SeriesFacts) -> list[tuple[str, str]]:
    """The ends of the PVs' names, each with its channel. `last_uids` has each channel's last series.

    The plain name shows the first channel, so that it does not alternate between two. A channel that the
    present series does not have is passed over.
    """
    present = [name for name, uid in last_uids.items() if uid == series.uid or name in series.due_channels]
    own = [(f":{channel_in_name(name)}", name) for name in last_uids] if len(last_uids) > 1 else []
    return [("", min(present or last_uids)), *own]


def last_row(table: Table, channel: str, array: Array) -> Reading:
    values, alarm = np.asarray(array.values), Alarm()
    if array.ragged:
        counts = [one.values for one in table.rows.arrays if one.name == "count"]
        values = values[len(values) - int(counts[0][-1]) :] if counts else values[:0]
        alarm = alarm if counts else Alarm(Severity.INVALID, "no array `count` says which are this frame's")
    elif array.per_frame:
        values = values[-1, ...]
    origin = Origin(as_int64(table.series_number), table.rows.columns[0].values.item(-1), channel, table.time)
    return Reading(values, array.unit or "", alarm, origin)
