"""95% intervals of a paired gain, each of which says what it is about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

# A session's test data is cut into so many blocks, unless there are more sessions than this.
BLOCKS, MOST_SESSIONS_IN_BLOCKS = 20, 50

Over = Literal["subjects", "sessions", "blocks"]
Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A mean gain.

    Attributes:
        interval: For other subjects or sessions like these, or with one session for more data from it.
        within: For more data from these same sessions.
    """

    mean: float
    interval: Interval | None
    within: Interval | None


def block_count(sessions: int, folds: int | None = None) -> int:
    """For one session's test data in one fold."""
    return -(-BLOCKS // (folds or 1)) if sessions <= MOST_SESSIONS_IN_BLOCKS else 1


def pseudo_values(whole: float, without_each: Sequence[float]) -> np.ndarray:
    """The jackknife's value for each block. Their mean is the whole's score, and has its variance."""
    left = np.array(without_each)
    return whole + (len(left) - 1) * (left.mean() - left) if len(left) > 1 else np.array([whole])


def interval(values: Sequence[float] | np.ndarray) -> Interval | None:
    """Student's, for the mean of independent values."""
    return _welch([np.asarray(values)], np.ones(1), skewed=False)


def _welch(
    groups: Sequence[np.ndarray], weights: np.ndarray, spread: float = 1.0, *, skewed: bool = True
) -> Interval | None:
    """For a weighted sum of the groups' means. Values that are all the same say nothing of the error."""
    sizes = np.array([len(one) for one in groups])
    if sizes.min() < 2:
        return None
    variances = np.square(weights) * [one.var(ddof=1) for one in groups] / sizes
    if not variances.sum() > 1e-24:
        return None
    freedom = variances.sum() ** 2 / np.sum(variances**2 / (sizes - 1))
    mean, error = weights @ [one.mean() for one in groups], variances.sum() ** 0.5
    quantile = stats.t.ppf(0.975, freedom)
    # Near a ceiling, a lucky score also looks precise. The skewed side gets Johnson's (1978) correction.
    skew = weights**3 @ ([np.mean((one - one.mean()) ** 3) for one in groups] / sizes**2) / error**3
    more = skewed * skew * (2 * stats.norm.ppf(0.975) ** 2 + 1) / 6
    low, high = mean + spread * error * np.array([min(more, 0) - quantile, max(more, 0) + quantile])
    return float(low), float(high)


def independent_groups(subjects: Mapping[str, str]) -> tuple[Over, list[list[str]]]:
    """The sessions of each subject. A session with none stands alone, and so do all if they have the same one."""
    groups: dict[tuple[str, str], list[str]] = {}
    for session, subject in subjects.items():
        groups.setdefault((subject, "" if subject else session), []).append(session)
    if len(groups) > 1 and any(subjects.values()):
        return "subjects", list(groups.values())
    return "sessions" if len(subjects) > 1 else "blocks", [[session] for session in subjects]


def estimate(blocks: Mapping[str, np.ndarray], subjects: Mapping[str, str], *, folds: bool = False) -> Estimate:
    """From each session's pseudo-values. Each subject weighs the same."""
    groups = independent_groups({session: subjects[session] for session in blocks})[1]
    means = [float(np.mean([blocks[session].mean() for session in group])) for group in groups]
    weights = np.array([1 / len(groups) / len(group) for group in groups for _ in group])
    # Each fold's model has learnt from the others' blocks, which can double the variance.
    within = _welch([blocks[session] for group in groups for session in group], weights, 2**0.5 if folds else 1.0)
    if (across := interval(means)) and within:  # A few sessions may agree by luck more than their own noise allows.
        across = min(across[0], within[0]), max(across[1], within[1])
    return Estimate(float(np.mean(means)), across if len(groups) > 1 else within, within)
