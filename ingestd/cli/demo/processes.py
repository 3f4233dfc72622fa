"""ingestd's own commands as children that cannot outlive the demo."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Self

from ingestd.errors import UserError

_PR_SET_PDEATHSIG = 1
_GRACE_S = 3.0
_LOG_LINES = 15


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Child:
    """Runs `ingestd ARGUMENTS`, with its output in a log file in `folder`.

    Start it from the main thread, since the child is killed when the thread that started it ends.
    """

    def __init__(self, name: str, folder: Path, *arguments: object, may_finish: bool = False) -> None:
        self._may_finish = may_finish
        self._name = name
        self._log = folder / f"{name}.log"
        prctl = ctypes.CDLL(None).prctl
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "ingestd", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # In a session of its own the child does not get the terminal's Ctrl-C. PDEATHSIG kills the
                # child if the demo is killed.
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL)),
            )

    def require_running(self) -> None:
        if (status := self._process.poll()) is not None and (status or not self._may_finish):
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise self.failure(how)

    def failure(self, what: str) -> UserError:
        lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        return UserError(
            "\n  ".join([f"the {self._name} {what}{'; its log ends:' if lines else ''}", *lines])
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
        finally:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
