"""The Optuna sampler that `search.sampler` names."""

import warnings
from collections.abc import Callable
from typing import Any

import optuna
from optuna.samplers import BaseSampler

from raytrain_neuro.spaces.space import Space


def _named(space: Space, seed: int) -> BaseSampler:
    name, random_trials = space.search.sampler, space.search.random_trials
    if name == "tpe":
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials, multivariate=True)
    if name == "gp":
        return optuna.samplers.GPSampler(seed=seed, n_startup_trials=random_trials)
    return optuna.samplers.RandomSampler(seed)


class AdjustedSampler(BaseSampler):
    """A space's sampler, whose suggestions pass through `adjust`."""

    def __init__(self, space: Space, seed: int, adjust: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self._sampler, self._adjust = _named(space, seed), adjust

    def infer_relative_search_space(self, *arguments: Any) -> dict[str, Any]:
        return self._sampler.infer_relative_search_space(*arguments)

    def sample_relative(self, *arguments: Any) -> dict[str, Any]:
        return self._adjust(self._sampler.sample_relative(*arguments))

    def sample_independent(self, *arguments: Any) -> Any:
        return self._sampler.sample_independent(*arguments)
