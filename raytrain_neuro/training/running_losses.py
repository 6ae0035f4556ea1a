"""Running means of the training losses, kept on the device so that a step never waits for them."""

import math
from typing import Any

import torch

from raytrain_neuro.training.collective import Collective


class RunningLosses:
    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor] = {}
        self._counts: dict[str, float] = {}
        self.logged: dict[str, list[float]] = {}

    def add(self, name: str, total: torch.Tensor, count: float) -> None:
        total = total.detach().double()
        self._sums[name] = self._sums[name].to(total.device) + total if name in self._sums else total
        self._counts[name] = self._counts.get(name, 0) + count

    def non_finite(self) -> list[str]:
        """The names that have diverged on this rank. On a GPU this waits for the device."""
        return [name for name, total in self._sums.items() if not math.isfinite(total)]

    def totals(self, collective: Collective) -> dict[str, list[float]]:
        """Each name's [sum, count] over all ranks."""
        totals: dict[str, list[float]] = {}
        for rank in collective.gather({name: (float(total), self._counts[name]) for name, total in self._sums.items()}):
            for name, (total, count) in rank.items():
                before = totals.get(name, [0.0, 0.0])
                totals[name] = [before[0] + total, before[1] + count]
        return totals

    def take_means(self, collective: Collective) -> dict[str, float]:
        """The means since the last call."""
        totals = self.totals(collective)
        self.load({})
        # What `recent_means` hasn't yet covered is carried over, as a debt.
        self.logged = _minus(self.logged, totals)
        return {name: total / count for name, (total, count) in sorted(totals.items()) if count}

    def recent_means(self, collective: Collective) -> dict[str, float]:
        """The means since the last call of this, whatever `take_means` has taken meanwhile."""
        totals = self.totals(collective)
        recent, self.logged = _minus(totals, self.logged), totals
        return {name: total / count for name, (total, count) in sorted(recent.items()) if count > 0}

    def load(self, totals: dict[str, Any]) -> None:
        self._sums = {name: torch.tensor(total, dtype=torch.float64) for name, (total, _) in totals.items()}
        self._counts = {name: count for name, (_, count) in totals.items()}


def _minus(one: dict[str, list[float]], other: dict[str, list[float]]) -> dict[str, list[float]]:
    return {
        name: [a - b for a, b in zip(one.get(name, [0, 0]), other.get(name, [0, 0]), strict=True)]
        for name in one | other
    }
