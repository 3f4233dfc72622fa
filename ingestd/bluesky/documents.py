"""The data keys of the descriptors, and the StreamResource and StreamDatum documents of each series."""

from collections.abc import AsyncIterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from bluesky.protocols import StreamAsset
from event_model import ComposeStreamResource, ComposeStreamResourceBundle, DataKey, StreamRange
from numpy.typing import DTypeLike
from ophyd_async.core import StreamableDataProvider, soft_signal_r_and_setter

from ingestd.bluesky.datasets import FRAMES, Dataset, Layout, SeriesError, Wanted

Layouts = MutableMapping[str, tuple[Sequence[int], DTypeLike]]
# Readers fetch a chunk at a time, and ask that it is the same in all files of a stream.
_RESULT_CHUNK_ROWS = 1024
_LARGEST_SMALL_ROW = 1 << 14


@dataclass
class _Series:
    datasets: dict[str, Dataset]
    """By data key."""
    events: int
    emitted: int = 0
    resources: list[ComposeStreamResourceBundle] = field(default_factory=list)


def data_keys(device_name: str, wanted: Sequence[Wanted]) -> dict[str, Wanted]:
    keys = {}
    for one in wanted:
        words = [device_name, one.channel, None if one.what == FRAMES else one.what]
        # Bluesky allows neither dots nor slashes in a key.
        keys["-".join(filter(None, words)).replace(".", "-").replace("/", "-")] = one
    return keys


class Documents(StreamableDataProvider):
    """Those of one run. Each series has files of its own, and so StreamResources of its own."""

    def __init__(self, keys: Mapping[str, Wanted], layouts: Layouts, source: str) -> None:
        """`layouts` is read for a stream that is described before any series, and updated after each."""
        self.keys = keys
        self.collections_written_signal, self.show_progress = soft_signal_r_and_setter(int, 0)
        self._layouts = layouts
        self._source = source
        self._described: dict[str, Layout] = {}
        self._units: dict[str, str | None] = {}
        self._uncollected: list[_Series] = []
        self._emitted = 0

    @property
    def events_saved(self) -> int:
        return self._emitted + sum(series.events - series.emitted for series in self._uncollected)

    @property
    def has_uncollected(self) -> bool:
        return bool(self._uncollected)

    def forget_uncollected(self) -> None:
        self._uncollected.clear()

    def add(self, datasets: Sequence[Dataset], events: int) -> None:
        """Raises SeriesError if a descriptor has said something else."""
        by_key = dict(zip(self.keys, datasets, strict=True))
        for key, dataset in by_key.items():
            self._layouts[self.keys[key].what], self._units[key] = dataset.layout, dataset.unit
        for key, dataset in by_key.items():
            if (described := self._described.get(key, dataset.layout)) != dataset.layout:
                raise SeriesError(
                    f"the series gives no documents, since {key} was described as {tuple(described)}, "
                    f"and is {tuple(dataset.layout)} in {dataset.file}. The next run will know that"
                )
        self._uncollected.append(_Series(by_key, events))

    async def make_datakeys(self, collections_per_event: int) -> dict[str, DataKey]:
        described = {}
        for key, (what, _) in self.keys.items():
            shape, dtype = self._described.setdefault(key, self._layout(key, what))
            described[key] = DataKey(
                source=f"{self._source}/{what}",
                shape=[collections_per_event, *shape],
                dtype="array" if shape or collections_per_event > 1 else "number",
                dtype_numpy=dtype,
                external="STREAM:",
            )
            if unit := self._units.get(key):
                described[key]["units"] = unit
        return described

    async def make_stream_docs(
        self, collections_written: int, collections_per_event: int
    ) -> AsyncIterator[StreamAsset]:
        if (events := collections_written // collections_per_event - self._emitted) <= 0:
            return
        series = self._uncollected[0]
        if series.emitted + events > series.events:
            # The RunEngine would give the rows of both series the same sequence numbers.
            raise SeriesError("two series cannot go into one collect; collect after each complete")
        if not series.resources:
            series.resources = [_resource(*entry) for entry in series.datasets.items()]
            for resource in series.resources:
                yield "stream_resource", resource.stream_resource_doc
        indices = StreamRange(start=series.emitted, stop=series.emitted + events)
        series.emitted += events
        self._emitted += events
        if series.emitted == series.events:
            del self._uncollected[0]
        for resource in series.resources:
            yield "stream_datum", resource.compose_stream_datum(indices)

    def _layout(self, key: str, what: str) -> Layout:
        if self._uncollected:
            return self._uncollected[0].datasets[key].layout
        if what not in self._layouts:
            raise SeriesError(
                f"the shape of {what} is not known before the first series: take one with count([...]), "
                f"or give layouts={{{what!r}: (SHAPE, DTYPE)}}"
            )
        shape, dtype = self._layouts[what]
        return Layout(tuple(shape), np.dtype(dtype).str)


def _resource(key: str, dataset: Dataset) -> ComposeStreamResourceBundle:
    shape = dataset.layout.shape
    parameters: dict[str, Any] = {
        "dataset": dataset.path,
        "chunk_shape": (_RESULT_CHUNK_ROWS if np.prod(shape) <= _LARGEST_SMALL_ROW else 1, *shape),
        "swmr": False,
    }
    if dataset.axes:
        parameters["axes"] = dataset.axes
    uri = dataset.file.as_uri().replace("file://", "file://localhost", 1)
    return ComposeStreamResource()("application/x-hdf5", uri, key, parameters)
