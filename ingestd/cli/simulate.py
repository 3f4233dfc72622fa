"""`ingestd simulate`."""

import itertools
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from ingestd.cli.options import DETECTOR_ENDPOINT, Bind, Receivers, SendEndpoint, SendingSocket
from ingestd.cli.signals import exit_on_signal, stop_on_signal
from ingestd.errors import UserError

_DEFAULT_SHAPES = {"stem": (96, 96), "jungfrau": (512, 1024)}
_EIGER2_4M = (2162, 2068)
_DEFAULT_DISTINCT = 8


def simulate(
    endpoint: SendEndpoint = DETECTOR_ENDPOINT,
    format: Annotated[str, typer.Option(help="dectris-v1, dectris-v2, array or sls.")] = "dectris-v2",
    dialect: Annotated[str | None, typer.Option(help="Of array: array-1.0, stins or pyzmq.")] = None,
    pattern: Annotated[str, typer.Option(help="powder, crystal, stem or jungfrau.")] = "powder",
    shape: Annotated[str | None, typer.Option(help="ROWSxCOLUMNS. Left out, it suits the pattern.")] = None,
    dtype: Annotated[
        str, typer.Option(help="uint8, uint16, uint32, int8, int16, int32 or float32.")
    ] = "uint16",
    encoding: Annotated[
        str | None, typer.Option(help="bslz4, bszstd, lz4 or none. Left out, the format's usual one.")
    ] = None,
    count: Annotated[int, typer.Option(min=1, help="Frames in a series.")] = 1024,
    series: Annotated[int, typer.Option(min=0, help="How many series; 0 goes on until stopped.")] = 1,
    rate: Annotated[float, typer.Option(min=0, help="Frames a second; 0 is as fast as possible.")] = 0,
    channels: Annotated[int, typer.Option(min=1, help="Thresholds of dectris-v2, or ports of sls.")] = 1,
    distinct: Annotated[
        int | None,
        typer.Option(min=1, help="Different frames to cycle through. Left out: 8, or a stem scan."),
    ] = None,
    header_detail: Annotated[str, typer.Option(help="none, basic, or all, which sends the mask.")] = "basic",
    socket: Annotated[SendingSocket | None, typer.Option(help="Left out: pub for sls, else push.")] = None,
    bind: Bind = True,
    receivers: Receivers = 1,
    write_calibration: Annotated[
        Path | None, typer.Option(help="Write the pattern's calibration files to this folder; send nothing.")
    ] = None,
) -> None:
    """Be a detector: send synthetic frames in any input format."""
    exit_on_signal()
    from ingestd.cli.progress import say, show_progress
    from ingestd.simulator import calibration
    from ingestd.simulator.frames import make_frames
    from ingestd.simulator.geometry import module_gaps
    from ingestd.simulator.playback import play
    from ingestd.simulator.sender import Sender, StoppedError
    from ingestd.simulator.streams import make_stream
    from ingestd.simulator.streams.base import PIXEL_TYPES

    frame_shape = _parse_shape(shape) if shape else _DEFAULT_SHAPES.get(pattern, _EIGER2_4M)
    if write_calibration:
        for path in calibration.write(write_calibration, pattern, frame_shape):
            say(f"Wrote {path}")
        return
    if dtype not in PIXEL_TYPES:
        raise UserError(f"unknown pixel type {dtype!r}: choose from {', '.join(PIXEL_TYPES)}")
    if dialect and format != "array":
        raise UserError("--dialect belongs to --format array")
    endpoints = _consecutive_ports(endpoint, channels if format == "sls" else 1)

    distinct = min(count, distinct or (count if pattern == "stem" else _DEFAULT_DISTINCT))
    format_options: dict[str, Any] = {"dialect": dialect} if dialect else {}
    try:
        stream = make_stream(
            format,
            make_frames(pattern, frame_shape, dtype, distinct),
            encoding,
            count=count,
            frame_time=1 / rate if rate else 0.001,
            channels=channels,
            header_detail=header_detail,
            mask=module_gaps(frame_shape) if pattern in ("powder", "crystal") else None,
            **format_options,
        )
    except MemoryError:
        raise UserError(f"{distinct} different frames do not fit in memory: lower --distinct") from None
    streams = stream.ports()

    stop = stop_on_signal()
    with suppress(StoppedError), ExitStack() as stack:
        senders = [
            stack.enter_context(
                Sender(
                    address,
                    socket or ("pub" if format == "sls" else "push"),
                    bind=bind,
                    receivers=receivers,
                    message_bytes=sum(map(len, stream.image(0))),
                    stop=stop,
                )
            )
            for address in endpoints
        ]
        say(f"Waiting for a receiver on {' '.join(sender.endpoint for sender in senders)}")
        for sender in senders:
            sender.wait_for_receivers()
        fraction = (lambda tally: tally.count / (series * count)) if series else None
        with show_progress("Sent", "frames", fraction) as tally, suppress(StoppedError):
            for _ in range(series) if series else itertools.count():
                play(list(zip(streams, senders, strict=True)), rate, tally)
                streams = [stream.next_series() for stream in streams]
            stack.close()  # wait for delivery here, so that the rate shown includes it


def _parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match:
        raise UserError(f"cannot read the shape {text!r}: write ROWSxCOLUMNS, such as 512x1028")
    return int(match[1]), int(match[2])


def _consecutive_ports(endpoint: str, count: int) -> list[str]:
    host, _, port = endpoint.rpartition(":")
    if count == 1 or port == "*":
        return [endpoint] * count
    if not (host.startswith("tcp://") and port.isdecimal()):
        raise UserError(f"sls channels go on consecutive TCP ports: write tcp://HOST:PORT, not {endpoint}")
    return [f"{host}:{int(port) + offset}" for offset in range(count)]
