"""Cuts rows out of counts that arrive a slab at a time, so that no recording is ever whole in memory."""

from collections.abc import Iterable, Iterator

import numpy as np

SLAB_COUNTS = 1 << 21


def narrow(counts: np.ndarray) -> np.ndarray:
    """Whole, non-negative counts in the smallest unsigned type that holds them."""
    return counts.astype(np.min_scalar_type(int(counts.max(initial=0))), copy=False)


def cut_rows(slabs: Iterable[np.ndarray], firsts: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Rows `firsts[i] : firsts[i] + lengths[i]`, in rising order, of the (bins, units) slabs laid end to end."""
    stream = iter(slabs)
    slab, slab_start = np.zeros((0, 0)), 0
    for position, end in zip(firsts.tolist(), (firsts + lengths).tolist(), strict=True):
        parts = []
        while position < end:
            while position >= slab_start + len(slab):
                slab_start += len(slab)
                slab = next(stream)
            parts.append(slab[position - slab_start : end - slab_start])
            position += len(parts[-1])
        yield parts[0] if len(parts) == 1 else np.concatenate(parts)
