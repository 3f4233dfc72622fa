"""The class that Ray runs, and runs again when its process dies."""

import os
import time
import traceback

from ingestd.util.threads import start_thread
from ingestd.util.version import installed_version


class WorkerActor:
    """A worker's process. Ray only runs the constructor, and all later messages go over the link."""

    def __init__(self, index: int, address: tuple[str, int], token: bytes, version: str) -> None:
        from ingestd.device.loader import prepare_opencl_environment, use_gpus_of_hip

        use_gpus_of_hip()
        prepare_opencl_environment()
        import ray

        from ingestd.cluster.link import Link

        try:
            if installed_version() != version:
                raise RuntimeError(f"its host has ingestd {installed_version()}, not {version}")
            self._link = Link.dial(address, token)
        except (OSError, RuntimeError):
            # Ray never restarts an actor whose constructor raises. At the first start that is wanted, so that
            # the daemon reports the error. After a restart, exit instead, so that Ray tries again.
            if not ray.get_runtime_context().was_current_actor_reconstructed:
                raise
            traceback.print_exc()
            time.sleep(1)
            os._exit(1)
        start_thread("worker", lambda: self._run_worker(index))

    def _run_worker(self, index: int) -> None:
        try:
            import uvloop

            from ingestd.cluster.worker import work

            time.sleep(uvloop.new_event_loop().run_until_complete(work(index, self._link)))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
