"""The base of our metrics, and the state of any metrics as a value that can be added over ranks and blocks."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric

# A metric whose states were restored has had no update of its own.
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


@dataclass(frozen=True)
class MetricState:
    """What a session's metrics have seen.

    Attributes:
        sums: The states of the `SumMetric`s, end to end.
        gathered: For each other metric, the states to add up, or else the updates to make again.
    """

    sums: torch.Tensor
    gathered: Mapping[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def total(cls, states: Sequence["MetricState"]) -> "MetricState":
        gathered = {name: [part for one in states for part in one.gathered[name]] for name in states[0].gathered}
        return cls(torch.stack([one.sums for one in states]).sum(0), gathered)


class RecordedMetric:
    """Stands in for a metric whose states can't be added, such as a rank correlation, and keeps its updates.

    They are made later in the order of their batches, so the result is the same with any number of workers.
    """

    def __init__(self, metric: Metric) -> None:
        self.metric, self.place = metric, 0
        self.updates: list[tuple[int, tuple[Any, ...], dict[str, Any]]] = []

    def update(self, *values: Any, **named: Any) -> None:
        self.updates.append((self.place, tuple(map(_copy, values)), {name: _copy(one) for name, one in named.items()}))

    __call__ = update

    def reset(self) -> None:
        self.updates = []


def _copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _is_sum(metric: Metric) -> bool:
    """A copy of it is synced with made-up ranks, which shows how it merges each state."""
    states = metric.metric_state
    if not states or list(metric.children()) or not all(isinstance(one, torch.Tensor) for one in states.values()):
        return False
    probe = metric.clone()
    probe.sync(lambda state, **_: [torch.full_like(state, n) for n in (2, 3)], distributed_available=lambda: True)
    return all(bool((one == 5).all()) for one in map(partial(getattr, probe), states))


def takes_labels(metric: Metric | RecordedMetric) -> bool:
    """Whether it is or wraps one of torchmetrics' classification metrics, which want whole numbers."""
    parts = (metric.metric if isinstance(metric, RecordedMetric) else metric).modules()
    return any(kind.__module__.startswith("torchmetrics.classification") for one in parts for kind in type(one).__mro__)


def _states(metrics: Iterable[SumMetric]) -> list[torch.Tensor]:
    return [getattr(metric, name) for metric in metrics for name in metric.metric_state]


def packed_sums(metrics: Iterable[SumMetric]) -> torch.Tensor:
    """Their states end to end, on their device."""
    return torch.cat([state.reshape(-1) for state in _states(metrics)] or [torch.zeros(0).double()])


class SessionMetrics:
    """One session's metrics. A task updates `updated`, and `holding` gives it the metrics to compute."""

    def __init__(self, metrics: Mapping[str, Metric], device: torch.device | str = "cpu") -> None:
        self._metrics = dict(metrics.items())
        self._ours = [one for one in self._metrics.values() if isinstance(one, SumMetric)]
        self.updated: dict[str, Any] = {
            name: one.to(device) if isinstance(one, SumMetric) or _is_sum(one) else RecordedMetric(one)
            for name, one in self._metrics.items()
        }
        self._others = {name: one for name, one in self.updated.items() if not isinstance(one, SumMetric)}

    def reset(self) -> None:
        for metric in self.updated.values():
            metric.reset()

    def begin_batch(self, place: int) -> None:
        for metric in self._others.values():
            if isinstance(metric, RecordedMetric):
                metric.place = place

    def state(self) -> MetricState:
        """Its `sums` are still on the metrics' device."""
        gathered: dict[str, list[Any]] = {
            name: one.updates
            if isinstance(one, RecordedMetric)
            else [{key: _copy(state) for key, state in one.metric_state.items()}]
            for name, one in self._others.items()
        }
        return MetricState(packed_sums(self._ours), gathered)

    def holding(self, state: MetricState) -> Mapping[str, Metric]:
        sums = _states(self._ours)
        for own, values in zip(sums, state.sums.split([one.numel() for one in sums]) if sums else (), strict=True):
            own.copy_(values.view_as(own))
        for name, parts in state.gathered.items():
            metric = self._metrics[name]
            metric.reset()
            for inner in metric.modules():  # The state is already that of all ranks.
                inner.distributed_available_fn = lambda: False  # type: ignore[assignment]
            if isinstance(self.updated[name], RecordedMetric):
                for _, values, named in sorted(parts, key=lambda update: update[0]):
                    metric.update(*values, **named)
            else:
                for key in parts[0]:
                    setattr(metric, key, sum(part[key] for part in parts))
        return self._metrics
