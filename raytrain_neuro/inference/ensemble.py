"""Several trained networks as one."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.training.outputs import LATENT_OUTPUTS
from raytrain_neuro.training.task import Task


class Ensemble(nn.Module):
    """Is called as each of its `members` is, and gives the mean of their outputs by `weights`. The best comes first."""

    def __init__(
        self, members: Sequence[nn.Module], weights: Sequence[int] | None = None, *, logs: bool = False
    ) -> None:
        super().__init__()
        self.members, self.weights, self._logs = nn.ModuleList(members), list(weights or [1] * len(members)), logs

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return averaged([member(*inputs, **named) for member in self.members], self.weights, logs=self._logs)


def members_of(model: Any) -> list[Any]:
    """A single network is its own only member."""
    return list(model.members) if isinstance(model, Ensemble) else [model]


def each_tensor(outputs: Sequence[Any], join: Callable[[Sequence[torch.Tensor]], torch.Tensor]) -> Any:
    """Joins the tensors that are in the same place of mappings or tuples. The first of anything else stands."""
    first = outputs[0]
    if isinstance(first, Mapping):
        return {name: each_tensor([one[name] for one in outputs], join) for name in first}
    if isinstance(first, tuple | list):
        parts = [each_tensor(part, join) for part in zip(*outputs, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    alike = isinstance(first, torch.Tensor) and all(one.shape == first.shape for one in outputs)
    return join(outputs) if alike else first


def averaged(outputs: Sequence[Any], weights: Sequence[int] | None = None, *, logs: bool = False) -> Any:
    """Whole numbers are voted on.

    >>> averaged([{"rate": torch.tensor([n / 2]), "class": torch.tensor([n])} for n in (0, 2)], [1, 3])
    {'rate': tensor([0.7500]), 'class': tensor([2])}
    """
    counts = weights or [1] * len(outputs)

    def mean(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        pairs, total = list(zip(tensors, counts, strict=True)), sum(counts)
        if not tensors[0].is_floating_point():
            return torch.stack([one for one, count in pairs for _ in range(count)]).mode(0).values
        if logs:
            return torch.stack([one + math.log(count / total) for one, count in pairs]).logsumexp(0)
        summed = tensors[0] * (counts[0] / total)
        for one, count in pairs[1:]:
            summed.add_(one, alpha=count / total)
        return summed

    return each_tensor(outputs, mean)


def predicting_together(tasks: Sequence[Task]) -> Task:
    """The first task, with a `predict` that gives the mean of what each task predicts with its own member."""
    together = copy.copy(tasks[0])

    def predict(model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        each = [task.predict(member, batch) for task, member in zip(tasks, members_of(model), strict=False)]
        # Each member has a latent space of its own, so those are the best one's.
        mean = averaged(each, model.weights if isinstance(model, Ensemble) else None)
        return mean | {name: each[0][name] for name in LATENT_OUTPUTS if name in each[0]}

    together.predict = predict  # type: ignore[method-assign]
    return together
