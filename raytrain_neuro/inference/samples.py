"""Gives a task's figures a trained model's outputs on a little validation data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raytrain_neuro.data.session import CARRIED, Session, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.figures.predictions import Sample
from raytrain_neuro.inference.predictor import Predictor, joined
from raytrain_neuro.training.outputs import Rows

# Few enough that the report stays quick.
WINDOWS, SAMPLES = 4, 256


@dataclass(frozen=True)
class Samples:
    """`session` is the one to show, and `others` may be shown beside it. `data` opens any of them."""

    predictor: Predictor
    session: Session
    others: Sequence[Session]
    data: Callable[[Session], SessionData]

    def spread(self, count: int | None = None, session: Session | None = None) -> Sample:
        """Evenly spread validation samples or windows."""
        session = session or self.session
        exam = self.predictor.exam([self.data(session)], "val")
        samples = exam.samples(session.id)
        wanted = min(len(samples), count or (WINDOWS if session.window else SAMPLES))
        chosen = np.arange(wanted) * len(samples) // wanted
        samples = replace(samples, rows=samples.rows[chosen], offsets=samples.offsets[chosen])
        inputs, outputs = [], []
        for batch in exam.batches(session.id, samples):
            outputs.append(self.predictor.for_batch(batch))
            inputs.append({name: values.numpy() for name, values in batch.tensors.items()} | batch.texts)
        given, made = (
            {name: np.concatenate([p[name] for p in side]) for name in side[0]} for side in (inputs, outputs)
        )
        return Sample(session, given, made)

    def blended(self, split: Split, spans: np.ndarray) -> Rows:
        """The outputs and carried columns for (spans, 2) bins of the split's rows laid end to end."""
        rows = joined(self.predictor.by_bin(self.data(self.session), split, spans))
        return {name.removeprefix(CARRIED): values for name, values in rows.items()}

    def first_spans(self, bins: int, rows: int) -> np.ndarray:
        """The start of the validation split: at most so many bins, in so many rows."""
        edges = self.data(self.session).row_edges("val")[: rows + 1]
        return np.column_stack([edges[:-1], edges[1:].clip(max=bins)])[edges[:-1] < bins]
