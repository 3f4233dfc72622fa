"""The entry point. Subcommands import what is heavy only when they run."""

import os
import sys
from typing import Annotated

import typer

from ingestd.cli.check import check
from ingestd.cli.control import prepare, reload, wait
from ingestd.cli.demo.command import demo
from ingestd.cli.doctor import doctor
from ingestd.cli.export import export
from ingestd.cli.init import init, schema
from ingestd.cli.keys import keys
from ingestd.cli.pedestal import pedestal
from ingestd.cli.process import process
from ingestd.cli.record import record
from ingestd.cli.replay import replay
from ingestd.cli.run import run
from ingestd.cli.save import save
from ingestd.cli.simulate import simulate
from ingestd.cli.status import status
from ingestd.cli.unit import unit
from ingestd.cli.watch import watch
from ingestd.errors import UserError
from ingestd.util.tuning import collect_garbage_seldom
from ingestd.util.version import installed_version

app = typer.Typer(
    help="Detector frames from ZeroMQ, through a GPU, to live results.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ingestd {installed_version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    """Declares the options that come before any command."""


app.command()(run)
app.command()(process)
app.command()(pedestal)
app.command()(init)
app.command()(check)
app.command()(demo)
app.command()(doctor)
app.command()(simulate)
app.command()(watch)
app.command()(status)
app.command()(prepare)
app.command()(wait)
app.command()(reload)
app.command()(record)
app.command()(replay)
app.command()(save)
app.command()(export)
app.command()(keys)
app.command()(unit)
app.command()(schema)


def main() -> None:
    collect_garbage_seldom()
    # NumPy's and SciPy's OpenBLAS threads would each spin for 2**28 cycles on being loaded.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    try:
        app(prog_name="ingestd")
    except UserError as error:
        print(f"ingestd: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
