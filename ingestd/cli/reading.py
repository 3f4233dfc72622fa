"""The receiving loop of the tools that read a daemon's results."""

import contextlib
import threading
import time
from collections.abc import Iterator

from ingestd.cli.progress import say
from ingestd.results.client import QUEUED_MESSAGES, Client
from ingestd.results.messages import Message, MessageError, SeriesMessage

_POLL_S = 0.1
_PATIENCE_S = 3.0
_LAST_READ_S = 1.0
_SERIES_NAMED = 10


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


def report_unread(client: Client, socket: str) -> None:
    """Say what has arrived and will be discarded. Call this just before the client is closed."""
    count, series = 0, {}
    # No more than libzmq's queue holds: each read makes room for a message that another reader could get.
    with contextlib.suppress(TimeoutError, MessageError):
        for _ in range(QUEUED_MESSAGES):
            if isinstance(message := client.receive(0), SeriesMessage):
                count += 1
                series[message.series_uid] = "unnumbered" if message.series is None else str(message.series)
    if not count:
        return
    labels = list(series.values())
    labels[_SERIES_NAMED:] = ["..."] * (len(labels) > _SERIES_NAMED)
    text = f"Left unread: at least {count} message{'s' * (count > 1)}, of series {', '.join(labels)}."
    if socket == "pull":
        text += (
            " The daemon has sent them, so the next reader of output.push will not get them. "
            "To lose none, keep one reader running for all series."
        )
    say(text)
