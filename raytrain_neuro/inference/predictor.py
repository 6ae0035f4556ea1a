"""The one way from a trained model to its outputs: for `evaluate`, `predict`, `best_model()`, figures and ensembles."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self, cast, get_args

import numpy as np
import torch
from scipy import sparse
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import Extent, SessionBatch, tile
from raytrain_neuro.data.session import CARRIED, Session, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.inference.ensemble import Ensemble, members_of, predicting_together
from raytrain_neuro.inference.matching import model_counts
from raytrain_neuro.messages import InputError, describe, suggest
from raytrain_neuro.metrics.sums import SessionMetrics
from raytrain_neuro.training.checkpoint import Weights
from raytrain_neuro.training.device import full_precision, weight_type
from raytrain_neuro.training.exam import CPU, Exam, exam_key
from raytrain_neuro.training.outputs import Rows
from raytrain_neuro.training.plugins import Transforms
from raytrain_neuro.training.task import Task

Adapter = Callable[[Batch], Batch]
# An ensemble averages what its members' tasks predict, or else what their networks return.
Averages = Literal["predictions", "outputs"]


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
    def of(
        cls,
        members: Sequence[tuple[Task, Weights]],
        averages: Averages = "outputs",
        shares: Sequence[int] | None = None,
    ) -> Self:
        """One trial's network, or the mean of several by their `shares`, in evaluation mode on the CPU."""
        tasks, networks = [task for task, _ in members], []
        with torch.random.fork_rng(devices=[]):  # Building a network would draw from the caller's random numbers.
            for task, weights in members:
                networks.append(task.build_model().to(dtype=weight_type(task.config.train.precision)))
                networks[-1].load_state_dict(weights)
        if len(members) == 1:
            return cls(tasks[0], networks[0].eval())
        ensemble = Ensemble(networks, shares, logs=tasks[0].averaging == "log_mean_exp")
        return cls(predicting_together(tasks) if averages == "predictions" else tasks[0], ensemble.eval())

    def session(self, name: str | None = None) -> Session:
        """The name can be left out if the model knows only one."""
        if name is None and len(self._known) == 1:
            return self.task.sessions[0]
        if str(name) not in self._known:
            problem = "Say which session, with session=." if name is None else f"The model has no session {name!r}."
            raise InputError(f"{problem} {suggest(str(name or ''), self._known)}")
        return self._known[str(name)]

    def session_modules(self, session: Session) -> list[nn.Module]:
        networks = [] if self.module is None else members_of(self.module)
        return [part for member in networks for part in self.task.session_modules(member, session)]

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """Where the inputs must be, and of which type. A user may have moved the network."""
        first = next(self.module.parameters(), None) if isinstance(self.module, nn.Module) else None
        return (CPU, weight_type(self.task.config.train.precision)) if first is None else (first.device, first.dtype)

    def exam(self, data: Sequence[SessionData], split: Split) -> Exam:
        device, dtype = self.placement
        return Exam(self.task, data, split, device=device, dtype=dtype)

    def for_batch(self, batch: Batch, online: Any = None) -> Rows:
        """Of a batch that has been through `exam.transforms`."""
        with torch.no_grad(), full_precision(batch.device):
            outputs = self.task.predict(online or self.module, batch)
        return {name: values.cpu().numpy() for name, values in outputs.items()}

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
        online, window = self.task.online(self.module, session), session.window or 1

        def outputs(numbers: range, starts: np.ndarray, bins: int) -> tuple[Rows, Rows]:
            arrays, rows = data.gather_across(split, starts, bins), np.searchsorted(edges, starts, side="right") - 1
            carried = {name: arrays.pop(name) for name in columns if name.startswith(CARRIED)}
            samples = SessionBatch(session.index, rows, starts - edges[rows], key, numbers.start, numbers.stop)
            batch = Batch.of(arrays, session, split, samples, *self.placement)
            batch = adapt(batch) if adapt else batch
            exact = {name: values for name, values in carried.items() if columns[name].kind == "timed"}
            exact |= {CARRIED + name: batch[name].cpu().numpy().copy() for name in layout.carried}
            smooth: Rows = {}
            for name, values in self.for_batch(self._transforms(batch), online).items():
                if values.shape[1:2] != (bins,):  # An output for the whole window is repeated for its bins.
                    exact[name] = np.broadcast_to(values[:, None], (len(values), bins, *values.shape[1:]))
                else:
                    (smooth if values.dtype.kind == "f" else exact)[name] = values
            return smooth, exact

        def in_turn() -> Iterator[tuple[np.ndarray, Rows]]:
            for first, end in spans.tolist():
                online.reset()
                for bins in np.split(np.arange(first, end), range(window, end - first, window)):
                    smooth, exact = outputs(range(1), bins[:1], len(bins))
                    yield bins, {name: values[0] for name, values in (exact | smooth).items()}

        return in_turn() if online else blend(spans, window, layout.warm_up, self.task.config.exam.batch_size, outputs)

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


def what_to_average(members: Sequence[tuple[Task, Weights]], data: Sequence[SessionData], split: Split) -> Averages:
    """Whichever makes an ensemble deliver what it is scored on. One batch shows how `examine` uses the model.

    Raises:
        InputError: If it neither keeps to `predict` nor only calls the network.
    """

    def refuse(*_: Any) -> None:
        raise TypeError("`examine` calls the network")

    for averages in get_args(Averages):
        predictor = Predictor.of(members[:2], averages)
        exam = predictor.exam(data, split)
        name, first = next(iter(exam.data.items()))
        if averages == "predictions":
            predictor.module.register_forward_pre_hook(refuse)
        try:
            batch, metrics = (
                next(exam.batches(name, exam.samples(name).cut(0, 2))),
                predictor.task.metrics(first.session),
            )
            with torch.no_grad():
                predictor.task.examine(predictor.module, batch, SessionMetrics(metrics).updated)
            predictor.for_batch(batch)
        except (AttributeError, TypeError, RuntimeError) as error:
            cause = describe(error)
        else:
            return cast(Averages, averages)
    raise InputError(f"the task reaches into its network ({cause}). Have `examine` use only `self.predict`")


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


# Given the numbers of some windows, their first bins and their length: the (windows, bins, ...) arrays to blend, and
# those to pass on as they are.
WindowOutputs = Callable[[range, np.ndarray, int], tuple[Rows, Rows]]


def overlapping_windows(spans: np.ndarray, window: int, warm_up: int) -> np.ndarray:
    """(windows, 4): first bin, length, and whether it is the first and the last of its span."""
    hop, lengths = max(1, (window - warm_up) // 2), spans[:, 1] - spans[:, 0]
    owners, offsets = tile(Extent(np.maximum(lengths, window) - window + hop, hop), cover=True)
    bins = np.minimum(lengths[owners], window)
    return np.column_stack([spans[owners, 0] + offsets, bins, offsets == 0, offsets + bins == lengths[owners]])


def _weights(bins: int, warm_up: int, first: bool, last: bool) -> np.ndarray:
    """A Hann window after the warm-up, without the slope on a side that has no neighbour."""
    warm_up = min(warm_up, bins - 1)
    weights = np.r_[np.zeros(warm_up), np.sin(np.pi * (np.arange(bins - warm_up) + 0.5) / (bins - warm_up)) ** 2]
    peak = warm_up + (bins - warm_up) // 2
    weights[: peak * first] = weights[bins - (bins - peak) * last :] = 1
    return weights


def blend(
    spans: np.ndarray, window: int, warm_up: int, batch_size: int, predict: WindowOutputs
) -> Iterator[tuple[np.ndarray, Rows]]:
    """The bins of sorted (spans, 2) that don't overlap, each once and in order, and a row for each.

    A window's first `warm_up` bins are only context, except at the start of a span.
    """
    windows = overlapping_windows(spans, window, min(warm_up, window - 1))
    starts = np.r_[windows[:, 0], np.iinfo(np.int64).max]
    changes = np.flatnonzero(np.diff(windows[:, 1])) + 1
    left_bins, left_weights, left = np.zeros(0, np.int64), np.zeros(0), Rows()
    for low, high in itertools.pairwise([0, *changes.tolist(), len(windows)]):
        for first in range(low, high, batch_size):
            numbers, length = range(first, min(first + batch_size, high)), int(windows[low, 1])
            smooth, exact = predict(numbers, starts[numbers], length)
            bins = np.union1d(left_bins, (starts[numbers, None] + np.arange(length)).ravel())
            places = np.searchsorted(bins, starts[numbers]).tolist()
            weights = [_weights(length, warm_up, *ends) for ends in windows[numbers, 2:].tolist()]
            total = _overlaid(len(bins), left_weights, places, weights, np.ones((len(numbers), length)))
            sums = {name: _overlaid(len(bins), left.get(name), places, weights, one) for name, one in smooth.items()}
            done = int(np.searchsorted(bins, starts[numbers.stop]))
            latest = np.searchsorted(starts[numbers], bins[:done], side="right") - 1
            rows = {name: values[latest, bins[:done] - starts[numbers][latest]] for name, values in exact.items()}
            rows |= {name: (one[:done].T / total[:done]).T.astype(smooth[name].dtype) for name, one in sums.items()}
            yield bins[:done], rows
            left_bins, left_weights, left = bins[done:], total[done:], {name: one[done:] for name, one in sums.items()}


def _overlaid(
    bins: int, left: np.ndarray | None, places: list[int], weights: list[np.ndarray], windows: np.ndarray
) -> np.ndarray:
    sums = np.zeros((bins, *windows.shape[2:]))
    if left is not None:
        sums[: len(left)] = left
    for place, weight, values in zip(places, weights, windows, strict=True):
        sums[place : place + len(values)] += (values.T * weight).T
    return sums


def joined(parts: Iterable[tuple[object, Rows]]) -> Rows:
    every = [rows for _, rows in parts]
    return {name: np.concatenate([rows[name] for rows in every]) for name in every[0]}
