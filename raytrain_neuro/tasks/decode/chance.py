"""The best guess of a target that uses no spike: all that a recording's order and its trials' lengths give away."""

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.spikes.targets import Target
from raytrain_neuro.data.splits import TRAIN, VAL
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.targets import Estimates, targets_of
from raytrain_neuro.decoding.timeline import Sampling, Timeline, rows_of, timelines

NEIGHBOURS = (1, 4, 16, 64, 256)
# Neighbours replace the mean only if they leave at most this share of its validation error, which luck seldom does.
CLEARLY_LESS = 0.8


class _Neighbours:
    """The mean of the training samples that are nearest in `times` or in `bins`, on each side."""

    def __init__(self, train: Timeline, by: str, count: int) -> None:
        self._by, self._count, order = by, count, np.argsort(getattr(train, by), kind="stable")
        self._sorted, values = getattr(train, by)[order], train.values[order].astype(np.float64)
        self._sums, self._known = (
            np.pad(np.cumsum(one, 0), ((1, 0), (0, 0))) for one in (np.nan_to_num(values), np.isfinite(values))
        )
        self.mean = self._sums[-1] / self._known[-1].clip(1)

    def __call__(self, **places: np.ndarray) -> np.ndarray:
        low = (np.searchsorted(self._sorted, places[self._by], "left") - self._count).clip(0)
        high = (np.searchsorted(self._sorted, places[self._by], "right") + self._count).clip(max=len(self._sorted))
        # A tenth of a sample at the mean keeps a class's probability above zero.
        sums, known = self._sums[high] - self._sums[low], self._known[high] - self._known[low]
        return np.asarray((sums + 0.1 * self.mean) / (known + 0.1))


def _best_guess(timeline: Timeline, sampling: Sampling) -> _Neighbours:
    train, val = timeline[timeline.splits == TRAIN], timeline[timeline.splits == VAL]
    orders = ["times", "bins"] if sampling.by_trial and np.ptp(train.bins) else ["times"]
    mean = _Neighbours(train, "times", len(train.times))
    others = (_Neighbours(train, by, count) for by in orders for count in NEIGHBOURS)

    def error(guess: _Neighbours) -> float:
        return float(np.nansum(np.square(guess(times=val.times, bins=val.bins) - val.values)))

    best = min(others, key=error)
    return best if error(best) < CLEARLY_LESS * error(mean) else mean


class Chance:
    """For a signal within trials, each guess is a whole time course."""

    def __init__(self, data: SessionData) -> None:
        self._targets = targets_of(data.session)
        self._samplings = {name: Sampling(data.session, target) for name, target in self._targets.items()}
        known = timelines(data, ("train", "val"))
        self._guesses = {name: _best_guess(known[name], one) for name, one in self._samplings.items()}
        self._bins = {split: np.array([row.bins for row in rows_of(data, split)]) for split in ("val", "test")}

    def __call__(self, batch: Batch) -> Estimates:
        return {name: torch.from_numpy(self._guess(name, one, batch)).float() for name, one in self._targets.items()}

    def _guess(self, name: str, target: Target, batch: Batch) -> np.ndarray:
        sampling, guess, starts = self._samplings[name], self._guesses[name], batch["start"].numpy()
        bins = self._bins[batch.split][batch.piece.rows]
        places = batch.piece.offsets[:, None] + np.arange(batch["counts"].shape[1])
        if sampling.by_trial:
            values = guess(times=starts, bins=bins).reshape(len(batch), sampling.points, -1)
            points = (places * sampling.points // bins[:, None]).clip(max=sampling.points - 1)
            values = values[:, 0] if target.per_trial else values[np.arange(len(batch))[:, None], points]
        else:
            values = guess(times=starts[:, None] + places * sampling.bin_size)
        if target.classes:  # Classes weigh the same in the scores.
            values = (values + 1e-9) / (guess.mean.reshape(sampling.points, -1).mean(0) + 1e-9)
            return np.asarray(values / values.sum(-1, keepdims=True))
        return values
