"""The receiving loop of the tools that read a daemon's results."""

import contextlib
import threading
import time
from collections.abc import Iterator

from ingestd.cli.progress import say
from ingestd.results.client import Client
from ingestd.results.messages import Message

_POLL_S = 0.1
_PATIENCE_S = 3.0
_LAST_READ_S = 1.0


def messages_until(stop: threading.Event, client: Client, endpoint: str) -> Iterator[Message | None]:
    """Give each message, and None whenever there has been none for a moment."""
    hint_due: float | None = time.monotonic() + _PATIENCE_S
    while not stop.is_set():
        try:
            message = client.receive(_POLL_S)
            hint_due = None
        except TimeoutError:
            message = None
            if hint_due and time.monotonic() > hint_due:
                hint_due = None
                say(f"Nothing yet from {endpoint}; still waiting. (output.push needs --socket pull.)")
        yield message

    # What has arrived already would be lost for good. A busy stream never pauses, hence the deadline.
    deadline = time.monotonic() + _LAST_READ_S
    with contextlib.suppress(TimeoutError):
        while time.monotonic() < deadline:
            yield client.receive(_POLL_S)
