"""The circular shift test (Harris 2020): do the decoded values follow the true ones better than shifted true ones?"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft, stats
from scipy.ndimage import uniform_filter1d

from raytrain_neuro.data.autocorrelation import LEAST_VARIANCE, correlation_time, moments
from raytrain_neuro.data.keys import keyed_generator

DRAWS = 9999
# What changes more slowly than this is taken out of the true values, since drift can carry it across any gap. It is the
# longest of so many samples, so many correlation times, and this share of the session.
TREND_SAMPLES, TREND_TIMES, TREND_SHARE = 15, 6, 0.05
# Each fold's model has learnt from the others' test data, which can double the variance of a score under the null.
FOLDS_SPREAD = 2**0.5


@dataclass(frozen=True)
class Shifted:
    """One session's `correlations` under each shift, starting with none. `key` is the same for equal targets."""

    correlations: np.ndarray
    key: str


def _by_column(placed: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(shifts, columns) sums of products, for each circular shift of `values` and then of `values` reversed in time."""
    first, second = fft.rfft(placed, axis=0).conj(), fft.rfft(values, axis=0)
    return np.concatenate([fft.irfft(first * one, len(values), axis=0) for one in (second, second.conj())])


def _summed(placed: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.asarray(_by_column(placed, values).sum(1))


def shifted(truths: np.ndarray, places: np.ndarray, estimates: np.ndarray) -> Shifted:
    """`truths` is the whole session's (samples, columns), and `estimates` are for these sorted places in it."""
    centre, scale = moments(truths)
    truths, estimates = ((one - centre)[:, scale > 0] / scale[scale > 0] for one in (truths, estimates))
    known, count = np.isfinite(truths).astype(float), len(truths)
    values, time = np.nan_to_num(truths), correlation_time(truths)
    width = round(max(TREND_SAMPLES, TREND_TIMES * time, TREND_SHARE * count)) | 1
    sums, weights = (uniform_filter1d(one, width, axis=0, mode="constant") for one in (values, known))
    detrended = (values - sums / weights.clip(1e-9)) * known

    tested, placed = np.zeros((2, *truths.shape))
    tested[places] = known[places]
    for run in np.split(np.arange(len(places)), _stretch_edges(places, width)):
        placed[places[run]] = estimates[run] - estimates[run].mean(0)
    placed *= tested
    norms = _summed(placed**2, known).clip(0) * _summed(tested, detrended**2).clip(0)
    correlations = _summed(placed, detrended) / np.sqrt(norms.clip(1e-12))

    # The test split was placed where the target varies, so only a shift that varies there could be the real one.
    entries = _summed(tested, known).clip(1e-9)
    means = np.square(_by_column(tested, values)).sum(1) * max(1, truths.shape[1]) / entries
    variances = (_summed(tested, values**2) - means) / entries
    usable = (entries >= entries[0] * 0.8) & (variances > min(LEAST_VARIANCE, variances[0] / 2))
    if variances[0] >= LEAST_VARIANCE:
        usable &= variances >= LEAST_VARIANCE
    usable[0] = True
    return Shifted(correlations[usable].round(9), hashlib.sha256(truths.round(4).tobytes()).hexdigest())


def _stretch_edges(places: np.ndarray, width: int) -> np.ndarray:
    """Where the test samples move on by more than a trend's width."""
    return np.flatnonzero(np.diff(places) > width) + 1


def p_value(sessions: Sequence[Shifted], *, folds: bool = False) -> float:
    """One-sided. Each session is shifted by itself, but those with the same targets in the same order go together."""
    observed, null = 0.0, np.zeros(DRAWS)
    for one in sessions:
        scores = (one.correlations - one.correlations.mean()) / max(one.correlations.std(), 1e-9)
        # Evenly over the shifts and in a random order, so that one session's p-value has no sampling error.
        shares = keyed_generator("shifts", one.key).permutation(DRAWS) / DRAWS
        observed, null = observed + scores[0], null + scores[(shares * len(scores)).astype(np.int64)]

    def above(threshold: float) -> float:
        return float((1 + np.sum(null >= threshold - 1e-9)) / (1 + DRAWS))

    if not folds:
        return above(observed)
    # Both are right for a normal null. The first isn't held up by the smallest shifts, nor the second by few shifts.
    return min(float(stats.norm.sf(stats.norm.isf(above(observed)) / FOLDS_SPREAD)), above(observed / FOLDS_SPREAD))
