"""`ingestd watch`."""

import os
import sys
from typing import Annotated

import typer

from ingestd.cli.options import (
    RESULTS_ENDPOINT,
    Key,
    ReceivingSocket,
    ResultsEndpoint,
    ResultsSocket,
    ServerKey,
    Topics,
)
from ingestd.cli.signals import exit_on_signal, stop_on_signal


def watch(
    endpoint: ResultsEndpoint = RESULTS_ENDPOINT,
    socket: ResultsSocket = ReceivingSocket.SUB,
    topics: Topics = None,
    json: Annotated[bool, typer.Option("--json", help="Print each message as a line of JSON.")] = False,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many messages.")] = None,
    key: Key = None,
    server_key: ServerKey = None,
) -> None:
    """Print a daemon's results as they come.

    Each array is shown as the range of its values. A line begins with `[N lost]` where messages of that topic
    were missed, and with `[daemon restarted]` after a restart.

    In JSON a message has `topic`, `header`, `arrays`, `lost` and `restarted`. NaN and infinities are null
    there, and so is an array of over 65,536 values.
    """
    exit_on_signal()
    from itertools import islice

    from ingestd.cli.display import as_json, as_text
    from ingestd.cli.reading import messages_until, report_unread
    from ingestd.results.client import Client

    render = as_json if json else as_text
    with Client(endpoint, socket, topics, key=key, server_key=server_key) as client:
        try:
            for message in islice(filter(None, messages_until(stop_on_signal(), client, endpoint)), count):
                print(render(message), flush=True)
        except BrokenPipeError:
            # As under `| head`. Python would complain when it flushes stdout at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if socket == ReceivingSocket.PULL:  # a subscriber takes nothing away from other readers
            report_unread(client, socket)
