"""The base of our metrics, and the packing that lets any set of them be added up."""

import warnings
from collections.abc import Iterable

import torch
from torchmetrics import Metric

# A metric whose states came from `unpack` has had no update of its own.
warnings.filterwarnings("ignore", "The ``compute`` method of metric .* was called before the ``update`` method")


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


def _require_sums(metric: Metric) -> None:
    """A copy of it is synced with made-up ranks, which shows how it merges each state."""
    wrong = [name for name, state in metric.metric_state.items() if not isinstance(state, torch.Tensor)]
    if not wrong:
        probe = metric.clone()
        probe.sync(lambda state, **_: [torch.full_like(state, n) for n in (2, 3)], distributed_available=lambda: True)
        wrong = [name for name in probe.metric_state if not (getattr(probe, name) == 5).all()]
    if wrong:
        raise TypeError(f"{type(metric).__name__}.{wrong[0]} isn't a sum of fixed shape, so it can't be used.")


def _states(metric: Metric) -> list[torch.Tensor]:
    return [getattr(metric, name) for name in metric.metric_state]


def pack(metrics: Iterable[Metric]) -> torch.Tensor:
    """Every state in one float64 vector. Vectors from different data add."""
    metrics = list(metrics)
    for metric in metrics:
        if not isinstance(metric, SumMetric):
            _require_sums(metric)
    return torch.cat([state.reshape(-1).double() for metric in metrics for state in _states(metric)])


def unpack(metrics: Iterable[Metric], vector: torch.Tensor) -> None:
    """Set the states from what `pack` gave."""
    states = []
    for metric in metrics:
        if not isinstance(metric, SumMetric):
            # The sums are already global: a stock metric must neither sync them again nor return a cached value.
            metric.reset()
            metric.distributed_available_fn = lambda: False
        states += _states(metric)
    for state, values in zip(states, vector.split([state.numel() for state in states]), strict=True):
        state.copy_(values.view_as(state))
