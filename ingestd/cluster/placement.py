"""All use of Ray: starting or joining a cluster, and placing and restarting an actor for each worker."""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import socket
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

from ingestd.cluster.actor import WorkerActor
from ingestd.cluster.reaper import RayReaper
from ingestd.config.schema import Cluster
from ingestd.errors import UserError
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import Worker
from ingestd.util.version import installed_version

_LOOPBACK = "127.0.0.1"
# The smallest object store that Ray allows. ingestd puts nothing into it.
_OBJECT_STORE_BYTES = 80 << 20
# Ray puts sockets deep in its folder, and their paths are limited to 107 bytes.
_MAX_FOLDER_LENGTH = 16
_START_S = 30.0
_SHUTDOWN_S = 3.0
_NODE_CHECK_S = 2.0
_ANSWER_S = 10.0
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would take SIGTERM for a crash, and abort three seconds later.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    # With this off, Ray keeps a loopback address as given. Otherwise it would look for the host's own address
    # by finding a route to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_LOCAL_ENVIRONMENT = {
    # Ray's loopback ports are open to every user of the host, so require a token.
    "RAY_AUTH_MODE": "token",
    # Switch off Ray's memory monitor. On a host with little free memory it would kill a worker for its ring,
    # whose size the user has chosen.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_metrics_collection": "0",
}

logger = logging.getLogger(__name__)
log = RateLimitedLog(logger)


class Placement:
    def __init__(self, settings: Cluster, wants_gpu: bool) -> None:
        self._settings = settings
        self._wants_gpu = wants_gpu
        self._actors: list[Any] = []
        self._reaper: RayReaper | None = None
        self._ray: Any = None
        # Ray's processes die with the thread that started them, so Ray is called from one long-lived thread.
        self._thread = Worker("ray")

    async def open(self) -> str:
        """Start or join a Ray cluster. Returns the address at which its nodes reach this host."""
        return await asyncio.wrap_future(self._thread.submit(self._open))

    async def place(self, address: tuple[str, int], token: bytes) -> None:
        """Start an actor for each worker, and wait until Ray has started them all."""
        starts = await asyncio.wrap_future(self._thread.submit(lambda: self._place(address, token)))
        for index, start in enumerate(starts):
            try:
                await start
            except self._ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                raise UserError(
                    f"worker {index} did not start: {cause}; every node needs this version of ingestd, "
                    f"and must reach {address[0]} on any port"
                ) from error

    def restart(self, index: int) -> None:
        """Kill a worker so that Ray restarts it.

        This is for a worker that hangs, which Ray does not notice.
        """
        self._thread.submit(lambda: self._ray.kill(self._actors[index], no_restart=False))

    async def watch_node(self, is_in_doubt: Callable[[], bool]) -> None:
        """Raise if Ray's node on this host dies, since Ray then restarts no worker.

        Ray is asked only while `is_in_doubt()` is true.
        """
        while True:
            await asyncio.sleep(_NODE_CHECK_S)
            if is_in_doubt() and not await asyncio.wrap_future(self._thread.submit(self._is_node_alive)):
                raise UserError("cluster: Ray's node on this host has died, so no worker can be restarted")

    def _is_node_alive(self) -> bool:
        own = self._ray.get_runtime_context().get_node_id()
        return any(node["Alive"] for node in self._ray.nodes() if node["NodeID"] == own)

    async def close(self) -> None:
        if self._settings.address is None:
            # Let a local cluster finish starting. If its processes are killed while `ray.init` waits for
            # them, Ray can keep the GIL for a minute, and then ends this process with status 1.
            await asyncio.wait([asyncio.wrap_future(self._thread.submit(lambda: None))], timeout=_START_S)
        await asyncio.wait([asyncio.wrap_future(self._thread.submit(self._close))], timeout=_SHUTDOWN_S)
        if self._reaper:
            self._reaper.reap()

    def _open(self) -> str:
        address = self._settings.address
        os.environ |= _ENVIRONMENT
        if address is None:
            os.environ |= _LOCAL_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        try:
            import ray
        except ModuleNotFoundError as error:
            raise UserError(
                "`cluster` needs Ray: run pip install '.[cluster]' in ingestd's source folder"
            ) from error
        self._ray = ray
        # Send Ray's reports of dead workers to our log. Ray would print them to stdout, in colour.
        self._ray._private.worker.print_to_stdstream = _log_for_ray
        quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
        try:
            if address and address != "auto":
                # Probe the address first: if nothing answers, `ray.init` would retry for minutes without a
                # word.
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _ANSWER_S).close()
            with warnings.catch_warnings(action="ignore"):
                self._ray.init(
                    **(quiet | (self._local_options() if address is None else {"address": address}))
                )
        except Exception as error:
            doing = "start a local Ray cluster" if address is None else f"join the Ray cluster at {address}"
            remedy = "" if address is None else "; start it with `ray start`, with a node on this host"
            raise UserError(f"cluster: cannot {doing}: {str(error).strip().rstrip('.')}{remedy}") from error
        return _LOOPBACK if address is None else str(self._ray.util.get_node_ip_address())

    def _local_options(self) -> dict[str, Any]:
        from ray._private.node import Node

        # Keep Ray from starting its API server. Even with the dashboard and usage reports off, that process
        # asks cloud metadata services where it runs. No setting stops that, and ingestd does not need it.
        assert hasattr(Node, "start_api_server"), "this version of Ray starts its API server in another way"
        # The autoscaler and the log monitor are not needed either, and would cost a process each.
        for step in ("start_api_server", "start_monitor", "start_log_monitor"):
            setattr(Node, step, lambda node, **_: setattr(node, "_webui_url", ""))
        is_short = len(tempfile.gettempdir()) <= _MAX_FOLDER_LENGTH
        folder = tempfile.mkdtemp(prefix="ingestd-", dir=None if is_short else "/tmp")
        self._reaper = RayReaper(folder)
        return {
            "address": "local",
            "num_cpus": self._settings.workers,
            # If Ray detected a TPU, or something that looks like one, it would query Google's metadata
            # service.
            "resources": {"TPU": 0},
            "include_dashboard": False,
            "object_store_memory": _OBJECT_STORE_BYTES,
            "_node_ip_address": _LOOPBACK,
            # Ray makes its folder accessible to all users, so put it inside our private folder.
            "_temp_dir": f"{folder}/ray",
        }

    def _place(self, address: tuple[str, int], token: bytes) -> list[Any]:
        workers, resources = self._settings.workers, self._ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if self._wants_gpu else 0
        if 0 < gpus < workers:
            logger.warning("cluster: %d workers share the %d GPU(s) that Ray has", workers, gpus)
        actor = self._ray.remote(WorkerActor).options(
            num_gpus=_share(gpus, workers),
            num_cpus=_share(int(resources.get("CPU", 0)), workers),
            scheduling_strategy="SPREAD",
            max_restarts=-1,
        )
        self._actors = [actor.remote(index, address, token, installed_version()) for index in range(workers)]
        return [one.__ray_ready__.remote() for one in self._actors]

    def _close(self) -> None:
        if self._ray:
            for actor in self._actors:
                with contextlib.suppress(Exception):
                    self._ray.kill(actor)
            self._ray.shutdown()


def _log_for_ray(report: dict[str, Any], **_: object) -> None:
    log.warn("ray", f"Ray: {' '.join(report['lines'])}")


def _share(units: int, workers: int) -> float:
    """How much of a GPU or CPU each worker reserves: a whole one, or the fraction that lets all fit.

    Ray counts resources in steps of 1e-4.
    """
    return math.floor(1e4 / math.ceil(workers / units)) / 1e4 if units else 0
