"""The daemon's side of a function's process: start it, call it, and find out why it has gone."""

import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

from ingestd.analyses.python import child, wire
from ingestd.config.quantities import format_size
from ingestd.util.limits import RESULT_BYTES
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import start_thread

ANSWER_BYTES = 2 * RESULT_BYTES
"""The most that a call may return, unless twice its pixels are more."""

_IMPORT_S = 60.0
_STACK_S = 0.5
_STACK_BYTES = 64 << 10
_PIPE_BYTES = 64 << 10
_LINES_PER_READ = 20
_OUTPUT_PAUSE_S = 0.005
_PLACE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
# These libraries would start a thread on every core, each with buffers that count toward `memory`.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

logger = logging.getLogger(__name__)


class Code(NamedTuple):
    """All that a process is started with."""

    analysis: str
    file: str
    text: str
    name: str
    timeout_s: float
    memory_bytes: int


class CallError(Exception):
    """The function has failed on one batch, and can be called again."""


class EndedError(Exception):
    """The process has gone, or has been ended."""


class FunctionProcess:
    """For one thread, except for `interrupt`. Linux kills the process when that thread ends."""

    def __init__(self, code: Code) -> None:
        self._code = code
        with contextlib.ExitStack() as files:
            ours, theirs = socket.socketpair()
            self._connection = files.enter_context(ours)
            with theirs:
                self._stack_file = files.enter_context(tempfile.TemporaryFile()).fileno()
                passed = theirs.fileno(), self._stack_file
                # A new interpreter, since multiprocessing would run the caller's script again. A new session,
                # so that a signal to the daemon's process group leaves it to finish its batches.
                self._process = subprocess.Popen(
                    [sys.executable, "-PBm", child.__name__, *map(str, (*passed, os.getpid()))],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=passed,
                    start_new_session=True,
                    env=_ONE_THREAD | os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                )
            self._files = files.pop_all()
        output = self._process.stdout
        assert output
        start_thread("python-output", lambda: _log_output(code.analysis, output))

    @property
    def has_ended(self) -> bool:
        """It does not reap the process, whose id must stay taken until `stop` has killed its group."""
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def load(self) -> None:
        try:
            self._exchange(self._code._asdict(), {}, max(_IMPORT_S, self._code.timeout_s))
        except (CallError, EndedError) as error:
            raise EndedError(f"{self._code.file} does not import: {error}") from None

    def call(self, arrays: wire.Arrays) -> wire.Arrays:
        """`arrays` are the columns, and the pixels under the empty name, which no field can have."""
        return self._exchange({}, arrays, self._code.timeout_s)

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        """End it, with any processes that the function has started."""
        self._kill()
        self._files.close()

    def _exchange(self, header: dict[str, Any], arrays: wire.Arrays, timeout_s: float) -> wire.Arrays:
        most_bytes = max([ANSWER_BYTES, *(2 * values.nbytes for values in arrays.values())])
        if self._connection.gettimeout() != timeout_s:
            self._connection.settimeout(timeout_s)
        try:
            wire.send(self._connection, header, arrays)
            answer, results = wire.receive(self._connection, most_bytes)
        except TimeoutError:
            os.kill(self._process.pid, child.SHOW_STACK)
            self._connection.settimeout(_STACK_S)
            with contextlib.suppress(OSError):
                self._connection.recv(1)
            raise EndedError(
                f"it did not return within {timeout_s:g} s{self._trace()}; if it is slow, raise `timeout`"
            ) from None
        except wire.TooLargeError:
            raise EndedError(f"it returned over {format_size(most_bytes)} in one call; return less") from None
        except (EOFError, OSError):
            status = self._kill()
            how = f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
            hint = "; the host may have run out of memory" if status == -signal.SIGKILL else ""
            raise EndedError(f"its process {how}{self._trace()}{hint}") from None
        if "cause" in answer:
            raise CallError(answer["cause"])
        return results

    def _kill(self) -> int:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()

    def _trace(self) -> str:
        stack = os.pread(self._stack_file, _STACK_BYTES, 0).decode(errors="replace")
        return child.trace_of(
            [
                f"{Path(file).name}:{line} in {function}"
                for file, line, function in _PLACE.findall(stack)
                if file != child.__file__ and not file.startswith("<frozen")
            ]
        )


def _log_output(analysis: str, output: IO[bytes]) -> None:
    """Printed straight into the daemon's log, the lines could flood it or break its format."""
    log = RateLimitedLog(logger)
    with output:
        while printed := os.read(output.fileno(), _PIPE_BYTES):
            for line in printed.decode(errors="replace").splitlines()[:_LINES_PER_READ]:
                log.warn("output", f"analyses.{analysis} printed: {line}")
            # Waking for each line of a flood would keep taking the GIL from the engine.
            time.sleep(_OUTPUT_PAUSE_S)
