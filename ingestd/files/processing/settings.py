"""The settings that stored frames are processed with."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_base_config
from ingestd.errors import ConfigError
from ingestd.files.frames.source import FrameSource
from ingestd.formats.events import DEFAULT_CHANNEL
from ingestd.pipeline.processing_config import OTHER_CHANNELS, ProcessingConfig

GivenConfig = str | os.PathLike[str] | Mapping[str, Any]


class Settings:
    """A checked configuration, with its files read, and the channel that the user has asked for, if any."""

    def __init__(self, given: GivenConfig, channel: str | None = None) -> None:
        if not isinstance(given, str | os.PathLike | Mapping):
            raise ConfigError(f"the configuration is a dict or the name of a YAML file, not {given!r:.80}")
        self.config = load_base_config(given if isinstance(given, Mapping) else Path(given), SETTINGS_BY_TYPE)
        self.processing = ProcessingConfig(self.config, is_live=False)
        self.channel = None if channel is None else str(channel)
        if self.channel == "":
            raise ConfigError("the channel's name is empty")

    def channels_of(self, source: FrameSource) -> dict[int, str]:
        """The channels to process, by their indices in the source, with their names in the settings."""
        named = [name for name in self.processing.channels if name != OTHER_CHANNELS]
        choices = f"choose one of {', '.join(map(repr, named))} with --channel, or with channel= in Python"
        indices = source.select_channels(self.channel)
        if self.channel is not None:
            channels = {indices[0]: self.channel}
        elif source.channels:
            channels = dict(enumerate(source.channels))
        elif len(named) > 1:
            raise ConfigError(f"the settings name several channels: {choices}")
        else:
            channels = {0: next(iter(named), DEFAULT_CHANNEL)}
        if not any(map(self.processing.analyses_for, channels.values())):
            remedy = choices if len(source.channels) < 2 else "name it in an analysis's `channels`"
            raise ConfigError(
                f"no analysis runs on channel {' or '.join(map(repr, channels.values()))}: {remedy}"
            )
        return channels

    def skipped_channels(self, source: FrameSource) -> set[str]:
        """The channels that exist, and that the choice of one has left out."""
        # Where each port or threshold is in a file of its own, only the settings know the others.
        known = set(source.channels if len(source.channels) > 1 else self.processing.channels)
        return known - {self.channel} if self.channel in known else set()
