"""A daemon with workers, the processes that it starts, and what a single daemon makes of the same frames."""

import contextlib
import importlib.util
import uuid
from pathlib import Path

import numpy as np
import pytest

from tests.harness import Daemon, wait_until

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="the `cluster` extra is missing")


class Cluster(Daemon):
    """Ray starts processes in groups of their own, so they are known by a mark in their environment."""

    def __init__(self, folder, workers, *, address=None, env=None, **sections):
        self._mark = uuid.uuid4().hex
        # Ray would write its processes' titles over their environment.
        env = (env or {}) | {"INGESTD_TEST_MARK": self._mark, "SPT_NOENV": "1"}
        super().__init__(folder, env=env, cluster={"workers": workers, "address": address}, **sections)

    def processes(self):
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "cmdline").read_text()
        return found

    def workers(self):
        return self.status()["workers"]

    def wait_for_restart(self, before):
        """`before` is the worker's line of an earlier status."""

        def is_back(status):
            now = status["workers"][before["worker"]]
            connected = all(connection["connected"] for connection in status["connections"])
            return now["restarts"] > before["restarts"] and now["state"] == "running" and connected

        return self.status(is_back)

    def close(self):
        super().close()
        wait_until(lambda: not self.processes(), "the daemon's processes to end", timeout=20)


def by_frame(outcome, name, channel=None):
    """Each frame's row of each array, as bytes."""
    result = outcome.result(name, channel)
    entries = outcome.results[name][0][0]["arrays"]
    rows = {}
    for entry in entries:
        values = result[entry["name"]]
        if entry.get("ragged"):
            values = np.split(values, np.cumsum(result["count"])[:-1])
        elif not entry["per_frame"]:
            values = [values] * len(result["frame"])
        for frame, row in zip(result["frame"].tolist(), values, strict=True):
            assert (frame, entry["name"]) not in rows
            rows[frame, entry["name"]] = row.dtype.str, row.tobytes()
    return rows


def _lasting(header):
    return {
        key: value for key, value in header.items() if key not in ("instance", "sent", "seq", "series_uid")
    }


def assert_same(outcome, reference):
    """Bit for bit, except for summaries of floats."""
    # The reference has one connection, so only the cluster warns of a series number that repeats at once.
    warnings = [one for one in outcome.ledger["warnings"] if "closely on several connections" not in one]
    assert _lasting(outcome.ledger) | {"warnings": warnings} == _lasting(reference.ledger)
    assert outcome.start["metadata"] == reference.start["metadata"]
    assert outcome.results.keys() == reference.results.keys()
    assert outcome.summaries.keys() == reference.summaries.keys()
    for channel in reference.ledger["channels"]:
        for name in reference.results:
            assert by_frame(outcome, name, channel) == by_frame(reference, name, channel), name
        for name in reference.summaries:
            [(header, arrays)], [(expected_header, expected)] = (
                [entry for entry in one.summaries[name] if entry[0]["channel"] == channel]
                for one in (outcome, reference)
            )
            assert _lasting(header) == _lasting(expected_header)
            for key, values in expected.items():
                if values.dtype.kind == "f":
                    np.testing.assert_allclose(arrays[key], values, rtol=1e-6, atol=1e-9)
                else:
                    np.testing.assert_array_equal(arrays[key], values)
