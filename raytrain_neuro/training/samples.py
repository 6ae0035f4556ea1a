"""Gives a task's figures a trained model's outputs on a little validation data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from raytrain_neuro.data.session import CARRIED, Session, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.figures.outputs import Sample
from raytrain_neuro.training.blending import joined, predict_spans
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.outputs import Rows
from raytrain_neuro.training.precision import weight_type
from raytrain_neuro.training.task import Task

# Few enough that the report stays quick.
WINDOWS, SAMPLES = 4, 256


@dataclass(frozen=True)
class Samples:
    """`session` is the one to show, and `others` may be shown beside it. `data` opens any of them."""

    task: Task
    model: torch.nn.Module
    session: Session
    others: Sequence[Session]
    data: Callable[[Session], SessionData]

    def exam(self, session: Session | None = None) -> Exam:
        data = self.data(session or self.session)
        return Exam(self.task, [data], "val", dtype=weight_type(self.task.config.train.precision))

    def spread(self, count: int | None = None, session: Session | None = None) -> Sample:
        """Evenly spread validation samples or windows."""
        session = session or self.session
        exam = self.exam(session)
        piece = exam.piece(session.id)
        wanted = min(len(piece), count or (WINDOWS if session.window else SAMPLES))
        chosen = np.arange(wanted) * len(piece) // wanted
        piece = replace(piece, rows=piece.rows[chosen], offsets=piece.offsets[chosen])
        inputs, outputs = [], []
        with torch.no_grad():
            for batch in exam.batches(session.id, piece):
                outputs.append({name: values.numpy() for name, values in self.task.predict(self.model, batch).items()})
                inputs.append({name: values.numpy() for name, values in batch.tensors.items()} | batch.texts)
        given, made = (
            {name: np.concatenate([p[name] for p in side]) for name in side[0]} for side in (inputs, outputs)
        )
        return Sample(session, given, made)

    def blended(self, split: Split, spans: np.ndarray) -> Rows:
        """The outputs and carried columns for (spans, 2) bins of the split's rows laid end to end."""
        rows = joined(predict_spans(self.task, self.model, self.data(self.session), split, spans))
        return {name.removeprefix(CARRIED): values for name, values in rows.items()}

    def first_spans(self, bins: int, rows: int) -> np.ndarray:
        """The start of the validation split: at most so many bins, in so many rows."""
        edges = self.data(self.session).row_edges("val")[: rows + 1]
        return np.column_stack([edges[:-1], edges[1:].clip(max=bins)])[edges[:-1] < bins]
