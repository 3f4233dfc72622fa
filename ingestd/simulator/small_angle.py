"""Small-angle scattering: a buffer, spheres in that buffer, and the speckle of diffusing particles.

Intensities are expected photons a pixel, and q is in nm^-1.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.simulator.geometry import Geometry, Shape

PATTERNS = ("buffer", "spheres", "speckle")

SPHERE_RADIUS_NM = 3.0
_FORWARD_PHOTONS = 400.0
_SPECKLE_PHOTONS = 2.0
_DECAY_FRAMES_AT_UNIT_Q = 8.0
_LEAST_Q = 0.01  # keeps a pixel that lies on the beam finite


def sphere_intensity(q: NDArray[Any]) -> NDArray[np.float64]:
    """What is left of `spheres` once `buffer` is subtracted."""
    x = np.asarray(q, np.float64) * SPHERE_RADIUS_NM
    return np.asarray(_FORWARD_PHOTONS * (3 * (np.sin(x) - x * np.cos(x)) / x**3) ** 2)


def decay_frames(q: NDArray[Any]) -> NDArray[np.float64]:
    """`speckle` has g2 = 1 + exp(-lag / this), as in free diffusion."""
    return _DECAY_FRAMES_AT_UNIT_Q / np.asarray(q, np.float64) ** 2


def solution(shape: Shape, with_spheres: bool) -> NDArray[np.float64]:
    q = _q(shape)
    buffer = 20 + 4 / (q**2 + 0.02)
    return buffer + sphere_intensity(q) if with_spheres else buffer


def speckle_expectations(shape: Shape, count: int, seeds: list[int], cycled: bool) -> Iterator[NDArray[Any]]:
    """Each pixel has a complex Gaussian field, of which a share is kept from one frame to the next."""
    kept = np.exp(-0.5 / decay_frames(_q(shape)))
    fresh = np.sqrt(1 - kept**2)

    def fields(field: NDArray[Any]) -> Iterator[NDArray[Any]]:
        random = np.random.default_rng([*seeds, 0])
        for _ in range(count):
            field = kept * field + fresh * random.standard_normal((2, *shape), np.float32)
            yield field

    start, variance = np.random.default_rng([*seeds, 1]).standard_normal((2, *shape)), np.ones(shape)
    if cycled:
        # Start from the one field to which the same noise leads back after `count` frames.
        left = kept**count
        start = deque(fields(np.zeros_like(start)), maxlen=1)[0] / (1 - left)
        variance = (1 + left) / (1 - left)
    scale = _SPECKLE_PHOTONS / (2 * variance)
    return (scale * (real**2 + imaginary**2) for real, imaginary in fields(start))


def _q(shape: Shape) -> NDArray[np.float64]:
    return np.maximum(Geometry(shape, small_angle=True).q().astype(np.float64), _LEAST_Q)
