"""Optuna's distributions as the axes of a space in which trials have places."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution


class Axes:
    """Maps a trial's values to a place for the surrogate, and back."""

    def __init__(self, distributions: Mapping[str, Any]) -> None:
        self._distributions = distributions
        self.ordered = np.array([not isinstance(one, CategoricalDistribution) for one in distributions.values()])

    def encode(self, params: Mapping[str, Any]) -> np.ndarray:
        return np.array([_share(one, one.to_internal_repr(params[key])) for key, one in self._distributions.items()])

    def decode(self, place: np.ndarray) -> dict[str, Any]:
        pairs = zip(self._distributions.items(), place, strict=True)
        return {key: one.to_external_repr(float(_value(one, share))) for (key, one), share in pairs}

    def random(self, count: int, random: np.random.Generator) -> np.ndarray:
        sizes = [len(getattr(one, "choices", [None])) for one in self._distributions.values()]
        shares = random.random((count, len(sizes)))
        return self._allowed(np.where(self.ordered, shares, np.floor(shares * sizes)))

    def near(self, places: np.ndarray, reach: float, random: np.random.Generator) -> np.ndarray:
        """A neighbour of each place. A key is sometimes drawn anew, or choices and coarse steps would never change."""
        moved = np.where(self.ordered, places + reach * random.normal(size=places.shape), places)
        return self._allowed(np.where(random.random(places.shape) < reach / 2, self.random(len(places), random), moved))

    def _allowed(self, places: np.ndarray) -> np.ndarray:
        columns = zip(self._distributions.values(), places.T, strict=True)
        return np.stack([_share(one, _value(one, column)) for one, column in columns], axis=1)


def _share(distribution: Any, value: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return value
    low, high = distribution.low, distribution.high
    return np.log(value / low) / math.log(high / low) if distribution.log else (value - low) / (high - low)


def _value(distribution: Any, share: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return share
    low, high, step = distribution.low, distribution.high, distribution.step
    value = low * (high / low) ** share if distribution.log else low + (high - low) * share
    return np.clip(low + np.round((value - low) / step) * step if step else value, low, high)
