"""`ingestd check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ingestd.config.schema import Config
    from ingestd.recipe import Recipe


def check(config: Annotated[Path, typer.Argument(help="The YAML configuration.")]) -> None:
    """Validate a configuration and the files that it names, and compile your own kernels. Opens no socket."""
    from ingestd.config.load import load_config
    from ingestd.recipe import Recipe

    settings = load_config(config)
    recipe = Recipe(settings)
    for warning in settings.warnings():
        print(f"warning: {warning}", file=sys.stderr)
    if _has_own_code(recipe):
        print(f"The kernels compile and run on {_prepare_on_device(settings, recipe)}")
    print(f"{config} is valid (config {recipe.name})")


def _has_own_code(recipe: "Recipe") -> bool:
    """The built-in analyses are checked without a device, so that any machine can do it."""
    return any(
        analysis.settings.type == "kernel" or not type(analysis).__module__.startswith("ingestd.")
        for analysis in recipe.analyses.values()
    )


def _prepare_on_device(settings: "Config", recipe: "Recipe") -> str:
    """Do what `run` does at its start, and give the device's name."""
    from ingestd.device.loader import prepare_opencl_environment

    prepare_opencl_environment()
    from ingestd.device.choice import choose_device
    from ingestd.device.context import Device
    from ingestd.device.preparation import Preparer

    device = Device(choose_device(settings.device), settings.device_timeout)
    # Batches of one frame: a daemon may be using the device's memory.
    Preparer(device, recipe, batch_bytes=1).warm_up()
    return device.name
