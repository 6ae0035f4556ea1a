"""How slowly a target changes, which decides how far apart its splits must be and what chance can do."""

import numpy as np
from scipy import fft

# Held-out values say little of a decoder if they have less than this share of the whole session's variance.
LEAST_VARIANCE = 0.5


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of (samples, columns), apart from NaN. A constant column's deviation is 0."""
    known = np.isfinite(values)
    filled, counts = np.where(known, values, 0).astype(np.float64), known.sum(0).clip(1)
    mean = filled.sum(0) / counts
    deviation = np.sqrt(np.square((filled - mean) * known).sum(0) / counts)
    return mean, deviation * (deviation > 1e-7 * np.abs(mean) + 1e-12)


def standardised(values: np.ndarray) -> np.ndarray:
    """The columns that vary, with a mean of 0 and a variance of 1."""
    mean, deviation = moments(values)
    return np.asarray((values - mean)[:, deviation > 0] / deviation[deviation > 0])


def correlation_time(values: np.ndarray) -> float:
    """How many of the evenly spaced (samples, columns) are worth one independent sample. NaN is missing.

    This is the integrated autocorrelation time, summed up to the first lag that isn't positive.

    >>> round(correlation_time(np.repeat([0.0, 1.0] * 50, 20)[:, None]))
    10
    """
    correlations = autocorrelation(values)
    return float(2 * correlations[: np.argmax(np.r_[correlations, 0] <= 0)].sum() - 1)


def autocorrelation(values: np.ndarray) -> np.ndarray:
    """At each lag from 0, as the mean over the columns that vary."""
    values = np.nan_to_num(standardised(values))
    if not values.size:
        return np.ones(1)
    size = fft.next_fast_len(2 * len(values))
    covariances = fft.irfft(np.square(np.abs(fft.rfft(values, size, axis=0))).sum(1), size)[: len(values)]
    return np.asarray(covariances / covariances[0])
