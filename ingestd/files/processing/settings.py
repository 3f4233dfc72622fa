"""The settings that stored frames are processed with."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_base_config
from ingestd.errors import ConfigError
from ingestd.formats.events import DEFAULT_CHANNEL
from ingestd.pipeline.processing_config import OTHER_CHANNELS, ProcessingConfig

GivenConfig = str | os.PathLike[str] | Mapping[str, Any]


class Settings:
    """A checked configuration, with its files read, and the channel that the frames count as."""

    def __init__(self, given: GivenConfig, channel: str | None = None) -> None:
        if not isinstance(given, str | os.PathLike | Mapping):
            raise ConfigError(f"the configuration is a dict or the name of a YAML file, not {given!r:.80}")
        self.config = load_base_config(given if isinstance(given, Mapping) else Path(given), SETTINGS_BY_TYPE)
        self.processing = ProcessingConfig(self.config, is_live=False)
        named = [name for name in self.processing.channels if name != OTHER_CHANNELS]
        choices = f"choose one of {', '.join(map(repr, named))} with --channel, or with channel= in Python"
        if channel is None and len(named) > 1:
            raise ConfigError(f"the settings name several channels: {choices}")
        self.channel = next(iter(named), DEFAULT_CHANNEL) if channel is None else str(channel)
        if not self.channel:
            raise ConfigError("the channel's name is empty")
        if not self.processing.analyses_for(self.channel):
            raise ConfigError(f"no analysis runs on channel {self.channel!r}: {choices}")
