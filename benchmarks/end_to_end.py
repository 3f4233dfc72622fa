"""The real daemon between a producer process and a reader that checks every result."""

import contextlib
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.bare import Writer
from benchmarks.producer import Remote
from tests.harness import Daemon, cpu_seconds_by_thread, decode, free_address

PROFILED_THREADS = ("receive", "engine", "forward-write", "ZMQbg/IO")
FULL_SIZE_RING = {"slot_size": "64 MiB", "batch_size": None}


def cpu_seconds(pid):
    return cpu_seconds_by_thread(pid).total()


class Trial:
    """One daemon, connected to a producer. `ablation` names what benchmarks.ablated is to take away."""

    def __init__(
        self,
        producer,
        workload,
        device,
        *,
        transport="direct",
        forward=False,
        ablation=None,
        ring=None,
        workers=None,
    ):
        self._producer, self._workload = producer, workload
        self._stack = stack = contextlib.ExitStack()
        sections = workload.sections(producer.addresses)
        sections["input"] |= {"transport": transport}
        if workers:
            sections["input"]["connections"] //= workers
            sections["cluster"] = {"workers": workers}
        forwards = [free_address() for _ in range(workload.connections)] if forward else []
        output = {"push": free_address(), "forward": forwards}
        producer.begin("accept", workload.connections)
        self.daemon = stack.enter_context(
            Daemon(
                Path(stack.enter_context(tempfile.TemporaryDirectory())),
                command=[sys.executable, "-m", "benchmarks.ablated", ablation] if ablation else None,
                device=device,
                ring=FULL_SIZE_RING | (ring or {}),
                output=output,
                **sections,
            )
        )
        producer.result()
        if forward:
            stack.enter_context(Remote(Writer, forwards)).call("is_connected")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return self._stack.__exit__(*exception)

    def series(self, count, rate=None):
        """Send the prepared series. A figure comes back only if the ledger is complete and all is right."""
        producer, daemon, workload = self._producer, self.daemon, self._workload
        total = count * workload.ports
        before = daemon.status()
        producer.call("start")
        if workload.format != "sls":
            assert daemon.receive(daemon.reader)[0] == "start"
        processes = [daemon.process.pid, *(worker["pid"] for worker in before.get("workers", []))]
        cpu_before = [*map(cpu_seconds_by_thread, processes)]
        producer.begin("send", rate)
        messages, rows = [], Counter()
        while any(rows[name] < total for name in workload.analyses):
            parts = daemon.reader.recv_multipart()
            if parts[0].startswith(b"result/"):
                messages.append((time.monotonic(), parts))
                rows[parts[0].decode().split("/")[1]] += len(parts[2]) // 8
        began, sent_at = producer.result()
        cpu_of_each = [cpu_seconds_by_thread(p) - used for p, used in zip(processes, cpu_before, strict=True)]
        by_thread = sum(cpu_of_each, Counter())
        cpu_s, all_messages = by_thread.total(), before["counters"]["messages"] + total
        status = daemon.status(
            lambda status: (
                status["counters"]["unforwarded"] == 0 and status["counters"]["messages"] >= all_messages
            )
        )
        producer.call("end")
        while (message := daemon.receive(daemon.reader))[0] != "end":
            pass
        assert message[1]["complete"] and message[1]["processed"] == total, message[1]

        latencies = []
        for received_at, parts in messages:
            topic, _, arrays = decode(parts)
            workload.check(topic.split("/")[1], arrays)
            if rate and topic == f"result/{workload.analyses[-1]}/":
                latencies += [received_at - sent_at[frame] for frame in arrays["frame"]]
        seconds = messages[-1][0] - began
        grown = {name: value - before["counters"][name] for name, value in status["counters"].items()}
        figures = {
            "frames_per_s": total / seconds,
            "seconds": seconds,
            "cpu_s_per_gb": cpu_s / (grown["bytes_received"] / 1e9),
            "cores": cpu_s / seconds,
            "frames_per_batch": total / grown["batches"],
            "copied_share": grown["payload_bytes_copied"] / grown["payload_bytes"],
            "held_back_share": np.mean(
                [
                    c["held_back_s"] - b["held_back_s"]
                    for c, b in zip(status["connections"], before["connections"], strict=True)
                ]
            )
            / seconds,
        } | {
            f"{stage}_share": (busy - before["busy_s"][stage]) / seconds
            for stage, busy in status["busy_s"].items()
        }
        for kind in PROFILED_THREADS:
            if used := [used for name, used in by_thread.items() if name.startswith(kind)]:
                figures[f"{kind}_cores"] = sum(used) / seconds
        if len(processes) > 1:
            figures["coordinator_us_per_frame"] = cpu_of_each[0].total() / total * 1e6
        if latencies:
            figures |= {f"latency_p{p}_ms": np.percentile(latencies, p) * 1e3 for p in (50, 99)}
        return figures

    def idle_share(self, seconds=3):
        """Of one core."""
        before = cpu_seconds(self.daemon.process.pid)
        time.sleep(seconds)
        return (cpu_seconds(self.daemon.process.pid) - before) / seconds


def host_description():
    model = next(
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")
    )
    return f"{len(os.sched_getaffinity(0))} cores of {model.partition(':')[2].strip()}"
