"""`ingestd simulate`."""

import itertools
import re
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ingestd.cli.options import DETECTOR_ENDPOINT, Bind, Receivers, SendEndpoint, SendingSocket
from ingestd.cli.signals import exit_on_signal, stop_on_signal
from ingestd.errors import UserError

_DEFAULT_SHAPES = {"stem": (96, 96), "jungfrau": (512, 1024)}
_DEFAULT_SHAPES |= {"buffer": (192, 192), "spheres": (192, 192), "speckle": (96, 96)}
_EIGER2_4M = (2162, 2068)
_DEFAULT_DISTINCT = 8
_MOST_PORTS = 256
_BRIGHTEST_BEAM = 1000


def simulate(
    endpoint: SendEndpoint = DETECTOR_ENDPOINT,
    format: Annotated[str, typer.Option(help="dectris-v1, dectris-v2, array or sls.")] = "dectris-v2",
    dialect: Annotated[str | None, typer.Option(help="Of array: array-1.0, stins or pyzmq.")] = None,
    pattern: Annotated[
        str, typer.Option(help="powder, crystal, stem, jungfrau, buffer, spheres or speckle.")
    ] = "powder",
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
    modules: Annotated[
        str | None, typer.Option(help="ROWSxCOLUMNS of JUNGFRAU modules, with a port of sls for each.")
    ] = None,
    interfaces: Annotated[int, typer.Option(min=1, max=2, help="Ports of each of the --modules.")] = 1,
    dark: Annotated[
        bool, typer.Option("--dark", help="Send a JUNGFRAU's dark series: dynamic, forced G1, forced G2.")
    ] = False,
    distinct: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Different frames to cycle through. Left out: 8 for powder, crystal and jungfrau, else all.",
        ),
    ] = None,
    header_detail: Annotated[
        str, typer.Option(help="Of DECTRIS: none, basic, or all, which sends the mask.")
    ] = "basic",
    socket: Annotated[SendingSocket | None, typer.Option(help="Left out: pub for sls, else push.")] = None,
    bind: Bind = True,
    receivers: Receivers = 1,
    side_stream: Annotated[
        str | None, typer.Option(help="Bind a PUSH socket here, and send each frame's x, y and i0 as JSON.")
    ] = None,
    monitor: Annotated[
        float | None,
        typer.Option(
            help="Let the beam swing by 30% about this intensity, such as 1, and send it as each frame's i0."
        ),
    ] = None,
    write_calibration: Annotated[
        Path | None, typer.Option(help="Write the pattern's calibration files to this folder; send nothing.")
    ] = None,
) -> None:
    """Be a detector: send synthetic frames in any input format.

    Unlike a detector, it drops nothing: it waits for its receivers, and exits once all is delivered. A signal
    ends the series as an abort does. Port `*` takes a free port, and several ports are consecutive. These are
    the patterns, with their usual shapes:

    - `powder` (2162 x 2068) has the rings of LaB6 at 1 Å, with Poisson noise and module gaps.
    - `crystal` adds Bragg spots on even frames.
    - `stem` (96 x 96) has a bright disc that shifts and dims over a square scan of `--distinct` positions.
    - `jungfrau` (512 x 1024) is `crystal` without gaps, as raw three-gain words. Its darks have 8 ADU of
      noise.
    - `buffer` (192 x 192) is a solvent's small-angle scattering, and `spheres` adds spheres of radius 3 nm.
    - `speckle` (96 x 96) has g2 = 1 + exp(-lag q² / 8), with the lag in frames and q in 1/nm. With
      `--distinct` below `--count` the field repeats, and this holds only for lags well below half of
      `--distinct`.
    """
    exit_on_signal()
    from ingestd.cli.progress import say, show_progress
    from ingestd.simulator import calibration, jungfrau, small_angle
    from ingestd.simulator.frames import PATTERNS_WITH_GAPS, beam_intensity, make_frames, monitor_values
    from ingestd.simulator.geometry import module_gaps
    from ingestd.simulator.modules import ModuleGrid
    from ingestd.simulator.playback import play
    from ingestd.simulator.sender import Sender, StoppedError
    from ingestd.simulator.side_stream import SideStream
    from ingestd.simulator.streams import Stream, make_stream
    from ingestd.simulator.streams.base import PIXEL_TYPES

    frame_shape = _parse_shape(shape) if shape else _DEFAULT_SHAPES.get(pattern, _EIGER2_4M)
    grid = ModuleGrid(*_parse_shape(modules, "the modules", "4x2"), interfaces) if modules else None
    if interfaces != 1 and not grid:
        raise UserError("--interfaces belongs to --modules: add --modules 1x1 for one module")
    if grid and (shape or channels != 1):
        raise UserError("--modules sets the shape and the ports: leave out --shape and --channels")
    if grid and grid.count * interfaces > _MOST_PORTS:
        raise UserError(f"--modules {modules} has over {_MOST_PORTS} ports: count modules, not pixels")
    jungfrau_option = "--modules" if grid else "--dark" if dark else None
    if jungfrau_option and pattern != "jungfrau":
        raise UserError(f"{jungfrau_option} is for a JUNGFRAU: add --pattern jungfrau")
    if write_calibration:
        if grid:
            written = calibration.write_assembled(write_calibration, grid)
        else:
            written = calibration.write(write_calibration, pattern, frame_shape)
        for path in written:
            say(f"Wrote {path}")
        return
    if dtype not in PIXEL_TYPES:
        raise UserError(f"unknown pixel type {dtype!r}: choose from {', '.join(PIXEL_TYPES)}")
    if dialect and format != "array":
        raise UserError("--dialect belongs to --format array")
    if jungfrau_option and (format, dtype, encoding or "none") != ("sls", "uint16", "none"):
        raise UserError(
            f"{jungfrau_option} sends raw words: use --format sls, without --dtype and --encoding"
        )
    if monitor is not None and not 0 < monitor <= _BRIGHTEST_BEAM:
        raise UserError(
            f"--monitor is the beam's relative intensity: give above 0 and up to {_BRIGHTEST_BEAM}"
        )
    if monitor and (jungfrau_option or channels != 1):
        raise UserError("--monitor is for one lit channel: leave out --channels, --modules and --dark")
    endpoints = _consecutive_ports(endpoint, len(grid.ports) if grid else channels if format == "sls" else 1)

    is_small_angle = pattern in small_angle.PATTERNS
    # Repeated frames would spoil a scan's map, the errors of an average, and g2.
    all_differ = pattern == "stem" or dark or is_small_angle
    distinct = min(count, distinct or (count if all_differ else _DEFAULT_DISTINCT))
    if pattern == "speckle" and distinct < count:
        say(f"The speckle repeats, so g2 holds only for lags well below {distinct // 2} frames")
    i0 = [1.0 if is_small_angle else beam_intensity(index) for index in range(distinct)]
    frame_time = 1 / rate if rate else 0.001
    format_options: dict[str, Any] = {"dialect": dialect} if dialect else {}
    if monitor:
        i0 = monitor_values(monitor, distinct)
        format_options["appendix"] = lambda frame: {"i0": i0[frame % len(i0)]}
    # The series that are sent in turn, each as a stream for each port.
    cycle: Sequence[Sequence[Stream]]
    try:
        if dark and grid:
            cycle = jungfrau.dark_series(grid, distinct, count, frame_time)
        elif dark:
            cycle = jungfrau.plain_dark_series(frame_shape, channels, distinct, count, frame_time)
        elif grid:
            cycle = [jungfrau.crystal_series(grid, distinct, count, frame_time)]
        else:
            stream = make_stream(
                format,
                make_frames(
                    pattern,
                    frame_shape,
                    dtype,
                    distinct,
                    monitor=i0 if monitor else None,
                    cycled=distinct < count,
                ),
                encoding,
                count=count,
                frame_time=frame_time,
                channels=channels,
                header_detail=header_detail,
                mask=module_gaps(frame_shape) if pattern in PATTERNS_WITH_GAPS else None,
                small_angle=is_small_angle,
                **format_options,
            )
            cycle = [stream.ports()]
    except MemoryError:
        raise UserError(f"{distinct} different frames do not fit in memory: lower --distinct") from None
    total = series * len(cycle)

    stop = stop_on_signal()
    side = SideStream(side_stream, count, i0, rate) if side_stream else None
    with side or nullcontext(), suppress(StoppedError), ExitStack() as stack:
        senders = [
            stack.enter_context(
                Sender(
                    address,
                    socket or ("pub" if format == "sls" else "push"),
                    bind=bind,
                    receivers=receivers,
                    message_bytes=sum(map(len, cycle[0][0].image(0))),
                    stop=stop,
                )
            )
            for address in endpoints
        ]
        say(f"Waiting for a receiver on {' '.join(sender.endpoint for sender in senders)}")
        if side:
            say(f"Sending x, y and i0 on {side.endpoint}")
        for sender in senders:
            sender.wait_for_receivers()
        fraction = (lambda tally: tally.count / (total * count)) if total else None
        with show_progress("Sent", "frames", fraction) as tally, suppress(StoppedError):
            for index in range(total) if total else itertools.count():
                streams = [replace(stream, series=index + 1) for stream in cycle[index % len(cycle)]]
                play(
                    list(zip(streams, senders, strict=True)), rate, tally, side.before_frame if side else None
                )
            stack.close()  # wait for delivery here, so that the rate shown includes it
    if side and side.unsent:
        say(f"No reader took {side.unsent} messages of the side stream")


def _parse_shape(text: str, what: str = "the shape", example: str = "512x1028") -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match:
        raise UserError(f"cannot read {what} {text!r}: write ROWSxCOLUMNS, such as {example}")
    return int(match[1]), int(match[2])


def _consecutive_ports(endpoint: str, count: int) -> list[str]:
    host, _, port = endpoint.rpartition(":")
    if count == 1 or port == "*":
        return [endpoint] * count
    if not (host.startswith("tcp://") and port.isdecimal()):
        raise UserError(f"sls channels go on consecutive TCP ports: write tcp://HOST:PORT, not {endpoint}")
    return [f"{host}:{int(port) + offset}" for offset in range(count)]
