"""A running average of a network's parameters and batch statistics, which validation scores in their place."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from raytrain_neuro.training.collective import running_norms

# Neighbouring steps are so alike that taking in each of them would only cost time.
FEWEST_STEPS_APART = 4


class WeightAverage:
    """Its memory grows with the steps taken, and not with those planned, so it suits wherever training stops.

    Args:
        share: Roughly the share of the steps so far that it remembers.
        sessions: A step changes few sessions' layers, so with many sessions it is updated less often.
    """

    def __init__(self, model: nn.Module, share: float | None, sessions: int) -> None:
        statistics = [one for norm in running_norms(model) for one in norm.buffers() if one.is_floating_point()]
        trained = [one.detach() for one in model.parameters() if one.requires_grad]
        self._live = trained + statistics if share else []
        self._share, self._apart = share or 1.0, max(FEWEST_STEPS_APART, sessions // 2)
        self.values = [one.clone() for one in self._live]

    def update(self, step: int) -> None:
        """After `step` steps."""
        if self._live and (step < self._apart or step % self._apart == 0):
            decay = max(0.0, 1 - self._apart / step) ** (1 / self._share)
            get_ema_multi_avg_fn(decay)(self.values, self._live, step)

    def load(self, values: list[torch.Tensor] | None = None) -> None:
        """By default, start again from the network's parameters."""
        _copy(self._live if values is None else values, self.values)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Meanwhile, the network has the average. What the block does to it, it does to the average."""
        trained = [one.clone() for one in self._live]
        _copy(self.values, self._live)
        try:
            yield
        finally:
            self.load()
            _copy(trained, self._live)


def _copy(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
