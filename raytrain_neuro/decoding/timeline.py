"""A session's targets in the order of time, across its splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from raytrain_neuro.data.session import SPLITS, Session, Split
from raytrain_neuro.data.spikes import Target
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import encoded, targets_of

# A longer signal is thinned to about this many samples, or values.
MOST_SAMPLES, MOST_VALUES = 20_000, 4_000_000
# A signal within trials is taken at so many shares of each trial, or at fewer if they would be more values than this.
TRIAL_POINTS, TRIAL_VALUES = 32, 1024


@dataclass(frozen=True)
class TargetRows:
    """A split's prepared rows without their padding. Values that go with them are (bins, columns), end to end.

    Attributes:
        firsts, starts, bins: Each row's first bin in the split, its time, and its length.
        stored: Each target's encoded values for all of the split's bins. A trial's value repeats.
    """

    firsts: np.ndarray
    starts: np.ndarray
    bins: np.ndarray
    stored: dict[str, np.ndarray]

    @classmethod
    def of(cls, data: SessionData, split: Split) -> Self:
        """Of a split that has rows."""
        edges, targets = data.row_edges(split), targets_of(data.session)
        columns, lengths, stored = data.columns(split, {"start", "recorded", *targets}), np.diff(edges), {}
        for name, target in targets.items():
            values = torch.from_numpy(columns[name]).float()
            values = encoded(target, values if target.per_trial else values[None]).flatten(0, -2)
            stored[name] = values.numpy().repeat(lengths, 0) if target.per_trial else values.numpy()
        bins = np.add.reduceat(columns["recorded"], edges[:-1], dtype=np.int64) if "recorded" in columns else lengths
        return cls(edges[:-1], columns["start"].astype(float), bins, stored)

    def __getitem__(self, chosen: slice | np.ndarray) -> Self:
        return replace(self, firsts=self.firsts[chosen], starts=self.starts[chosen], bins=self.bins[chosen])

    @property
    def offsets(self) -> np.ndarray:
        """Where each row begins in the values."""
        return np.cumsum(self.bins) - self.bins

    def places(self) -> np.ndarray:
        """Each bin's place in its row."""
        return np.arange(self.bins.sum()) - self.offsets.repeat(self.bins)

    @property
    def spans(self) -> np.ndarray:
        """(rows, 2) each row's first bin in the split, and the one after its last."""
        return np.column_stack([self.firsts, self.firsts + self.bins])

    def truths(self, name: str) -> np.ndarray:
        stored = self.stored[name]
        return stored if len(stored) == self.bins.sum() else stored[self.firsts.repeat(self.bins) + self.places()]


class Sampling:
    """What counts as one sample of a target: a trial's value, a signal's course through a trial, or a bin.

    No two samples are closer than `seconds`.
    """

    def __init__(self, session: Session, target: Target) -> None:
        self.bin_size = session.bin_size
        self.by_trial = target.per_trial or session.spikes.trials
        self.points = max(1, min(TRIAL_POINTS, TRIAL_VALUES // target.width)) if self.by_trial > target.per_trial else 1
        bins = sum(map(session.sample_count, SPLITS)) * (session.window or 1)
        # A power of two, so that it is the same for folds whose gaps differ.
        self._stride = 1 << (bins // min(MOST_SAMPLES, MOST_VALUES // target.width)).bit_length()
        self.seconds = self.bin_size * (1 if self.by_trial else self._stride) - 1e-6

    def take(self, rows: TargetRows, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(samples,) times and (samples, points x columns) values."""
        if self.by_trial:
            points = (2 * np.arange(self.points) + 1) * rows.bins[:, None] // (2 * self.points)
            return rows.starts, values[rows.offsets[:, None] + points].reshape(len(points), -1)
        starts, places = rows.starts.repeat(rows.bins), rows.places()
        taken = (np.rint(starts / self.bin_size) + places) % self._stride == 0
        return starts[taken] + places[taken] * self.bin_size, values[taken]


@dataclass(frozen=True)
class Timeline:
    """One target's known samples, sorted by `times`. `splits` index SPLITS, and `bins` are their lengths."""

    times: np.ndarray
    values: np.ndarray
    splits: np.ndarray
    bins: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Timeline":
        return Timeline(*(one[chosen] for one in vars(self).values()))

    @staticmethod
    def join(parts: Sequence["Timeline"]) -> "Timeline":
        """Of samples with the same time, the first part's is kept."""
        every = Timeline(*(np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])))
        return every[np.unique(every.times.round(5), return_index=True)[1]]


def timelines(
    data: SessionData, splits: Sequence[Split] = SPLITS, chosen: Callable[[Split], Any] = lambda _: slice(None)
) -> dict[str, Timeline]:
    """`chosen` picks among a split's rows."""
    every = {SPLITS.index(one): TargetRows.of(data, one)[chosen(one)] for one in splits if data.session.rows[one]}
    rows, found = {split: one for split, one in every.items() if len(one.bins)}, {}
    for name, target in targets_of(data.session).items():
        sampling, parts = Sampling(data.session, target), []
        for split, own in rows.items():
            times, values = sampling.take(own, own.truths(name))
            bins = own.bins if sampling.by_trial else np.ones(len(times), np.int64)
            parts.append(Timeline(times, values, np.full(len(times), split), bins)[np.isfinite(values).any(1)])
        found[name] = Timeline.join(parts)
    return found


def distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each point to the nearest of the sorted others."""
    edges, after = np.r_[-np.inf, others, np.inf], np.searchsorted(others, points)
    return np.asarray(np.minimum(points - edges[after], edges[after + 1] - points))
