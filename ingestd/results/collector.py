"""Gather messages into a `SeriesData` for each series."""

import itertools
from collections import deque
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ingestd.results.audit import ALL_TOPICS, Audit, describe_losses
from ingestd.results.messages import (
    AnalysisMessage,
    End,
    Message,
    Progress,
    Result,
    SeriesMessage,
    Start,
    Summary,
)
from ingestd.results.series_data import Arrays, SeriesData, sort_by_frame
from ingestd.results.tables import has_rows, own_header, table_key

# A daemon has at most some 350 series under way. A reader that waits for this many has missed ends.
MAX_UNFINISHED_SERIES = 1024


class SeriesCollector:
    """Takes the messages of one series, from its start on, and keeps their arrays without copying them.

    `topics` are the prefixes of the topics that it is given, so that others do not count as lost.
    """

    def __init__(self, start: Start, topics: Iterable[str] = ALL_TOPICS) -> None:
        self._start = start
        self._audit = Audit(topics)
        self._audit.add(start)
        self._results: dict[Hashable, list[Result]] = {}
        self._summaries: list[Summary] = []

    def add(self, message: SeriesMessage) -> None:
        self._audit.add(message)
        if isinstance(message, Result):
            self._results.setdefault(table_key(message), []).append(message)
        elif isinstance(message, Summary):
            self._summaries.append(message)

    def finish(self) -> SeriesData:
        """Join what has come. Call it once."""
        # Each table's messages are let go as soon as they are joined, so that not everything is held twice.
        results = [_join(self._results.pop(key)) for key in list(self._results)]
        start, end = self._start, self._audit.end
        warnings = end.warnings if end else []
        warnings += describe_losses(self._audit.missed(), start_seen=True, end_seen=end is not None)
        if start.lost:
            warnings.append(
                f"{start.lost} series before this one were skipped, as their start was not received."
            )
        return SeriesData(
            series=start.series,
            series_uid=start.series_uid,
            metadata=start.metadata,
            settings=start.settings,
            configurations=self._audit.configurations,
            versions=start.versions,
            ledger=end.ledger if end else {},
            warnings=warnings + sort_by_frame(results),
            results=results,
            summaries=[_join([summary]) for summary in self._summaries],
        )


class SeriesQueue:
    """Takes all of a daemon's messages, and puts each series in `finished` when no more of it will come."""

    def __init__(self, topics: Iterable[str]) -> None:
        self.finished: deque[SeriesData] = deque()
        self._topics = tuple(topics)
        self._instance: str | None = None
        self._unfinished: dict[str, SeriesCollector] = {}  # the oldest first

    def add(self, message: Message) -> None:
        if message.header["instance"] != self._instance:  # the daemon was restarted
            self._instance = message.header["instance"]
            self._finish(*self._unfinished)
        if not isinstance(message, SeriesMessage) or isinstance(message, Progress):
            return
        uid = message.series_uid
        if isinstance(message, Start):
            self._unfinished[uid] = SeriesCollector(message, self._topics)
            if len(self._unfinished) > MAX_UNFINISHED_SERIES:
                self._finish(next(iter(self._unfinished)))
        elif uid in self._unfinished:
            self._unfinished[uid].add(message)
            if isinstance(message, End):
                # If ends were lost just before this one, they were those of series that started earlier.
                earlier = itertools.takewhile(lambda other: other != uid, self._unfinished)
                self._finish(*itertools.islice(earlier, message.lost), uid)

    def _finish(self, *uids: str) -> None:
        self.finished.extend(self._unfinished.pop(uid).finish() for uid in uids)


def _join(messages: Sequence[AnalysisMessage]) -> Arrays:
    first, arrays = messages[0], {}
    for entry in first.header["arrays"]:
        name = entry["name"]
        if isinstance(first, Result) and has_rows(entry):
            arrays[name] = np.concatenate(
                [one.arrays[name] for one in messages], dtype=first.arrays[name].dtype
            )
        else:
            arrays[name] = first.arrays[name].copy()  # an axis may be the analysis's own array
    return Arrays(first.name, own_header(first), first.header["arrays"], arrays)
