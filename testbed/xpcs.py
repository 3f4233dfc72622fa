"""Multi-tau g2 in NumPy and float64, for the tests and the benchmark."""

import numpy as np


def reference_g2(frames, labels, buffers=8, levels=16):
    """The lags, and g2 as (lags, regions). NaN in `frames` marks what is lost or invalid.

    Without NaN, this is scikit-beam's `multi_tau_auto_corr`.
    """
    lags, columns = [], []
    for label in np.unique(labels[labels > 0]):
        values = frames[:, labels == label].astype(np.float64, order="C")
        values, counts = np.nan_to_num(values), np.isfinite(values).astype(np.float64)
        lags, column = [], []
        for level in range(levels):
            for step in range(buffers // 2 if level else 0, min(buffers, len(values))):
                earlier, later = slice(len(values) - step), slice(step, None)
                pairs = np.vdot(counts[earlier], counts[later])
                with np.errstate(invalid="ignore"):
                    product = np.vdot(values[earlier], values[later]) / pairs
                    earlier_mean = np.vdot(values[earlier], counts[later]) / pairs
                    later_mean = np.vdot(counts[earlier], values[later]) / pairs
                    column.append(product / (earlier_mean * later_mean))
                lags.append(step << level)
            even = len(values) // 2 * 2
            values, counts = (one[0:even:2] + one[1:even:2] for one in (values, counts))
        columns.append(column)
    return np.array(lags), np.array(columns).T
