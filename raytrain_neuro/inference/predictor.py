"""The one way from a trained model to its outputs: for `evaluate`, `predict`, `best_model()`, figures and ensembles."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import SessionBatch
from raytrain_neuro.data.session import CARRIED, Session, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.inference.blending import blend, joined
from raytrain_neuro.inference.ensemble import ensemble_of, members_of
from raytrain_neuro.inference.matching import model_counts
from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.training.device import weight_type
from raytrain_neuro.training.exam import CPU, Exam, exam_key
from raytrain_neuro.training.modules import Weights
from raytrain_neuro.training.outputs import Rows
from raytrain_neuro.training.plugins import Transforms
from raytrain_neuro.training.task import Task

Adapter = Callable[[Batch], Batch]


class Predictor:
    """A task and its trained network or ensemble, or one of its baselines.

    Attributes:
        module: The torch network. Outputs are made on its device.
        sessions: The ids of the sessions that it knows.
    """

    def __init__(self, task: Task, module: Any) -> None:
        self.task, self.module = task, module
        self._known = {session.id: session for session in task.sessions}
        self.sessions = list(self._known)
        self._transforms = Transforms(task.config.exam.transforms)

    @classmethod
    def of(cls, members: Sequence[tuple[Task, Weights]]) -> Self:
        """One trial's network, or the ensemble of several, in evaluation mode on the CPU."""
        tasks, networks = [task for task, _ in members], []
        with torch.random.fork_rng(devices=[]):  # Building a network would draw from the caller's random numbers.
            for task, weights in members:
                networks.append(task.build_model().to(dtype=weight_type(task.config.train.precision)))
                networks[-1].load_state_dict(weights)
        task, module = (tasks[0], networks[0]) if len(members) == 1 else ensemble_of(tasks, networks)
        return cls(task, module.eval())

    def session(self, name: str | None = None) -> Session:
        """The name can be left out if the model knows only one."""
        if name is None and len(self._known) == 1:
            return self.task.sessions[0]
        if str(name) not in self._known:
            problem = "Say which session, with session=." if name is None else f"The model has no session {name!r}."
            raise InputError(f"{problem} {suggest(str(name or ''), self._known)}")
        return self._known[str(name)]

    def session_modules(self, session: Session) -> list[nn.Module]:
        return [part for member in members_of(self.module) for part in self.task.session_modules(member, session)]

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Where the inputs must be, and of which type. A user may have moved the network."""
        first = next(self.module.parameters(), None) if isinstance(self.module, nn.Module) else None
        return (CPU, weight_type(self.task.config.train.precision)) if first is None else (first.device, first.dtype)

    def exam(self, data: Sequence[SessionData], split: Split) -> Exam:
        device, dtype = self.placement
        return Exam(self.task, data, split, device=device, dtype=dtype)

    def for_batch(self, batch: Batch) -> Rows:
        """Of a batch that has been through `exam.transforms`."""
        with torch.no_grad():
            return {name: values.cpu().numpy() for name, values in self.task.predict(self.module, batch).items()}

    def by_sample(
        self, data: "SessionData | _Arrays", split: Split, known: Session | None = None, adapt: Adapter | None = None
    ) -> Iterator[tuple[Batch, Rows]]:
        """For rows without bins. `known` is the session as the model has it, and `adapt` makes a batch fit that."""
        return ((batch, self.for_batch(batch)) for batch in self._sample_batches(data, split, known, adapt))

    def batches(self, session: str | None = None, **columns: Any) -> Iterator[Batch]:
        """The batches that `apply` makes of columns without bins."""
        return self._sample_batches(_Arrays(self.session(session), columns), "test")

    def _sample_batches(
        self, data: "SessionData | _Arrays", split: Split, known: Session | None = None, adapt: Adapter | None = None
    ) -> Iterator[Batch]:
        session, rows = known or data.session, np.arange(data.row_edges(split)[-1])
        samples = SessionBatch(session.index, rows, 0 * rows, exam_key(self.task, session, split), 0, len(rows))
        for part in samples.parts(self.task.config.exam.batch_size):
            batch = Batch.of(data.gather(split, part.rows, part.offsets), session, split, part, *self.placement)
            yield self._transforms(adapt(batch) if adapt else batch)

    def by_bin(
        self,
        data: "SessionData | _Arrays",
        split: Split,
        spans: np.ndarray,
        known: Session | None = None,
        adapt: Adapter | None = None,
    ) -> Iterator[tuple[np.ndarray, Rows]]:
        """Blended outputs for (spans, 2) bins of a split's rows laid end to end. Timed carried columns come too."""
        session, edges, columns = known or data.session, data.row_edges(split), data.session.columns
        layout, key = self.task.output_layout(session), exam_key(self.task, session, split)

        def outputs(numbers: range, starts: np.ndarray, bins: int) -> tuple[Rows, Rows]:
            arrays, rows = data.gather_across(split, starts, bins), np.searchsorted(edges, starts, side="right") - 1
            carried = {name: arrays.pop(name) for name in columns if name.startswith(CARRIED)}
            samples = SessionBatch(session.index, rows, starts - edges[rows], key, numbers.start, numbers.stop)
            batch = Batch.of(arrays, session, split, samples, *self.placement)
            batch = adapt(batch) if adapt else batch
            exact = {name: values for name, values in carried.items() if columns[name].kind == "timed"}
            exact |= {CARRIED + name: batch[name].cpu().numpy().copy() for name in layout.carried}
            smooth: Rows = {}
            for name, values in self.for_batch(self._transforms(batch)).items():
                if values.shape[1:2] != (bins,):  # An output for the whole window is repeated for its bins.
                    exact[name] = np.broadcast_to(values[:, None], (len(values), bins, *values.shape[1:]))
                else:
                    (smooth if values.dtype.kind == "f" else exact)[name] = values
            return smooth, exact

        return blend(spans, session.window or 1, layout.warm_up, self.task.config.exam.batch_size, outputs)

    def apply(self, session: str | None = None, **columns: Any) -> Rows:
        """The outputs that the `predict` command gives, for a session's columns in memory.

        Each column is (samples, ...), or (trials, bins, ...) if it runs over time, with any number of bins. Spike
        `counts` have every unit of the file in its order, and may lack the axis of trials. A sparse matrix stays
        sparse until it is in a batch.
        """
        known = self.session(session)
        arrays = {name: one.tocsr() if sparse.issparse(one) else np.asarray(one) for name, one in columns.items()}
        layout, single = self.task.output_layout(known), False
        if unknown := sorted(arrays.keys() - known.columns.keys()):
            raise InputError(f"Session {known.id} has no column {unknown[0]}. {suggest(unknown[0], known.columns)}")
        if known.spikes.file_unit_ids and "counts" in arrays:
            single, counts = arrays["counts"].ndim == 2, model_counts(arrays["counts"], known)
            arrays = {name: one[None] if single else one for name, one in arrays.items()} | {"counts": counts}
        data = _Arrays(known, arrays)
        if known.window:
            edges = data.row_edges("test")
            rows = joined(self.by_bin(data, "test", np.column_stack([edges[:-1], edges[1:]])))
            rows = {name: one.reshape(len(edges) - 1, -1, *one.shape[1:]) for name, one in rows.items()}
            rows = {name: one.mean(1) if name in layout.by_trial else one for name, one in rows.items()}
        else:
            rows = joined(self.by_sample(data, "test"))
        rows = layout.finish({name: one for name, one in rows.items() if not name.startswith(CARRIED)})
        return {name: values[0] for name, values in rows.items()} if single else rows


class _Arrays:
    """Columns in memory, read as a `SessionData` is. A decoder of trials gets as many bins as it trained on."""

    def __init__(self, session: Session, arrays: Rows) -> None:
        self.session, self._rows = session, max((one.shape[0] for one in arrays.values()), default=0)
        self._timed = {
            n: one[:, : session.spikes.trial_bins] for n, one in arrays.items() if session.columns[n].kind == "timed"
        }
        self._fixed = {name: one for name, one in arrays.items() if name not in self._timed}
        lengths = {one.shape[1] for one in self._timed.values()} or {1}
        if not self._rows or len(lengths) > 1 or any(one.shape[0] != self._rows for one in arrays.values()):
            raise InputError("Give at least one sample, and the same samples and bins in every column.")
        self._bins = lengths.pop()

    def row_edges(self, split: Split) -> np.ndarray:
        return np.arange(self._rows + 1) * self._bins

    def gather(self, split: Split, rows: np.ndarray, offsets: np.ndarray) -> Rows:
        chosen: dict[str, Any] = {name: values[rows] for name, values in self._fixed.items()}
        return {name: one.toarray() if sparse.issparse(one) else one for name, one in chosen.items()}

    def gather_across(self, split: Split, starts: np.ndarray, bins: int) -> Rows:
        rows, offsets = np.divmod(starts, self._bins)
        timed = {name: one[rows[:, None], offsets[:, None] + np.arange(bins)] for name, one in self._timed.items()}
        return self.gather(split, rows, offsets) | timed
