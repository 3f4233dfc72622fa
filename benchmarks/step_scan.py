"""What a one-frame series costs the daemon, from its start message to its ledger."""

import itertools
import signal
import tempfile
from pathlib import Path

import zmq

from benchmarks.end_to_end import FULL_SIZE_RING, cpu_seconds
from testbed.daemon import Daemon, free_address
from testbed.step_scan import StepScan


def measure(bench, format, backlogs):
    """The daemon is paused while each backlog is sent. Every result and ledger is checked."""
    scan, counter, address = StepScan(format), itertools.count(), free_address()
    sections = {"input": {"endpoints": address}, "analyses": {"stats": {}}, "ring": FULL_SIZE_RING}
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon(Path(folder), device=bench.device, **sections) as daemon,
    ):
        daemon.sender = daemon.socket(zmq.PUSH, sndhwm=0)
        daemon.sender.bind(address)
        daemon.wait_until_connected()

        def run(count):
            numbers = list(itertools.islice(counter, count))
            before = cpu_seconds(daemon.process.pid)
            daemon.process.send_signal(signal.SIGSTOP)
            daemon.send(scan.messages(numbers))
            daemon.process.send_signal(signal.SIGCONT)
            scan.check(daemon, numbers)
            return {"cpu_ms_per_series": 1e3 * (cpu_seconds(daemon.process.pid) - before) / count}

        run(100)
        for count in backlogs:
            yield f"{format}, {count} waiting", [run(count) for _ in range(bench.runs)]
