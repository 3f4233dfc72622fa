"""`ingestd demo`."""

import math
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from ingestd.cli.signals import exit_on_signal


def demo(
    device: Annotated[str, typer.Option(help="auto, gpu, cpu, or part of a device's name.")] = "auto",
    seconds: Annotated[
        float, typer.Option(min=0, help="How long frames flow; the last series is then finished.")
    ] = 8,
    keep_running: Annotated[
        bool, typer.Option("--keep-running", help="Go on until Ctrl-C, to look at the dashboard.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option(help="A new folder to keep the first series' files in.")
    ] = None,
) -> None:
    """Run the daemon on a simulated powder detector, show I(q) live, save a series, and check all.

    Every frame's totals must equal NumPy's, and its I(q) must be within 1e-5 of pyFAI's, or the exit status
    is 1. The simulator and the checks share the machine with the daemon, so the rate is no benchmark.
    """
    exit_on_signal()
    # Treat SIGHUP like SIGTERM, so that closing the terminal also removes the temporary folder.
    signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
    from ingestd.cli.demo.session import run_demo

    try:
        run_demo(device, math.inf if keep_running else seconds, output)
    except SystemExit:
        if not keep_running:
            print("Stopped before the end, so there is no verdict.", file=sys.stderr)
        raise
