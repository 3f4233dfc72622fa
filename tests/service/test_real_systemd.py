"""The unit under a real systemd, in a container of the test's own. The service's tutorial installs it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ingestd
from tests.docs.pages import steps
from tests.epics.support import HAS_P4P, LOOPBACK
from tests.harness import TIMEOUT_S, wait_until

pytestmark = pytest.mark.skipif(
    not os.environ.get("INGESTD_TEST_SYSTEMD"),
    reason="boots a container as root; set INGESTD_TEST_SYSTEMD=1 to allow it",
)

UNSHARE = ["unshare", "--fork", "--kill-child", "--pid", "--mount", "--cgroup", "--net", "--ipc", "--uts"]
INGESTD = [sys.executable, "-m", "ingestd"]
UNIT = "ingestd@eiger"
CONFIG = "/etc/ingestd/eiger.yaml"
ON_LOOPBACK = [f"{name}={value}" for name, value in LOOPBACK.items()]
ASK_PV = "from p4p.client.thread import Context; print(+Context('pva').get('EIGER:Written', timeout=60))"
ASK_STATUS = (
    "import urllib.request as web; print(web.urlopen('http://127.0.0.1:8560/status').read().decode())"
)
QUICK = "[Service]\nWatchdogSec=5\nTimeoutAbortSec=0.1\nRestartSec=0\n"
FILES = {
    "etc/ingestd/mine.py": "def analyse(batch):\n    return {'top': batch.pixels.max(axis=(1, 2))}\n",
    "etc/ingestd/bad.yaml": "inptu: {}\n",
    "etc/systemd/system/test.target": "[Unit]\nWants=systemd-journald.service\n",
    "etc/systemd/system/sysinit.target": "[Unit]\nDefaultDependencies=no\n",
    "etc/systemd/system/basic.target": "[Unit]\nDefaultDependencies=no\n",
    "etc/systemd/system/network-online.target": "[Unit]\n",
    "etc/systemd/journald.conf": "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n",
    "etc/systemd/system/ingestd@.service.d/quick.conf": QUICK,
    "etc/systemd/system/ingestd@.service.d/epics.conf": f"[Service]\nEnvironment={' '.join(ON_LOOPBACK)}\n",
}


class Container:
    def __init__(self, init_pid):
        self._enter = ["nsenter", f"--target={init_pid}", "--pid", "--mount", "--net", "--ipc", "--uts"]
        self.root = Path(f"/proc/{init_pid}/root")

    def run(self, *command, check=True, timeout=TIMEOUT_S):
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        done = subprocess.run(
            [*self._enter, *command], capture_output=True, text=True, env=env, timeout=timeout, check=False
        )
        assert not (check and done.returncode), f"{command}: {done.stderr}\n{self.journal()}"
        return done.stdout.strip()

    def show(self, name, unit=UNIT):
        return self.run("systemctl", "show", "--value", f"--property={name}", unit)

    def journal(self, *filters):
        return self.run("journalctl", "--output=cat", *filters, check=False)


@contextlib.contextmanager
def own_cgroup():
    """Below this process's, so that the container's systemd sees and arranges nothing else."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    top = next((fields[1] for fields in mounts if fields[2] == "cgroup2"), None)
    if top is None:
        pytest.skip("no cgroup2 hierarchy is mounted")
    ours = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    group = Path(top, ours, f"ingestd-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        yield group
    finally:
        wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text(), "the container to end")
        for folder, _, _ in os.walk(group, topdown=False):
            Path(folder).rmdir()


@pytest.fixture
def container(tmp_path):
    if not (Path("/lib/systemd/systemd").exists() and shutil.which("unshare")):
        pytest.skip("systemd or unshare is not installed")
    if refusal := subprocess.run([*UNSHARE, "true"], capture_output=True, text=True, check=False).stderr:
        pytest.skip(refusal)
    (tmp_path / "memory").mkdir()
    for name, text in FILES.items():
        (tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "files" / name).write_text(text)
    places = [Path(ingestd.__file__).parents[1], Path(sys.prefix), Path(sys.base_prefix)]
    elsewhere = [place for place in places if place.stat().st_dev != Path("/").stat().st_dev]
    boot = [*UNSHARE, Path(__file__).with_name("boot.sh"), tmp_path, *elsewhere]

    with own_cgroup() as group:
        in_group = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
        with subprocess.Popen([*in_group, *boot], stdin=subprocess.DEVNULL, start_new_session=True) as outer:

            def booted_init():
                assert outer.poll() is None, "the container did not boot"
                members = group / "init.scope/cgroup.procs"
                for pid in members.read_text().split() if members.exists() else ():
                    if Path(f"/proc/{pid}/root/run/systemd/private").exists():
                        return pid
                return None

            try:
                yield Container(wait_until(booted_init, "systemd"))
            finally:
                outer.kill()


def follow_the_tutorial(container, folder):
    """This installation stands in for the one that the page makes with pip, which would need the network.

    The picture is left in `folder`, from where `make pictures` copies it.
    """
    container.run("ln", "--symbolic", "--no-target-directory", sys.prefix, "/opt/ingestd")
    *commands, (language, plot) = steps("service")
    assert [language for language, _ in commands] == ["sh"] * len(commands) and language == "python"
    printed = container.run("sh", "-ec", "".join(text for _, text in commands), timeout=3 * TIMEOUT_S)
    assert "/var/lib/ingestd/eiger/first_master.h5" in printed.splitlines()
    assert "20 received, 20 processed" in printed
    container.run("env", "--chdir=/run", "/opt/ingestd/bin/python", "-c", plot + "assert len(frames) == 20")
    shutil.copy(container.root / "run/service.png", folder)


@pytest.mark.timeout(300)
def test_the_installed_unit_from_start_to_stop(container, tmp_path):
    run, show = container.run, container.show
    follow_the_tutorial(container, tmp_path)
    assert show("UnitFileState") == "enabled"

    pid = show("MainPID")
    process = dict(line.split(":", 1) for line in run("cat", f"/proc/{pid}/status").splitlines())
    assert set(process["Uid"].split()) == {run("id", "-u", "ingestd")} != {"0"}
    assert [int(process[name], 16) for name in ("CapBnd", "NoNewPrivs", "Seccomp")] == [0, 1, 2]
    assert run("ls", "/var/cache/ingestd/eiger")
    wait_until(lambda: "20 processed" in show("StatusText"), "the status line")
    wait_until(lambda: "is saved: 20 written" in container.journal(f"--unit={UNIT}"), "the files")

    run("sed", "-i", "s|totals: {type: stats}|python: {function: mine.py:analyse}|", CONFIG)
    run("systemctl", "reload", UNIT)
    wait_until(lambda: "reloaded: config" in container.journal(f"--unit={UNIT}"), "the reload")
    wait_until(lambda: show("ActiveState") == "active", "the end of the reload")
    assert json.loads(run(sys.executable, "-c", ASK_STATUS))["last_reload"]["outcome"] == "applied"
    assert (show("MainPID"), show("NRestarts")) == (pid, "0")
    run(*INGESTD, "simulate", "--shape=64x64", "--count=30")
    wait_until(lambda: ", complete: 30 received" in container.journal(f"--unit={UNIT}"), "the function")

    run("sed", "-i", "s|tcp://127.0.0.1:5560|ipc:///run/ingestd/eiger/results|", CONFIG)
    if HAS_P4P:
        run("sh", "-c", f"echo 'epics: {{prefix: \"EIGER:\"}}' >> {CONFIG}")
    run("sh", "-c", f"kill -STOP {pid}")
    wait_until(lambda: (show("NRestarts"), show("ActiveState")) == ("1", "active"), "the watchdog's restart")
    assert "Watchdog timeout" in container.journal()
    assert run("stat", "--format=%A %G", "/run/ingestd/eiger/results") == "srwxrwx--- ingestd"
    if HAS_P4P:
        assert run("env", *ON_LOOPBACK, sys.executable, "-c", ASK_PV) == "0"
    run("systemctl", "stop", UNIT)
    assert (show("Result"), show("ExecMainStatus")) == ("success", "0")
    assert "not writable" not in container.journal()

    run("systemctl", "start", "ingestd@bad", check=False)
    verdict = [show(name, "ingestd@bad") for name in ("ActiveState", "ExecMainStatus", "NRestarts")]
    assert verdict == ["failed", "78", "0"]
    wait_until(lambda: "did you mean 'input'" in container.journal("--priority=err"), "the error")
