"""The queue in front of a function's process, and the thread that works it off.

Only that thread ever waits for the process. It starts one whenever there is work and none is running.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ingestd.analyses.python.process import ANSWER_BYTES, CallError, Code, EndedError, FunctionProcess
from ingestd.results.encoding import Array
from ingestd.util.limits import RESULT_BYTES
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import start_thread

QUEUE_BYTES = 256 << 20
BOUND_BYTES = QUEUE_BYTES + 2 * RESULT_BYTES + 2 * ANSWER_BYTES
"""The queue and the batch that fills it, and the answers that are uncollected, under way or going out."""

_ENTRY_BYTES = 4096
# How long a process that nobody has claimed may be idle: while its settings are still being compiled, and
# while the last batches of replaced settings come off the device.
_UNCLAIMED_S, _RELEASED_S = 60.0, 2.0
# Batches are divided so that a call takes about this share of `timeout`.
_CALL_SHARE = 0.02
_CLOSE_S = 5.0

log = RateLimitedLog(logging.getLogger(__name__))


@dataclass(eq=False)
class Caller:
    """One series' use of a runner."""

    is_closed: bool = False
    """Its jobs are no longer run, because it has cancelled them or one of them has ended the process."""


class Job(NamedTuple):
    caller: Caller
    context: Any
    """It comes back in the answers."""
    columns: list[Array]
    pixels: NDArray[Any]

    @property
    def size_bytes(self) -> int:
        return _size_bytes(self.columns) + self.pixels.nbytes


class Answer(NamedTuple):
    """For some of a job's frames."""

    caller: Caller
    context: Any
    columns: list[Array]
    arrays: list[Array]
    cause: str | None = None
    is_last: bool = False
    """The process has ended, so the caller gets no more answers."""


class Runner:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.wake: Callable[[], None] = lambda: None
        """Called when there is an answer."""
        self.is_claimed = False
        self._changed = threading.Condition()
        self._jobs: deque[Job] = deque()
        self._answers: list[Answer] = []
        self._job_bytes = self._answer_bytes = 0
        self._loaded: Future[str | None] | None = None
        self._process: FunctionProcess | None = None
        self._has_thread = False
        self._idle_s = _UNCLAIMED_S
        self._call_frames = 1

    @property
    def has_room(self) -> bool:
        return self._job_bytes < QUEUE_BYTES

    def warm_up(self) -> Future[str | None]:
        """Have a process started if none is running. The future gives the cause if that fails."""
        with self._changed:
            loaded = self._loaded = self._loaded or Future()
            self._notify()
        return loaded

    def claim(self) -> None:
        """Keep a process running, even when it is idle."""
        self.is_claimed = True
        self.warm_up()

    def release(self) -> None:
        with self._changed:
            self.is_claimed, self._idle_s = False, _RELEASED_S
            self._changed.notify_all()

    def close(self) -> None:
        """End the process now, and wait for that. Callers must have cancelled their jobs."""
        with self._changed:
            self.is_claimed, self._idle_s, self._loaded = False, 0, None
            if process := self._process:
                process.interrupt()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._has_thread, _CLOSE_S)

    def submit(self, job: Job) -> None:
        with self._changed:
            self._jobs.append(job)
            self._job_bytes += job.size_bytes
            self._notify()

    def try_out(self, columns: list[Array], pixels: NDArray[Any]) -> str | None:
        """Make one call of an idle runner, and wait for it. Returns the cause if it fails."""
        self._call_frames = len(pixels)
        self.submit(Job(Caller(), None, columns, pixels))
        with self._changed:
            self._changed.wait_for(lambda: self._answers)
        return self.take_answers()[0].cause

    def cancel(self, caller: Caller) -> None:
        """Drop its jobs and answers. A call that is under way runs on, and its answer is dropped."""
        with self._changed:
            caller.is_closed = True
            self._job_bytes -= sum(job.size_bytes for job in self._jobs if job.caller is caller)
            self._jobs = deque(job for job in self._jobs if job.caller is not caller)
            self._answers = [answer for answer in self._answers if answer.caller is not caller]
            self._answer_bytes = sum(_size_bytes(one.columns + one.arrays) for one in self._answers)
            self._changed.notify_all()

    def take_answers(self) -> list[Answer]:
        if not self._answers:
            return []
        with self._changed:
            answers, self._answers, self._answer_bytes = self._answers, [], 0
            self._changed.notify_all()
        return answers

    def _notify(self) -> None:
        if not self._has_thread:
            self._has_thread = True
            start_thread(f"python-{self.code.analysis}", self._run)
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                if not (self._jobs or self._loaded or self._process):
                    self._has_thread = False
                    self._changed.notify_all()
                    return
                self._wait_for_work()
                loaded, self._loaded = self._loaded, None
                job = self._jobs.popleft() if self._jobs else None
            if loaded:
                loaded.set_result(self._start_afresh_if_gone())
            if job:
                self._do(job)
            if not (loaded or job):
                self._stop_process()

    def _wait_for_work(self) -> None:
        """It also returns once the process has been idle and unclaimed for long enough."""
        since = time.monotonic()
        while not (self._jobs or self._loaded):
            if self.is_claimed:
                self._changed.wait()
                since = time.monotonic()
            elif (left_s := since + self._idle_s - time.monotonic()) > 0:
                self._changed.wait(left_s)
            else:
                return

    def _start_afresh_if_gone(self) -> str | None:
        try:
            # One that has died between two series has cost neither of them a result.
            if self._process and self._process.has_ended:
                log.warn("ended", f"analyses.{self.code.analysis}: its process has gone, and is started anew")
                self._stop_process()
            self._running_process()
        except Exception as error:
            self._stop_process()
            return _cause_of(error)
        return None

    def _running_process(self) -> FunctionProcess:
        if self._process is None:
            self._process = FunctionProcess(self.code)
            self._process.load()
        return self._process

    def _stop_process(self) -> None:
        with self._changed:
            process, self._process, self._call_frames = self._process, None, 1
        if process:
            process.stop()

    def _do(self, job: Job) -> None:
        done = 0
        while done < len(job.pixels) and not job.caller.is_closed:
            rows = slice(done, done + self._call_frames)
            done = rows.stop
            columns = [Array(one.name, one.values[rows], unit=one.unit) for one in job.columns]
            answer = Answer(job.caller, job.context, columns, [])
            try:
                answer = answer._replace(arrays=self._call(columns, job.pixels[rows]))
            except CallError as error:
                answer = answer._replace(cause=str(error))
            except Exception as error:
                self._stop_process()
                answer = answer._replace(cause=_cause_of(error), is_last=True)
            self._give(answer)
        with self._changed:
            self._job_bytes -= job.size_bytes

    def _call(self, columns: list[Array], pixels: NDArray[Any]) -> list[Array]:
        process, began, count = self._running_process(), time.monotonic(), len(pixels)
        results: dict[str, NDArray[Any]] = {}
        try:
            results = process.call({"": pixels} | {one.name: one.values for one in columns})
        finally:
            # The next call is sized by this one, so that a slow function is not taken for hung.
            by_time = count * _CALL_SHARE * self.code.timeout_s / max(time.monotonic() - began, 1e-6)
            by_size = count * RESULT_BYTES / max(1, sum(values.nbytes for values in results.values()))
            self._call_frames = max(1, int(min(by_time, by_size, max(self._call_frames, 2 * count))))
        return [Array(name, values) for name, values in results.items()]

    def _give(self, answer: Answer) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._answer_bytes < RESULT_BYTES or answer.caller.is_closed)
            if is_wanted := not answer.caller.is_closed:
                answer.caller.is_closed = answer.is_last
                self._answers.append(answer)
                self._answer_bytes += _size_bytes(answer.columns + answer.arrays)
                self._changed.notify_all()
        if is_wanted:
            self.wake()
        elif answer.cause and self._idle_s:
            log.warn("late", f"analyses.{self.code.analysis} failed after its series' end: {answer.cause}")


def _cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, EndedError) else f"its process cannot be run: {error!r}"


def _size_bytes(arrays: list[Array]) -> int:
    return _ENTRY_BYTES + sum(array.values.nbytes for array in arrays)
