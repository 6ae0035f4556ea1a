"""Holds out whole stretches of trials or of time, far enough from the training data that drift can't bridge the gap."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy.ndimage import maximum_filter1d

from raytrain_neuro.data.keys import Key, keyed_generator
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.spikes.autocorrelation import LEAST_VARIANCE, correlation_time, standardised
from raytrain_neuro.data.splits import TEST, TRAIN, VAL

# The split of a sample that only keeps two splits apart.
GAP = -1
# A stretch lasts this many correlation times, so that its two gaps cost half as much again.
CORRELATION_TIMES = 4
# Classes come in blocks if their correlation time is at least this many samples.
BLOCKED = 3
# The test and validation splits' gaps, in correlation times. The first pair that leaves enough to train on is used.
GAPS = ((1.0, 0.5), (1.0, 0.0), (0.5, 0.0))
LEAST_TRAINING = 0.4
PLACEMENTS = 50

Masks = Mapping[Split, np.ndarray]


@dataclass(frozen=True)
class Samples:
    """A session's trials, or short pieces of its time, in order.

    Attributes:
        shortest, gap: The fewest samples in a stretch, and between two splits.
        targets: Each one's (samples, columns) values, with NaN where they are missing.
        classes: A number for each sample, which is the same where the classes of all targets are.
        allowed: For a held-out split, which samples it may take. By default, any.
        given: For a held-out split that isn't to be drawn, which samples it has.
    """

    classes: np.ndarray
    shortest: int = 1
    gap: int = 0
    targets: list[np.ndarray] = field(default_factory=list)
    allowed: Masks = field(default_factory=dict)
    given: Masks = field(default_factory=dict)


class Stretches:
    """Assigns samples to the splits. A result has an index into SPLITS for each sample, or GAP."""

    def __init__(self, samples: Samples) -> None:
        self._samples, self._count = samples, len(samples.classes)
        self._targets = [standardised(one) for one in samples.targets]
        self._time = max(map(correlation_time, samples.targets), default=1.0)
        self._length = max(samples.shortest, round(CORRELATION_TIMES * (self._time - 1)))
        blocked = samples.classes.any() and correlation_time(one_hot(samples.classes)) >= BLOCKED
        self._blocks = np.r_[0, np.cumsum(np.diff(samples.classes) != 0)] if blocked else np.arange(self._count)

    def assign(self, shares: Mapping[Split, float], key: Key) -> np.ndarray | None:
        """None if the targets change too slowly for any stretch to be kept apart from enough training data."""
        drawn = PLACEMENTS if self._targets and shares.keys() - self._samples.given.keys() else 1
        for gaps in GAPS:
            best, best_rank = None, -1
            for number in range(drawn):
                splits = self.place(shares, (*key, number), gaps)
                if self._can_train(splits) and (rank := self._rank(splits)) > best_rank:
                    best, best_rank = splits, rank
                if best_rank == 0b1111:
                    break
            if best is not None:
                return best
        return None

    def place(self, shares: Mapping[Split, float], key: Key, gaps: tuple[float, float] = (0, 0)) -> np.ndarray:
        """One random stretch in each of equal parts of the session, so that each split spans it."""
        splits, given = np.full(self._count, TRAIN), self._samples.given
        for name, held in given.items():
            splits[held] = SPLITS.index(name)
        # The test split is drawn first, so that it is the same with less validation data.
        for number, gap in zip((TEST, VAL), gaps, strict=True):
            name = SPLITS[number]
            free = np.flatnonzero((splits == TRAIN) & self._samples.allowed.get(name, True))
            size = min(max(1, round(shares.get(name, 0) * self._count)), len(free), np.sum(splits == TRAIN) - 1)
            if name in shares and name not in given and size > 0:
                parts = max(1, size // self._length)
                lengths, edges = (
                    np.diff(np.arange(parts + 1) * size // parts),
                    np.arange(parts + 1) * len(free) // parts,
                )
                lengths = np.minimum(lengths, np.diff(edges))
                firsts = keyed_generator(*key, name).integers(edges[:-1], edges[1:] - lengths, endpoint=True)
                for first, length in zip(firsts, lengths, strict=True):
                    splits[free[first : first + length]] = number
            splits[self._near(splits == number, gap) & (splits == TRAIN)] = GAP
        return splits

    def fold(self, val: np.ndarray, number: int, folds: int) -> np.ndarray:
        """The validation split stays as it is. A fold tests on one stretch of the rest, and trains on the others."""
        for test_gap, val_gap in (*GAPS, (0, 0)):
            splits = np.where(val, VAL, np.where(self._near(val, val_gap), GAP, TRAIN))
            # What borders on the validation split took part in choosing the settings, so it is never tested on.
            free = np.flatnonzero(~self._near(val, GAPS[0][1]) & self._samples.allowed.get("test", True))
            splits[np.array_split(free, folds)[number]] = TEST
            splits[self._near(splits == TEST, test_gap) & (splits == TRAIN)] = GAP
            if _enough_training(splits):
                break
        # A class that lies wholly in this fold can't be learnt, so it says nothing of the model.
        classes = self._samples.classes
        return np.where((splits == TEST) & ~np.isin(classes, classes[splits == TRAIN]), GAP, splits)

    def _near(self, held: np.ndarray, gap: float) -> np.ndarray:
        """The samples within `gap` correlation times of held-out ones, and the rest of any block that those are in."""
        reach = max(self._samples.gap, round(gap * (self._time - 1)))
        near = maximum_filter1d(held, 2 * reach + 1, mode="constant")
        return np.asarray(near | np.isin(self._blocks, self._blocks[held]) if gap else near)

    def _can_train(self, splits: np.ndarray) -> bool:
        classes, train = self._samples.classes, splits == TRAIN
        # A class of one or two samples may be lost to any split.
        common = np.flatnonzero(np.bincount(classes) > max(2, self._count // 100))
        return _enough_training(splits) and bool(np.isin(common, classes[train]).all())

    def _rank(self, splits: np.ndarray) -> int:
        """Best if the targets vary in the test split and in the validation split, and then if each has every class."""
        held, classes = [splits == TEST, splits == VAL], self._samples.classes
        varied = [not one.any() or all(_variance(t[one]) >= LEAST_VARIANCE for t in self._targets) for one in held]
        complete = [not one.any() or len(np.unique(classes[one])) > classes.max() for one in held]
        return sum(int(met) << place for place, met in enumerate(reversed(list(itertools.chain(varied, complete)))))


def _enough_training(splits: np.ndarray) -> bool:
    return bool(np.sum(splits == TRAIN) >= LEAST_TRAINING * np.sum(splits <= TRAIN))


def one_hot(classes: np.ndarray) -> np.ndarray:
    """(samples, classes) for whole numbers from 0. Past 32 classes some share a column, which keeps this small."""
    return np.where(np.isfinite(classes)[:, None], classes[:, None] % 32 == np.arange(32), np.nan)


def _variance(values: np.ndarray) -> float:
    known = values[np.isfinite(values).all(1)]
    return float(known.var(0).mean()) if known.size else 0.0
