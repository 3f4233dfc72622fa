"""Starts the demo's processes, and follows their results until the time is up."""

import contextlib
import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ingestd.cli.demo.checks import BINS, TOLERANCE, UNIT, Checker
from ingestd.cli.demo.figures import Figures
from ingestd.cli.demo.processes import Child, free_ports
from ingestd.cli.demo.view import View
from ingestd.device.choice import choose_device, describe_device, device_kind
from ingestd.errors import UserError
from ingestd.files.new_files import free_name
from ingestd.results.client import Client
from ingestd.results.control import Control
from ingestd.results.messages import End, Message, Result, Saved
from ingestd.simulator import calibration
from ingestd.simulator.frames import make_frames
from ingestd.simulator.geometry import Shape, module_gaps

_DISTINCT_FRAMES = 4
_SAVED_FRAMES = 40
_POLL_S = 0.1
# Long enough for a slow machine to compile the kernels.
_SILENCE_LIMIT_S = 90.0


@dataclass(frozen=True)
class Detector:
    shape: Shape
    series_frames: int
    connections: int
    slot_size: str


_FOR_GPU = Detector((2162, 2068), 2000, 4, "64 MiB")
_FOR_CPU = Detector((512, 512), 500, 1, "4 MiB")


def run_demo(wanted_device: str, seconds: float, output: Path | None) -> None:
    """Save a short series, run for `seconds` and to the end of the series, and move the files to `output`.

    Raises UserError if anything is wrong.
    """
    device = choose_device(wanted_device)
    detector = _FOR_CPU if device_kind(device) == "cpu" else _FOR_GPU
    rows, columns = detector.shape
    figures = Figures(frame_bytes=2 * rows * columns)
    with contextlib.ExitStack() as stack:
        view = stack.enter_context(View(figures))
        view.say(f"Device: {describe_device(device)}")
        view.say(f"Detector: simulated LaB6 powder, {rows} x {columns} uint16, bitshuffle-LZ4 over TCP")
        view.say("Starting the daemon, which first compiles its kernels ...")

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ingestd-demo-")))
        poni, _ = calibration.write(folder, "powder", detector.shape)
        config = _configuration(wanted_device, detector, folder.name)
        (folder / "demo.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        daemon = stack.enter_context(Child("daemon", folder, "run", folder / "demo.yaml"))
        results = stack.enter_context(Client(config["output"]["push"], socket="pull"))
        status = stack.enter_context(Client(config["output"]["publish"], topics="status"))

        # The simulator makes the same frames. Compute the expected results before starting it, so that no
        # result has to wait for them.
        frames = make_frames("powder", detector.shape, np.uint16, _DISTINCT_FRAMES)
        checker = Checker(frames, module_gaps(detector.shape), poni)
        simulate = ["simulate", config["input"]["endpoints"], f"--receivers={detector.connections}"]
        simulate += [f"--shape={rows}x{columns}", f"--distinct={_DISTINCT_FRAMES}"]
        with Child("simulator", folder, *simulate, f"--count={_SAVED_FRAMES}", may_finish=True) as simulator:
            saved = _follow_saved_series(_messages(results, status, daemon, simulator), checker)
        # At full speed the frames would fill a disk, so from here on only results are written.
        Control(config["control"]).prepare(
            "speed", settings={"output": {"files": {"frames": "none"}}}, keep=True
        )
        simulate += ["--series=0", f"--count={detector.series_frames}"]
        simulator = stack.enter_context(Child("simulator", folder, *simulate))
        kept_in = _move(saved, output) if output else None

        ends_at = None
        for message in _messages(results, status, daemon, simulator):
            figures.add(message)
            if isinstance(message, Result):
                if ends_at is None:
                    ends_at = time.monotonic() + seconds
                    hint = "Ctrl-C stops it" if seconds == math.inf else "--keep-running keeps it up"
                    view.say(f"Dashboard: http://{config['http']}/ ({hint})", "bold")
                checker.check_result(message)
            elif isinstance(message, End):
                checker.check_end(message, detector.series_frames)
                if ends_at and time.monotonic() >= ends_at:
                    break
            elif isinstance(message, Saved):
                for name in message.files:
                    Path(name).unlink()
            view.update()
        view.finish()

    view.say(f"Average: {figures.speed(overall=True)}")
    view.say(f"Results are correct for all {checker.frames:,} frames, and none was lost.", "bold green")
    view.say("  Sums, maxima and pixel counts equal NumPy's exactly.")
    view.say(f"  I(q) is within {checker.worst_error:.1e} of pyFAI's in every bin (limit {TOLERANCE:.0e}).")
    view.say(
        f"The first series' {_SAVED_FRAMES} frames were saved as NXmx, and read back equal.", "bold green"
    )
    view.say(
        f"  {kept_in}/: {', '.join(path.name for path in saved)}"
        if kept_in
        else "  --output keeps the files."
    )


def _follow_saved_series(messages: Iterator[Message], checker: Checker) -> list[Path]:
    while not isinstance(message := next(messages), Saved):
        if isinstance(message, Result):
            checker.check_result(message)
        elif isinstance(message, End):
            checker.check_end(message, _SAVED_FRAMES)
    checker.check_saved(message, _SAVED_FRAMES)
    return list(map(Path, message.files))


def _move(files: list[Path], output: Path) -> Path:
    """Into a new folder, so that nothing is overwritten and the files keep their names."""
    folder = free_name(output) if output.exists() else output
    try:
        folder.mkdir(parents=True)
        for file in files:
            shutil.move(file, folder)
    except OSError as error:
        raise UserError(f"cannot write in {folder} ({error.strerror}): choose another --output") from error
    return folder


def _configuration(device: str, detector: Detector, unique_name: str) -> dict[str, Any]:
    input_port, http_port, control_port = free_ports(3)
    return {
        "input": {"endpoints": f"tcp://127.0.0.1:{input_port}", "connections": detector.connections},
        "ring": {"slot_size": detector.slot_size},
        "device": device,
        "corrections": {"mask": "mask.npy"},
        "analyses": {
            "totals": {"type": "stats"},
            "iq": {"type": "azimuthal", "poni": "geometry.poni", "bins": BINS, "unit": UNIT, "split": "bbox"},
        },
        # Use abstract sockets, since a temporary folder's path can exceed the limit on a socket's path.
        "output": {name: f"ipc://@{unique_name}-{name}" for name in ("publish", "push")}
        | {"files": {"folder": "kept", "name": "powder", "sample": "LaB6"}},
        "control": f"127.0.0.1:{control_port}",
        "http": f"127.0.0.1:{http_port}",
        "shutdown_timeout": "0.5 s",
    }


def _messages(results: Client, status: Client, daemon: Child, simulator: Child) -> Iterator[Message]:
    """Yield results and status messages. Raises UserError if a process exits or results stop coming."""
    heard_at = looked_at = time.monotonic()
    while True:
        with contextlib.suppress(TimeoutError):
            yield results.receive(_POLL_S)
            heard_at = time.monotonic()
        if (now := time.monotonic()) - looked_at >= _POLL_S:
            looked_at = now
            daemon.require_running()
            simulator.require_running()
            if now - heard_at > _SILENCE_LIMIT_S:
                raise daemon.failure(f"has sent no result for {_SILENCE_LIMIT_S:g} s")
            with contextlib.suppress(TimeoutError):
                yield status.receive(0)
