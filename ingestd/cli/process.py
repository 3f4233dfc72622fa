"""`ingestd process`."""

import logging
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ingestd.cli.signals import stop_on_signal
from ingestd.errors import DeviceError, UserError

if TYPE_CHECKING:
    from ingestd.config.files import Files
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
    frames: Annotated[
        str | None,
        typer.Option(
            help="Which frames to write as NXmx too: all, none, or a flag such as spots.hit. "
            "Left out, as in the configuration's output.files, or else none."
        ),
    ] = None,
) -> None:
    """Analyse the frames in files as a daemon would, and write a NeXus file for each series.

    Each series becomes `STEM.nxs`, after its first file. Where that name is taken, `-2`, `-3` and so on is
    added.

    The exit status is 1 if a file could not be opened, the settings did not fit it, a frame or an analysis
    failed, or the device or the disk did. Only the last two stop the other series. It is 78 for a mistake in
    the configuration, and 130 after SIGINT or SIGTERM.
    """
    from ingestd.device.loader import prepare_opencl_environment

    prepare_opencl_environment()
    from ingestd.cli.progress import say
    from ingestd.files.processing.inputs import group_files
    from ingestd.files.processing.keeping import files_for
    from ingestd.files.processing.saving import WritingError, make_folder
    from ingestd.files.processing.settings import Settings

    # It would log the corrupt frames and failed analyses that each series' warnings name.
    logging.getLogger("ingestd.series").setLevel(logging.ERROR)
    settings, all_series = Settings(config, channel), group_files(files)
    kept = files_for(settings.config, output, frames)
    make_folder(output)
    stop, failures = stop_on_signal(), 0
    for series in all_series:
        try:
            failures += not _process_one(series, settings, output, kept, stop)
        except (DeviceError, WritingError):
            raise
        except UserError as error:
            say(f"ingestd: {series.files[0]} is not processed: {error}")
            failures += 1
        except KeyboardInterrupt:
            if kept:
                say(f"Stopped: the files for {series.files[0]} are incomplete, and later ones have none")
            else:
                say(f"Stopped, and wrote nothing for {series.files[0]} or the files after it")
            raise typer.Exit(INTERRUPTED_STATUS) from None
    if failures:
        raise UserError(f"{failures} of {len(all_series)} series failed, or lack results")


def _process_one(
    series: "StoredSeries", settings: "Settings", folder: Path, kept: "Files | None", stop: threading.Event
) -> bool:
    """Returns whether every frame has all its results."""
    from ingestd.cli.progress import say, show_progress
    from ingestd.files.processing.keeping import Keeping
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

        keeping = Keeping(kept, source, series.stem, settings.config.output.queue_size) if kept else None
        process_series(
            source, settings, workspace, keeping.add if keeping else file.add, on_progress, keeping
        )
    end, paths = (keeping.end, keeping.saved_files()) if keeping else (file.end, [file.path])
    for warning in end.warnings:
        say(f"warning: {series.files[0]}: {warning}")
    is_complete = bool(end.ledger["complete"])
    say(f"Wrote {paths[0]}" + ("" if is_complete else ", which lacks some results: see its /entry/ledger"))
    for path in paths[1:]:
        say(f"Wrote {path}")
    return is_complete
