"""Threads for blocking work, so that it stays off the event loop."""

import asyncio
import ctypes
import os
import queue
import select
import struct
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_PR_SET_NAME = 15
_libc = ctypes.CDLL(None)


def start_thread(name: str, work: Callable[[], object]) -> None:
    """Run `work` on a new daemon thread. `top -H` shows the first 15 characters of `name`."""

    def run() -> None:
        _libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
        work()

    threading.Thread(target=run, name=name, daemon=True).start()


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    """Run `work` and put its result or exception into `future`, unless the future was cancelled."""
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


async def in_thread(name: str, work: Callable[[], T]) -> T:
    """Await `work` on a new thread. Unlike an executor's thread, it cannot block the exit by hanging."""
    future: Future[T] = Future()
    start_thread(name, lambda: fulfil(future, work))
    return await asyncio.wrap_future(future)


def spin_while(condition: Callable[[], bool], timeout_s: float) -> None:
    """Busy-wait while `condition()` is true, for at most `timeout_s`, and let other threads have the GIL.

    This calls libc's `sched_yield`, because even `time.sleep(0)` idles the core, and `os.sched_yield` may
    keep the GIL.
    """
    deadline = time.monotonic() + timeout_s
    while True:
        _libc.sched_yield()
        if not condition() or time.monotonic() >= deadline:
            return


class Wakeup:
    """Lets any thread wake one waiting thread, like an event that resets itself.

    `descriptor` is an eventfd, so compiled code can wake the thread too.
    """

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._timeout = (ctypes.c_long * 2)()
        self._polled = ctypes.create_string_buffer(struct.pack("ihh", self.descriptor, select.POLLIN, 0))

    def wake(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def wait(self, timeout_s: float) -> None:
        """Sleep until `wake` or the timeout. Returns at once if `wake` was called since the last wait."""
        # Python's poll counts in milliseconds, and its select fails for descriptors from 1024 on.
        self._timeout[0], self._timeout[1] = divmod(int(timeout_s * 1e9), 10**9)
        if _libc.ppoll(self._polled, 1, self._timeout, None) > 0:
            os.eventfd_read(self.descriptor)


class Worker:
    """One thread that does jobs in the order given."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        start_thread(name, self._run)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, work))
        return future

    def close(self) -> None:
        """End the thread, once it has done the jobs that it has."""
        self._jobs.put(None)

    def _run(self) -> None:
        while job := self._jobs.get():
            fulfil(*job)
            # Otherwise `job` would keep its buffers alive until the next job comes.
            del job
