"""The base of our metrics, and the packing that lets any set of them be added up."""

from collections.abc import Iterable, Iterator

import torch
from torchmetrics import Metric


class SumMetric(Metric):
    """A metric whose states are float64 sums. The exam adds them over ranks, so it doesn't sync by itself."""

    full_state_update = False

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        for name, shape in shapes.items():
            self.add_state(name, torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")


class Mean(SumMetric):
    """The mean of every value given, however they were batched. A non-finite value makes it non-finite.

    >>> mean = Mean()
    >>> mean.update(torch.tensor([1.0, 2.0, 3.0]))
    >>> mean.update(torch.tensor(6.0))
    >>> float(mean.compute())
    3.0
    """

    total: torch.Tensor
    count: torch.Tensor

    def __init__(self) -> None:
        super().__init__(total=(), count=())

    def update(self, values: torch.Tensor, count: float | torch.Tensor | None = None) -> None:
        """Add `values`, which stand for `count` terms if they are already summed."""
        self.total += values.detach().sum(dtype=torch.float64)
        self.count += values.numel() if count is None else count

    def compute(self) -> torch.Tensor:
        return self.total / self.count


def _states(metrics: Iterable[Metric]) -> Iterator[torch.Tensor]:
    for metric in metrics:
        for name, state in metric.metric_state.items():
            reduction = getattr(metric._reductions[name], "__name__", None)
            if not isinstance(state, torch.Tensor) or reduction != "dim_zero_sum":
                raise TypeError(f"{type(metric).__name__}.{name} isn't a sum of fixed shape, so it can't be used.")
            yield state


def pack(metrics: Iterable[Metric]) -> torch.Tensor:
    """Every state in one float64 vector. Vectors from different data add."""
    return torch.cat([state.reshape(-1).double() for state in _states(metrics)])


def unpack(metrics: Iterable[Metric], vector: torch.Tensor) -> None:
    """Set the states from what `pack` gave."""
    metrics = list(metrics)
    states = list(_states(metrics))
    for state, values in zip(states, vector.split([state.numel() for state in states]), strict=True):
        state.copy_(values.view_as(state))
    for metric in metrics:
        # The sums are already global: a stock metric must neither sync them again nor return a cached value.
        metric._to_sync, metric._computed, metric._update_count = False, None, 1
