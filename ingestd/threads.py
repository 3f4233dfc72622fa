"""Blocking work beside the event loop."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


async def in_thread(name: str, work: Callable[[], T]) -> T:
    """Run on a thread of its own. Unlike an executor's, a thread that hangs does not block the exit."""
    future: Future[T] = Future()
    threading.Thread(target=fulfil, args=(future, work), name=name, daemon=True).start()
    return await asyncio.wrap_future(future)


class Doorbell:
    """Wakes one waiting thread. `SimpleQueue.get` can miss a short timeout, and then waits for ever."""

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        if self._silent.locked():
            with contextlib.suppress(RuntimeError):
                self._silent.release()

    def wait(self, timeout_s: float) -> None:
        """Returns at once if it has rung since the last wait."""
        self._silent.acquire(timeout=timeout_s)


class Worker:
    """One thread that does jobs in the order given."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, work))
        return future

    def _run(self) -> None:
        while True:
            fulfil(*self._jobs.get())
