"""Scores a model on a split. The samples and their random draws depend on the data and `exam` settings alone."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.on_device import Batches
from raytrain_neuro.data.plan import Piece, tile
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.metrics.sums import pack, unpack
from raytrain_neuro.training.collective import Collective
from raytrain_neuro.training.precision import full_precision
from raytrain_neuro.training.task import Metrics, Task
from raytrain_neuro.training.transforms import Transforms

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Scores:
    overall: dict[str, float]
    by_session: dict[str, dict[str, float]]


class Exam:
    """One split of some sessions, shared out over the ranks: by batch, or by session if `owners` gives their ranks."""

    def __init__(
        self,
        task: Task,
        data: Sequence[SessionData],
        split: Split,
        *,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
        collective: Collective | None = None,
        owners: Sequence[int] | None = None,
    ) -> None:
        self._task, self._split, self._device = task, split, device
        self._collective = collective or Collective()
        self._owners = owners
        self._transforms = Transforms(task.config.exam.transforms)
        self.data = {one.session.id: one for one in data if len(tile(one.extent(split))[0])}
        # Made at once on every rank, so that one which sees no data still has the same sums to reduce.
        self._metrics = self._new_metrics(device)
        # Scores are worked out on the CPU, so that an exam waits for the device once.
        self._totals = self._metrics if device == CPU else self._new_metrics(CPU)
        self._batches = Batches(device, dtype)

    def _new_metrics(self, device: torch.device) -> dict[str, Metrics]:
        return {
            name: {key: metric.to(device) for key, metric in self._task.metrics(one.session).items()}
            for name, one in self.data.items()
        }

    def piece(self, session: str) -> Piece:
        """All of a session's samples, in order."""
        data = self.data[session]
        rows, offsets = tile(data.extent(self._split), overlap=self._task.exam_context(data.session))
        key = ("exam", self._task.config.exam.seed, session, self._split)
        return Piece(data.session.index, rows, offsets, key, 0, len(rows))

    def batches(self, session: str, piece: Piece) -> Iterator[Batch]:
        for part in piece.parts(self._task.config.exam.batch_size):
            yield self._batch(session, part)

    def score(self, model: Any) -> Scores:
        """Every rank calls this, with the model in evaluation mode, and gets the same scores."""
        size = self._task.config.exam.batch_size
        parts = [(session, part) for session in self.data for part in self.piece(session).parts(size)]
        metrics = [metric for session in self._metrics.values() for metric in session.values()]
        for metric in metrics:
            metric.reset()
        rank, ranks, owners = self._collective.rank, self._collective.ranks, self._owners
        mine = [one for one in parts if owners[one[1].session] == rank] if owners else parts[rank::ranks]
        with torch.no_grad(), full_precision(self._device):
            for session, part in mine:
                self._task.examine(model, self._batch(session, part), self._metrics[session])
        totals = [metric for session in self._totals.values() for metric in session.values()]
        unpack(totals, self._collective.add(pack(metrics).cpu()))
        return self._scores()

    def sums(self, model: Any, session: str, groups: int = 1) -> torch.Tensor:
        """(groups, states) packed sums, for runs of a session's samples. Rows stay whole if they are enough."""
        piece, metrics = self.piece(session), self._metrics[session]
        rows = self.data[session].session.rows[self._split]
        group = piece.rows * groups // rows if rows >= groups else np.arange(len(piece)) * groups // len(piece)
        edges = [0, *((group[1:] != group[:-1]).nonzero()[0] + 1).tolist(), len(piece)]
        packed = []
        for start, stop in itertools.pairwise(edges):
            for metric in metrics.values():
                metric.reset()
            with torch.no_grad(), full_precision(self._device):
                for batch in self.batches(session, piece.cut(start, stop)):
                    self._task.examine(model, batch, metrics)
            packed.append(pack(metrics.values()).cpu())
        return torch.stack(packed)

    def scores_from(self, sums: Mapping[str, torch.Tensor]) -> Scores:
        """The scores of the given sessions' packed sums."""
        for session, vector in sums.items():
            unpack(self._totals[session].values(), vector)
        return self._scores(list(sums))

    def _batch(self, session: str, part: Piece) -> Batch:
        return self._transforms(self._batches.gather(self.data[session], self._split, part))

    def _scores(self, sessions: Sequence[str] | None = None) -> Scores:
        chosen = {name: self._totals[name] for name in sessions or self._totals}
        by_session = {name: self._task.summarise({name: metrics}) for name, metrics in chosen.items()}
        overall = self._task.summarise(chosen) if len(chosen) > 1 else next(iter(by_session.values()))
        return Scores(overall, by_session)
