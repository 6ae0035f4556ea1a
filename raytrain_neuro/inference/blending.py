"""Predicts stretches of any length with overlapping windows, blended so that no boundary shows."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from raytrain_neuro.data.plan import Extent, tile
from raytrain_neuro.training.outputs import Rows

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
