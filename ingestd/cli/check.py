"""`ingestd check`."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ingestd.config.schema import Config
    from ingestd.pipeline.processing_config import ProcessingConfig


def check(config: Annotated[Path, typer.Argument(help="The YAML configuration.")]) -> None:
    """Validate a configuration and the files that it names, and try out your own code. Opens no port.

    It also prints the most memory that the daemon can take. A mistake is named with its file and line, and
    gives exit status 78.
    """
    from ingestd.analyses.registry import SETTINGS_BY_TYPE, runs_users_kernels
    from ingestd.cli.memory_bound import data_path_bound, memory_bound, output_bound
    from ingestd.config.load import load_config
    from ingestd.pipeline.processing_config import ProcessingConfig
    from ingestd.service.channel_warnings import channel_warnings
    from ingestd.service.epics.extra import check_p4p
    from ingestd.util.limits import UPLINK_BYTES

    settings = load_config(config, SETTINGS_BY_TYPE)
    check_p4p(settings)
    processing = ProcessingConfig(settings)
    warnings = settings.warnings() + channel_warnings(settings, processing.channels)
    for warning in [*warnings, *processing.warnings]:
        print(f"warning: {warning}", file=sys.stderr)
    # The built-in analyses are checked without a device, so that any machine can do it.
    if any(runs_users_kernels(analysis.type) for analysis in settings.analyses.values()):
        print(f"The kernels compile on {_prepare_on_device(settings, processing)}")
    _try_out_functions(settings, processing)
    channels = max(len(processing.channels), len(settings.input.endpoints))
    if settings.cluster:
        uplink = {"results for the coordinator": 2 * UPLINK_BYTES}
        _print_memory_bound(output_bound(settings, channels), " of the coordinator")
        _print_memory_bound(data_path_bound(settings.for_worker(0)) | uplink, " of each worker")
    else:
        _print_memory_bound(memory_bound(settings, channels))
    print(f"{config} is valid (config {processing.name})")


def _print_memory_bound(terms: dict[str, int], whose: str = "") -> None:
    print(f"Host memory{whose} for streams and readers, at most:")
    for purpose, size_bytes in (terms | {"in all": sum(terms.values())}).items():
        print(f"  {math.ceil(size_bytes / 2**20):>9,} MiB  {purpose}")


def _try_out_functions(settings: "Config", processing: "ProcessingConfig") -> None:
    from ingestd.analyses.python.analysis import PythonFunction

    for name, analysis in processing.analyses.items():
        if isinstance(analysis, PythonFunction):
            channel = (analysis.settings.channels or processing.channels)[0]
            shape = processing.shapes.get(channel) or analysis.frame_shape(channel)
            corrections = settings.corrections
            is_corrected = bool(corrections.dark or corrections.flat or corrections.jungfrau)
            analysis.try_out(shape, is_corrected, settings.input.field_keys)
            print(f"The function of analyses.{name} runs on a blank batch")


def _prepare_on_device(settings: "Config", processing: "ProcessingConfig") -> str:
    """Do what `run` does at its start, and give the device's name."""
    from ingestd.device.loader import prepare_opencl_environment

    prepare_opencl_environment()
    from ingestd.device.choice import choose_device
    from ingestd.device.context import Device
    from ingestd.pipeline.chains import ChainCache

    device = Device(choose_device(settings.device), settings.device_timeout)
    # Batches of one frame: a daemon may be using the device's memory.
    ChainCache(device, processing, batch_bytes=1, steps={}, reserve=lambda *_: None).warm_up()
    return device.name
