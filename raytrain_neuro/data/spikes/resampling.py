"""A stretch of a signal's samples, as values for bins."""

import numpy as np

from raytrain_neuro.data.spikes import intervals


def resampled(
    times: np.ndarray, values: np.ndarray, starts: np.ndarray, bin_size: float, max_gap: float, *, labels: bool
) -> np.ndarray:
    """(bins, columns), from sorted times and (samples, columns) values with NaN for a missing one."""
    centres = starts + bin_size / 2
    # A sample on an edge is in the bin that starts there, as a spike is.
    first, end = np.searchsorted(times, np.stack([starts, starts + bin_size]) - intervals.tolerance(starts))
    place = np.searchsorted(times, centres)
    before, after = np.maximum(place - 1, 0), np.minimum(place, len(times) - 1)
    waits, left, right = times[after] - times[before], values[before], values[after]
    shares = ((centres - times[before]) / np.where(waits > 0, waits, 1))[:, None]
    between = ((before < after) & (waits <= max_gap))[:, None] & np.isfinite(left) & np.isfinite(right)
    if labels:
        left, right = (
            np.where(between | ((first <= at) & (at < end))[:, None], values[at], np.nan) for at in (before, after)
        )
        return np.where(np.isnan(right) | ((shares < 0.5) & ~np.isnan(left)), left, right)
    # The spare row lets a bin end after the last sample.
    known, edges = np.isfinite(padded := np.vstack([values, values[-1:]])), np.column_stack([first, end]).ravel()
    sums, counts = (np.add.reduceat(one, edges, dtype=np.float64)[::2] for one in (np.where(known, padded, 0), known))
    counts *= (end > first)[:, None]
    means = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
    return np.where(between & (counts < 2), left + shares * (right - left), means)


def unwrapped(column: np.ndarray, period: float) -> np.ndarray:
    column, known = column.copy(), np.isfinite(column)
    column[known] = np.unwrap(column[known], period=period)
    return column
