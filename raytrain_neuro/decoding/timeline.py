"""A session's targets in the order of time, across its splits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from raytrain_neuro.data.session import SPLITS, Session, Split
from raytrain_neuro.data.spikes.targets import Target
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.targets import encoded, targets_of

# A longer signal is thinned to about this many samples, or values.
MOST_SAMPLES, MOST_VALUES = 20_000, 4_000_000
# A signal within trials is taken at so many shares of each trial, or at fewer if they would be more values than this.
TRIAL_POINTS, TRIAL_VALUES = 32, 1024


@dataclass(frozen=True)
class Row:
    """A prepared row without its padding. Each of `truths` is (bins, columns), in which a trial's value repeats."""

    first_bin: int
    start: float
    bins: int
    truths: dict[str, np.ndarray]


def rows_of(data: SessionData, split: Split) -> list[Row]:
    if not data.session.rows[split]:
        return []
    edges, targets = data.row_edges(split), targets_of(data.session)
    stored, lengths, truths = data.columns(split, {"start", "recorded", *targets}), np.diff(edges), {}
    for name, target in targets.items():
        values = torch.from_numpy(stored[name]).float()
        truths[name] = (
            encoded(target, values).numpy().repeat(lengths, 0)
            if target.per_trial
            else encoded(target, values[None])[0].numpy()
        )
    bins = np.add.reduceat(stored["recorded"], edges[:-1], dtype=np.int64) if "recorded" in stored else lengths
    return [
        Row(first, start, length, {name: one[first : first + length] for name, one in truths.items()})
        for first, start, length in zip(edges[:-1].tolist(), stored["start"].tolist(), bins.tolist(), strict=True)
    ]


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

    def take(self, rows: Sequence[Row], values: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """(samples,) times and (samples, points x columns) values, from each row's (bins, columns)."""
        times, taken = [], []
        for row, one in zip(rows, values, strict=True):
            if self.by_trial:
                times.append(np.array([row.start]))
                taken.append(one[(2 * np.arange(self.points) + 1) * row.bins // (2 * self.points)].reshape(1, -1))
            else:
                bins = np.arange(-round(row.start / self.bin_size) % self._stride, row.bins, self._stride)
                times.append(row.start + bins * self.bin_size)
                taken.append(one[bins])
        return np.concatenate(times), np.concatenate(taken)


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


def timelines(data: SessionData, splits: Sequence[Split] = SPLITS) -> dict[str, Timeline]:
    rows, found = {SPLITS.index(split): own for split in splits if (own := rows_of(data, split))}, {}
    for name, target in targets_of(data.session).items():
        sampling, parts = Sampling(data.session, target), []
        for split, own in rows.items():
            times, values = sampling.take(own, [row.truths[name] for row in own])
            bins = np.array([row.bins for row in own]) if sampling.by_trial else np.ones(len(times), np.int64)
            parts.append(Timeline(times, values, np.full(len(times), split), bins)[np.isfinite(values).any(1)])
        found[name] = Timeline.join(parts)
    return found


def distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each point to the nearest of the sorted others."""
    edges, after = np.r_[-np.inf, others, np.inf], np.searchsorted(others, points)
    return np.asarray(np.minimum(points - edges[after], edges[after + 1] - points))
