"""Tracks which parameters a step used, so that a step's cost doesn't grow with the number of sessions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from raytrain_neuro.training.collective import Collective


class UsedParameters:
    """An optimiser's parameters that have a gradient. The rest keep `grad=None`, or AdamW would move them."""

    def __init__(self, optimiser: torch.optim.Optimizer) -> None:
        self._optimiser = optimiser
        self._all = [
            (parameter, number)
            for number, group in enumerate(optimiser.param_groups)
            for parameter in group["params"]
            if parameter.requires_grad
        ]
        self._used: set[int] = set()
        for index, (parameter, _) in enumerate(self._all):
            parameter.register_post_accumulate_grad_hook(partial(_note, self._used, index))

    def parameters(self) -> list[torch.Tensor]:
        return [self._all[index][0] for index in sorted(self._used)]

    def gradients(self) -> list[torch.Tensor]:
        return [self._all[index][0].grad for index in sorted(self._used)]

    def reduce(self, count: float, collective: Collective) -> float:
        """Sum the gradients that any rank has, and return the summed count."""
        if collective.ranks == 1:
            return count
        header = torch.zeros(len(self._all) + 1, dtype=torch.float64)
        header[sorted(self._used)] = 1
        header[-1] = count
        collective.add(header)
        for index in set(header[:-1].nonzero().flatten().tolist()) - self._used:
            self._all[index][0].grad = torch.zeros_like(self._all[index][0])
            self._used.add(index)
        if gradients := self.gradients():
            flat = collective.add(torch.cat([gradient.reshape(-1) for gradient in gradients]))
            for gradient, summed in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(summed.view(gradient.shape))
        return float(header[-1])

    @contextmanager
    def only(self) -> Iterator[None]:
        """Hide the unused parameters from the optimiser, which would otherwise visit each of them."""
        groups = self._optimiser.param_groups
        complete = [group["params"] for group in groups]
        for group in groups:
            group["params"] = []
        for index in sorted(self._used):
            parameter, number = self._all[index]
            groups[number]["params"].append(parameter)
        try:
            yield
        finally:
            for group, parameters in zip(groups, complete, strict=True):
                group["params"] = parameters

    def clear(self) -> None:
        for index in self._used:
            self._all[index][0].grad = None
        self._used.clear()


def _note(used: set[int], index: int, _parameter: torch.Tensor) -> None:
    used.add(index)
