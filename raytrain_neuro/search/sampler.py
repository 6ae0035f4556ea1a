"""The Optuna sampler that chooses each trial's values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import threadpool_limits

from raytrain_neuro.search.axes import Axes
from raytrain_neuro.search.surrogate import Observations, Surrogate

# Optuna's steps are whole numbers, so progress is reported in thousandths.
STEPS = 1000
# The surrogate's cost grows with the cube of the trials, and TPE does well with this many.
MOST_MODELLED = 150


class CurveSampler(optuna.samplers.TPESampler):
    """Suggests the values with the largest expected gain in the final score, going by the scores at every rung.

    TPE only ranks a pruned trial below the completed ones, and in a short search most trials are pruned.
    """

    def __init__(self, rungs: Sequence[float], *, seed: int, random_trials: int) -> None:
        super().__init__(seed=seed, n_startup_trials=random_trials, multivariate=True)
        # More stages would cost the surrogate much, and tell it little.
        self._stages = (*rungs[:: max(1, math.ceil(len(rungs) / 3))], 1.0)
        self._random_trials = random_trials
        self._random = np.random.default_rng(seed)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        trials = [one for one in study.get_trials(deepcopy=False) if one.params.keys() >= search_space.keys()]
        ended = sum(one.state.is_finished() for one in trials)
        rows = [(number, *point) for number, one in enumerate(trials) for point in self._scores(one)]
        if not (search_space and rows and self._random_trials <= ended <= MOST_MODELLED):
            return super().sample_relative(study, trial, search_space)
        axes, sign = Axes(search_space), 1 if study.direction == optuna.study.StudyDirection.MAXIMIZE else -1
        tried = np.array([axes.encode(one.params) for one in trials])
        running = tried[[not one.state.is_finished() for one in trials]]
        numbers, stages, scores = map(np.array, zip(*rows, strict=True))
        with threadpool_limits(1):  # The cores belong to the workers.
            surrogate = Surrogate(Observations(tried[numbers], stages, sign * scores), axes.ordered, running)
            return axes.decode(self._most_promising(surrogate, axes, tried))

    def _scores(self, trial: FrozenTrial) -> Iterator[tuple[float, float]]:
        """(stage, score) for the stages that a trial has reached. As in ASHA, the next validation stands for one."""
        curve = sorted(trial.intermediate_values.items())
        if trial.state == TrialState.COMPLETE and trial.value is not None:
            curve.append((STEPS, trial.value))
        elif trial.state == TrialState.FAIL or trial.user_attrs.get("status") == "diverged":
            curve = [(STEPS, math.nan)]
        for stage in self._stages:
            if later := [score for step, score in curve if step >= round(stage * STEPS)]:
                yield stage, later[0]

    def _most_promising(self, surrogate: Surrogate, axes: Axes, tried: np.ndarray) -> np.ndarray:
        expected, _ = surrogate.predict(tried)

        def best_of(places: np.ndarray) -> np.ndarray:
            # Trials share a seed, so a repeat would teach nothing.
            repeats = (np.abs(places[:, None] - tried).max(2) < 1e-9).any(1)
            return places[np.lexsort((-surrogate.expected_gain(places, expected.max()), repeats))[:4]]

        best, fresh = tried[np.argsort(-expected)[:3]], axes.random(200, self._random)
        for reach in (0.15, 0.12, 0.06):
            fresh = best = best_of(np.vstack([fresh, axes.near(best.repeat(40, axis=0), reach, self._random)]))
        return best[0]
