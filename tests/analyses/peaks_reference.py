"""The method of docs/reference/peaks.md in float64 NumPy, and frames with known spots."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def ring_background(values, settings):
    values = values[np.isfinite(values)]
    for _ in range(settings.clip_cycles):
        if len(values):
            noise = np.hypot(values.std(), settings.noise_floor)
            values = values[np.abs(values - values.mean()) <= settings.clip * noise]
    if len(values) < 16:
        return np.nan, np.nan
    return values.mean(), values.var() + settings.noise_floor**2


def find_peaks(values, rings, settings):
    """`values` is NaN where invalid. Gives rows of (row, column, intensity, snr), the strongest first."""
    samples = [values.ravel()[rings.samples[begin:end]] for begin, end in itertools.pairwise(rings.starts)]
    mean, variance = np.array([ring_background(sample, settings) for sample in samples]).T[:, rings.ring_of]
    usable = np.isfinite(values - mean)
    excess, variance = np.where(usable, values - mean, 0), np.where(usable, variance, 0)
    strong = excess > settings.pixel_snr * np.sqrt(variance)

    def windows(image, radius, outside=0):
        return sliding_window_view(np.pad(image, radius, constant_values=outside), (2 * radius + 1,) * 2)

    rivals = windows(np.where(strong, values, -np.inf), settings.radius, -np.inf)
    core, core_variance, whole = windows(excess, 1), windows(variance, 1), windows(excess, settings.radius)
    offsets = np.arange(-settings.radius, settings.radius + 1)
    spots = []
    for at in zip(*np.nonzero(strong), strict=True):
        snr = core[at].sum() / np.sqrt(core_variance[at].sum())
        first_maximum = rivals[at].argmax() == rivals[at].size // 2
        if snr >= settings.snr and first_maximum and np.isfinite(rivals[at]).sum() >= settings.min_pixels:
            weights = np.maximum(whole[at], 0) / np.maximum(whole[at], 0).sum()
            row, column = at[0] + weights.sum(axis=1) @ offsets, at[1] + weights.sum(axis=0) @ offsets
            spots.append((row, column, whole[at].sum(), snr))
    return np.array(sorted(spots, key=lambda spot: -spot[3])).reshape(-1, 4)


def spot_profile(shape, row, column, sigma=0.9):
    """A Gaussian that sums to 1."""
    down, across = (
        np.exp(-0.5 * ((np.arange(size) - at) / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
        for size, at in zip(shape, (row, column), strict=True)
    )
    return np.outer(down, across)


def peak_lists(result):
    """For each frame, rows of (row, column, intensity, snr)."""
    flat = np.column_stack([result[name] for name in ("row", "column", "intensity", "snr")])
    assert len(flat) == result["count"].sum()
    return np.split(flat, np.cumsum(result["count"])[:-1])


def distances(these, those):
    return np.linalg.norm(these[:, None, :2] - those[None, :, :2], axis=2)
