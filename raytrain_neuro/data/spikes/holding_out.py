"""Decides which of a session's rows are held out: by the file, by the runs whose weights it inherits, or anew."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d

from raytrain_neuro.data.seeds import Key, keyed_generator
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.intervals import Segments
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.targets import Targets, one_hot, target_columns
from raytrain_neuro.data.splits import TEST, TRAIN, VAL, assign_splits, stratified_splits
from raytrain_neuro.messages import InputError

# Continuous data is divided into about so many blocks. Behaviour varies more between them than BPS does.
BLOCKS, DECODING_BLOCKS = 20, 40
MAX_BLOCKS, BLOCK_WINDOWS = 100_000, 30
# A decoder's held-out trials come at least so many in a row.
STRETCH_TRIALS = 10
# Continuous time is cut into at most about so many pieces, of which stretches and gaps are made.
MOST_PIECES = 20_000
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
# Held-out values say little of a decoder if they have less than this share of the whole session's variance.
LEAST_VARIANCE = 0.5
Masks = Mapping[Split, np.ndarray]


def hold_out(
    rows: Segments, window: int, by_trial: bool, recording: Recording, decoded: Targets, config: SpikeDataConfig
) -> Segments:
    """`rows` have the file's own splits, if any. Those that it lacks are taken from its training part."""
    held = rows.splits[rows.splits != TRAIN]
    if len(held) == len(rows):
        raise InputError(f"its own training split has no stretch of {window * config.bin_size:g} s. Lower data.window.")
    fractions: dict[Split, float] = {"val": config.val_fraction, "test": config.test_fraction}
    wanted = {name: fraction for name, fraction in fractions.items() if fraction}
    key = ("split", config.split_seed, recording.id)
    gap = 0 if by_trial else window if config.gap is None else round(config.gap / config.bin_size)
    earlier = {name: intervals.merge(one) for name, one in recording.earlier_splits.items() if len(one)}

    def interleaved() -> Segments:
        """Single trials, or short blocks of time, from all over the session."""
        train = rows[rows.splits == TRAIN]
        scale = rows.bins.sum() / train.bins.sum()
        lacking = {name: one for name, one in wanted.items() if SPLITS.index(name) not in held}
        shares = {name: min(fraction * scale, max(fraction, 0.5)) for name, fraction in lacking.items()}
        if by_trial:
            trials, index = np.unique(train.origins, return_inverse=True)
            train = replace(train, splits=assign_splits(len(trials), shares, key)[index])
        else:
            windows = int(train.bins.sum()) // window
            length = max(1, min(round(windows / BLOCKS), BLOCK_WINDOWS), windows // MAX_BLOCKS) * window
            blocks = train.numbered().cut(length, window, config.bin_size, gap)
            train = replace(blocks, splits=assign_splits(len(blocks), shares, key)).close_gaps(config.bin_size)
        return Segments.join([train, rows[rows.splits != TRAIN]])

    def in_stretches(drawn: Segments | None) -> Segments:
        """Folds keep the validation split of `drawn`, if there is one."""
        size, step = config.bin_size, math.ceil(rows.bins.sum() / MOST_PIECES)
        pieces = rows if by_trial else rows.numbered().cut(step, step, size)
        samples = pieces.origins if by_trial else np.arange(len(pieces))
        _, first, index = np.unique(samples, return_index=True, return_inverse=True)

        def touching(spans: np.ndarray) -> np.ndarray:
            inside, owners = intervals.clip(pieces.spans(size), intervals.merge(spans))
            return np.bincount(index[owners], inside[:, 1] - inside[:, 0], len(first)) > size / 1000

        targets, classes = target_columns(pieces[first], recording, decoded)
        longest = max(math.ceil(window / step), len(first) // (DECODING_BLOCKS if decoded else BLOCKS))
        before = {name: touching(one) for name, one in earlier.items()}
        allowed, given = _held_out_before(pieces.splits[first], before, wanted)
        shortest = (STRETCH_TRIALS if decoded else 1) if by_trial else longest
        stretches = Stretches(classes, shortest, math.ceil(gap / step), targets, allowed, given)
        if drawn is not None:
            splits = np.where(touching(drawn[drawn.splits == VAL].spans(size)), VAL, TRAIN)
        elif (assigned := stretches.assign(wanted, key)) is not None:
            splits = assigned
        elif by_trial and classes.any() and not (earlier or given):
            splits = stratified_splits(classes, wanted, key)  # A stretch would take a whole class from training.
        else:
            splits = stretches.place(wanted, key)
        if config.folds:
            splits = stretches.fold(splits == VAL, config.fold, config.folds)
        pieces = replace(pieces, splits=splits[index])
        pieces = pieces if by_trial else pieces.close_gaps(size)
        return pieces[(pieces.splits != GAP) & (pieces.bins >= (1 if decoded else window))]

    split = None if decoded or earlier else interleaved()
    split = in_stretches(split) if config.folds or split is None else split
    if TRAIN not in split.splits:
        raise InputError("has nothing left to train on, once its splits are kept apart. Lower data.gap or data.window.")
    notes = recording.notes
    if earlier:
        notes.append("An earlier run used this recording, so its test split has none of the time that run learnt from.")
    for name in wanted:
        if SPLITS.index(name) not in split.splits:
            cause = "The earlier run left it no time" if earlier else "It is too short"
            notes.append(f"{cause} for a {name} split, so it adds nothing to the {name} score.")
        elif len(held) and SPLITS.index(name) not in held:
            notes.append(f"The {name} split is set aside from the file's training part.")
    return split


def _held_out_before(
    own: np.ndarray, earlier: Mapping[str, np.ndarray], wanted: Mapping[Split, float]
) -> tuple[Masks, Masks]:
    """The samples that each held-out split may have, and those that the file or an earlier run has already given it."""
    trained, validated, tested = (earlier.get(name, np.zeros(len(own), bool)) for name in SPLITS)
    allowed: dict[Split, np.ndarray] = {"test": ~trained & ~validated, "val": ~trained}
    given: dict[Split, np.ndarray] = {}
    for name, before in zip(allowed, (tested, validated), strict=True):
        free = allowed[name] & ~given.get("test", np.zeros(len(own), bool))
        in_file = own == SPLITS.index(name)
        if in_file.any() and 2 * np.sum(in_file & free) >= in_file.sum():
            given[name] = in_file & free
        elif name in wanted and 2 * np.sum(before & free) >= wanted[name] * len(own):
            given[name] = before & free
    return allowed, given


@dataclass
class Stretches:
    """Holds out whole stretches of samples, far enough from the training data that drift can't bridge the gap.

    Samples are a session's trials, or short pieces of its time, in order. A result has an index into SPLITS for each
    sample, or GAP.

    Attributes:
        classes: A number for each sample, which is the same where the classes of all targets are.
        shortest, gap: The fewest samples in a stretch, and between two splits.
        targets: Each one's (samples, columns) values, with NaN where they are missing.
        allowed: For a held-out split, which samples it may take. By default, any.
        given: For a held-out split that isn't to be drawn, which samples it has.
    """

    classes: np.ndarray
    shortest: int = 1
    gap: int = 0
    targets: Sequence[np.ndarray] = ()
    allowed: Masks = field(default_factory=dict)
    given: Masks = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._count, self._targets = len(self.classes), [standardised(one) for one in self.targets]
        self._time = max(map(correlation_time, self.targets), default=1.0)
        self._length = max(self.shortest, round(CORRELATION_TIMES * (self._time - 1)))
        blocked = self.classes.any() and correlation_time(one_hot(self.classes)) >= BLOCKED
        self._blocks = np.r_[0, np.cumsum(np.diff(self.classes) != 0)] if blocked else np.arange(self._count)

    def assign(self, shares: Mapping[Split, float], key: Key) -> np.ndarray | None:
        """None if the targets change too slowly for any stretch to be kept apart from enough training data."""
        drawn = PLACEMENTS if self._targets and shares.keys() - self.given.keys() else 1
        for gaps in GAPS:
            best, best_rank = None, list[bool]()
            for number in range(drawn):
                splits = self.place(shares, (*key, number), gaps)
                if self._can_train(splits) and (rank := self._rank(splits)) > best_rank:
                    best, best_rank = splits, rank
                if best_rank and all(best_rank):
                    break
            if best is not None:
                return best
        return None

    def place(self, shares: Mapping[Split, float], key: Key, gaps: tuple[float, float] = (0, 0)) -> np.ndarray:
        """One random stretch in each of equal parts of the session, so that each split spans it."""
        splits, given = np.full(self._count, TRAIN), self.given
        for name, held in given.items():
            splits[held] = SPLITS.index(name)
        # The test split is drawn first, so that it is the same with less validation data.
        for number, gap in zip((TEST, VAL), gaps, strict=True):
            name = SPLITS[number]
            free = np.flatnonzero((splits == TRAIN) & self.allowed.get(name, True))
            size = min(max(1, round(shares.get(name, 0) * self._count)), len(free), np.sum(splits == TRAIN) - 1)
            if name in shares and name not in given and size > 0:
                parts = max(1, size // self._length)
                edges = np.arange(parts + 1) * len(free) // parts
                lengths = np.minimum(np.diff(np.arange(parts + 1) * size // parts), np.diff(edges))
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
            free = np.flatnonzero(~self._near(val, GAPS[0][1]) & self.allowed.get("test", True))
            splits[np.array_split(free, folds)[number]] = TEST
            splits[self._near(splits == TEST, test_gap) & (splits == TRAIN)] = GAP
            if _enough_training(splits):
                break
        # A class that lies wholly in this fold can't be learnt, so it says nothing of the model.
        classes = self.classes
        return np.where((splits == TEST) & ~np.isin(classes, classes[splits == TRAIN]), GAP, splits)

    def _near(self, held: np.ndarray, gap: float) -> np.ndarray:
        """The samples within `gap` correlation times of held-out ones, and the rest of any block that those are in."""
        reach = max(self.gap, round(gap * (self._time - 1)))
        near = maximum_filter1d(held, 2 * reach + 1, mode="constant")
        return np.asarray(near | np.isin(self._blocks, self._blocks[held]) if gap else near)

    def _can_train(self, splits: np.ndarray) -> bool:
        classes, train = self.classes, splits == TRAIN
        # A class of one or two samples may be lost to any split.
        common = np.flatnonzero(np.bincount(classes) > max(2, self._count // 100))
        return _enough_training(splits) and bool(np.isin(common, classes[train]).all())

    def _rank(self, splits: np.ndarray) -> list[bool]:
        """Best if the targets vary in the test split and in the validation split, and then if each has every class."""
        held, classes = [splits == TEST, splits == VAL], self.classes
        varied = [not one.any() or all(_variance(t[one]) >= LEAST_VARIANCE for t in self._targets) for one in held]
        complete = [not one.any() or len(np.unique(classes[one])) > classes.max() for one in held]
        return [*varied, *complete]


def _enough_training(splits: np.ndarray) -> bool:
    return bool(np.sum(splits == TRAIN) >= LEAST_TRAINING * np.sum(splits <= TRAIN))


def _variance(values: np.ndarray) -> float:
    known = values[np.isfinite(values).all(1)]
    return float(known.var(0).mean()) if known.size else 0.0


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of (samples, columns), apart from NaN. A constant column's deviation is 0."""
    known = np.isfinite(values)
    filled, counts = np.where(known, values, 0).astype(np.float64), known.sum(0).clip(1)
    mean = filled.sum(0) / counts
    deviation = np.sqrt(np.square((filled - mean) * known).sum(0) / counts)
    return mean, deviation * (deviation > 1e-7 * np.abs(mean) + 1e-12)


def standardised(values: np.ndarray) -> np.ndarray:
    """The columns that vary, with a mean of 0 and a variance of 1."""
    mean, deviation = moments(values)
    return np.asarray((values - mean)[:, deviation > 0] / deviation[deviation > 0])


def correlation_time(values: np.ndarray) -> float:
    """How many of the evenly spaced (samples, columns) are worth one independent sample. NaN is missing.

    This is the integrated autocorrelation time, summed up to the first lag that isn't positive.

    >>> round(correlation_time(np.repeat([0.0, 1.0] * 50, 20)[:, None]))
    10
    """
    correlations = autocorrelation(values)
    return float(2 * correlations[: np.argmax(np.r_[correlations, 0] <= 0)].sum() - 1)


def autocorrelation(values: np.ndarray) -> np.ndarray:
    """At each lag from 0, as the mean over the columns that vary."""
    values = np.nan_to_num(standardised(values))
    if not values.size:
        return np.ones(1)
    size = fft.next_fast_len(2 * len(values))
    covariances = fft.irfft(np.square(np.abs(fft.rfft(values, size, axis=0))).sum(1), size)[: len(values)]
    return np.asarray(covariances / covariances[0])
