"""Predicts stretches of any length with overlapping windows, blended so that no boundary shows."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import Extent, Piece, tile
from raytrain_neuro.data.session import CARRIED, Session, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.outputs import Rows
from raytrain_neuro.training.precision import weight_type
from raytrain_neuro.training.task import Task
from raytrain_neuro.training.transforms import Transforms

# Given the numbers of some windows, their first bins and their length: the (windows, bins, ...) arrays to blend, and
# those to pass on as they are.
Predictor = Callable[[range, np.ndarray, int], tuple[Rows, Rows]]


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
    spans: np.ndarray, window: int, warm_up: int, batch_size: int, predict: Predictor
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


def predict_spans(
    task: Task,
    model: torch.nn.Module,
    data: SessionData,
    split: Split,
    spans: np.ndarray,
    *,
    known: Session | None = None,
    matched: Callable[[Batch], Batch] = lambda batch: batch,
) -> Iterator[tuple[np.ndarray, Rows]]:
    """`blend` for a task's outputs, in a split's rows laid end to end. Timed carried columns come too.

    Args:
        known: The session as the model knows it, and `matched` makes a batch fit that.
    """
    config, session, edges = task.config, known or data.session, data.row_edges(split)
    transforms, dtype = Transforms(config.exam.transforms), weight_type(config.train.precision)
    layout, columns = task.output_layout(session), data.session.columns

    def predict(numbers: range, starts: np.ndarray, bins: int) -> tuple[Rows, Rows]:
        arrays = data.gather_across(split, starts, bins)
        carried = {name: arrays.pop(name) for name in columns if name.startswith(CARRIED)}
        rows, key = np.searchsorted(edges, starts, side="right") - 1, ("exam", config.exam.seed, session.id, split)
        piece = Piece(session.index, rows, starts - edges[rows], key, numbers.start, numbers.stop)
        batch = matched(Batch.of(arrays, session, split, piece, CPU, dtype))
        exact = {name: values for name, values in carried.items() if columns[name].kind == "timed"}
        exact |= {CARRIED + name: batch[name].numpy().copy() for name in layout.carried}
        smooth: Rows = {}
        with torch.no_grad():
            for name, values in task.predict(model, transforms(batch)).items():
                if values.shape[1:2] != (bins,):  # An output for the whole window is repeated for its bins.
                    exact[name] = np.broadcast_to(values.numpy()[:, None], (len(values), bins, *values.shape[1:]))
                else:
                    (smooth if values.is_floating_point() else exact)[name] = values.numpy()
        return smooth, exact

    return blend(spans, session.window or 1, layout.warm_up, config.exam.batch_size, predict)


def predict_counts(
    counts: np.ndarray, window: int, warm_up: int, outputs: Callable[[torch.Tensor], dict[str, torch.Tensor]]
) -> Rows:
    """`blend` for (trials, bins, units) in memory. `outputs` takes windows, and each result is (trials, bins, ...)."""
    trials, length, units = counts.shape
    flat, edges = counts.reshape(-1, units), np.arange(trials + 1) * length

    def predict(_numbers: range, starts: np.ndarray, bins: int) -> tuple[Rows, Rows]:
        with torch.no_grad():
            made = outputs(torch.from_numpy(flat[starts[:, None] + np.arange(bins)].astype(np.float32)))
        return {name: values.cpu().numpy() for name, values in made.items()}, {}

    rows = joined(blend(np.column_stack([edges[:-1], edges[1:]]), window, warm_up, 64, predict))
    return {name: values.reshape(trials, length, *values.shape[1:]) for name, values in rows.items()}


def joined(parts: Iterator[tuple[np.ndarray, Rows]]) -> Rows:
    every = [rows for _, rows in parts]
    return {name: np.concatenate([rows[name] for rows in every]) for name in every[0]}
