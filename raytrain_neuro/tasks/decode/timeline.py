"""A session's targets in the order of time, across its splits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from raytrain_neuro.data.session import SPLITS, Session, Split
from raytrain_neuro.data.spikes.targets import Target
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.tasks.decode.targets import encoded, targets_of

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


def rows_of(data: SessionData, split: Split) -> Iterator[Row]:
    edges, targets = data.row_edges(split), targets_of(data.session)
    for first, length in zip(edges[:-1].tolist(), np.diff(edges).tolist(), strict=True):
        stored = data.gather_across(split, np.array([first]), length)
        bins = int(stored["recorded"].sum()) if "recorded" in stored else length
        truths = {
            name: encoded(one, torch.from_numpy(stored[name]).float())[0].numpy() for name, one in targets.items()
        }
        truths = {name: np.broadcast_to(one, (length, one.shape[-1]))[:bins] for name, one in truths.items()}
        yield Row(first, float(stored["start"][0]), bins, truths)


class Sampling:
    """What counts as one sample of a target: a trial's value, a signal's course through a trial, or a bin.

    No two samples are closer than `seconds`.
    """

    def __init__(self, session: Session, target: Target) -> None:
        self.bin_size = session.info["bin_size"]
        self.by_trial = target.per_trial or session.info["trials"]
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
                times.append([row.start])
                taken.append(one[(2 * np.arange(self.points) + 1) * row.bins // (2 * self.points)].reshape(1, -1))
            else:
                bins = np.arange(-round(row.start / self.bin_size) % self._stride, row.bins, self._stride)
                times.append(row.start + bins * self.bin_size)
                taken.append(one[bins])
        return np.concatenate(times), np.concatenate(taken)


@dataclass(frozen=True)
class Timeline:
    """One target's known samples, sorted by `times`. `splits` index SPLITS, and `bins` are their rows' lengths."""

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
    parts: dict[str, list[Timeline]] = {name: [] for name in targets_of(data.session)}
    samplings = {name: Sampling(data.session, target) for name, target in targets_of(data.session).items()}
    for split in splits:
        for row in rows_of(data, split):
            for name, sampling in samplings.items():
                times, values = sampling.take([row], [row.truths[name]])
                fixed = (np.full(len(times), one) for one in (SPLITS.index(split), row.bins))
                parts[name].append(Timeline(times, values, *fixed)[np.isfinite(values).any(1)])
    return {name: Timeline.join(one) for name, one in parts.items()}


def distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each point to the nearest of the sorted others."""
    edges, after = np.r_[-np.inf, others, np.inf], np.searchsorted(others, points)
    return np.asarray(np.minimum(points - edges[after], edges[after + 1] - points))
