"""Synthetic frames that look and compress like real ones."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ingestd.errors import UserError
from ingestd.simulator import small_angle
from ingestd.simulator.geometry import PHOTON_ENERGY_KEV, RING_Q, Geometry, Shape, module_gaps, poni_text

__all__ = ["PATTERNS", "bragg_spots", "jungfrau_gains", "jungfrau_pedestals", "make_frames", "poni_text"]

PATTERNS = ("powder", "crystal", "stem", "jungfrau", *small_angle.PATTERNS)
PATTERNS_WITH_GAPS = ("powder", "crystal", *small_angle.PATTERNS)

_RING_HEIGHTS = (8.0, 12.0, 6.0, 3.0, 6.0, 4.0, 1.5, 4.0, 3.0)
_SPOT_REACH = 3  # pixels on each side of a spot's centre that get its photons
_SPOT_SIGMA = 0.8

# One entry for each JUNGFRAU gain stage.
STAGE_CODES = np.array([0x0000, 0x4000, 0xC000], np.uint16)
_STAGE_PEDESTALS_ADU = (2446.0, 13584.0, 14100.0)
_STAGE_GAINS_ADU_PER_KEV = (41.0, -1.44, -0.115)
STAGE_SWITCHES_KEV = (280.0, 8000.0)
READ_NOISE_ADU = 8.0

# Seeds for random streams that must be independent of each other.
_NOISE, _SPOTS, _PEDESTALS, _GAINS, _SPECKLE, _SAMPLE_NOISE = range(6)


def make_frames(
    pattern: str,
    shape: Shape,
    dtype: DTypeLike,
    count: int,
    seed: int = 0,
    *,
    brightness: float = 1.0,
    gaps: bool = True,
    scan: Shape | None = None,
    monitor: Sequence[float] | None = None,
    cycled: bool = False,
) -> NDArray[Any]:
    """Make `count` different frames, as one array of (count, rows, columns).

    Parameters
    ----------
    pattern
        `powder`: rings at `geometry.RING_Q`. `crystal`: the same, with `bragg_spots` on even frames.
        `stem`: a disc that shifts and dims over a scan. `jungfrau`: `crystal` without gaps, as raw words.
        `buffer`, `spheres` and `speckle`: see `small_angle`.
    brightness
        Scales the expected counts. Integer pixels saturate one below the type's maximum.
    gaps
        Whether `PATTERNS_WITH_GAPS` have `module_gaps`: the type's maximum, or NaN in float frames.
    scan
        The (rows, columns) of a `stem` scan. Left out, it is the smallest square that holds `count`.
    monitor
        The beam's intensity in each frame, in the place of the rings' usual flicker.
    cycled
        Whether the first frame will follow the last. `speckle` then has no jump there.
    """
    pixel_type: np.dtype[Any] = np.dtype(dtype)
    if pattern not in PATTERNS:
        raise UserError(f"unknown pattern {pattern!r}: choose from {', '.join(PATTERNS)}")
    if pattern == "jungfrau" and (pixel_type.kind, pixel_type.itemsize) != ("u", 2):
        raise UserError(f"the jungfrau pattern has uint16 pixels, not {pixel_type.name}")
    if pattern == "stem":
        side = smallest_square(count)
        expectations = _stem_expectations(shape, count, scan or (side, side))
    elif pattern == "speckle":
        expectations = small_angle.speckle_expectations(shape, count, [seed, _SPECKLE], cycled)
    elif pattern in small_angle.PATTERNS:
        expectations = itertools.repeat(small_angle.solution(shape, with_spheres=pattern == "spheres"), count)
    else:
        expectations = diffraction_expectations(
            shape, count, seed, with_spots=pattern != "powder", flicker=monitor is None
        )
    if monitor is not None:
        expectations = (expected * i0 for expected, i0 in zip(expectations, monitor, strict=True))

    # A sample that shared its buffer's noise would lose some of it in the subtraction.
    random = np.random.default_rng([seed, _SAMPLE_NOISE if pattern == "spheres" else _NOISE])
    frames = np.empty((count, *shape), pixel_type)
    is_float = pixel_type.kind == "f"
    calibration = (jungfrau_pedestals(shape), jungfrau_gains(shape)) if pattern == "jungfrau" else None
    for frame, expected in zip(frames, expectations, strict=True):
        photons = random.poisson(expected * brightness)
        if calibration:
            frame[...] = _jungfrau_words(photons, *calibration, random)
        else:
            frame[...] = photons if is_float else np.minimum(photons, np.iinfo(pixel_type).max - 1)
    if gaps and pattern in PATTERNS_WITH_GAPS:
        np.copyto(frames, np.nan if is_float else np.iinfo(pixel_type).max, where=module_gaps(shape))
    return frames


def bragg_spots(shape: Shape, index: int, seed: int = 0) -> NDArray[np.float64]:
    """The spots of one `crystal` frame: a row of (row, column, expected photons) each. Odd frames have none.

    Positions are pixel indices. A spot may fall in a module gap.
    """
    if index % 2 or min(shape) <= 2 * _SPOT_REACH + 1:
        return np.empty((0, 3))
    random = np.random.default_rng([seed, _SPOTS, index])
    count = min(max(shape[0] * shape[1] // 4000, 3), 150)
    rows, columns = (random.uniform(_SPOT_REACH, size - 1 - _SPOT_REACH, count) for size in shape)
    return np.column_stack([rows, columns, 10 ** random.uniform(2.3, 4.0, count)])


def smallest_square(count: int) -> int:
    """The side of the smallest square scan that has `count` positions."""
    return math.isqrt(max(count, 1) - 1) + 1


def beam_intensity(index: int) -> float:
    """The beam flickers: this factor scales the rings of one frame."""
    return 1 + 0.05 * math.sin(index)


def monitor_values(level: float, count: int) -> list[float]:
    """A beam that swings by 30% about `level`, so that frames which are not normalised stand out."""
    return [round(1 + 0.3 * math.sin(index), 4) * level for index in range(count)]


def jungfrau_pedestals(shape: Shape, module: int = 0) -> NDArray[np.float32]:
    """The pedestals of `jungfrau` frames, in ADU: planes G0, G1, G2."""
    return _scattered_planes(_STAGE_PEDESTALS_ADU, shape, [_PEDESTALS, module])


def jungfrau_gains(shape: Shape, module: int = 0) -> NDArray[np.float32]:
    """The gains of `jungfrau` frames, in ADU per keV: planes G0, G1, G2."""
    return _scattered_planes(_STAGE_GAINS_ADU_PER_KEV, shape, [_GAINS, module])


def _scattered_planes(typical: tuple[float, ...], shape: Shape, seeds: list[int]) -> NDArray[np.float32]:
    scatter = np.random.default_rng(seeds).uniform(0.96, 1.04, (len(typical), *shape))
    return np.asarray(np.reshape(typical, (-1, 1, 1)) * scatter, np.float32)


def _jungfrau_words(
    photons: NDArray[Any],
    pedestals: NDArray[np.float32],
    gains: NDArray[np.float32],
    random: np.random.Generator,
) -> NDArray[np.uint16]:
    energy_kev = photons * PHOTON_ENERGY_KEV
    stage = np.digitize(energy_kev, STAGE_SWITCHES_KEV)
    adc = stage.choose(pedestals) + energy_kev * stage.choose(gains)
    adc += random.normal(0, READ_NOISE_ADU, adc.shape)
    # G2 falls with the signal, so clipping at 0 gives 0xC000, the detector's own mark of saturation.
    words: NDArray[np.uint16] = np.clip(np.rint(adc), 0, 0x3FFE).astype(np.uint16) | STAGE_CODES[stage]
    return words


def diffraction_expectations(
    shape: Shape, count: int, seed: int, with_spots: bool, flicker: bool = True
) -> Iterator[NDArray[Any]]:
    """Each frame's expected photons, without module gaps."""
    powder = _powder(shape)
    for index in range(count):
        expected = powder * (beam_intensity(index) if flicker else 1.0)
        if with_spots:
            for row, column, photons in bragg_spots(shape, index, seed):
                (rows, row_share), (columns, column_share) = _spot_profile(row), _spot_profile(column)
                expected[rows, columns] += photons * np.outer(row_share, column_share)
        yield expected


def _spot_profile(center: float) -> tuple[slice, NDArray[np.float64]]:
    first, stop = round(center) - _SPOT_REACH, round(center) + _SPOT_REACH + 1
    profile = np.exp(-0.5 * ((np.arange(first, stop) - center) / _SPOT_SIGMA) ** 2)
    return slice(first, stop), profile / profile.sum()


def _powder(shape: Shape) -> NDArray[np.float32]:
    # Tabulating I(q) and looking up each pixel is far quicker than evaluating every ring's Gaussian at every
    # pixel.
    q_step = 0.002
    steps = np.rint(Geometry(shape).q() / q_step).astype(np.int32)
    q = np.arange(steps.max() + 1) * q_step
    ring_sigma = max(0.08, 60 / max(shape))  # never much narrower than a pixel
    intensity = 0.3 + 1.6 * np.exp(-q / 20)
    for ring_q, height in zip(RING_Q, _RING_HEIGHTS, strict=True):
        intensity += height * np.exp(-0.5 * ((q - ring_q) / ring_sigma) ** 2)
    return np.asarray(intensity.astype(np.float32)[steps], np.float32)


def _stem_expectations(shape: Shape, count: int, scan: Shape) -> Iterator[NDArray[Any]]:
    """Each frame's expected counts, for a lattice of 3 x 3 atoms that scatter and deflect the beam."""
    radius = max(min(shape) / 8, 1.0)
    rows, columns = np.arange(shape[0])[:, None] - shape[0] // 2, np.arange(shape[1]) - shape[1] // 2
    halo = np.exp(-np.hypot(rows, columns) / (2 * radius))
    for index in range(count):
        scan_row, scan_column = divmod(index, scan[1])
        down, across = 6 * math.pi * scan_row / scan[0], 6 * math.pi * scan_column / scan[1]
        thickness = (1 + math.cos(down)) * (1 + math.cos(across)) / 4
        distance = np.hypot(rows + 0.15 * radius * math.sin(down), columns + 0.15 * radius * math.sin(across))
        disc = np.clip(radius + 0.5 - distance, 0, 1)
        yield 30 * (1 - 0.4 * thickness) * disc + (1.5 + 1.5 * thickness) * halo
