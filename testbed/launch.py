"""Starts `ingestd ARGUMENTS` as a process.

The tests start hundreds, and importing takes about half of each one's time. After `allow_forking`, most are
therefore forked from a server that has done the imports. One with an environment or a network namespace
of its own gets a new interpreter, and so do those of the demo, the tutorials and the benchmarks.
"""

import atexit
import contextlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from multiprocessing import reduction
from pathlib import Path

# Not pyFAI itself, which starts OpenCL's threads when it is imported. Threads do not survive a fork.
_IMPORTED_AHEAD = [
    "ingestd.cli.main",
    "ingestd.service.daemon",
    "ingestd.service.http",
    "ingestd.simulator.streams",
    "fabio",
    "scipy.signal",
    "uvloop",
    "testbed.launch",
]
_FORK_SERVER = multiprocessing.get_context("forkserver")
_forkable = None


def allow_forking():
    global _forkable
    _FORK_SERVER.set_forkserver_preload(_IMPORTED_AHEAD)
    _forkable = _surroundings()


def launch(arguments, *, stdout, stderr, **options):
    """A `Popen` in text mode, or its like. Each stream is `subprocess.PIPE` or an open file."""
    if options or _surroundings() != _forkable:
        command = [sys.executable, "-m", "ingestd", *arguments]
        return subprocess.Popen(command, stdout=stdout, stderr=stderr, text=True, **options)
    return _Forked(arguments, stdout, stderr)


def _surroundings():
    """What a forked process would have from its server, and not from the thread that asks for it."""
    read_at_start = ("PYTHON", "LD_", "LC_", "LANG", "HOME", "XDG_")
    variables = {name: value for name, value in os.environ.items() if name.startswith(read_at_start)}
    return Path("/proc/thread-self/ns/net").readlink(), variables


class _Descriptor(int):
    """Arrives in the forked process as a copy that is open there."""

    def __reduce__(self):
        return _detach, (reduction.DupFd(int(self)),)


def _detach(copy):
    return copy.detach()


def _run(arguments, environment, descriptors):
    for number, descriptor in enumerate(descriptors, start=1):
        os.dup2(descriptor, number)
    for descriptor in set(descriptors):
        os.close(descriptor)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    try:
        runpy.run_module("ingestd", run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()


class _Forked:
    def __init__(self, arguments, *streams):
        self.args, readers, descriptors = arguments, [], []
        with contextlib.ExitStack() as theirs:
            for stream in streams:
                ours, their = os.pipe() if stream == subprocess.PIPE else (None, os.dup(stream.fileno()))
                readers.append(None if ours is None else os.fdopen(ours))
                descriptors.append(_Descriptor(their))
                theirs.callback(os.close, their)
            given = arguments, dict(os.environ), descriptors
            self._process = _FORK_SERVER.Process(target=_run, args=given, daemon=True)
            self._process.start()
        self.stdout, self.stderr = readers
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
