"""`ingestd run`."""

import atexit
import enum
import faulthandler
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ingestd.errors import UserError
from ingestd.service.hangup import block_hangups
from ingestd.service.log_format import is_journal, set_up_logging
from ingestd.service.systemd import Systemd

logger = logging.getLogger("ingestd")


class LogFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


def run(
    config: Annotated[Path, typer.Argument(help="The YAML configuration.")],
    log_format: Annotated[
        LogFormat,
        typer.Option(
            envvar="INGESTD_LOG_FORMAT", case_sensitive=False, help="text, or json for one object a line."
        ),
    ] = LogFormat.TEXT,
) -> None:
    """Run the daemon until SIGTERM or SIGINT. SIGHUP reloads its analyses and corrections.

    The exit status is 0 after a stop, 78 for a mistake in the configuration, and 1 after any other failure.
    """
    block_hangups()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    faulthandler.enable()
    set_up_logging(as_json=log_format is LogFormat.JSON)
    systemd = Systemd()
    try:
        _serve(config, systemd)
    except UserError as error:
        systemd.status(str(error))
        if log_format is LogFormat.JSON or is_journal():
            logger.error("%s", error)
        else:
            print(f"ingestd: {error}", file=sys.stderr)
        _exit(error.exit_status)
    except Exception:
        logger.exception("stopping on an internal error")
        _exit(1)
    _exit(0)


def _serve(path: Path, systemd: Systemd) -> None:
    systemd.status("starting: reading files and compiling kernels")
    with systemd.extending_timeout():
        import uvloop

        from ingestd.analyses.registry import SETTINGS_BY_TYPE
        from ingestd.config.source import ConfigSource
        from ingestd.device.loader import prepare_opencl_environment
        from ingestd.service.epics.extra import check_p4p

        source = ConfigSource(path, SETTINGS_BY_TYPE)
        config = source.load()
        check_p4p(config)
        for warning in config.warnings():
            logger.warning("%s", warning)
        prepare_opencl_environment()
        from ingestd.service.daemon import serve

    uvloop.new_event_loop().run_until_complete(serve(config, source, systemd))


def _exit(status: int) -> NoReturn:
    """Exit without the interpreter's tear-down, which would hang on releasing a hung device's events."""
    atexit._run_exitfuncs()
    sys.stderr.flush()
    os._exit(status)
