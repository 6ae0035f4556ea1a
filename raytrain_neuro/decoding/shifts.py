"""The circular shift test (Harris 2020): do the decoded values follow the true ones better than shifted true ones?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, stats
from scipy.ndimage import uniform_filter1d

from raytrain_neuro.data.keys import keyed_generator
from raytrain_neuro.data.spikes.autocorrelation import LEAST_VARIANCE, correlation_time, moments

DRAWS = 9999
# A shift that puts more of the gaps in the test split than this allows has a noisier correlation than the real one.
LEAST_KNOWN = 0.8
# What changes more slowly than this is taken out of the true values, since drift can carry it across any gap. It is the
# longest of so many samples, so many correlation times, and this share of the session.
TREND_SAMPLES, TREND_TIMES, TREND_SHARE = 15, 6, 0.05
# Each fold's model has learnt from the others' test data, which can double the variance of a score under the null.
FOLDS_SPREAD = 2**0.5


# If more than this share of the shifts give back the same values, as in a fixed cycle, the values are also played
# faster and slower. That asks whether the spikes follow this rhythm better than they follow nearby ones.
MOST_REPEATS, SPEEDS = 0.01, np.geomspace(2 / 3, 3 / 2, 24)


@dataclass(frozen=True)
class Shifted:
    """One session's `correlations` under each shift, starting with none. `shifts` are their sorted shares of all."""

    correlations: np.ndarray
    shifts: np.ndarray


def _by_column(placed: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(shifts, columns) sums of products, for each circular shift of `values` and then of `values` reversed in time."""
    first, second = fft.rfft(placed, axis=0).conj(), fft.rfft(values, axis=0)
    return np.concatenate([fft.irfft(first * one, len(values), axis=0) for one in (second, second.conj())])


def _summed(placed: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.asarray(_by_column(placed, values).sum(1))


def shifted(truths: np.ndarray, places: np.ndarray, estimates: np.ndarray) -> Shifted:
    """`truths` is the whole session's (samples, columns), and `estimates` are for these places in it."""
    centre, scale = moments(truths)
    truths, estimates = ((one - centre)[:, scale > 0] / scale[scale > 0] for one in (truths, estimates))
    width = round(max(TREND_SAMPLES, TREND_TIMES * correlation_time(truths), TREND_SHARE * len(truths))) | 1
    values, known = np.nan_to_num(truths), np.isfinite(truths).astype(float)
    sums, weights = (uniform_filter1d(one, width, axis=0, mode="constant") for one in (values, known))
    detrended = (values - sums / weights.clip(1e-9)) * known

    tested, placed = np.zeros((2, *truths.shape))
    tested[places] = known[places]
    for run in np.split(np.arange(len(places)), _stretch_edges(places, width)):
        placed[places[run]] = (estimates[run] - estimates[run].mean(0)) * tested[places[run]]

    def compared(decoded: np.ndarray, order: np.ndarray) -> np.ndarray:
        """For each shift of the true values in this order: the correlation, the values known, and their variance."""
        norms = _summed(decoded**2, known[order]).clip(0) * _summed(tested, detrended[order] ** 2).clip(0)
        entries = _summed(tested, known[order]).clip(1e-9)
        means = np.square(_by_column(tested, values[order])).sum(1) * max(1, truths.shape[1]) / entries
        variances = (_summed(tested, values[order] ** 2) - means) / entries
        return np.stack([_summed(decoded, detrended[order]) / np.sqrt(norms.clip(1e-12)), entries, variances])

    found = compared(placed, order := np.arange(len(truths)))
    if np.sum(compared(detrended * tested, order)[0, 1:] > 0.99) > MOST_REPEATS * found.shape[1]:
        found = np.hstack(
            [found[:, :1], *(compared(placed, (order * speed).astype(int) % len(order)) for speed in SPEEDS)]
        )
    correlations, entries, variances = found
    # The test split was placed where the target varies, so only a shift that varies there could be the real one.
    least = LEAST_VARIANCE if variances[0] >= LEAST_VARIANCE else variances[0] / 2
    usable = np.flatnonzero((entries >= LEAST_KNOWN * entries[0]) & (variances >= min(least, variances[0])))
    return Shifted(correlations[usable].round(9), usable / len(correlations))


def _stretch_edges(places: np.ndarray, width: int) -> np.ndarray:
    """Where the test samples move on by more than a trend's width."""
    return np.flatnonzero(np.diff(places) > width) + 1


def p_value(groups: Sequence[Sequence[Shifted]], *, folds: bool = False) -> float:
    """One-sided. The sessions of a group have the same true values, so they are shifted together."""
    observed, null = 0.0, np.zeros(DRAWS)
    for number, group in enumerate(groups):
        # Evenly over the shifts and in a random order, so that one session's p-value has no sampling error.
        drawn = group[0].shifts[keyed_generator("shifts", number).permutation(DRAWS) * len(group[0].shifts) // DRAWS]
        for one in group:
            scores = (one.correlations - one.correlations.mean()) / max(one.correlations.std(), 1e-9)
            observed, null = observed + scores[0], null + scores[np.searchsorted(one.shifts, drawn) % len(scores)]

    def above(threshold: float) -> float:
        return float((1 + np.sum(null >= threshold - 1e-9)) / (1 + DRAWS))

    if not folds:
        return above(observed)
    # Both are right for a normal null. The first isn't held up by the smallest shifts, nor the second by few shifts.
    return min(float(stats.norm.sf(stats.norm.isf(above(observed)) / FOLDS_SPREAD)), above(observed / FOLDS_SPREAD))
