"""A recording's windows as torch Datasets, for a lab's own loop."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from raytrain_neuro.data.plan import Extent, tile
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.spikes import intervals, unobserved
from raytrain_neuro.data.spikes.binning import narrow
from raytrain_neuro.data.spikes.layout import Layout
from raytrain_neuro.data.spikes.whole import Timed
from raytrain_neuro.data.spikes.writing import add_named, filled_counts, padded
from raytrain_neuro.messages import InputError, warn

# The default `ignore_index` of torch's losses.
NO_CLASS = -100


class WindowDataset(Dataset[Any]):
    """One split's windows, in time order. An item is `(counts, *targets)`, or `counts` alone if there are no targets.

    `counts` is float32 (bins, units). A signal is float32 (bins, ...) in its own units, and a trial's value has no bin
    axis. A class is its int64 place in `classes`. Windows keep clear of missing targets where they can, and overlap
    where they must, so that every known target is in one. A stretch shorter than a window is padded with zero counts.

    Attributes:
        session, unit_ids, bin_size: The recording's id, the units of `counts`, and a bin's seconds.
        classes: The labels of each target that is a class, by its name.
        trials: Where a target belongs to trials, each window's place in the recording's `trials`.
    """

    def __init__(
        self, layout: Layout, split: str, columns: dict[str, list[np.ndarray]], stride: int, *, fill: bool
    ) -> None:
        """`columns` has the counts and the targets of every split's rows."""
        recording, rows, window = layout.recording, layout.with_context or layout.rows, layout.window
        targets = {name: one.target for name, one in layout.targets.items()}
        self.session, self.split, self.bin_size, self._window = recording.id, split, recording.bin_size, window
        self.unit_ids: list[str] = recording.units.index[layout.units].tolist()
        self.classes = {name: target.classes for name, target in targets.items() if target.classes}
        self._per_trial = {name for name, target in targets.items() if target.per_trial}

        chosen = rows.splits == SPLITS.index(split)
        lengths = np.maximum(rows.bins[chosen], window)
        edges = np.r_[0, np.cumsum(lengths)]

        def joined(column: list[np.ndarray]) -> np.ndarray:
            return np.concatenate([column[0][:0], *map(padded, compress(column, chosen), lengths)])

        self._times = joined(list(rows.bin_starts(self.bin_size))) + self.bin_size / 2
        self._counts, recorded = joined(columns["counts"]), np.isfinite(self._times)
        self._counts[~recorded] = 0
        values = {name: joined(columns[name]) for name in targets}
        known = [np.isfinite(one).all(axis=tuple(range(1, one.ndim))) for one in values.values()]
        self._known = np.all([recorded, *known], axis=0)
        self._targets = {
            name: np.nan_to_num(one, nan=NO_CLASS).astype(np.int64)
            if name in self.classes
            else _nearest(one)
            if fill
            else one
            for name, one in values.items()
        }
        if len(self._per_trial) == len(targets):
            owners, offsets = tile(Extent(lengths, window), overlap=window - stride)
            self._firsts = edges[owners] + offsets
        else:
            each = np.split(np.any(known, axis=0), edges[1:-1])
            firsts = [
                edge + at for edge, row in zip(edges, each, strict=False) for at in _covering(row, window, stride)
            ]
            self._firsts = np.array(firsts, np.int64)
        starts = rows.starts[chosen][np.searchsorted(edges, self._firsts, side="right") - 1]
        self.trials = recording.trials_at(starts) if self._per_trial else np.zeros(0, np.int64)

    def __repr__(self) -> str:
        shape = f"{self._window} bins by {len(self.unit_ids)} units"
        return f"WindowDataset({self.session!r}, {self.split}, {len(self)} windows of {shape})"

    def __len__(self) -> int:
        return len(self._firsts)

    def __getitem__(self, index: int) -> Any:
        bins = slice(first := self._firsts[index], first + self._window)
        counts = torch.from_numpy(self._counts[bins].astype(np.float32))
        targets = [torch.tensor(one[first if name in self._per_trial else bins]) for name, one in self._targets.items()]
        return (counts, *targets) if targets else counts

    @property
    def times(self) -> np.ndarray:
        """(windows, bins) each bin's centre in seconds on the recording's clock, and NaN in padding."""
        return np.asarray(self._times[self._places])

    @property
    def known(self) -> np.ndarray:
        """(windows, bins), False in padding and where a target is missing."""
        return np.asarray(self._known[self._places])

    @property
    def _places(self) -> np.ndarray:
        return np.asarray(self._firsts[:, None] + np.arange(self._window))

    def stitch(self, *predictions: Any) -> dict[str, np.ndarray]:
        """What `score` takes for this session: `timestamps` or `trials`, and each target's values by its name.

        A bin that is in several windows gets the value of the one in which it is most central, and a trial that of its
        first window.

        Args:
            predictions: For each target, every window's values in this Dataset's order, as (windows, bins, ...), or
                (windows, ...) for a trial's. A class is probabilities, or a place in `classes`, which becomes a label.
                Without targets there is one such array, which is named `values`.
        """
        names, found = list(self._targets) or ["values"], {}
        if len(predictions) != len(names):
            raise InputError(f"stitch takes an array for each of {', '.join(names)}, and got {len(predictions)}.")
        for name, given in zip(names, predictions, strict=True):
            values = given.detach().cpu().numpy() if torch.is_tensor(given) else np.asarray(given)
            axes = (len(self),) if name in self._per_trial else (len(self), self._window)
            if values.shape[: len(axes)] != axes:
                raise InputError(f"The predictions of {name} must start with the shape {axes}, not {values.shape}.")
            if name in self._per_trial:
                found["trials"], windows = np.unique(self.trials, return_index=True)
                values = values[windows]
            else:
                central = np.argsort(np.abs(np.arange(self._window) - self._window / 2), kind="stable")
                places, first = np.unique(self._places.T[central], return_index=True)
                bins, windows = np.divmod(first[recorded := np.isfinite(self._times[places])], len(self) or 1)
                found["timestamps"], values = self._times[places[recorded]], values[windows, central[bins]]
            found[name] = self._labels(name, values) if name in self.classes and values.ndim == 1 else values
        return found

    def _labels(self, name: str, places: np.ndarray) -> np.ndarray:
        classes = np.array(self.classes[name])
        if not np.isin(places, np.arange(len(classes))).all():
            raise InputError(
                f"The predictions of {name} must be probabilities, or places from 0 to {len(classes) - 1}."
            )
        return np.asarray(classes[places.astype(np.int64)])


def window_datasets(
    layout: Layout, stride: float | None, *, fill: bool
) -> tuple[WindowDataset, WindowDataset, WindowDataset]:
    recording, rows, window = layout.recording, layout.with_context or layout.rows, layout.window
    size = recording.bin_size
    if stride is not None and not 0.999 <= stride / size <= window + 0.001:
        raise InputError(f"stride must be from a bin of {size:g} s to a window of {window * size:g} s, not {stride}.")
    if "counts" in layout.targets:
        raise InputError("'counts' is the name of one of a batch's own columns. Rename it in the file.")
    timed: Timed = {"counts": map(narrow, filled_counts(layout))}
    fixed: dict[str, np.ndarray] = {}
    if layout.fill_means is not None and not fill:
        masks = unobserved.masks(recording, layout.units, rows)
        timed["counts"] = (np.where(m, c, np.float32("nan")) for c, m in zip(timed["counts"], masks, strict=True))
    add_named(timed, fixed, layout, recording.config, [])
    columns = {name: list(column) for name, column in timed.items()}
    for name, cells in fixed.items():
        columns[name] = np.split(cells.astype(np.float32).repeat(rows.bins, axis=0), np.cumsum(rows.bins)[:-1])

    strides = (window if stride is None else round(stride / size), window, window)
    train, val, test = (
        WindowDataset(layout, split, columns, bins, fill=fill) for split, bins in zip(SPLITS, strides, strict=True)
    )
    filled = any(not (one.target.classes or one.target.per_trial) for one in layout.targets.values())
    if fill and filled and (share := 1 - train.known.mean()) > intervals.NOTABLE_LOSS:
        warn(
            f"{recording.id}: {share:.0%} of the training windows' bins lack a target, and get the nearest one. "
            "A shorter window avoids more of them, and fill=False leaves NaN for a loss that skips it."
        )
    return train, val, test


def _covering(known: np.ndarray, window: int, stride: int) -> Iterator[int]:
    """The first bins of windows that cover a row's known bins. One is moved back if it would end on an unknown bin."""
    places, at, reached = np.flatnonzero(known), 0, -1
    while at < len(places):
        last = int(places[np.searchsorted(places, places[at] + window) - 1])
        if last > reached:
            yield max(0, last + 1 - window)
        at, reached = int(np.searchsorted(places, places[at] + stride)), last


def _nearest(values: np.ndarray) -> np.ndarray:
    """(bins, ...) with each NaN replaced by its column's nearest number."""
    filled = values.copy()
    for column in filled.reshape(len(values), -1).T if len(values) else ():
        known, missing = np.flatnonzero(np.isfinite(column)), np.flatnonzero(~np.isfinite(column))
        column[missing] = column[known[np.searchsorted((known[1:] + known[:-1]) / 2, missing)]] if len(known) else 0
    return filled
