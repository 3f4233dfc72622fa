"""The daemon as a process, with plain pyzmq peers on both sides."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import yaml
import zmq

from testbed.launch import launch

TIMEOUT_S = 90
DEVICE = os.environ.get("INGESTD_TEST_DEVICE", "auto")
IMAGES_AND_STATS = {"stats": {"type": "stats"}, "image": {"type": "image"}}


def _own_ports():
    """Below those that Linux hands out, and apart from other workers', so none is taken before its bind."""
    first = 10_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20)
    return (first + count % 1000 for count in itertools.count(os.getpid() * 97))


_ports = _own_ports()


def free_address():
    for port in itertools.islice(_ports, 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"tcp://127.0.0.1:{port}"
    raise AssertionError("no port is free")


def cpu_seconds_by_thread(pid):
    """By thread name, from the scheduler's own nanoseconds."""
    seconds = Counter()
    for task in Path(f"/proc/{pid}/task").iterdir():
        name = (task / "comm").read_text().strip()
        seconds[name] += int((task / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def decode(parts):
    """The result format, read with NumPy alone."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    header = json.loads(parts[1], parse_constant=refuse)
    arrays = {
        entry["name"]: np.frombuffer(part, entry["dtype"]).reshape(entry["shape"])
        for entry, part in zip(header.get("arrays", []), parts[2:], strict=True)
    }
    return parts[0].decode(), header, arrays


@dataclass
class Outcome:
    """All that was published of one series."""

    start: dict
    ledger: dict = None
    results: dict = field(default_factory=lambda: defaultdict(list))
    summaries: dict = field(default_factory=lambda: defaultdict(list))

    def _of(self, messages, channel):
        chosen = [entry for entry in messages if channel in (None, entry[0]["channel"])]
        assert len({header["channel"] for header, _ in chosen}) <= 1, "name the channel"
        return chosen

    def result(self, name, channel=None):
        """An analysis's arrays, joined over batches in the order of publication."""
        messages = self._of(self.results[name], channel)
        assert messages, f"no result of {name}; ledger: {self.ledger}"
        return {
            entry["name"]: np.concatenate([arrays[entry["name"]] for _, arrays in messages])
            if entry["per_frame"] or entry.get("ragged")
            else messages[0][1][entry["name"]]
            for entry in messages[0][0]["arrays"]
        }

    def summary(self, name, channel=None):
        [(_, arrays)] = self._of(self.summaries[name], channel)
        return arrays

    def counts(self, *names):
        return tuple(self.ledger[name] for name in names)


class Daemon:
    """`ingestd run` on a configuration whose sections are the keyword arguments.

    Unless `input` names endpoints, `sender` is a PUSH socket that the daemon has connected to.
    Results are read from `output.push`, and status from `output.publish`.
    """

    def __init__(self, folder, *, env=None, command=None, wait=True, read_results=True, **sections):
        self.folder = folder
        self.context = zmq.Context()
        self.context.linger = 0
        self._sockets = []
        self.config = {"device": DEVICE, "analyses": IMAGES_AND_STATS} | sections
        self.config["ring"] = {"slot_size": "4 MiB", "batch_size": "16 MiB"} | sections.get("ring", {})
        self.config["input"] = dict(sections.get("input", {}))
        if "endpoints" not in self.config["input"]:
            self.sender = self.socket(zmq.PUSH)
            self.sender.bind("tcp://127.0.0.1:*")
            self.config["input"]["endpoints"] = [self.sender.last_endpoint.decode()]
        unique = f"ipc://@ingestd-test-{os.getpid()}-{time.monotonic_ns()}"
        defaults = {"publish": f"{unique}-publish", "push": f"{unique}-push"}
        self.config["output"] = self.output = defaults | sections.get("output", {})
        self.config_file = folder / "ingestd.yaml"
        self.config_file.write_text(yaml.safe_dump(self.config, sort_keys=False))
        self._log_file = folder / "ingestd.log"
        with self._log_file.open("w") as log:
            arguments = ["run", str(self.config_file)]
            options = {"stdout": log, "stderr": log} | ({"env": os.environ | env} if env else {})
            self.process = (
                subprocess.Popen([*command, *arguments], **options)
                if command
                else launch(arguments, **options)
            )
        self._status = self.subscriber("status")
        self.reader = self.connect(zmq.PULL, self.output["push"]) if read_results else None
        self._open = {}
        self._ended, self._saved = deque(), {}
        self._next_seq = defaultdict(int)
        if wait:
            try:
                self.wait_until_connected()
            except BaseException:
                self.close()
                raise

    def wait_until_connected(self):
        if not hasattr(self, "sender"):
            return self.status()
        return self.status(lambda status: all(entry["connected"] for entry in status["connections"]))

    def socket(self, kind, **options):
        made = self.context.socket(kind)
        made.sndtimeo = made.rcvtimeo = TIMEOUT_S * 1000
        made.reconnect_ivl = 10
        for name, value in options.items():
            setattr(made, name, value)
        self._sockets.append(made)
        return made

    def connect(self, kind, address, **options):
        made = self.socket(kind, **options)
        made.connect(address)
        return made

    def subscriber(self, *topics, **options):
        made = self.connect(zmq.SUB, self.output["publish"], **options)
        for topic in topics:
            made.subscribe(topic)
        return made

    @property
    def log(self):
        return self._log_file.read_text()

    def receive(self, source):
        deadline = time.monotonic() + TIMEOUT_S
        while not source.poll(100):
            assert self.process.poll() is None or source.poll(500), f"the daemon has exited:\n{self.log}"
            assert time.monotonic() < deadline, f"no message from the daemon:\n{self.log}"
        return decode(source.recv_multipart())

    def status(self, condition=lambda status: True):
        """The first status from now on that meets the condition. Each new subscription prompts one."""
        asked_at = time.time()
        while True:
            self._status.subscribe("status")
            _, status, _ = self.receive(self._status)
            while self._status.poll(0):
                _, status, _ = self.receive(self._status)
            if status["sent"] >= asked_at and condition(status):
                return status
            assert time.time() < asked_at + TIMEOUT_S, f"timed out on {status}\n{self.log}"
            self._status.poll(10)

    def wait_for_counter(self, name, at_least):
        return self.status(lambda status: status["counters"][name] >= at_least)["counters"]

    def send(self, messages):
        for message in messages:
            self.sender.send_multipart(message)

    def next_outcome(self):
        """Read until a series ends."""
        while not self._ended:
            self._read_message()
        return self._ended.popleft()

    def saved(self, outcome):
        """Read until this series' files are on disk, and return the header that says so."""
        while outcome.ledger["series_uid"] not in self._saved:
            self._read_message()
        saved = self._saved.pop(outcome.ledger["series_uid"])
        assert saved["sent"] >= outcome.ledger["sent"]
        return saved

    def _read_message(self):
        topic, header, arrays = self.receive(self.reader)
        if topic == "status":
            return
        assert header["seq"] == self._next_seq[topic]
        self._next_seq[topic] += 1
        kind, _, name = topic.rstrip("/").partition("/")
        if kind == "start":
            self._open[header["series_uid"]] = Outcome(header)
        elif kind == "end":
            outcome = self._open.pop(header["series_uid"])
            outcome.ledger = header
            assert header["received"] == sum(outcome.counts("processed", "dropped", "corrupt", "duplicate"))
            self._ended.append(outcome)
        elif kind == "saved":
            self._saved[header["series_uid"]] = header
        else:
            outcome = self._open[header["series_uid"]]
            (outcome.results if kind == "result" else outcome.summaries)[name].append((header, arrays))

    def run(self, messages):
        self.send(messages)
        return self.next_outcome()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(TIMEOUT_S)

    def close(self):
        self.process.kill()
        self.process.wait()
        for made in self._sockets:
            made.close()
        self.context.term()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        log = self.log
        self.close()
        if "PYTEST_CURRENT_TEST" in os.environ or any(exception):
            print(log[-20_000:])
        assert "Traceback" not in log, log
