"""Ensemble selection (Caruana et al. 2004): which trained models to average, and with which weights."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from raytrain_neuro.data.store import SessionData
from raytrain_neuro.inference.ensemble import Ensemble, averaged, each_tensor
from raytrain_neuro.inference.predictor import Averages, Predictor
from raytrain_neuro.training.checkpoint import Weights
from raytrain_neuro.training.exam import CPU, Exam
from raytrain_neuro.training.task import Task

# A validation split with more values than this is thinned, so that choosing takes bounded time and memory.
MOST_VALUES = 8_000_000
# Starting from several leaders, and going on past the best round, keep a small split from being overfitted.
MOST_LEADERS, ROUNDS = 6, 10
# The leaders were picked on this same data, which flatters a few of them. More may trail by this share.
TOLERANCE = 0.005
# After the first round, only the candidates that gained most when they were last tried are tried again.
RETRIED = 4


class StoredPredictions:
    """Each candidate's outputs on the validation split, from which any ensemble is scored without running a network.

    Candidates are numbered in the order that they are added.
    """

    def __init__(self, task: Task, data: Sequence[SessionData], averages: Averages, device: torch.device = CPU) -> None:
        self._task, self._averages, self._device = copy.copy(task), averages, device
        self._logs = averages == "outputs" and task.averaging == "log_mean_exp"
        self._exam = Exam(
            self._task, data, "val", device=device, every=math.ceil(sum(map(_values, data)) / MOST_VALUES) or 1
        )
        self._networks: list[Any] = []
        self._outputs: list[list[Any]] = []
        self._scores: dict[frozenset[tuple[int, int]], dict[str, float]] = {}

    def __len__(self) -> int:
        return len(self._outputs)

    def add(self, task: Task, weights: Weights) -> None:
        network, made = Predictor.of([(task, weights)]).module.to(self._device), []

        def stored(outputs: Any) -> Any:
            made.append(each_tensor([outputs], self._linear))
            return outputs

        if self._averages == "predictions":
            self._task.predict = lambda _, batch: stored(task.predict(network, batch))  # type: ignore[assignment]
        else:
            network.register_forward_hook(lambda _module, _inputs, outputs: stored(outputs))
        self._scores[frozenset([(len(self), 1)])] = self._exam.score(network).overall
        self._networks.append(network)
        self._outputs.append(made)

    def _linear(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return tensors[0].exp() if self._logs and tensors[0].is_floating_point() else tensors[0].clone()

    def _logged(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return tensors[0].log() if self._logs and tensors[0].is_floating_point() else tensors[0]

    def scores(self, weights: Mapping[int, int]) -> dict[str, float]:
        """Of the ensemble with these whole-number weights, by candidate."""
        common = math.gcd(*weights.values())
        if (key := frozenset((one, weight // common) for one, weight in weights.items())) not in self._scores:
            each = zip(*(self._outputs[one] for one in weights), strict=True)
            means = (each_tensor([averaged(outputs, list(weights.values()))], self._logged) for outputs in each)
            if self._averages == "predictions":
                self._task.predict = lambda *_: next(means)  # type: ignore[method-assign]
            self._scores[key] = self._exam.score(_Replayed([self._networks[one] for one in weights], means)).overall
        return self._scores[key]


class _Replayed(Ensemble):
    def __init__(self, members: Sequence[Any], outputs: Iterator[Any]) -> None:
        super().__init__(members)
        self._outputs = outputs

    def forward(self, *_: Any, **__: Any) -> Any:
        return next(self._outputs)


def _values(data: SessionData) -> int:
    session = data.session
    widest = max(math.prod(column.shape) for column in session.columns.values())
    return session.sample_count("val") * (session.window or 1) * widest


def select(
    score: Callable[[Mapping[int, int]], float], candidates: int, most: int, late: Callable[[], bool] = lambda: False
) -> Counter[int]:
    """Whole-number weights of at most `most` of the candidates, which are numbered best first. Higher scores win.

    >>> errors = [2.0, 2.5, -4.0, 30.0]
    >>> select(lambda weights: -abs(sum(errors[one] * n for one, n in weights.items()) / weights.total()), 4, 12)
    Counter({0: 1, 1: 1, 2: 1})
    """
    leading = {1: score(Counter([0]))}
    for size in range(2, min(candidates, most, MOST_LEADERS) + 1):
        if size < 4 or not late():
            leading[size] = score(Counter(range(size)))
    best = max(leading.values())
    chosen = Counter(range(max(size for size, one in leading.items() if one >= best - TOLERANCE * abs(best))))
    gains = dict.fromkeys(range(candidates), math.inf)
    for turn in range(ROUNDS):
        allowed = [one for one in gains if one in chosen or len(chosen) < most]
        tried, before = sorted(allowed, key=lambda one: -gains[one])[: RETRIED if turn else None], score(chosen)
        for one in tried:
            if late():
                return chosen
            gains[one] = score(chosen + Counter([one])) - before
        added = max(tried, key=lambda one: gains[one])
        # A round that can only lose is taken for the sake of later ones, but never for a clear loss.
        if not gains[added] >= -TOLERANCE * abs(before):
            break
        chosen[added] += 1
    return chosen
