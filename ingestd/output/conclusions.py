"""Summaries and ledgers that have fallen due, and wait for the summaries to be made."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ingestd.pipeline.outcomes import Summarised
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.series.series import Series


class Conclusion(NamedTuple):
    series: Series
    work: Future[list[tuple[ProcessingConfig, Summarised]]] | None
    ends: bool


def publish_finished(
    conclusions: deque[Conclusion],
    publish_summary: Callable[[Series, ProcessingConfig, Summarised], None],
    publish_end: Callable[[Series], None],
) -> None:
    """In the order that they fell due. One whose work has failed stays, so that its ledger is not lost."""
    while conclusions and ((work := conclusions[0].work) is None or work.done()):
        series, _, ends = conclusions[0]
        for recipe, summary in work.result() if work else ():
            publish_summary(series, recipe, summary)
        conclusions.popleft()
        if ends:
            publish_end(series)
