"""`ingestd record`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from ingestd.cli.options import Bind, Key, ReceivingSocket, ServerKey
from ingestd.cli.signals import exit_on_signal, stop_on_signal
from ingestd.errors import UserError

_POLL_MS = 100
_QUEUED_MESSAGES = 256
_LAST_READ_S = 1.0


def record(
    endpoint: Annotated[str, typer.Argument(help="The detector's stream, or the daemon's output.forward.")],
    file: Annotated[Path, typer.Argument(help="The capture file to make. It must not exist.")],
    socket: Annotated[
        ReceivingSocket, typer.Option(help="pull for a PUSH, sub for a PUB.")
    ] = ReceivingSocket.PULL,
    bind: Bind = False,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many messages.")] = None,
    key: Key = None,
    server_key: ServerKey = None,
) -> None:
    """Write a stream to a capture file, byte for byte, until stopped.

    A detector's PUSH socket deals its messages out among its receivers, so a recorder beside a daemon takes
    frames away from it. Record the daemon's `output.forward` instead.
    """
    exit_on_signal()
    import zmq

    from ingestd.cli.progress import say, show_progress
    from ingestd.files.capture import CaptureWriter
    from ingestd.results.reader_socket import ReaderSocket

    stop = stop_on_signal()
    # The file comes first: a PULL socket takes frames from the detector as soon as it connects.
    with CaptureWriter(file) as capture, contextlib.ExitStack() as cleanup:
        kind = zmq.SUB if socket == "sub" else zmq.PULL
        try:
            reader = ReaderSocket(kind, endpoint, _QUEUED_MESSAGES, key=key, server_key=server_key, bind=bind)
        except UserError:
            file.unlink()
            raise
        cleanup.callback(reader.close)
        receiver = reader.socket
        if socket == "sub":
            receiver.subscribe(b"")
        address = receiver.get_string(zmq.LAST_ENDPOINT) if bind else endpoint
        say(f"Recording to {file} what arrives on {address}")

        deadline = None
        with show_progress(
            "Recorded", "messages", (lambda tally: tally.count / count) if count else None
        ) as tally:
            while tally.count != count and (deadline is None or time.monotonic() < deadline):
                if deadline is None and stop.is_set():
                    deadline = time.monotonic() + _LAST_READ_S  # for what has arrived but is not written yet
                try:
                    is_ready = reader.poll(_POLL_MS)
                except UserError:
                    if not tally.count:
                        file.unlink()  # so that the command can be repeated with the right keys
                    raise
                if not is_ready:
                    capture.flush()
                    if deadline:
                        break
                    continue
                parts = [part.buffer for part in receiver.recv_multipart(copy=False)]
                capture.write(parts)
                tally.count += 1
                tally.bytes += sum(map(len, parts))
