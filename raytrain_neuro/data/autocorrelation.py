"""How slowly a target changes, which decides how far apart its splits must be and what chance can do."""

import numpy as np
from scipy import fft

# Held-out values say little of a decoder if they have less than this share of the whole session's variance.
LEAST_VARIANCE = 0.5


def standardised(values: np.ndarray) -> np.ndarray:
    """(samples, columns) with a mean of 0 and a variance of 1. NaN stays, and a constant column is left out."""
    known = np.isfinite(values)
    counts = known.sum(0).clip(1)
    centred = np.where(known, values - np.where(known, values, 0).sum(0) / counts, 0)
    deviations = np.sqrt(np.square(centred).sum(0) / counts)
    varies = deviations > 1e-7 * np.abs(np.where(known, values, 0)).max(0, initial=0)
    return np.where(known, centred, np.nan)[:, varies] / deviations[varies]


def correlation_time(values: np.ndarray) -> float:
    """How many of the evenly spaced (samples, columns) are worth one independent sample. NaN is missing.

    This is the integrated autocorrelation time, summed up to the first lag that isn't positive.

    >>> round(correlation_time(np.repeat([0.0, 1.0] * 50, 20)[:, None]))
    10
    """
    values = np.nan_to_num(standardised(values))
    if not values.size:
        return 1.0
    size = fft.next_fast_len(2 * len(values))
    covariances = fft.irfft(np.square(np.abs(fft.rfft(values, size, axis=0))).sum(1), size)[: len(values)]
    positive = np.argmax(np.r_[covariances, 0] <= 0)
    return float(2 * covariances[:positive].sum() / covariances[0] - 1)
