"""The 95% interval of a score's mean over sessions."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from raytrain_neuro.data.keys import keyed_generator

RESAMPLES = 10_000
# With fewer sessions than this, each is cut into so many blocks, which are resampled too.
FEW_SESSIONS, BLOCKS = 10, 20


def pseudo_values(whole: float, without_each: Sequence[float]) -> np.ndarray:
    """The jackknife's value for each block. Their mean is the whole's score, and has its variance."""
    left = np.array(without_each)
    return whole + (len(left) - 1) * (left.mean() - left) if len(left) > 1 else np.array([whole])


def interval(sessions: Sequence[np.ndarray]) -> tuple[float, float] | None:
    """Resamples the sessions, and then the values of each drawn one's blocks."""
    random, count = keyed_generator("bootstrap"), len(sessions)
    if (values := sum(map(len, sessions))) < 2:
        return None
    totals = np.zeros(RESAMPLES)
    for blocks, drawn in zip(sessions, random.multinomial(count, np.full(count, 1 / count), RESAMPLES).T, strict=True):
        totals += random.multinomial(drawn * len(blocks), np.full(len(blocks), 1 / len(blocks))) @ blocks / len(blocks)
    # Plain percentiles are too narrow for few values. This is Hesterberg's expanded interval.
    tail = stats.norm.cdf(np.sqrt(values / (values - 1)) * stats.t.ppf(0.025, values - 1))
    low, high = np.quantile(totals / count, [tail, 1 - tail])
    return float(low), float(high)
