"""The real daemon between a producer process and a reader that checks every result."""

import contextlib
import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import numpy as np

from benchmarks.producer import Line
from benchmarks.remote import Remote
from benchmarks.side_stream import SideSender, side_values
from benchmarks.viewer import Viewer
from benchmarks.yardsticks import ForwardReader
from testbed.daemon import Daemon, cpu_seconds_by_thread, decode, free_address

FULL_SIZE_RING = {"slot_size": "64 MiB", "batch_size": None}
# A daemon that has stalled should not use up the time of the cases that follow.
_STALL_MS = 20_000
_LEAST_CORES_SHOWN = 0.01


def cpu_seconds(pid):
    return cpu_seconds_by_thread(pid).total()


def _launch_options(ablation, checkout):
    if ablation:
        return {"command": [sys.executable, "-m", "benchmarks.ablated", ablation]}
    if checkout:
        # Without -P, the ingestd in the working directory would come first.
        path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        return {"command": [sys.executable, "-P", "-m", "ingestd"], "env": {"PYTHONPATH": path}}
    return {}


def _cores_by_kind(cpu_s_by_thread, seconds):
    """Threads whose names differ only by a number at the end count together."""
    cores = Counter()
    for name, used in cpu_s_by_thread.items():
        cores[re.sub(r"[-/.\d]+$", "", name) + "_cores"] += used / seconds
    return {kind: used for kind, used in cores.items() if used >= _LEAST_CORES_SHOWN}


class Trial:
    """One daemon on a line of a producer. It starts in the background: see `wait_until_started`.

    `input` and `ring` are added to those sections. `ablation` names what benchmarks.ablated is to take away.
    `files` is a value of `output.files.frames`, and `pixels` one of `output.files.pixels`.
    `workload` is what to do with the producer's frames, if that is not its own workload.
    `checkout` is the folder of another version of ingestd, to run in place of this one.
    """

    def __init__(
        self,
        producer,
        device,
        *,
        workload=None,
        input=None,
        ring=None,
        forward=False,
        files=None,
        pixels="raw",
        dashboard=False,
        workers=None,
        ablation=None,
        checkout=None,
    ):
        self._producer, self._workload, self._line = producer, workload or producer.workload, Line(producer)
        sections = self._workload.sections(self._line.addresses)
        sections["input"] |= input or {}
        if workers:
            sections["input"]["connections"] //= workers
            sections["cluster"] = {"workers": workers}
        if dashboard:
            sections["http"] = free_address().removeprefix("tcp://")
        forwards = [free_address() for _ in range(self._workload.connections)] if forward else []
        kept = {"files": {"folder": "kept", "frames": files, "pixels": pixels}} if files else {}
        with contextlib.ExitStack() as stack:
            self._forward_reader = stack.enter_context(Remote(ForwardReader)) if forward else None
            self._side = stack.enter_context(Remote(SideSender)) if self._workload.side_stream else None
            if self._side:
                stream = {"endpoint": self._side.call("address"), "fields": list(side_values(0))}
                sections["input"]["streams"] = {"motors": stream}
            self.daemon = stack.enter_context(
                Daemon(
                    Path(stack.enter_context(tempfile.TemporaryDirectory())),
                    wait=False,
                    device=device,
                    ring=FULL_SIZE_RING | (ring or {}),
                    output={"push": free_address(), "forward": forwards} | kept,
                    **_launch_options(ablation, checkout),
                    **sections,
                )
            )
            self._viewer = stack.enter_context(Remote(Viewer)) if dashboard else None
            self._stack = stack.pop_all()
        self.daemon.reader.rcvtimeo = _STALL_MS

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return self._stack.__exit__(*exception)

    def wait_until_started(self):
        self.daemon.status(lambda status: all(entry["connected"] for entry in status["connections"]))
        if self._side:
            self.daemon.status(lambda status: status["streams"]["motors"]["connected"])
        if self._viewer:
            self._viewer.call("open", self.daemon.config["http"])
        if self._forward_reader:
            self._forward_reader.call("connect", self.daemon.output["forward"])

    def run(self, rate=None, *, copying=False):
        """Send the producer's series. Figures come back only if the ledger is complete and all is right.

        At a set `rate` they include latencies.
        """
        line, daemon, workload = self._line, self.daemon, self._workload
        self._producer.prepare()
        total = self._producer.total_frames
        rows = total // workload.parts_of_a_frame
        if self._side:
            self._side.call("prepare", rows)
        before = daemon.status()
        line.call("start")
        if workload.format != "sls":
            assert daemon.receive(daemon.reader)[0] == "start"
        processes = [daemon.process.pid, *(worker["pid"] for worker in before.get("workers", []))]
        cpu_before = [*map(cpu_seconds_by_thread, processes)]
        line.begin(*(("send_paced", rate, copying) if rate else ("send",)))
        if self._side:
            self._side.call("send")
        messages = self._read_results(rows)
        ended = messages[-1][0]
        if before.get("files"):
            daemon.status(lambda status: not status["ring"]["slots_for_files"])
            ended = time.monotonic()
        began, sent_at = line.result() if rate else (line.result(), None)
        cpu_of_each = [cpu_seconds_by_thread(p) - used for p, used in zip(processes, cpu_before, strict=True)]
        all_messages = before["counters"]["messages"] + total
        after = daemon.status(
            lambda status: (
                status["counters"]["unforwarded"] == 0 and status["counters"]["messages"] >= all_messages
            )
        )
        line.call("end")
        summaries = {}
        while (message := daemon.receive(daemon.reader))[0] != "end":
            if message[0].startswith("summary/"):
                summaries[message[0].split("/")[1]] = message[2]
        assert message[1]["complete"] and message[1]["processed"] == rows, message[1]
        if "xpcs" in workload.analyses:
            assert not any("too late for the window" in text for text in message[1]["warnings"]), message[1]
        if before.get("files"):
            self._check_and_remove_files(rows)
        workload.check_summaries(summaries, rows)

        latencies = []
        ports = {address.rpartition(":")[2]: index for index, address in enumerate(line.addresses)}
        for received_at, parts in messages:
            topic, header, arrays = decode(parts)
            workload.check(topic.split("/")[1], arrays, ports.get(header["channel"], 0))
            if rate and topic == f"result/{workload.analyses[-1]}/":
                latencies += [received_at - sent_at[frame] for frame in arrays["frame"]]
        seconds = ended - began
        figures = self._producer.rates(seconds) | self._profile(before, after, cpu_of_each, seconds)
        if self._viewer:
            figures["frames_shown"] = self._viewer.call("take_frames_seen")
            assert figures["frames_shown"], "the dashboard has shown no frame"
        if workload.parts_of_a_frame > 1:
            figures["whole_frames_per_s"] = rows / seconds
        if rate:
            figures |= {f"latency_p{p}_ms": np.percentile(latencies, p) * 1e3 for p in (50, 99)}
            # A daemon that holds the sender back delays frames before their clocks start.
            figures["of_set_rate"] = (total - 1) / (sent_at[-1] - sent_at[0]) / rate
        return figures

    def _check_and_remove_files(self, total):
        topic, saved, _ = self.daemon.receive(self.daemon.reader)
        wanted = self._workload.kept_frames(total)
        assert (topic, saved["complete"], saved["written"]) == ("saved", True, len(wanted)), saved
        with h5py.File(next(name for name in saved["files"] if name.endswith("_master.h5"))) as master:
            assert master["entry/ingestd/frame"][...].tolist() == wanted
            for row in (0, len(wanted) // 2, len(wanted) - 1):
                self._workload.check_kept(wanted[row], master["entry/data/data"][row])
        for name in saved["files"]:
            Path(name).unlink()

    def _read_results(self, total):
        """Each result message, undecoded, with the time at which it came."""
        messages, rows = [], Counter()
        while any(rows[name] < total for name in self._workload.analyses if name != "xpcs"):
            parts = self.daemon.reader.recv_multipart()
            if parts[0].startswith(b"result/"):
                messages.append((time.monotonic(), parts))
                rows[parts[0].decode().split("/")[1]] += len(parts[2]) // 8
        return messages

    def _profile(self, before, after, cpu_of_each, seconds):
        """Where the time went between two status documents."""
        total, by_thread = self._producer.total_frames, sum(cpu_of_each, Counter())
        grown = {name: value - before["counters"][name] for name, value in after["counters"].items()}
        held_back_s = [
            now["held_back_s"] - then["held_back_s"]
            for now, then in zip(after["connections"], before["connections"], strict=True)
        ]
        figures = {
            "cpu_s_per_gb": by_thread.total() / (self._producer.wire_bytes / 1e9),
            "cores": by_thread.total() / seconds,
            "frames_per_batch": total / grown["batches"],
            "copied_share": grown["payload_bytes_copied"] / grown["payload_bytes"],
            "held_back_share": np.mean(held_back_s) / seconds,
        }
        for stage, busy_s in after["busy_s"].items():
            figures[f"{stage}_share"] = (busy_s - before["busy_s"][stage]) / seconds
        if len(cpu_of_each) > 1:
            figures["coordinator_us_per_frame"] = cpu_of_each[0].total() / total * 1e6
        return figures | _cores_by_kind(by_thread, seconds)

    def idle_share(self, seconds):
        """Of one core."""
        before = cpu_seconds(self.daemon.process.pid)
        time.sleep(seconds)
        return (cpu_seconds(self.daemon.process.pid) - before) / seconds
