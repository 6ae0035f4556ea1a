"""The chance baseline: what a decoder can guess without spikes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.spikes import Target
from raytrain_neuro.data.splits import TRAIN, VAL
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import Estimates, targets_of
from raytrain_neuro.decoding.timeline import Sampling, TargetRows, Timeline, timelines

NEIGHBOURS = (1, 4, 16, 64, 256)
# Neighbours replace the mean only if they leave at most this share of its validation error, which luck seldom does.
CLEARLY_LESS = 0.8
Guess = Callable[..., np.ndarray]


def _neighbours(train: Timeline, by: str, count: int) -> Guess:
    """The mean of the `count` training samples on each side that are nearest `by` their `times` or their `bins`."""
    order = np.argsort(getattr(train, by), kind="stable")
    places, values = getattr(train, by)[order], train.values[order].astype(np.float64)
    sums, known = (np.pad(np.cumsum(one, 0), ((1, 0), (0, 0))) for one in (np.nan_to_num(values), np.isfinite(values)))

    def guess(**wanted: np.ndarray) -> np.ndarray:
        low = (np.searchsorted(places, wanted[by], "left") - count).clip(0)
        high = (np.searchsorted(places, wanted[by], "right") + count).clip(max=len(places))
        # A tenth of a sample at the mean keeps a class's probability above zero.
        prior = 0.1 * sums[-1] / known[-1].clip(1)
        return np.asarray((sums[high] - sums[low] + prior) / (known[high] - known[low] + 0.1))

    return guess


def _best_guess(timeline: Timeline, sampling: Sampling) -> tuple[Guess, np.ndarray]:
    """It, and the mean of the training samples."""
    train, val = timeline[timeline.splits == TRAIN], timeline[timeline.splits == VAL]
    orders = ["times", "bins"] if sampling.by_trial and np.ptp(train.bins) else ["times"]
    mean = _neighbours(train, "times", len(train.times))

    def error(guess: Guess) -> float:
        return float(np.nansum(np.square(guess(times=val.times, bins=val.bins) - val.values)))

    best = min((_neighbours(train, by, count) for by in orders for count in NEIGHBOURS), key=error)
    return best if error(best) < CLEARLY_LESS * error(mean) else mean, mean(times=np.zeros(1))


class Chance:
    """The best guess that uses no spike: all that a recording's order and its trials' lengths give away.

    For a signal within trials, each guess is a whole time course.
    """

    def __init__(self, data: SessionData, chosen: Callable[[Split], Any] = lambda _: slice(None)) -> None:
        self._targets = targets_of(data.session)
        self._samplings = {name: Sampling(data.session, target) for name, target in self._targets.items()}
        known = timelines(data, ("train", "val"), chosen)
        self._guesses = {name: _best_guess(known[name], one) for name, one in self._samplings.items()}
        self._bins = {one: TargetRows.of(data, one).bins for one in ("val", "test") if data.session.rows[one]}

    def __call__(self, batch: Batch) -> Estimates:
        return {name: torch.from_numpy(self._guess(name, one, batch)).float() for name, one in self._targets.items()}

    def _guess(self, name: str, target: Target, batch: Batch) -> np.ndarray:
        sampling, (guess, mean), starts = self._samplings[name], self._guesses[name], batch["start"].numpy()
        bins = self._bins[batch.split][batch.indices.rows]
        places = batch.indices.offsets[:, None] + np.arange(batch["counts"].shape[1])
        if sampling.by_trial:
            values = guess(times=starts, bins=bins).reshape(len(batch), sampling.points, -1)
            points = (places * sampling.points // bins[:, None]).clip(max=sampling.points - 1)
            values = values[:, 0] if target.per_trial else values[np.arange(len(batch))[:, None], points]
        else:
            values = guess(times=starts[:, None] + places * sampling.bin_size)
        if target.classes:  # Classes weigh the same in the scores.
            values = (values + 1e-9) / (mean.reshape(sampling.points, -1).mean(0) + 1e-9)
            return np.asarray(values / values.sum(-1, keepdims=True))
        return values
