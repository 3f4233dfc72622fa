"""`ingestd process`."""

import logging
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ingestd.cli.signals import stop_on_signal
from ingestd.errors import DeviceError, UserError

if TYPE_CHECKING:
    from ingestd.files.frames.source import FrameSource
    from ingestd.files.processing.inputs import StoredSeries
    from ingestd.files.processing.settings import Settings

INTERRUPTED_STATUS = 130


def process(
    config: Annotated[Path, typer.Argument(help="The YAML configuration. It needs no input and no output.")],
    files: Annotated[
        list[str],
        typer.Argument(
            help="HDF5 files or FILE.h5::/dataset, a series each; CBF, TIFF or EDF files, one series."
        ),
    ],
    output: Annotated[Path, typer.Option(help="The folder for the results. It is made if need be.")],
    channel: Annotated[
        str | None,
        typer.Option(
            help="Whose settings apply, where there are several; of a file's channels, the one to take."
        ),
    ] = None,
) -> None:
    """Analyse the frames in files as a daemon would, and write a NeXus file for each series."""
    from ingestd.device.loader import prepare_opencl_environment

    prepare_opencl_environment()
    from ingestd.cli.progress import say
    from ingestd.files.processing.inputs import group_files
    from ingestd.files.processing.saving import WritingError, make_folder
    from ingestd.files.processing.settings import Settings

    # It would log the corrupt frames and failed analyses that each series' warnings name.
    logging.getLogger("ingestd.series").setLevel(logging.ERROR)
    settings, all_series = Settings(config, channel), group_files(files)
    make_folder(output)
    stop, failures = stop_on_signal(), 0
    for series in all_series:
        try:
            failures += not _process_one(series, settings, output, stop)
        except (DeviceError, WritingError):
            raise
        except UserError as error:
            say(f"ingestd: {series.files[0]} is not processed: {error}")
            failures += 1
        except KeyboardInterrupt:
            say(f"Stopped, and wrote nothing for {series.files[0]} or the files after it")
            raise typer.Exit(INTERRUPTED_STATUS) from None
    if failures:
        raise UserError(f"{failures} of {len(all_series)} series failed, or lack results")


def _process_one(series: "StoredSeries", settings: "Settings", folder: Path, stop: threading.Event) -> bool:
    """Returns whether every frame has all its results."""
    from ingestd.cli.progress import say, show_progress
    from ingestd.files.processing.saving import ResultFile
    from ingestd.files.processing.series import process_series
    from ingestd.files.processing.workspace import shared_workspace

    def due(source: "FrameSource") -> int:
        return source.frame_count * len(source.select_channels(settings.channel))

    workspace = shared_workspace(settings.config.device)
    with (
        series.open() as source,
        ResultFile(folder / f"{series.stem}.nxs") as file,
        show_progress("Processed", "frames", lambda tally: tally.count / due(source)) as tally,
    ):

        def on_progress(frames: int) -> None:
            # Raised here and not by the signal's handler, which could interrupt HDF5 in a write.
            if stop.is_set():
                raise KeyboardInterrupt
            tally.count, tally.bytes = frames, frames * source.layout.frame_bytes

        process_series(source, settings, workspace, file.add, on_progress)
    for warning in file.end.warnings:
        say(f"warning: {series.files[0]}: {warning}")
    is_complete = bool(file.end.ledger["complete"])
    say(f"Wrote {file.path}" + ("" if is_complete else ", which lacks some results: see its /entry/ledger"))
    return is_complete
