"""Takes a dark run from captures, HDF5 files and image files."""

import re
import threading
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np

from ingestd.config.endpoint import channel_names
from ingestd.config.input import Input
from ingestd.errors import UserError
from ingestd.files.capture import MAGIC, CaptureReader
from ingestd.files.frames.kept import is_kept_master
from ingestd.files.frames.source import FrameSource, UnreadableFrameError
from ingestd.files.processing.inputs import group_files
from ingestd.formats.events import DEFAULT_CHANNEL, FormatError
from ingestd.formats.host_decode import decode_chunk
from ingestd.pedestal.darks import Header
from ingestd.pedestal.stream import DarkRun, DarkStream

_NAMED = re.compile(r"([\w.:\[\]-]+)=(.+)")
_CAPTURE_SUFFIX = ".zmqcap"


def read_files(arguments: list[str], settings: Input | None, stop: threading.Event) -> DarkRun:
    """Each argument is FILE or PORT=FILE."""
    run = DarkRun()
    ports = channel_names(settings.endpoints) if settings else []
    format, every = (settings.format, settings.every) if settings else ("auto", 1)
    unused = set(ports)
    for port, files in _by_port(arguments, ports).items():
        unused.discard(port)
        captures = list(filter(_is_capture, files))
        for file in captures:
            _read_capture(Path(file), DarkStream(run, file, port, format, every), stop)
        for series in group_files(file for file in files if file not in captures):
            with series.open() as source:
                _read_frames(source, run, port, stop)
    # An endpoint without a file is a dead port, unless the files have named ports of their own.
    if set(run.ports) <= set(ports):
        for port in filter(unused.__contains__, ports):
            run.port(port)
    if stop.is_set():
        run.warnings.append("reading was stopped before the end of the files")
    return run


def _by_port(arguments: list[str], ports: list[str]) -> dict[str, list[str]]:
    files: defaultdict[str, list[str]] = defaultdict(list)
    plain = []
    for argument in arguments:
        if (named := _NAMED.fullmatch(argument)) and not Path(argument.partition("::")[0]).exists():
            files[named[1]].append(named[2])
        elif channel := _kept_channel(argument):
            files[channel].append(argument)
        else:
            plain.append(argument)
    if not plain:
        return files
    if not files and len(ports) <= 1:
        return {ports[0] if ports else DEFAULT_CHANNEL: plain}
    if not files and len(plain) == len(ports):
        return {port: [file] for port, file in zip(ports, plain, strict=True)}
    if not files and len(plain) == 1:
        return {ports[0]: plain}  # it may name its ports itself
    raise UserError(
        f"cannot tell which port {plain[0]} belongs to: give one file for each endpoint, in their order, or "
        f"write each as PORT=FILE, as in {ports[0] if ports else DEFAULT_CHANNEL}={plain[0]}"
    )


def _kept_channel(file: str) -> str | None:
    """The channel that a master file of `output.files` was written for."""
    if not is_kept_master(file):
        return None
    with h5py.File(file.partition("::")[0], "r") as master:
        channel = master.get("entry/ingestd/channel")
        return None if channel is None else str(channel.asstr()[()])


def _is_capture(file: str) -> bool:
    """The name counts too, since a capture may lack its header."""
    try:
        with Path(file).open("rb") as stream:
            return stream.read(len(MAGIC)) == MAGIC or file.endswith(_CAPTURE_SUFFIX)
    except OSError:
        return file.endswith(_CAPTURE_SUFFIX)


def _read_capture(path: Path, stream: DarkStream, stop: threading.Event) -> None:
    with CaptureReader(path) as capture:
        for parts in capture:
            if stop.is_set():
                break
            stream.read(parts)
    stream.close()


def _read_frames(source: FrameSource, run: DarkRun, port: str, stop: threading.Event) -> None:
    ports = [run.port(name) for name in (source.channels if len(source.channels) > 1 else [port])]
    run.warnings += [
        f"{source.name}: {text}"
        for text in source.warnings
        if text not in source.mask_warnings + source.cutoff_warnings
    ]
    if source.listed:
        ports[0].lost += len(source.listed.lost)
    # A chunk that does not compress is a little larger than its frame.
    buffer = np.empty(2 * source.layout.frame_bytes + 4096, np.uint8)
    for image in range(source.count):
        if stop.is_set():
            return
        if (index := source.place_of(image)[0]) < 0:
            continue
        try:
            [(layout, _, [offset], [size])] = source.read(buffer, image, image + 1)
            frame = decode_chunk(buffer.data[offset : offset + size], layout)
        except (UnreadableFrameError, FormatError):
            ports[index].damaged += 1
        else:
            ports[index].add(frame, Header())
