"""`ingestd pedestal`."""

from pathlib import Path
from typing import Annotated

import typer

from ingestd.cli.signals import stop_on_signal
from ingestd.errors import ConfigError, UserError


def pedestal(
    config: Annotated[Path, typer.Argument(help="The daemon's configuration. Only its input is read.")],
    output: Annotated[Path, typer.Option(help="The HDF5 file to make. It must not exist.")],
    files: Annotated[
        list[str] | None,
        typer.Argument(help="Captures, HDF5 or image files, as FILE or PORT=FILE. Left out, the input."),
    ] = None,
    series: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many series, not after all three gain stages.")
    ] = None,
) -> None:
    """Make a JUNGFRAU's pedestals from dark series, live or from files.

    Live, it ends once every port has had all three gain stages and has ended a series. It gives up on ports
    that are silent for `input.idle_timeout` after another is done. After SIGINT or SIGTERM it writes what has
    come, if that is usable.

    A file belongs to the port that it names itself, or to that of `PORT=FILE`. Otherwise give one file for
    each endpoint, in their order, or any number for a single endpoint. A capture without its header must be
    named `*.zmqcap`.

    An unusable run gives the picture, no pedestal file, and exit status 1.
    """
    stop = stop_on_signal()
    from ingestd.cli.progress import say
    from ingestd.files.new_files import create_file
    from ingestd.pedestal.pedestal_file import check_writable, write_pedestals
    from ingestd.pedestal.review import review_run
    from ingestd.pedestal.settings import load_input

    settings = load_input(config)
    if files and series:
        raise UserError("--series is for listening: leave it out, since files are read to their end")
    check_writable(output)
    if files:
        from ingestd.pedestal.stored import read_files

        run = read_files(files, settings, stop)
    elif settings:
        from ingestd.pedestal.listening import listen

        run = listen(settings, series, stop, say)
    else:
        raise ConfigError(f"{config} has no input to listen to: add input.endpoints, or name files of darks")

    review = review_run(run.ports.values(), run.warnings)
    print(review.summary(), flush=True)
    if review.is_usable:
        output = write_pedestals(output, review)
        say(f"Wrote {output}")

    from ingestd.pedestal.picture import draw

    picture = output.with_suffix(".png")
    try:
        say(f"Wrote {create_file(picture, draw(review))}")
    except OSError as error:
        say(f"Cannot write {picture}: {error.strerror}")
    if not review.is_usable:
        raise UserError(f"{output} was not written: mend the errors above, and take the darks again")
