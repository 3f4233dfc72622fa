"""The rule for which raw values are invalid, and which are overloads. The kernels' side is pixel.cl."""

import math
from typing import Any, NamedTuple

import numpy as np

from ingestd.config.corrections import Corrections

MAX_FLAG_VALUES = 60
_DECTRIS_BAD_PIXEL = 2**32 - 2


class SenderFlags(NamedTuple):
    """What `invalid_values: auto` goes by."""

    marks_extremes: bool = True
    """The type's maximum is a flag, and so is a signed type's minimum."""
    marks_bad_pixels: bool = False
    """In uint32 frames, the value below the maximum is a flag too."""
    saturation_value: float | None = None
    """The largest count."""
    error_value: float | None = None
    bits: int | None = None
    """For pixels that were packed into fewer bits than their type has. It decides their maximum."""
    is_assembled: bool = False
    """The type's maximum stands where a port is lacking, and is invalid whatever the settings say."""


class Rule(NamedTuple):
    flag_count: int
    """How many single values between the lowest and the highest are invalid. Kernels are compiled for it."""
    content: bytes
    """In the pixels' type: the lowest and highest valid value, MAX_FLAG_VALUES places for the flags, the
    lowest overload, and a value that is no overload though it may be as high."""


def validity_rule(settings: Corrections, dtype: np.dtype[Any], sender: SenderFlags) -> Rule:
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    least, most = float(limits.min), float(2**sender.bits - 1 if sender.bits else limits.max)
    low, high = settings.valid_range
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    saturation = math.inf if sender.saturation_value is None else sender.saturation_value
    if settings.invalid_values == "auto":
        flags, high = _automatic_flags(dtype, sender, least, most), min(high, saturation)
    else:
        extremes: dict[Any, float] = {"min": least, "max": float(limits.max)}
        flags = {float(extremes.get(value, value)) for value in settings.invalid_values}

    error = (
        sender.error_value if sender.error_value is not None and least <= sender.error_value <= most else 0
    )
    if sender.is_assembled:
        high, error = min(high, float(limits.max) - 1), float(limits.max) if sender.bits else error
    if dtype.kind == "f":
        overload = float(np.nextafter(np.float32(min(saturation, most)), np.float32(most)))
    else:
        overload = math.floor(min(saturation, most - 1)) + 1
        low, high, flags = _narrowed(math.ceil(max(low, least)), math.floor(min(high, limits.max)), flags)
    unused = [0.0] * (MAX_FLAG_VALUES - len(flags))
    with np.errstate(over="ignore"):
        content = np.array([low, high, *sorted(flags), *unused, overload, error]).astype(dtype)
    return Rule(len(flags), content.tobytes())


def _automatic_flags(dtype: np.dtype[Any], sender: SenderFlags, least: float, most: float) -> set[float]:
    flags = set() if sender.error_value is None else {float(sender.error_value)}
    if sender.marks_extremes:
        flags |= {most} if dtype.kind == "u" else {most, least}
    if sender.marks_bad_pixels and dtype == np.uint32:
        flags.add(_DECTRIS_BAD_PIXEL)
    return flags


def _narrowed(lowest: int, highest: int, flags: set[float]) -> tuple[int, int, set[float]]:
    """Exclude flags at the ends of an integer range by narrowing it, which spares the kernels comparisons."""
    while highest in flags:
        highest -= 1
    while lowest in flags:
        lowest += 1
    if lowest > highest:
        return 1, 0, set()
    return lowest, highest, {flag for flag in flags if lowest < flag < highest and flag % 1 == 0}
