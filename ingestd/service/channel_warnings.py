"""Warnings about channels that the settings name, and that the input can never give."""

import re

from ingestd.config.endpoint import channel_names
from ingestd.config.schema import Config
from ingestd.formats.events import DEFAULT_CHANNEL
from ingestd.pipeline.processing_config import OTHER_CHANNELS

_PORT = re.compile(r"(.+:)?[0-9]{4,5}")


def channel_warnings(config: Config, named: list[str]) -> list[str]:
    """`named` are the channels in `channels` lists and per-channel maps."""
    named = [name for name in named if name != OTHER_CHANNELS]
    settings = config.input
    if config.detector or settings.format in ("dectris-v1", "array"):
        possible = [DEFAULT_CHANNEL]
    elif settings.format == "sls" and settings.socket == "sub":
        possible = channel_names(settings.endpoints)
    elif settings.format == "sls":
        # slsFrameSynchronizer's channels are the detector's UDP ports, which the endpoints do not show.
        possible, named = (
            channel_names(settings.endpoints),
            [name for name in named if not _PORT.fullmatch(name)],
        )
    elif settings.format == "auto" and settings.socket == "sub":
        # A Stream V2 sender may call its channels anything, but only slsReceiver's are named like ports.
        possible, named = channel_names(settings.endpoints), list(filter(_PORT.fullmatch, named))
    else:
        return []
    return [
        f"the settings name the channel {name!r}, which no endpoint can give, so what they say of it has no "
        f"effect; choose from {', '.join(possible)}"
        for name in named
        if name not in possible
    ]
