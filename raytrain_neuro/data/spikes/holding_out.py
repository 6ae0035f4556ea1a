"""Decides which of a session's rows are held out: by the file, by the runs whose weights it inherits, or anew."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.segments import Segments
from raytrain_neuro.data.spikes.stretches import GAP, Masks, Samples, Stretches
from raytrain_neuro.data.splits import TRAIN, VAL, assign_splits, stratified_splits
from raytrain_neuro.messages import InputError

# Continuous data is divided into about so many blocks. Behaviour varies more between them than BPS does.
BLOCKS, DECODING_BLOCKS = 20, 40
# A decoder's held-out trials come at least so many in a row.
STRETCH_TRIALS = 10
# Continuous time is cut into at most about so many pieces, of which stretches and gaps are made.
MOST_PIECES = 20_000

# For some rows: each target's (rows, columns) values, and a number that is the same where their classes are.
TargetsOf = Callable[[Segments], tuple[list[np.ndarray], np.ndarray]]


def hold_out(
    rows: Segments,
    window: int,
    by_trial: bool,
    recording: Recording,
    targets_of: TargetsOf | None,
    config: SpikeDataConfig,
    notes: list[str],
) -> Segments:
    """`rows` have the file's own splits, if any. Those that it lacks are taken from its training part."""
    train, held, size = rows[rows.splits == TRAIN], rows[rows.splits != TRAIN], config.bin_size
    if not len(train):
        raise InputError(f"its own training split has no stretch of {window * size:g} s. Lower data.window.")
    fractions: dict[Split, float] = {"val": config.val_fraction, "test": config.test_fraction}
    wanted = {name: fraction for name, fraction in fractions.items() if fraction}
    key = ("split", config.split_seed, recording.id)
    gap = 0 if by_trial else window if config.gap is None else round(config.gap / size)
    earlier = {name: intervals.merge(one) for name, one in recording.earlier_splits.items() if len(one)}

    split = rows
    if interleaved := not (targets_of or earlier):
        scale = rows.bins.sum() / train.bins.sum()
        lacking = {name: one for name, one in wanted.items() if SPLITS.index(name) not in held.splits}
        shares = {name: min(fraction * scale, max(fraction, 0.5)) for name, fraction in lacking.items()}
        if by_trial:
            trials, index = np.unique(train.origins, return_inverse=True)
            train = replace(train, splits=assign_splits(len(trials), shares, key)[index])
        else:
            blocks = train.blocks(window, size, gap, BLOCKS)
            train = replace(blocks, splits=assign_splits(len(blocks), shares, key)).close_gaps(size)
        split = Segments.join([train, held])

    if config.folds or not interleaved:
        step = math.ceil(rows.bins.sum() / MOST_PIECES)
        pieces = rows if by_trial else replace(rows, origins=np.arange(len(rows))).cut(step, step, size)
        _, first, index = np.unique(
            pieces.origins if by_trial else np.arange(len(pieces)), return_index=True, return_inverse=True
        )

        def touching(spans: np.ndarray) -> np.ndarray:
            inside, owners = intervals.clip(pieces.spans(size), intervals.merge(spans))
            return np.bincount(index[owners], inside[:, 1] - inside[:, 0], len(first)) > size / 1000

        targets, classes = targets_of(pieces[first]) if targets_of else ([], np.zeros(len(first), np.int64))
        longest = max(math.ceil(window / step), len(first) // (DECODING_BLOCKS if targets_of else BLOCKS))
        allowed, given = _held_out_before(
            pieces.splits[first], {n: touching(one) for n, one in earlier.items()}, wanted
        )
        shortest = (STRETCH_TRIALS if targets_of else 1) if by_trial else longest
        stretches = Stretches(Samples(classes, shortest, math.ceil(gap / step), targets, allowed, given))
        if interleaved:
            splits = np.where(touching(split[split.splits == VAL].spans(size)), VAL, TRAIN)
        elif (assigned := stretches.assign(wanted, key)) is not None:
            splits = assigned
        elif by_trial and classes.any() and not (earlier or given):
            splits = stratified_splits(classes, wanted, key)  # A stretch would take a whole class from training.
        else:
            splits = stretches.place(wanted, key)
        if config.folds:
            splits = stretches.fold(splits == VAL, config.fold, config.folds)
        split = replace(pieces, splits=splits[index])
        split = split if by_trial else split.close_gaps(size)
        split = split[(split.splits != GAP) & (split.bins >= (1 if targets_of else window))]

    if TRAIN not in split.splits:
        raise InputError("has nothing left to train on, once its splits are kept apart. Lower data.gap or data.window.")
    if earlier:
        notes.append("An earlier run used this recording, so its test split has none of the time that run learnt from.")
    for name in wanted:
        if SPLITS.index(name) not in split.splits:
            cause = "The earlier run left it no time" if earlier else "It is too short"
            notes.append(f"{cause} for a {name} split, so it adds nothing to the {name} score.")
        elif len(held) and SPLITS.index(name) not in held.splits:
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
