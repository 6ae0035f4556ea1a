"""Divides rows into slabs, so that a session's values are never all in memory."""

from itertools import pairwise

import numpy as np

SLAB_VALUES = 1 << 20


def spans(sizes: np.ndarray) -> list[slice]:
    """Runs of rows of these sizes, each with at most SLAB_VALUES values and one more row. No rows give one run."""
    slabs = (np.cumsum(sizes, dtype=np.int64) - sizes) // SLAB_VALUES
    edges = [0, *(np.flatnonzero(np.diff(slabs)) + 1).tolist(), len(sizes)]
    return [slice(start, end) for start, end in pairwise(edges)]


def slab_rows(width: int) -> int:
    """How many rows of one width make a slab."""
    return max(1, SLAB_VALUES // max(1, width))
