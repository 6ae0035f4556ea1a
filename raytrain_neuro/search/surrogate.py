"""A Gaussian process that predicts a trial's final score from every trial's scores at the rungs that it reached."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtr

# These are priors, in units of the scores' spread. A search is not sensitive to their exact values.
NOISE = 0.03
TENFOLD_CORRELATION = 0.8  # Between a trial's scores at one point of its schedule and at ten times that.
STAGE_OFFSET = 0.3
EDGE_PENALTY = 4.0  # People draw a range around the values that they expect to be good.
LENGTH_SCALE, LENGTH_SCALE_SPREAD = 0.35, 0.7


@dataclass(frozen=True)
class Observations:
    """A row for each score. Higher is better, and NaN is a trial that diverged or failed.

    Attributes:
        places: (scores, keys). A range is mapped to [0, 1], and a choice is its index.
        stages: The share of its trial's planned steps at which each score was taken.
    """

    places: np.ndarray
    stages: np.ndarray
    scores: np.ndarray


def closeness_to_best(stages: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Scores on a scale that spreads the good ones out, so that a disastrous one can't flatten them."""
    known = np.isfinite(scores)
    gaps = np.zeros(len(scores))
    for stage in np.unique(stages[known]):
        here = known & (stages == stage)
        gaps[here] = scores[here].max() - scores[here]
    behind = gaps[gaps > 0]
    usual = np.median(behind) if len(behind) else 1.0
    gaps[~known] = max(gaps.max(), usual)
    closeness = -np.log(gaps / usual + 0.3)
    return (closeness - closeness.mean()) / max(closeness.std(), 1e-6)


class Surrogate:
    def __init__(self, seen: Observations, ordered: np.ndarray, running: np.ndarray) -> None:
        """`ordered` says which keys are ranges, and `running` has the places of the trials that haven't ended."""
        self._ordered = ordered
        residuals = closeness_to_best(seen.stages, seen.scores) - self._prior_mean(seen.places)
        self._lengths = self._fit_lengths(seen.places, seen.stages, residuals)
        self._weights = np.linalg.solve(self._noisy_covariance(seen.places, seen.stages), residuals)
        self._variance = max(residuals @ self._weights / len(self._weights), 1e-6)
        # The running trials' final scores are on their way, so there is little to learn near them.
        self._places = np.vstack([seen.places, running])
        self._stages = np.append(seen.stages, np.ones(len(running)))
        self._precision = np.linalg.inv(self._noisy_covariance(self._places, self._stages))

    def predict(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of the final score, on the scale of `closeness_to_best`."""
        shared = self._covariance(places, np.ones(len(places)), self._places, self._stages)
        mean = shared[:, : len(self._weights)] @ self._weights + self._prior_mean(places)
        unexplained = 2 + STAGE_OFFSET - (shared @ self._precision * shared).sum(1)
        return mean, np.sqrt(self._variance * unexplained.clip(1e-9))

    def expected_gain(self, places: np.ndarray, best: float) -> np.ndarray:
        mean, deviation = self.predict(places)
        lead = (mean - best) / deviation
        return deviation * (lead * ndtr(lead) + np.exp(-(lead**2) / 2) / np.sqrt(2 * np.pi))

    def _prior_mean(self, places: np.ndarray) -> np.ndarray:
        # A twelfth is the mean square of a random place.
        return -EDGE_PENALTY / np.sqrt(places.shape[1]) * ((places[:, self._ordered] - 0.5) ** 2 - 1 / 12).sum(1)

    def _squared_gaps(self, some: np.ndarray, others: np.ndarray) -> np.ndarray:
        """(some, others, keys). Any two choices are as far apart as the ends of a range."""
        return np.minimum((some[:, None] - others) ** 2, 1)

    def _covariance(
        self, places: np.ndarray, stages: np.ndarray, other_places: np.ndarray, other_stages: np.ndarray
    ) -> np.ndarray:
        likeness, _ = _matern(self._squared_gaps(places, other_places) @ self._lengths**-2)
        return _across_stages(likeness, stages, other_stages)

    def _noisy_covariance(self, places: np.ndarray, stages: np.ndarray) -> np.ndarray:
        return self._covariance(places, stages, places, stages) + NOISE * np.eye(len(stages))

    def _fit_lengths(self, places: np.ndarray, stages: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """How far each key must move to matter: the most probable values, under a log-normal prior."""
        count, keys = places.shape
        gaps, usual = self._squared_gaps(places, places), np.log(LENGTH_SCALE * np.sqrt(keys))
        correlation = _stage_correlation(stages, stages)

        def cost_and_slope(logs: np.ndarray) -> tuple[float, np.ndarray]:
            scales, unusual = np.exp(-2 * logs), (logs - usual) / LENGTH_SCALE_SPREAD
            likeness, slope = _matern(gaps @ scales)
            covariance = _across_stages(likeness, stages, stages) + NOISE * np.eye(count)
            precision = np.linalg.inv(covariance)
            weights = precision @ residuals
            variance = max(residuals @ weights / count, 1e-6)
            cost = count * np.log(variance) + np.linalg.slogdet(covariance)[1] + unusual @ unusual
            pull = (precision - np.outer(weights, weights) / variance) * correlation * slope
            return cost / 2, unusual / LENGTH_SCALE_SPREAD - np.tensordot(pull, gaps) * scales

        bounds = [(usual - 4, usual + 4)] * keys
        return np.exp(minimize(cost_and_slope, np.full(keys, usual), jac=True, bounds=bounds, options={"maxiter": 8}).x)


def _matern(squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Matern 5/2 kernel of squared distances, and its slope by them."""
    reach = np.sqrt(5 * squares)
    decay = np.exp(-reach)
    return (1 + reach + reach**2 / 3) * decay, -5 / 6 * (1 + reach) * decay


def _stage_correlation(stages: np.ndarray, others: np.ndarray) -> np.ndarray:
    return TENFOLD_CORRELATION ** np.abs(np.log10(stages[:, None] / others))


def _across_stages(likeness: np.ndarray, stages: np.ndarray, others: np.ndarray) -> np.ndarray:
    # The constants stand for the unknown mean: only the better trials reach a later stage.
    return (likeness + 1) * _stage_correlation(stages, others) + STAGE_OFFSET * (stages[:, None] == others)
