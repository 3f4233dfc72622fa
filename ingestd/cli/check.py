"""`ingestd check`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def check(config: Annotated[Path, typer.Argument(help="The YAML configuration.")]) -> None:
    """Validate a configuration and the files that it names. Opens no socket."""
    from ingestd.config.load import load_config
    from ingestd.recipe import Recipe

    settings = load_config(config)
    recipe = Recipe(settings)
    for warning in settings.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    print(f"{config} is valid (config {recipe.name})")
