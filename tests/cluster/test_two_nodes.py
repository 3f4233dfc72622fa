"""A Ray cluster of two hosts: network namespaces joined by a cable, one without the calibration files."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zmq

from ingestd.simulator.streams import make_stream
from tests.calibration.test_poni import PLACE, write_spline
from tests.cluster.network import attempts_to_leave, ip
from tests.cluster.support import Cluster, assert_same, needs_ray
from tests.harness import TIMEOUT_S, Daemon, random_frames, wait_until

pytestmark = [needs_ray, pytest.mark.timeout(300)]

NEAR, FAR, PORT = "10.77.0.1", "10.77.0.2", 6379
SHAPE = (30, 40)
# `ray start` looks for a route to a public name server to learn its address, even when it is given one.
RAY_THAT_KNOWS_ITS_ADDRESS = """
import os, sys, ray._private.services
ray._private.services.get_node_ip_address = lambda *_: sys.argv[-1].partition("=")[2]
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # and so do its agents
from ray.scripts.scripts import main
main()
"""


@contextlib.contextmanager
def host(*namespaces, then="true"):
    """Yields the process id of a shell in new namespaces. All that runs in them ends with it."""
    script = f"{then} && echo $0 && read -r _"
    command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *namespaces, "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        assert shell.stdout.readline()
        yield Path(f"/proc/{shell.pid}/task/{shell.pid}/children").read_text().strip()


def run_on(pid, *command, env=None):
    arguments = ["nsenter", "--all", "--target", pid, f"--wd={Path.cwd()}", *map(str, command)]
    with tempfile.TemporaryFile("w+") as log:
        status = subprocess.run(arguments, env=env, stdout=log, stderr=log, timeout=TIMEOUT_S).returncode
        log.seek(0)
        assert status == 0, log.read()


@pytest.fixture
def ray_cluster(tmp_path, is_isolated):
    """Yields the environment that joins it. The far node sees an empty folder in the place of `tmp_path`."""
    if not (is_isolated and shutil.which("ip")):
        pytest.skip("needs root, and iproute2")
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home,
        host() as near,
        host("--net", "--uts", then=f"hostname far && mount -t tmpfs none {tmp_path}") as far,
    ):
        ip("link", "add", "near", "type", "veth", "peer", "name", "far", "netns", far)
        ip("address", "add", f"{NEAR}/24", "dev", "near")
        ip("link", "set", "near", "up")
        run_on(far, "sh", "-c", f"ip address add {FAR}/24 dev far && ip link set far up && ip link set lo up")
        # As docs/how-to/cluster.md says: with this file, Ray does not ask the clouds' metadata services.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        caches = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))}
        nodes_env = os.environ | env | caches | {"HOME": home}
        start = [sys.executable, "-c", RAY_THAT_KNOWS_ITS_ADDRESS, "start", "--num-cpus=1", "--num-gpus=0"]
        start += ["--object-store-memory=80000000", '--resources={"TPU": 0}']
        head = ["--head", f"--port={PORT}", "--include-dashboard=false", f"--temp-dir={home}"]
        run_on(near, *start, *head, f"--node-ip-address={NEAR}", env=nodes_env)
        run_on(far, *start, f"--address={NEAR}:{PORT}", f"--node-ip-address={FAR}", env=nodes_env)
        yield env, far


def test_a_worker_on_another_host_needs_no_files_and_gives_the_same(tmp_path, ray_cluster):
    env, far = ray_cluster
    attempts_of_ray = attempts_to_leave()
    (tmp_path / "detector").mkdir()
    write_spline(tmp_path / "detector/ccd.spline", 1.0)
    (tmp_path / "geometry.poni").write_text(f"SplineFile: {tmp_path}/detector/ccd.spline\n{PLACE}")
    np.save(tmp_path / "mask.npy", np.eye(*SHAPE))
    run_on(far, "test", "!", "-e", tmp_path / "mask.npy")
    sections = {
        "corrections": {"mask": "mask.npy"},
        "analyses": {"stats": {}, "accumulate": {}, "azimuthal": {"poni": "geometry.poni", "bins": 20}},
    }
    frames = random_frames(SHAPE, "int16", 9) - 3
    stream = make_stream("dectris-v2", frames, count=200, mask=np.eye(*SHAPE)[::-1])
    with Daemon(tmp_path, **sections) as single:
        reference = single.run(stream.messages())

    sections["input"] = {"endpoints": f"tcp://{NEAR}:31001", "connections": 2}
    with Cluster(tmp_path, 2, address=f"{NEAR}:{PORT}", env=env, **sections) as cluster:
        cluster.sender = cluster.socket(zmq.PUSH)
        cluster.sender.bind(sections["input"]["endpoints"])
        cluster.wait_until_connected()
        assert_same(cluster.run(stream.messages()), reference)

        workers = {worker["host"] == "far": worker for worker in cluster.workers()}
        assert workers[True]["counters"]["processed"] > 50 and workers[False]["counters"]["processed"] > 50
        assert cluster.stop() == 0
    assert attempts_to_leave() == attempts_of_ray
    # The Ray cluster is left running, and the workers are not.
    processes = Path(f"/proc/{far}/root/proc")
    wait_until(lambda: not (processes / str(workers[True]["pid"])).exists(), "the far worker to end")
    assert any(name.read_text() == "raylet\n" for name in processes.glob("[0-9]*/comm"))
