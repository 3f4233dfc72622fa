"""The analysis itself. On the device it is `image`, and pipeline/function_calls.py takes the pixels on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from ingestd.analyses.base import Analysis, Plan
from ingestd.analyses.image import ImagePlan, image_layout
from ingestd.analyses.python.process import Code
from ingestd.analyses.python.runner import Runner
from ingestd.analyses.python.settings import PythonSettings
from ingestd.calibration.corrections import Shape
from ingestd.config.text import read_text
from ingestd.errors import ConfigError
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    from ingestd.device.feed import Feed

_TRIAL_SHAPE = (512, 512)
_TRIAL_FRAMES = 2

# So that new settings, from a reload or for a prepared series, go on with a process whose code is unchanged.
_runners: WeakValueDictionary[Code, Runner] = WeakValueDictionary()


class PythonFunction(Analysis[PythonSettings]):
    """What your own function computes from batches of frames, in a process of its own."""

    Settings = PythonSettings

    runner: Runner
    """It is set by `start`, which the workers of a cluster do not call."""

    def __init__(self, settings: PythonSettings) -> None:
        super().__init__(settings)
        self._text = read_text(settings.function.file)

    def frame_shape(self, channel: str) -> Shape | None:
        return self.settings.frame_shape

    def prepare(self, feed: Feed) -> Plan:
        return ImagePlan(feed, self.settings.every, self.settings.bin)

    def start(self, name: str) -> None:
        """Import the file in a process, or raise ConfigError. Call it after the file has been hashed."""
        settings, file = self.settings, self.settings.function.file
        if read_text(file) != self._text:
            raise ConfigError(f"analyses.{name}: {file} changed while it was read; try again")
        code = Code(name, str(file), self._text, settings.function.name, settings.timeout, settings.memory)
        if (earlier := _runners.get(code)) and earlier.is_claimed:
            self.runner = earlier
            return
        if earlier:
            # It has imported modules that may have been edited since. It finishes its batches first.
            earlier.release()
        self.runner = _runners[code] = Runner(code)
        if cause := self.runner.warm_up().result():
            raise ConfigError(f"analyses.{name}: {cause}")

    def try_out(self, shape: Shape | None, is_corrected: bool, fields: Iterable[str]) -> None:
        """Call the function on blank frames, whose fields are all 1. Raises ConfigError if it fails."""
        rows, columns = shape or _TRIAL_SHAPE
        dtype, binned = image_layout((rows, columns), np.dtype(np.uint16), is_corrected, self.settings.bin)
        given = [Array("frame", np.arange(_TRIAL_FRAMES, dtype=np.int64))]
        given += [Array(name, np.ones(_TRIAL_FRAMES)) for name in ("time", *fields)]
        if cause := self.runner.try_out(given, np.zeros((_TRIAL_FRAMES, *binned), dtype)):
            remedy = "" if shape else "\nIf it is written for another shape, set frame_shape."
            raise ConfigError(
                f"analyses.{self.runner.code.analysis}: the function fails on {_TRIAL_FRAMES} blank frames "
                f"of {rows} x {columns}: {cause}{remedy}"
            )
