"""Kills what is left of a local Ray cluster and removes its folder, however the daemon has ended.

If the daemon is killed, or stops while Ray's agents are starting, the agents live on for a minute. This file
is therefore run as a separate process, which acts when its stdin closes. It imports nothing of ingestd.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

_MARK = "INGESTD_RAY_FOLDER"
_PATIENCE_S = 3.0


class RayReaper:
    """Starts the reaper, and marks all later children of this process with an environment variable."""

    def __init__(self, folder: str) -> None:
        command = [sys.executable, "-I", "-S", __file__, folder]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        # Without SPT_NOENV, Ray's processes would overwrite their environment, and so the mark, with their
        # process titles.
        os.environ.update({_MARK: folder, "SPT_NOENV": "1"})

    def reap(self) -> None:
        """Have the reaper kill the marked processes now, and wait until it is done."""
        self._process.communicate()


def _marked(folder: str) -> list[int]:
    mark, found = os.fsencode(f"{_MARK}={folder}"), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


def _main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.read()
    deadline = time.monotonic() + _PATIENCE_S
    while (left := _marked(folder)) and time.monotonic() < deadline:
        for process_id in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process_id, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1])
