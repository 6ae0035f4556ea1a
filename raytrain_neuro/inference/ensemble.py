"""Several trained networks as one."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.training.outputs import LATENT_OUTPUTS
from raytrain_neuro.training.task import Task


class Ensemble(nn.Module):
    """Is called as each of its `members` is, and gives the mean of their outputs. The best one comes first."""

    def __init__(self, members: Sequence[nn.Module], *, logs: bool = False) -> None:
        super().__init__()
        self.members, self._logs = nn.ModuleList(members), logs

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return averaged([member(*inputs, **named) for member in self.members], logs=self._logs)


def members_of(model: Any) -> list[Any]:
    """A single network is its own only member."""
    return list(model.members) if isinstance(model, Ensemble) else [model]


def averaged(outputs: Sequence[Any], *, logs: bool = False) -> Any:
    """Of tensors, or of mappings or tuples of them. Whole numbers are voted on, and the first of anything else stands.

    >>> averaged([{"rate": torch.tensor([1.0]), "class": torch.tensor([n])} for n in (2, 0, 2)])
    {'rate': tensor([1.]), 'class': tensor([2])}
    """
    first = outputs[0]
    if isinstance(first, Mapping):
        return {name: averaged([one[name] for one in outputs], logs=logs) for name in first}
    if isinstance(first, tuple | list):
        parts = [averaged(part, logs=logs) for part in zip(*outputs, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    if not isinstance(first, torch.Tensor) or any(one.shape != first.shape for one in outputs):
        return first
    every = torch.stack(list(outputs))
    if not every.is_floating_point():
        return every.mode(0).values
    return every.logsumexp(0) - math.log(len(every)) if logs else every.mean(0)


def predicting_together(tasks: Sequence[Task]) -> Task:
    """The first task, with a `predict` that gives the mean of what each task predicts with its own member."""
    together = copy.copy(tasks[0])

    def predict(model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        each = [task.predict(member, batch) for task, member in zip(tasks, members_of(model), strict=False)]
        # Each member has a latent space of its own, so those are the best one's.
        return averaged(each) | {name: each[0][name] for name in LATENT_OUTPUTS if name in each[0]}

    together.predict = predict  # type: ignore[method-assign]
    return together
