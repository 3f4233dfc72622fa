"""systemd's side of the notify socket and of the journal, played by the test."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

from ingestd.service import systemd
from ingestd.simulator.streams import make_stream
from tests.harness import TIMEOUT_S, wait_until

WATCHDOG_S = 1
FRAMES = np.ones((1, 16, 16), np.uint16)
# It ends by itself after minutes, lest a device that outlives the process be held for ever.
SPINS_ON_777 = """
kernel void spin(BATCH, global uint *turns)
{
    const Batch batch = OPEN_BATCH;
    if (get_global_id(0) == 0 && read_pixel(&batch, get_global_id(1), 0).value == 777)
        for (ulong turn = 0; turn < 1UL << 36; turn++)
            atomic_inc(turns);
}
"""
SPIN = {"spin": {"type": "kernel", "file": "spin.cl", "outputs": {"turns": {}}}}


class Manager:
    def __init__(self, listener, address):
        self._listener = listener
        self.seen = []
        self.env = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": str(WATCHDOG_S * 10**6)}

    def receive(self, timeout=TIMEOUT_S):
        self._listener.settimeout(timeout)
        self.seen.append(dict(line.split("=", 1) for line in self._listener.recv(4096).decode().split("\n")))
        return self.seen[-1]

    def expect(self, key, pattern=""):
        deadline = time.monotonic() + TIMEOUT_S
        while key not in (message := self.receive()) or not re.search(pattern, message[key]):
            assert time.monotonic() < deadline, f"no {key} with {pattern!r} in {self.seen[-10:]}"
        return message

    def pending(self):
        first = len(self.seen)
        with contextlib.suppress(BlockingIOError):
            while True:
                self.receive(timeout=0)
        return self.seen[first:]

    def expect_to_be_fed_beyond_the_period(self):
        self.pending()
        until = time.monotonic() + 1.5 * WATCHDOG_S
        while time.monotonic() < until:
            self.expect("WATCHDOG")
        self.expect("WATCHDOG")


@contextlib.contextmanager
def listening(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(address.replace("@", "\0"))
        yield Manager(listener, address)


@pytest.fixture
def manager():
    with listening(f"@ingestd-notify-{os.getpid()}-{time.monotonic_ns()}") as made:
        yield made


def blocks_hangups(process):
    mask = re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(mask, 16) & 1 << (signal.SIGHUP - 1)


def test_start_watchdog_reload_and_stop(start_daemon, manager):
    sections = {"output": {"queue_size": "1 KiB"}, "shutdown_timeout": 0.5}
    daemon = start_daemon(env=manager.env, wait=False, read_results=False, **sections)
    wait_until(lambda: blocks_hangups(daemon.process), "SIGHUP to be blocked")
    while "READY" not in manager.receive():
        daemon.process.send_signal(signal.SIGHUP)
    assert "starting" in manager.seen[0]["STATUS"]
    assert not any("WATCHDOG" in message for message in manager.seen)
    with socket.socket(socket.AF_UNIX) as reader:
        reader.connect(daemon.output["publish"].replace("ipc://@", "\0"))
    # The signals of the start are answered once it is over.
    manager.expect("RELOADING")
    assert manager.expect("READY")["STATUS"] == "reload unchanged"

    daemon.send(make_stream("dectris-v2", FRAMES, count=10).messages())
    manager.expect("STATUS", r"^\d+ frames/s, [\d.]+ MB/s, ring \d/8, 1/1 connected, \d+ processed, config")

    # Nobody reads output.push, so these frames are held back, which is no reason for a restart.
    daemon.send(make_stream("dectris-v2", FRAMES, count=10, series=2).messages())
    daemon.wait_for_counter("received", 20)
    manager.expect_to_be_fed_beyond_the_period()
    assert daemon.status()["counters"]["processed"] < 20

    for analyses, outcome in (({"stats": None}, "applied"), ({"nonsense": None}, "refused")):
        daemon.config_file.write_text(yaml.safe_dump(daemon.config | {"analyses": analyses}))
        manager.pending()
        before_us = time.monotonic_ns() // 1000
        daemon.process.send_signal(signal.SIGHUP)
        assert before_us <= int(manager.expect("RELOADING")["MONOTONIC_USEC"]) <= time.monotonic_ns() // 1000
        assert manager.expect("READY")["STATUS"] == f"reload {outcome}"
    manager.expect("STATUS", "last reload refused")

    daemon.process.terminate()
    assert int(manager.expect("STOPPING")["EXTEND_TIMEOUT_USEC"]) > 0.5e6
    daemon.process.send_signal(signal.SIGHUP)
    assert daemon.process.wait(TIMEOUT_S) == 0
    assert not any("READY" in message for message in manager.pending())


def test_a_hung_device_starves_the_watchdog_and_then_ends_the_daemon(start_daemon, manager, tmp_path):
    (tmp_path / "spin.cl").write_text(SPINS_ON_777)
    # On a CPU, so that a desktop's GPU is never held.
    daemon = start_daemon(env=manager.env, analyses=SPIN, device="cpu", device_timeout=6, wait=False)
    manager.expect("READY")
    assert daemon.run(make_stream("dectris-v2", FRAMES).messages()).ledger["complete"]
    manager.expect_to_be_fed_beyond_the_period()

    daemon.send(make_stream("dectris-v2", FRAMES * 777, series=2).messages())
    # Status lines go on, about one a second, with no sign of life between them.
    while any("WATCHDOG" in message or "STOPPING" in message for message in manager.seen[-3:]):
        assert "STOPPING" not in manager.receive(), "it was fed to the end"
    starved_from = len(manager.seen)
    manager.expect("STATUS", "has hung")
    assert not any("WATCHDOG" in message for message in manager.seen[starved_from:])
    assert daemon.process.wait(TIMEOUT_S) == 1
    assert daemon.next_outcome().counts("dropped", "complete") == (1, False)


def test_the_watchdogs_signal_ends_the_daemon_and_logs_its_stacks(start_daemon, tmp_path):
    daemon = start_daemon()
    resource.prlimit(daemon.process.pid, resource.RLIMIT_CORE, (0, 0))
    # A source that no cache has, so that the driver's compiler runs again after the start.
    (tmp_path / "spin.cl").write_text(SPINS_ON_777.replace("777", str(time.time_ns() % 10**9)))
    daemon.config_file.write_text(yaml.safe_dump(daemon.config | {"analyses": SPIN}))
    daemon.process.send_signal(signal.SIGHUP)
    assert daemon.status(lambda status: status["last_reload"])["last_reload"]["outcome"] == "applied"
    assert daemon.stop(signal.SIGABRT) == -signal.SIGABRT
    assert "Fatal Python error: Aborted" in daemon.log


def test_a_start_gets_more_time_only_while_it_computes(tmp_path):
    # In a process of its own, where no other test's threads use the CPU.
    script = """
import select, sys
from ingestd.service import systemd
systemd.EXTENSION_INTERVAL_S = 0.1
notifier = systemd.Systemd()
with notifier.extending_timeout():
    while not select.select([sys.stdin], [], [], 0)[0]:
        pass
    for step in ("stuck", "still stuck"):
        select.select([], [], [], 0.6)
        notifier.status(step)
"""
    with listening(str(tmp_path / "notify")) as manager:
        command = [sys.executable, "-c", script]
        with subprocess.Popen(command, env=os.environ | manager.env, stdin=subprocess.PIPE) as process:
            for _ in range(3):
                assert manager.receive() == {"EXTEND_TIMEOUT_USEC": str(systemd.EXTENSION_S * 10**6)}
            process.stdin.close()
            manager.expect("STATUS", "^stuck")
            assert manager.receive() == {"STATUS": "still stuck"}


def test_a_watchdog_meant_for_another_process_is_not_fed(manager, monkeypatch):
    for name, value in (manager.env | {"WATCHDOG_PID": "1"}).items():
        monkeypatch.setenv(name, value)
    notifier = systemd.Systemd()
    notifier.feed_watchdog()
    notifier.status("two\nREADY=1")
    assert manager.pending() == [{"STATUS": "two READY=1"}]


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.parametrize("to_journal", [False, True])
def test_a_bad_configuration_is_logged_in_each_form(tmp_path, manager, log_format, to_journal):
    (tmp_path / "bad.yaml").write_text("input: {endpoints: nowhere}\noutput: {publish: nothing}\n")
    with (tmp_path / "log").open("w") as log:
        facts = os.fstat(log.fileno())
        stream = f"{facts.st_dev}:{facts.st_ino + (not to_journal)}"
        command = [sys.executable, "-m", "ingestd", "run", tmp_path / "bad.yaml", "--log-format", log_format]
        env = os.environ | manager.env | {"JOURNAL_STREAM": stream}
        assert subprocess.run(command, stderr=log, env=env, check=False).returncode == 78
    lines = (tmp_path / "log").read_text().splitlines()
    assert {line.startswith("<3>") for line in lines} == {to_journal}
    text = "\n".join(line.removeprefix("<3>") for line in lines)
    if log_format == "json":
        entry = json.loads(text)
        assert (list(entry), entry["level"]) == (["time", "level", "logger", "message"], "error")
    assert "input.endpoints" in text and "output.publish" in text
    messages = manager.pending()
    assert "input.endpoints" in messages[-1]["STATUS"]
    assert not any("READY" in message for message in messages)
