"""`series` in the status: the open series, with their metadata and warnings cut to a bounded size."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ingestd.live.series_progress import SeriesProgress

# The JSON of one series' metadata may take this much, or the smaller amount while more than a few are open.
METADATA_BYTES, CROWDED_METADATA_BYTES = 64 << 10, 4 << 10
_FEW_SERIES = 4
_KEPT_WARNINGS, _MAX_WARNING_LENGTH = 8, 600


class _Trimmed(NamedTuple):
    whole: dict[str, Any]
    limit_bytes: int
    kept: dict[str, Any]


class OpenSeriesStatus:
    """Trims each series' metadata once. Any thread may use it: the cache is replaced, never modified."""

    def __init__(self) -> None:
        self._by_uid: dict[str, _Trimmed] = {}

    def describe(self, snapshots: Sequence[SeriesProgress]) -> list[dict[str, Any]]:
        limit_bytes = METADATA_BYTES if len(snapshots) <= _FEW_SERIES else CROWDED_METADATA_BYTES
        now, by_uid, entries = time.monotonic(), {}, []
        for progress, heard_at in snapshots:
            uid, whole = progress["series_uid"], progress["metadata"]
            trimmed = self._by_uid.get(uid)
            if trimmed is None or trimmed.whole is not whole or trimmed.limit_bytes != limit_bytes:
                trimmed = _Trimmed(whole, limit_bytes, _without_largest(whole, limit_bytes))
            by_uid[uid] = trimmed
            own = {
                "metadata": trimmed.kept,
                "metadata_truncated": len(trimmed.kept) < len(whole),
                "warnings": warnings_in_brief(progress["warnings"]),
                "since_frame_s": now - heard_at,
            }
            entries.append(progress | own)
        self._by_uid = by_uid
        return entries


def warnings_in_brief(warnings: list[str]) -> list[str]:
    """A series' first warnings, in bounded size, for what is sent again every second."""
    return [warning[:_MAX_WARNING_LENGTH] for warning in warnings[:_KEPT_WARNINGS]]


def _without_largest(metadata: dict[str, Any], limit_bytes: int) -> dict[str, Any]:
    """Leave out the largest entries, so that a table from the sender does not cost the sample's name."""
    sizes = {key: len(msgspec.json.encode({key: value})) for key, value in metadata.items()}
    kept = set()
    for key in sorted(sizes, key=sizes.__getitem__):
        if (limit_bytes := limit_bytes - sizes[key]) < 0:
            break
        kept.add(key)
    return {key: value for key, value in metadata.items() if key in kept}
