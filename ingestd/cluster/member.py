"""One worker process, as the coordinator sees it. A restarted worker is a new Member."""

import asyncio
import itertools
import logging
import time
from concurrent.futures import Future
from typing import Any

from ingestd.cluster import protocol
from ingestd.cluster.link import Link
from ingestd.errors import UserError

logger = logging.getLogger(__name__)


class Member:
    def __init__(self, hello: protocol.Hello, link: Link) -> None:
        self.index, self.host, self.pid = hello
        self.link = link
        self.heard_at = time.monotonic()
        self.heartbeat: protocol.Heartbeat | None = None
        self.is_gone = False
        self._numbers = itertools.count()
        self._answers: dict[int, Future[Any]] = {}

    def __str__(self) -> str:
        return f"worker {self.index}"

    def send(self, message: Any) -> None:
        self.link.send([message])

    async def ask(self, request: protocol.Request) -> Any:
        """Send a request and return the answer.

        Raises UserError if the worker refuses it or dies meanwhile.
        """
        number = next(self._numbers)
        answer = self._answers[number] = Future()
        answer.set_running_or_notify_cancel()
        self.send(protocol.Ask(number, request))
        if self.is_gone:
            self.disconnect()
        return await asyncio.wrap_future(answer)

    def handle(self, message: Any) -> bool:
        """Handle a heartbeat, log line or answer.

        Returns False for other messages, which are for the tracker.
        """
        match message:
            case protocol.Heartbeat():
                self.heartbeat = message
            case protocol.Log(level, text):
                logger.log(level, "%s: %s", self, text)
            case protocol.Answer():
                self._settle(message)
            case _:
                return False
        return True

    def disconnect(self) -> None:
        """Mark the worker as gone, close its link, and fail the requests that it has not answered."""
        self.is_gone = True
        self.link.close()
        for number in list(self._answers):
            self._settle(protocol.Answer(number, None, UserError("its process has died")))

    def _settle(self, answer: protocol.Answer) -> None:
        if (waiting := self._answers.pop(answer.number, None)) is None:
            return
        if answer.error:
            waiting.set_exception(type(answer.error)(f"{self}, on {self.host}: {answer.error}"))
        else:
            waiting.set_result(answer.value)
