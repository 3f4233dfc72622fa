"""g2 and its error from the sums that the device keeps for each lag and block."""

import numpy as np
from numpy.typing import NDArray

PRODUCTS = 4


def lags_within(length: int, buffers: int, levels: int) -> NDArray[np.int64]:
    """The lags, in frames, for which a series of this length has a pair of samples."""
    lags = [
        step << level
        for level in range(levels)
        for step in range(buffers // 2 if level else 0, min(buffers, length >> level))
    ]
    return np.array(lags, np.int64)


def g2_and_sigma(
    sums: NDArray[np.float64], regions: NDArray[np.intp]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """`sums` is (lags, blocks, PRODUCTS), and both results are (lags, regions).

    `regions` has each block's region.
    The error is the jackknife's: from the scatter of g2 as one block after the other is left out.
    """
    firsts = np.flatnonzero(np.diff(regions, prepend=-1))

    def by_region(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.add.reduceat(values, firsts, axis=1)

    whole, has_pairs = by_region(sums), sums[..., -1] > 0
    with np.errstate(invalid="ignore", divide="ignore"):
        count = by_region(has_pairs.astype(np.float64))
        without = np.where(has_pairs, _normalised(whole[:, regions] - sums), 0)
        deviation = np.where(has_pairs, without - (by_region(without) / count)[:, regions], 0)
        return _normalised(whole), np.sqrt(by_region(deviation**2) * (count - 1) / count)


def _normalised(sums: NDArray[np.float64]) -> NDArray[np.float64]:
    product, earlier, later, pairs = np.moveaxis(sums, -1, 0)
    return np.asarray(product * pairs / (earlier * later))
