"""The bounds and rules behind `series` in the status, a closed series' line, and the log of hold-backs."""

import json
from types import SimpleNamespace

from ingestd.live.hold_back import HoldBackLog
from ingestd.live.load import Reading
from ingestd.live.series_progress import SeriesProgress
from ingestd.output.publisher import _log_ledger
from ingestd.service.open_series import CROWDED_METADATA_BYTES, METADATA_BYTES, OpenSeriesStatus


def test_the_status_stays_small_whatever_the_metadata():
    metadata = {"sample": "x17", "table": "x" * 100_000} | {f"motor_{n}": n / 7 for n in range(5000)}
    status = OpenSeriesStatus()
    for count, limit_bytes in ((1, METADATA_BYTES), (8, CROWDED_METADATA_BYTES)):
        progress = {"metadata": metadata, "warnings": []}
        snapshots = [SeriesProgress(progress | {"series_uid": uid}, 0.0) for uid in range(count)]
        for entry in status.describe(snapshots):
            assert limit_bytes / 2 < len(json.dumps(entry["metadata"], separators=(",", ":"))) <= limit_bytes
            assert (entry["metadata"]["sample"], entry["metadata_truncated"]) == ("x17", True)
    later = {"series_uid": 0, "metadata": {"later": 1}, "warnings": ["x" * 10_000] * 64}
    [entry] = status.describe([SeriesProgress(later, 0.0)])
    assert entry["warnings"] == ["x" * 600] * 8
    assert (entry["metadata"], entry["metadata_truncated"]) == ({"later": 1}, False)


def test_a_closed_series_line_has_its_first_ranges(caplog):
    ranges = {"missing": [[n, n] for n in range(0, 2000, 2)], "damaged": [[1, 1]], "failed": [[3001, 3002]]}
    counts = {"received": 2100, "processed": 2098, "dropped": 2, "corrupt": 0, "duplicate": 0}
    ledger = counts | ranges | {"missing_count": 1000, "damaged_count": 1, "complete": False, "reason": "end"}
    _log_ledger(SimpleNamespace(series="series 1", ledger=ledger | {"channels": {"0": ranges}}))
    assert caplog.messages[0].endswith(
        "1000 missing (frames 0, 2, 4, 6, 8, ...), 1 damaged (frames 1), 2 failed (frames 3001-3002)"
    )


def test_a_hold_back_is_logged_after_seconds_then_each_minute_and_at_its_end(caplog):
    caplog.set_level("INFO")
    shares = [0, 1, 1, 0, *[0.25] * 20, *[1] * 64, *[0.25] * 4, 0, 0]
    readings = (
        Reading(at, busy_s={"compute": at}, held_back_s={0: sum(shares[: at + 1])})
        for at in range(len(shares))
    )
    log = HoldBackLog(readings.__next__, is_worker=False)
    for _ in shares[1:]:
        log.check()
    assert [message.partition(";")[0] for message in caplog.messages] == [
        "the input has been held back for 3 s: the device is the limit",
        "the input has been held back for 63 s: the device is the limit",
        "the input is no longer held back, after 65 s",
    ]
