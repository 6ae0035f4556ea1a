"""Assigns single trials or blocks of time to the splits, spread over the whole session."""

from collections.abc import Mapping

import numpy as np

from raytrain_neuro.data.keys import Key, keyed_generator
from raytrain_neuro.data.session import SPLITS, Split

TRAIN, VAL, TEST = range(len(SPLITS))


def assign_splits(count: int, shares: Mapping[Split, float], key: Key) -> np.ndarray:
    """The split of each of `count` items in time order, as an index into SPLITS.

    A held-out split takes one random item from each of equal runs of them, so that drift reaches all splits alike.
    It gets at least one while there are enough, and training always keeps one.
    """
    splits = np.full(count, TRAIN)
    val, test = (max(1, round(count * shares[name])) if shares.get(name) else 0 for name in SPLITS[1:])
    test = max(0, min(test, count - 1 - (val > 0)))
    val = max(0, min(val, count - 1 - test))
    # The test split is drawn first, so that it stays the same when val_fraction changes.
    for name, size in (("test", test), ("val", val)):
        if size:
            free = np.flatnonzero(splits == TRAIN)
            edges = np.arange(size + 1) * len(free) // size
            splits[free[keyed_generator(*key, name).integers(edges[:-1], edges[1:])]] = SPLITS.index(name)
    return splits


def stratified_splits(classes: np.ndarray, shares: Mapping[Split, float], key: Key) -> np.ndarray:
    """As `assign_splits`, with each class shared out evenly."""
    splits = np.empty(len(classes), np.int64)
    splits[np.argsort(classes, kind="stable")] = assign_splits(len(classes), shares, key)
    return splits
