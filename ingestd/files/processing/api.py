"""`ingestd.process`."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.device.loader import prepare_opencl_environment
from ingestd.errors import UserError
from ingestd.files.frames.array import ArrayFrames
from ingestd.files.frames.source import FrameSource
from ingestd.files.processing.inputs import group_files
from ingestd.files.processing.settings import GivenConfig, Settings
from ingestd.pipeline.given_fields import ConfigWithFields
from ingestd.results.series_data import SeriesData

# One series keeps a device busy, and pyFAI and fabio are not safe from several threads.
_one_at_a_time = threading.Lock()


def process(
    frames: ArrayLike | str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    config: GivenConfig,
    *,
    channel: str | None = None,
    fields: Mapping[str, ArrayLike] | None = None,
) -> SeriesData:
    """Analyse one series as a daemon would, and return its results. Calls from several threads take turns.

    Parameters
    ----------
    frames
        An array of (n, rows, columns), or one frame; an HDF5 file, or `FILE::/dataset`; or a single-image
        file, or a list of them.
    config
        A YAML configuration, or a dict with the same keys. It needs neither `input` nor `output`.
    channel
        The channel whose settings apply, which is needed only where the settings name several. Of a file
        that has several channels, the only one to process.
    fields
        Monitors or positions by name, with a value for each frame, or for each number in an entry `frame`.

    Raises
    ------
    ingestd.errors.UserError
        If the settings are wrong or do not suit the frames, the file cannot be opened, or the device fails.
        A frame that cannot be read is no error: see the result's `ledger` and `warnings`.
    """
    with _one_at_a_time:
        # Before PyOpenCL is imported.
        prepare_opencl_environment()
        from ingestd.files.processing.series import collect_series
        from ingestd.files.processing.workspace import shared_workspace

        settings = Settings(config, channel)
        with _open(frames) as source:
            if fields:
                settings.processing = ConfigWithFields(settings.config, fields, SETTINGS_BY_TYPE)
                settings.processing.check_count(_count_from_zero(source))
            return collect_series(source, settings, shared_workspace(settings.config.device))


def _count_from_zero(source: FrameSource) -> int | None:
    """None if only some frames were kept, so that a frame's row in the file is not its number."""
    if source.listed is None:
        return source.frame_count
    return source.listed.length if source.listed.is_whole else None


def _open(frames: Any) -> FrameSource:
    files = frames if isinstance(frames, list | tuple) else [frames]
    if not files or not all(isinstance(file, str | os.PathLike) for file in files):
        return ArrayFrames(frames)
    first, *others = group_files(files)
    if others:
        raise UserError(
            f"these files are {1 + len(others)} series, since each HDF5 file is one: make a call for each"
        )
    return first.open()
