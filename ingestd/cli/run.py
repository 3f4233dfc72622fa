"""`ingestd run`."""

import atexit
import faulthandler
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from ingestd.errors import UserError

logger = logging.getLogger("ingestd")


def run(config: Annotated[Path, typer.Argument(help="The YAML configuration.")]) -> None:
    """Run the daemon until SIGTERM or SIGINT."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    faulthandler.enable()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logger.setLevel(logging.INFO)

    import uvloop

    from ingestd.config.load import load_config
    from ingestd.device.loader import prepare_opencl_environment

    settings = load_config(config)
    for warning in settings.warnings():
        logger.warning("%s", warning)
    prepare_opencl_environment()
    from ingestd.daemon import serve

    try:
        uvloop.new_event_loop().run_until_complete(serve(settings))
    except UserError as error:
        print(f"ingestd: {error}", file=sys.stderr)
        _leave(error.exit_status)
    except Exception:
        logger.exception("stopping on an internal error")
        _leave(1)
    _leave(0)


def _leave(status: int) -> None:
    """Without the interpreter's tear-down, in which releasing a hung device's events would wait for ever."""
    atexit._run_exitfuncs()
    sys.stderr.flush()
    os._exit(status)
