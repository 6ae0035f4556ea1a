"""Scores a model on a split. The samples and their random draws depend on the data and `exam` settings alone."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch, Batches
from raytrain_neuro.data.plan import SessionBatch, tile
from raytrain_neuro.data.seeds import Key
from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.metrics.sums import MetricState, SessionMetrics
from raytrain_neuro.training.collective import Collective
from raytrain_neuro.training.device import full_precision, weight_type
from raytrain_neuro.training.plugins import Transforms
from raytrain_neuro.training.task import Task

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Scores:
    overall: dict[str, float]
    by_session: dict[str, dict[str, float]]


def exam_key(task: Task, session: Session, split: Split) -> Key:
    """Names the random draws for a split's samples, in scoring and in predicting alike."""
    return "exam", task.config.exam.seed, session.id, split


class Exam:
    """One split of some sessions, shared out over the ranks: by batch, or by session if `owners` gives their ranks.

    With `every`, one of so many samples is scored.
    """

    def __init__(
        self,
        task: Task,
        data: Sequence[SessionData],
        split: Split,
        *,
        device: torch.device = CPU,
        dtype: torch.dtype | None = None,
        collective: Collective | None = None,
        owners: Sequence[int] | None = None,
        every: int = 1,
    ) -> None:
        self._task, self._split, self._device = task, split, device
        self._collective = collective or Collective()
        self._owners, self._every = owners, every
        self._transforms = Transforms(task.config.exam.transforms)
        self.data = {one.session.id: one for one in data if len(tile(one.extent(split))[0])}
        # Made at once on every rank, so that one which sees no data still has the same sums to reduce.
        self._metrics = self._new_metrics(device)
        # Scores are worked out on the CPU, so that scoring waits for the device once.
        self._totals = self._metrics if device == CPU else self._new_metrics(CPU)
        self._batches = Batches(device, dtype or weight_type(task.config.train.precision))
        self._samples: dict[str, SessionBatch] = {}

    def _new_metrics(self, device: torch.device) -> dict[str, SessionMetrics]:
        return {name: SessionMetrics(self._task.metrics(one.session), device) for name, one in self.data.items()}

    def samples(self, session: str) -> SessionBatch:
        """All of a session's, in order."""
        if session not in self._samples:
            known = self.data[session].session
            rows, offsets = tile(
                self.data[session].extent(self._split), overlap=self._task.output_layout(known).overlap
            )
            rows, offsets, key = rows[:: self._every], offsets[:: self._every], exam_key(self._task, known, self._split)
            self._samples[session] = SessionBatch(known.index, rows, offsets, key, 0, len(rows))
        return self._samples[session]

    def batches(self, session: str, samples: SessionBatch) -> Iterator[Batch]:
        for part in samples.parts(self._task.config.exam.batch_size):
            yield self._transforms(self._batches.gather(self.data[session], self._split, part))

    def _examine(self, model: Any, session: str, samples: SessionBatch) -> None:
        for batch in self.batches(session, samples):
            self._metrics[session].begin_batch(samples.start)
            self._task.examine(model, batch, self._metrics[session].updated)

    def score(self, model: Any, before_batch: Callable[[], None] = lambda: None) -> Scores:
        """Every rank calls this, with the model in evaluation mode, and gets the same scores."""
        size, collective, owners = self._task.config.exam.batch_size, self._collective, self._owners
        parts = [(session, part) for session in self.data for part in self.samples(session).parts(size)]
        if owners:
            mine = [(session, part) for session, part in parts if owners[part.session] == collective.rank]
        else:
            mine = parts[collective.rank :: collective.ranks]
        for metrics in self._metrics.values():
            metrics.reset()
        with torch.no_grad(), full_precision(self._device):
            for session, part in mine:
                before_batch()
                self._examine(model, session, part)
        states = self._over_ranks([metrics.state() for metrics in self._metrics.values()])
        return self.scores_from(dict(zip(self.data, states, strict=True)))

    def _over_ranks(self, states: Sequence[MetricState]) -> list[MetricState]:
        sums = self._collective.add(torch.cat([one.sums for one in states]).cpu())
        own = [one.gathered for one in states]
        ranks = self._collective.gather(own) if any(own) else [own]
        return [
            MetricState(part, {name: [one for rank in ranks for one in rank[place][name]] for name in own[place]})
            for place, part in enumerate(sums.split([len(one.sums) for one in states]))
        ]

    def blocks(self, model: Any, session: str, count: int = 1) -> list[MetricState]:
        """For so many blocks of a session's consecutive samples. Rows stay whole if they are enough."""
        samples, rows = self.samples(session), self.data[session].session.rows[self._split]
        block = samples.rows * count // rows if rows >= count else np.arange(len(samples)) * count // len(samples)
        states = []
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(block)) + 1).tolist(), len(samples)]):
            self._metrics[session].reset()
            with torch.no_grad(), full_precision(self._device):
                self._examine(model, session, samples.cut(start, stop))
            state = self._metrics[session].state()
            states.append(replace(state, sums=state.sums.cpu()))
        return states

    def scores_from(self, states: Mapping[str, MetricState]) -> Scores:
        chosen = {name: self._totals[name].holding(state) for name, state in states.items()}
        by_session = {name: self._task.summarise({name: metrics}) for name, metrics in chosen.items()}
        overall = self._task.summarise(chosen) if len(chosen) > 1 else next(iter(by_session.values()))
        return Scores(overall, by_session)
