"""One OpenCL device with its queues, and the programs built for it."""

import functools
import re
import threading
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from cachetools import LRUCache
from numpy.typing import NDArray

from ingestd.errors import DeviceError
from ingestd.util.clock import Stopwatch

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package once installed; beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

_INCLUDE = re.compile(r'^#include "(\w+\.cl)"$', re.MULTILINE)
_LINE_DIRECTIVE = re.compile(r'^#line (\d+) "(.*)"$', re.MULTILINE)
# Drivers call the source `<kernel>`, `1` or a temporary file; their own headers end in .h.
_PLACE = re.compile(r"[^\s:=]*(?<!\.h):(\d+)(?=:\d+)")
_MAX_PROGRAMS = 256
_START, _END = cl.profiling_info.START, cl.profiling_info.END


class BuildError(DeviceError):
    """A program does not compile. The text is the compiler's."""


@functools.cache
def kernel_source(name: str) -> str:
    """A file of kernels/ with its includes in place: drivers' caches do not notice a changed include."""
    text = (KERNELS / name).read_text()

    def included(match: re.Match[str]) -> str:
        next_line = text.count("\n", 0, match.start()) + 2
        return f'{kernel_source(match[1])}\n#line {next_line} "{name}"'

    return f'#line 1 "{name}"\n{_INCLUDE.sub(included, text)}'


def _with_file_names(report: str, source: str) -> str:
    """Turn a compiler's places in the whole source into places in the files that #line names."""
    places, name, number = [], "the source", 1
    for line in source.split("\n"):
        places.append(f"{name}:{number}")
        directive = _LINE_DIRECTIVE.fullmatch(line)
        name, number = (directive[2], int(directive[1])) if directive else (name, number + 1)
    return _PLACE.sub(lambda found: places[min(int(found[1]), len(places)) - 1], report)


def has_finished(event: cl.Event) -> bool:
    status = event.command_execution_status
    if status < 0:
        raise DeviceError(f"the device failed with OpenCL error {status}")
    return bool(status == cl.command_execution_status.COMPLETE)


def device_times(first: cl.Event, last: cl.Event) -> tuple[int, int] | None:
    """When one command began and another ended, in nanoseconds, or None if the driver cannot say yet.

    While other threads use the device, NVIDIA's driver may not know the times of a batch whose results are
    already back.
    """
    try:
        times: Any = first.get_profiling_info(_START), last.get_profiling_info(_END)
    except cl.Error as error:
        if error.code != cl.status_code.PROFILING_INFO_NOT_AVAILABLE:
            raise
        return None
    return times[0], times[1]


class Device:
    def __init__(
        self, device: cl.Device, timeout_s: float = 30.0, *, parallel_form: bool | None = None
    ) -> None:
        """`parallel_form` overrides the choice between the kernels' GPU and CPU forms."""
        self.cl = device
        self.name = device.name.strip()
        self.is_gpu = bool(device.type & cl.device_type.GPU)
        self.parallel_form = self.is_gpu if parallel_form is None else parallel_form
        self.group_size = (
            min(256, 1 << (device.max_work_group_size.bit_length() - 1)) if self.parallel_form else 1
        )
        """Work-items to share a reduction. A CPU does best with one, whose loop its compiler vectorises."""
        self.timeout_s = timeout_s
        self.progress = 0
        """Rises whenever a batch is seen to get on."""
        self.context = cl.Context([device])
        timed = cl.command_queue_properties.PROFILING_ENABLE
        self.upload_queue, self.compute_queue, self.download_queue, self.side_queue = (
            cl.CommandQueue(self.context, properties=timed) for _ in range(4)
        )
        self._programs: LRUCache[tuple[str, tuple[str, ...]], cl.Program] = LRUCache(_MAX_PROGRAMS)
        self._build_lock = threading.Lock()

    def build(self, source: str, defines: Mapping[str, Any]) -> cl.Program:
        options = tuple(
            f"-D{name}={int(v) if isinstance(v, bool) else v}" for name, v in sorted(defines.items())
        )
        with self._build_lock:
            program = self._programs.get((source, options))
            if program is None:
                # NVIDIA's messages ignore #line, so all drivers' are translated alike. Oclgrind needs it
                # for what it reports while a kernel runs.
                keeps_lines = "Oclgrind" in self.name
                compiled = source if keeps_lines else _LINE_DIRECTIVE.sub("", source)
                try:
                    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                        program = cl.Program(self.context, compiled).build(["-cl-std=CL1.2", *options])
                except cl.RuntimeError as error:
                    report = str(error) if keeps_lines else _with_file_names(str(error), source)
                    raise BuildError(report) from error
                self._programs[source, options] = program
        return program

    def allocate(self, size_bytes: int) -> cl.Buffer:
        """A buffer of zeros. Filling it makes a failure to allocate show now, and not in a later batch."""
        size_bytes = max(16, -(-size_bytes // 16) * 16)
        if size_bytes > self.cl.max_mem_alloc_size:
            raise MemoryError(f"{size_bytes} bytes are more than {self.name} allows in one buffer")
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size_bytes)
        self.wait(cl.enqueue_fill_buffer(self.side_queue, buffer, np.zeros(1, np.uint32), 0, size_bytes))
        return buffer

    def upload(self, array: NDArray[Any]) -> cl.Buffer:
        """A buffer with a copy of `array`. It waits, so it is for preparing, not for batches."""
        buffer = self.allocate(array.nbytes)
        if array.nbytes:
            cl.enqueue_copy(self.side_queue, buffer, np.ascontiguousarray(array))
        return buffer

    def download(self, buffer: cl.Buffer, dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        """The start of a buffer. It waits, so it is for summaries, not for batches."""
        array = np.empty(shape, dtype)
        cl.enqueue_copy(self.side_queue, array, buffer)
        return array

    def wait(self, event: cl.Event) -> None:
        """Wait for an event by polling. A driver's own wait spins a core, and never ends on a hung kernel."""
        event.command_queue.flush()
        began, stalled, progress = time.monotonic(), Stopwatch(), self.progress
        while not has_finished(event):
            # A device that is busy with batches may leave this event waiting for long, and has not hung.
            if progress != self.progress:
                progress = self.progress
                stalled.restart()
            if stalled.read() > self.timeout_s:
                raise self.hung()
            time.sleep(min(0.005, 0.0001 + (time.monotonic() - began) / 8))

    def hung(self) -> DeviceError:
        return DeviceError(
            f"{self.name} has hung: it has finished nothing for {self.timeout_s:g} s (device_timeout)"
        )
