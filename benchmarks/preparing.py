"""The time from a macro's `prepare` to the daemon's answer."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import Workload
from ingestd import Control
from testbed.daemon import Daemon, free_address

_CALLS = 50
_REQUESTS = {"name": {}, "settings": {"settings": {"analyses": {"azimuthal": {"bins": 500}}}}}


def measure(bench):
    address, analyses = free_address().removeprefix("tcp://"), Workload("module").sections([])["analyses"]
    sections = {"analyses": analyses, "control": address, "output": {"files": {"folder": "kept"}}}
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder), device=bench.device, **sections):
        for label, request in _REQUESTS.items():
            yield label, [_run(Control(address), request) for _ in range(bench.runs)]


def _run(control, request):
    seconds = []
    for step in range(_CALLS):
        began = time.perf_counter()
        series = control.prepare(f"scan/{step}", **request)
        seconds.append(time.perf_counter() - began)
        series.abort()
    return {"latency_p50_ms": 1e3 * statistics.median(seconds)}
