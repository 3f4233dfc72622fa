"""The tasks of a process, and the first failure among them."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Supervisor:
    def __init__(self) -> None:
        self.stop = asyncio.Event()
        """Set by a request to stop, and by a failure."""
        self.failure: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def watch(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` as a task. If it raises, the error is recorded as `failure` and `stop` is set."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._check)
        return task

    def fail(self, error: BaseException) -> None:
        """Record `error` unless there is a failure already, and set `stop`. Safe from any thread."""
        self.failure = self.failure or error
        self._loop.call_soon_threadsafe(self.stop.set)

    async def cancel_all(self, timeout_s: float) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)

    def _check(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)
