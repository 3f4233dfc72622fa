"""Ends what is left of a local Ray cluster, however the daemon has ended, and removes its folder.

Ray's agents outlive by a minute a daemon that is killed, or that stops while they start. This file is run
as a process of its own, which waits for its input to close. It imports nothing of ingestd.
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
    """For all processes that this one starts from now on."""

    def __init__(self, folder: str) -> None:
        command = [sys.executable, "-I", "-S", __file__, folder]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        # Ray's processes would write their titles over their environment.
        os.environ.update({_MARK: folder, "SPT_NOENV": "1"})

    def reap(self) -> None:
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
