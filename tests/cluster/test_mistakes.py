"""Wrong settings, bad kernels and early stops: the daemon says why, and leaves nothing behind."""

import contextlib
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_config
from ingestd.errors import ConfigError
from ingestd.simulator.streams import make_stream
from tests.cluster.support import Cluster, needs_ray
from tests.harness import TIMEOUT_S, free_address, wait_until
from tests.live.test_faults import SPINNING_KERNEL

OUTPUT = "output: {publish: 'ipc://out'}\n"
ONE, THREE = "input: {endpoints: 'ipc://a'", "input: {endpoints: ['ipc://a', 'ipc://b', 'ipc://c']"


def load(folder, text):
    (folder / "ingestd.yaml").write_text(text)
    return load_config(folder / "ingestd.yaml", SETTINGS_BY_TYPE)


def forwarding(count):
    return f"output: {{forward: {[f'tcp://127.0.0.1:{7000 + port}' for port in range(count)]}}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ONE}}}\n{OUTPUT}cluster: {{workers: 0}}", "cluster.workers"),
        (f"{ONE}}}\n{OUTPUT}cluster: {{address: auto}}", "cluster.workers"),
        (f"{ONE}}}\n{OUTPUT}cluster: {{workers: 2, address: 'ray://head:10001'}}", "the HOST:PORT that"),
        (
            f"{ONE}, socket: sub}}\n{OUTPUT}cluster: {{workers: 2}}",
            "socket: sub an endpoint goes to one worker",
        ),
        (
            f"{ONE}, bind: true}}\n{OUTPUT}cluster: {{workers: 2}}",
            "bind: true an endpoint goes to one worker",
        ),
        (
            f"{ONE}, connections: 3}}\n{forwarding(1)}cluster: {{workers: 2}}",
            "list 2, or one for each of their 6",
        ),
    ],
)
def test_a_wrong_section_is_refused(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "endpoints", "ports", "cpus"),
    [
        (f"{THREE}, socket: sub, cpus: [4, 5, 6]}}\n{forwarding(3)}", ["ac", "b"], [[0, 1], [2]], [4, 6]),
        (f"{THREE}, cpus: [4, 5]}}\n{forwarding(2)}", ["abc", "abc"], [[0], [1]], [4, 5]),
        (
            f"{ONE}, connections: 2, cpus: [1, 2, 3, 4]}}\n{forwarding(4)}",
            ["a", "a"],
            [[0, 1], [2, 3]],
            [1, 3],
        ),
    ],
)
def test_endpoints_forward_addresses_and_cpus_are_shared_out(tmp_path, text, endpoints, ports, cpus):
    config = load(tmp_path, text + "cluster: {workers: 2}")
    shares = [config.for_worker(index) for index in range(2)]
    assert ["".join(str(one)[-1] for one in share.input.endpoints) for share in shares] == endpoints
    assert [[one.port - 7000 for one in share.output.forward] for share in shares] == ports
    assert [share.input.cpus[0] for share in shares] == cpus


def test_a_single_daemon_needs_no_ray_and_a_cluster_says_how_to_get_it(start_daemon):
    without_ray = [
        sys.executable,
        "-c",
        "import sys; sys.modules['ray'] = None; import ingestd.__main__ as m; m.main()",
    ]
    assert start_daemon(command=without_ray).stop() == 0
    daemon = start_daemon(command=without_ray, cluster={"workers": 2}, wait=False)
    assert daemon.process.wait(TIMEOUT_S) == 1
    assert "pip install '.[cluster]'" in daemon.log


@needs_ray
def test_a_kernel_that_does_not_compile_on_a_worker_is_a_bad_configuration(tmp_path):
    (tmp_path / "own.cl").write_text("kernel void mark(BATCH, global uint *marks) {\n marks[0] = nothing; }")
    analyses = {"own": {"type": "kernel", "file": "own.cl", "outputs": {"marks": {}}}}
    with Cluster(tmp_path, 1, analyses=analyses, wait=False) as cluster:
        assert cluster.process.wait(TIMEOUT_S) == 78
        assert cluster.processes() == {}
        assert "ingestd: worker 0, on " in cluster.log
        assert f" {tmp_path}/own.cl:2:" in cluster.log.replace("\n", " ")


def has_started(part, cluster):
    for pid, line in cluster.processes().items():
        with contextlib.suppress(OSError):
            if part in line and (part == "gcs_server" or "pyopencl" in Path(f"/proc/{pid}/maps").read_text()):
                return True
    return False


@needs_ray
@pytest.mark.parametrize("part", ["gcs_server", "WorkerActor"])
def test_a_stop_during_the_start_is_clean(tmp_path, part):
    with Cluster(tmp_path, 1, wait=False) as cluster:
        wait_until(lambda: has_started(part, cluster), part)
        assert cluster.stop(signal.SIGTERM) == 0
        assert cluster.processes() == {}


@needs_ray
def test_an_address_where_no_ray_answers_is_named_at_once(tmp_path):
    address = free_address().removeprefix("tcp://")
    with Cluster(tmp_path, 1, address=address, wait=False) as cluster:
        assert cluster.process.wait(TIMEOUT_S) == 1
        assert re.search(f"cannot join the Ray cluster at {address}: .*refused; start it", cluster.log)


@needs_ray
@pytest.mark.timeout(240)
def test_a_hung_device_costs_its_frames_and_the_worker_is_restarted(tmp_path):
    (tmp_path / "spin.cl").write_text(SPINNING_KERNEL)
    spin = {"type": "kernel", "file": "spin.cl", "outputs": {"turns": {}}, "work_items": 1}
    frames = np.ones((4, 8, 8), np.uint16)
    # A kernel that never ends is not something to do to a GPU that others may share.
    with Cluster(tmp_path, 1, device="cpu", analyses={"spin": spin}, device_timeout=8) as cluster:
        [before] = cluster.workers()
        outcome = cluster.run(make_stream("dectris-v2", frames * 777, series=1).messages())
        assert outcome.counts("received", "dropped", "failed") == (4, 4, [[0, 3]])
        cluster.wait_for_restart(before)
        assert cluster.run(make_stream("dectris-v2", frames, series=2).messages()).ledger["complete"]
        assert re.search("worker 0: .* has hung", cluster.log)
