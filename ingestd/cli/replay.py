"""`ingestd replay`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ingestd.cli.options import DETECTOR_ENDPOINT, Bind, Receivers, SendEndpoint, SendingSocket
from ingestd.cli.signals import exit_on_signal, stop_on_signal
from ingestd.errors import UserError

if TYPE_CHECKING:
    from ingestd.simulator.sender import Sender

#: Takes the size of a typical message, and gives a sender whose receivers are there.
_OpenSender = Callable[[int], AbstractContextManager["Sender"]]


def replay(
    file: Annotated[
        str, typer.Argument(help="A capture, an HDF5 or EIGER master file, or FILE.h5::/dataset.")
    ],
    endpoint: SendEndpoint = DETECTOR_ENDPOINT,
    format: Annotated[
        str | None, typer.Option(help="For HDF5: dectris-v2 (the default), dectris-v1, array or sls.")
    ] = None,
    channel: Annotated[
        str | None, typer.Option(help="For HDF5: the one channel to send. Left out, all that the file has.")
    ] = None,
    rate: Annotated[float, typer.Option(min=0, help="Messages a second; 0 is as fast as possible.")] = 0,
    socket: Annotated[
        SendingSocket | None, typer.Option(help="Left out: pub for --format sls, else push.")
    ] = None,
    bind: Bind = True,
    receivers: Receivers = 1,
) -> None:
    """Be a detector: send a capture file, or the images of an HDF5 file.

    A capture is sent byte for byte, and one of slsReceiver needs `--socket pub`. If it is cut short, its
    whole messages are sent and the exit status is 1.

    An HDF5 file is one series. Chunks go out as they are stored where the format has their encoding, and
    otherwise uncompressed. The DECTRIS formats carry the file's mask and metadata, and only `dectris-v2` has
    several channels. A warning names what the format leaves out.
    """
    exit_on_signal()
    from ingestd.cli.progress import say
    from ingestd.simulator.sender import Sender, StoppedError

    @contextmanager
    def open_sender(message_bytes: int) -> Iterator[Sender]:
        with Sender(
            endpoint,
            socket or ("pub" if format == "sls" else "push"),
            bind=bind,
            receivers=receivers,
            message_bytes=message_bytes,
            stop=stop_on_signal(),
        ) as sender:
            say(f"Waiting for a receiver on {sender.endpoint}")
            sender.wait_for_receivers()
            yield sender

    name, _, dataset = file.partition("::")
    path = Path(name)
    with suppress(StoppedError):
        if _is_hdf5(path) or dataset:
            _replay_stack(path, dataset, format or "dectris-v2", channel, rate, open_sender)
        elif format or channel:
            raise UserError(
                f"{path} is not HDF5, and a capture is sent as it was recorded: "
                f"leave {'--format' if format else '--channel'} out"
            )
        else:
            _replay_capture(path, rate, open_sender)


def _is_hdf5(path: Path) -> bool:
    import h5py

    from ingestd.files.capture import MAGIC

    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file: name a capture or an HDF5 file")
        with path.open("rb") as file:
            return file.read(len(MAGIC)) != MAGIC and bool(h5py.is_hdf5(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def _replay_capture(path: Path, rate: float, open_sender: _OpenSender) -> None:
    from ingestd.cli.progress import show_progress
    from ingestd.files.capture import CaptureReader
    from ingestd.simulator.playback import Pacer
    from ingestd.simulator.sender import StoppedError

    with CaptureReader(path) as capture:
        # A file with nothing to send fails here, before any wait. Later damage is reported when reached.
        messages = iter(capture)
        sizes = [sum(map(len, next(messages)))]
        with suppress(UserError):
            sizes += (sum(map(len, parts)) for parts in islice(messages, 2))
        with (
            open_sender(max(sizes)) as sender,
            show_progress("Sent", "messages", lambda _: capture.position / capture.size) as tally,
            suppress(StoppedError),
        ):
            pacer = Pacer(rate, sender.stop)
            for parts in capture:
                pacer.wait()
                sender.send(parts)
                tally.count += 1
                tally.bytes += sum(map(len, parts))
            sender.close()  # the rate that is shown includes delivery


def _replay_stack(
    path: Path, dataset: str, format: str, channel: str | None, rate: float, open_sender: _OpenSender
) -> None:
    from ingestd.cli.progress import say, show_progress
    from ingestd.simulator.playback import play
    from ingestd.simulator.sender import StoppedError
    from ingestd.simulator.stack import open_stack

    with (
        open_stack(path, dataset, format, say, channel) as stream,
        open_sender(sum(map(len, stream.image(0)))) as sender,
        show_progress("Sent", "frames", lambda tally: tally.count / stream.count) as tally,
        suppress(StoppedError),
    ):
        play([(stream, sender)], rate, tally)
        sender.close()
