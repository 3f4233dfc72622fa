"""How results are joined into tables with a row for each frame. Memory and files follow the same rules."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.results.messages import AnalysisMessage, Result

_TRANSPORT_KEYS = frozenset({"version", "instance", "sent", "seq", "series", "series_uid", "arrays"})


def has_rows(entry: Mapping[str, Any]) -> bool:
    """Whether the array that this entry of a header describes grows with the frames."""
    return bool(entry["per_frame"] or entry.get("ragged"))


def table_key(result: Result) -> Hashable:
    """Results with equal keys share a table: their analysis, channel, settings and arrays are the same."""
    arrays = tuple(
        (entry["name"], entry["dtype"], *entry["shape"][has_rows(entry) :])
        for entry in result.header["arrays"]
    )
    # A daemon that sends no `analysis_config` does not say which analyses a reload has changed.
    settings = result.header.get("analysis_config") or result.header.get("config")
    return result.name, result.channel, settings, arrays


def own_header(message: AnalysisMessage) -> dict[str, Any]:
    """The keys of a header that describe the analysis and its values, rather than the message."""
    return {key: value for key, value in message.header.items() if key not in _TRANSPORT_KEYS}


def is_sorted(frames: NDArray[np.int64]) -> bool:
    return bool(np.all(frames[:-1] <= frames[1:]))


def frame_order(
    frames: NDArray[np.int64], counts: NDArray[Any] | None, ragged_lengths: Collection[int]
) -> tuple[NDArray[np.intp], NDArray[np.intp]] | None:
    """The indices that sort a table by frame: those for its rows, and those for its ragged arrays.

    Gives None if `counts` does not say which entries of the ragged arrays belong to which frame.
    """
    order = np.argsort(frames, kind="stable")
    if not ragged_lengths:
        return order, order[:0]
    if counts is None or counts.shape != frames.shape:
        return None
    counts = counts.astype(np.intp)
    if np.any(counts < 0) or set(ragged_lengths) != {counts.sum()}:
        return None
    shifts = np.cumsum(counts)[order] - np.cumsum(counts[order])
    return order, np.arange(counts.sum()) + np.repeat(shifts, counts[order])
