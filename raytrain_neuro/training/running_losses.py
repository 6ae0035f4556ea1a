"""Running means of the training losses. A step only notes its tensors, so that it never waits for the device."""

import math
from typing import Any

import torch

from raytrain_neuro.training.collective import Collective


class RunningLosses:
    def __init__(self) -> None:
        self._noted: list[tuple[str, torch.Tensor, float, bool]] = []
        self._totals: dict[str, list[float]] = {}
        self.logged: dict[str, list[float]] = {}

    def add(self, name: str, total: torch.Tensor, count: float, *, if_finite: bool = False) -> None:
        self._noted.append((name, total.detach().reshape(()), count, if_finite))

    def _own_totals(self) -> dict[str, list[float]]:
        """On a GPU this waits for the device."""
        noted, self._noted = self._noted, []
        for kind in dict.fromkeys((total.device, total.dtype) for _, total, _, _ in noted):
            alike = [entry for entry in noted if (entry[1].device, entry[1].dtype) == kind]
            values = torch.stack([entry[1] for entry in alike]).cpu().tolist()
            for (name, _, count, if_finite), value in zip(alike, values, strict=True):
                if not if_finite or math.isfinite(value):
                    _add(self._totals, name, value, count)
        return self._totals

    def non_finite(self) -> list[str]:
        """The names that have diverged on this rank."""
        return [name for name, (total, _) in self._own_totals().items() if not math.isfinite(total)]

    def totals(self, collective: Collective) -> dict[str, list[float]]:
        """Each name's [sum, count] over all ranks."""
        totals: dict[str, list[float]] = {}
        for rank in collective.gather(self._own_totals()):
            for name, (total, count) in rank.items():
                _add(totals, name, total, count)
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
        self._noted, self._totals = [], {name: list(entry) for name, entry in totals.items()}


def _add(totals: dict[str, list[float]], name: str, total: float, count: float) -> None:
    before = totals.get(name, [0.0, 0.0])
    totals[name] = [before[0] + total, before[1] + count]


def _minus(one: dict[str, list[float]], other: dict[str, list[float]]) -> dict[str, list[float]]:
    return {
        name: [a - b for a, b in zip(one.get(name, [0, 0]), other.get(name, [0, 0]), strict=True)]
        for name in one | other
    }
