"""Pedestals, noise and bad pixels, from the sums of a dark run."""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.pedestal.darks import Darks, Stage

_NOISY_FACTOR = 5
_LEAST_TYPICAL_NOISE_ADU = 1.0


class Bad(enum.IntFlag):
    """The bits of `pixel_mask`."""

    WRONG_STAGE = 1
    NO_NOISE = 2
    NOISY = 4
    NO_FRAMES = 8


class Maps(NamedTuple):
    """One port's result. `pedestals` and `noise` are in ADU, with a plane for each of `stages`."""

    stages: list[Stage]
    pedestals: NDArray[np.float64]
    noise: NDArray[np.float64]
    mask: NDArray[np.uint32]


def make_maps(darks: Darks) -> Maps | None:
    """None if the port has had no frame. A pixel without a reading in a stage has the pedestal 0 there."""
    if darks.shape is None or not darks.sums:
        return None
    stages = darks.stages
    pedestals, noise = np.zeros((2, len(stages), darks.wrong_stage.size))
    mask = np.zeros(darks.wrong_stage.size, np.uint32)
    mask[darks.wrong_stage] |= Bad.WRONG_STAGE.value
    for stage, mean, deviation in zip(stages, pedestals, noise, strict=True):
        if (sums := darks.sums.get(stage)) is None:
            continue
        readings = sums.frames + sums.extra_readings
        mean[:] = sums.values / np.maximum(readings, 1)
        deviation[:] = np.sqrt(np.maximum(sums.squares / np.maximum(readings, 1) - mean**2, 0))
        # A stage with one frame or none is the run's fault. Blaming every pixel would hide the other causes.
        if sums.frames > 1:
            typical = max(float(np.median(deviation[readings > 0])), _LEAST_TYPICAL_NOISE_ADU)
            mask[readings == 0] |= Bad.NO_FRAMES.value
            mask[(readings > 0) & (deviation == 0)] |= Bad.NO_NOISE.value
            mask[deviation > _NOISY_FACTOR * typical] |= Bad.NOISY.value
    shape = len(stages), *darks.shape
    return Maps(stages, pedestals.reshape(shape), noise.reshape(shape), mask.reshape(darks.shape))
