"""`ingestd unit`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ingestd.errors import UserError

_NEXT_STEPS = """\
Next, for a detector called NAME:
  systemd-sysusers && systemctl daemon-reload
  {python} -m ingestd init /etc/ingestd/NAME.yaml
  systemctl enable --now ingestd@NAME"""


def unit(
    install: Annotated[
        bool, typer.Option("--install", help="Write it under /etc, with its user and the GPU's unit.")
    ] = False,
    root: Annotated[Path | None, typer.Option(help="Install below this folder instead of /.")] = None,
) -> None:
    """Print or install the systemd unit that runs this installation of ingestd."""
    from ingestd.service.units import inaccessible_folders, service_files, service_unit

    for folder in inaccessible_folders():
        print(f"warning: the service's user may not enter {folder}; chmod o+rx it", file=sys.stderr)
    if not (install or root):
        print(service_unit(), end="")
        return
    for name, text in service_files().items():
        file = (root or Path("/")) / name
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            file.chmod(0o644)
        except OSError as error:
            raise UserError(
                f"cannot write {file} ({error.strerror}); run this as root, or choose a folder with --root"
            ) from error
        print(f"Wrote {file}")
    print(_NEXT_STEPS.format(python=sys.executable))
