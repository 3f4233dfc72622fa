"""`ingestd init` and `ingestd schema`."""

import json
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from ingestd.errors import UserError

_SERVICE_FOLDER = Path("/etc/ingestd")


def init(
    file: Annotated[Path, typer.Argument(help="Where to write it; - prints it.")] = Path("ingestd.yaml"),
) -> None:
    """Write a commented configuration to start from. Never overwrites a file."""
    text = resources.files("ingestd.config").joinpath("starter.yaml").read_text()
    if str(file) == "-":
        print(text, end="")
        return
    if file.absolute().parent == _SERVICE_FOLDER:
        # The one lasting folder that the hardened unit may write in.
        text = text.replace("folder: data", f"folder: /var/lib/ingestd/{file.stem}")
    try:
        if file.is_dir():
            raise UserError(f"{file} is a folder; name a file, as in {file / 'ingestd.yaml'}")
        if file.exists():
            raise UserError(f"{file} exists already; choose another name, or remove it first")
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x") as stream:
            stream.write(text)
    except OSError as error:
        raise UserError(f"cannot write {file} ({error.strerror}); choose another folder") from error
    print(f"Wrote {file}. Set input.endpoints to your detector, then: ingestd check {file}")


def schema() -> None:
    """Print the configuration's JSON Schema, with every installed analysis, for editors.

    Save it as `ingestd.schema.json`. Editors that use yaml-language-server then complete keys in a file whose
    first line is `# yaml-language-server: $schema=ingestd.schema.json`.
    """
    from ingestd.analyses.registry import SETTINGS_BY_TYPE
    from ingestd.config.load import json_schema

    print(json.dumps(json_schema(SETTINGS_BY_TYPE), indent=2))
