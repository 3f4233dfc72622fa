"""`ingestd save`."""

from pathlib import Path
from typing import Annotated

import typer

from ingestd.cli.options import Key, ReceivingSocket, ResultsEndpoint, ResultsSocket, ServerKey
from ingestd.cli.signals import exit_on_signal, stop_on_signal


def save(
    endpoint: ResultsEndpoint,
    folder: Annotated[Path, typer.Argument(help="Where the files go. It is made if need be.")],
    socket: ResultsSocket = ReceivingSocket.SUB,
    analyses: Annotated[
        list[str] | None,
        typer.Option("--analysis", help="Save only the analysis of this name. May be repeated."),
    ] = None,
    series: Annotated[int | None, typer.Option(min=1, help="Stop after this many series.")] = None,
    key: Key = None,
    server_key: ServerKey = None,
) -> None:
    """Write a daemon's results to NeXus/HDF5, a file for each series, until stopped.

    A file is named as in `series_000007.nxs`, with `-2`, `-3` and so on where that is taken. `output.publish`
    drops what this command is too slow for, and `output.push` drops nothing.

    Messages of later series that have reached it when it stops are lost to the next reader of `output.push`,
    so keep one `save` running for a whole scan.
    """
    exit_on_signal()
    from ingestd.cli.progress import say, show_progress
    from ingestd.cli.reading import messages_until, report_unread
    from ingestd.files.nexus.saver import Saver
    from ingestd.files.nexus.series_file import SeriesFile
    from ingestd.results.client import Client
    from ingestd.results.messages import End, Start

    def report(file: SeriesFile) -> None:
        say(
            f"Wrote {file.path}"
            + ("" if file.complete else ", which lacks some results: see its /entry/saving")
        )

    topics = [""]
    if analyses:
        topics = ["start", "end", "status"]  # status, so that a restart is noticed at once
        topics += [f"{kind}/{name}/" for name in analyses for kind in ("result", "summary")]

    stop, ended = stop_on_signal(), 0
    with (
        Saver(folder, report, topics) as saver,
        Client(endpoint, socket, topics, key=key, server_key=server_key) as client,
        show_progress("Saved", "messages") as tally,
    ):
        say(f"Saving to {folder} what arrives from {endpoint}")
        for message in messages_until(stop, client, endpoint):
            if message:
                saver.add(message)
                tally.count += message.topic != "status"
                tally.bytes += sum(array.nbytes for array in message.arrays.values())
            if analyses and isinstance(message, Start):
                running = message.settings.get("analyses", analyses)
                for name in sorted(set(analyses) - set(running)):
                    say(f"The daemon has no analysis {name!r}, only {', '.join(running)}")
            ended += isinstance(message, End)
            if ended == series:
                break
            saver.publish_if_due()
        report_unread(client, socket)
