"""`ingestd prepare`, `wait` and `reload`: the routes of `control`, for shell macros."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ingestd.cli.options import TokenFile
from ingestd.errors import UserError

if TYPE_CHECKING:
    from ingestd.results.control import Control

_DEFAULT = "127.0.0.1:8561"
_LOSSES = ("missing_count", "damaged_count", "corrupt", "dropped")
_Address = Annotated[
    str, typer.Option("--control", envvar="INGESTD_CONTROL", help="The daemon's control, as HOST:PORT.")
]


def prepare(
    name: Annotated[str | None, typer.Option(help="In the place of output.files.name.")] = None,
    sample: Annotated[str | None, typer.Option(help="The sample's name.")] = None,
    scan: Annotated[
        list[str] | None,
        typer.Option(help="ROWSxCOLUMNS, or KEY=VALUE as in flyback=1 or step=0.2nm. May be repeated."),
    ] = None,
    metadata: Annotated[list[str] | None, typer.Option(help="KEY=VALUE. May be repeated.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", help="KEY=VALUE, as in analyses.iq.poni=far.poni. May be repeated."),
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Hold for all later series too.")] = False,
    address: _Address = _DEFAULT,
    token_file: TokenFile = None,
) -> None:
    """Say what the next series is, and print its id once the daemon is ready for it.

    A VALUE is read as JSON, or else as text.
    """
    series = _control(address, token_file).prepare(
        name,
        sample,
        metadata=_nested(metadata or []),
        scan=_nested([one if "=" in one else f"shape={one}" for one in scan]) if scan else None,
        settings=_nested(settings or []),
        keep=keep,
    )
    if series.ahead:
        print(
            f"warning: {series.ahead} series prepared earlier come first; `ingestd status` lists them, and "
            "`ingestd wait --abort ID` withdraws one",
            file=sys.stderr,
        )
    print(series.id)


def wait(
    series_id: Annotated[str, typer.Argument(metavar="ID", help="What `ingestd prepare` printed.")],
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
    abort: Annotated[bool, typer.Option("--abort", help="First withdraw it, or close it.")] = False,
    address: _Address = _DEFAULT,
    token_file: TokenFile = None,
) -> None:
    """Wait until a series' files are on disk, and print their paths. Exits with 1 if it is incomplete."""
    from ingestd.util.logs import printable

    series = _control(address, token_file).series(series_id)
    if abort:
        series.abort()
    try:
        outcome = series.wait(timeout)
    except TimeoutError as error:
        raise UserError(str(error)) from None
    for path in outcome.files:
        print(path)
    for warning in outcome.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if error_text := (outcome.saved or {}).get("error"):
        raise UserError(error_text)
    if not (outcome.complete or abort):
        ledger = outcome.ledger or {}
        lost = [f"{ledger[key]} {key.removesuffix('_count')}" for key in _LOSSES if ledger.get(key)]
        raise UserError(f"the series is incomplete: {', '.join(lost) or ledger.get('reason', 'withdrawn')}")


def reload(address: _Address = _DEFAULT, token_file: TokenFile = None) -> None:
    """Have the daemon read its configuration again, and return once that is in force."""
    outcome = _control(address, token_file).reload()
    if outcome["needs_restart"]:
        print(
            f"warning: a restart is needed to change {', '.join(outcome['needs_restart'])}", file=sys.stderr
        )
    print(outcome["outcome"])


def _control(address: str, token_file: Path | None) -> "Control":
    from ingestd.results.control import Control, read_token

    return Control(address, read_token(token_file) if token_file else None)


def _nested(pairs: list[str]) -> dict[str, Any]:
    """A value is JSON, or else text."""
    nested: dict[str, Any] = {}
    for pair in pairs:
        path, separator, text = pair.partition("=")
        *steps, last = path.split(".")
        inner: Any = nested
        for step in steps:
            inner = inner.setdefault(step, {}) if isinstance(inner, dict) else None
        if not (separator and last and isinstance(inner, dict)):
            raise UserError(f"{pair!r} is not KEY=VALUE, or its key lies inside an earlier value")
        try:
            inner[last] = json.loads(text)
        except ValueError:
            inner[last] = text
    return nested
