"""Counts spikes in bins, in bounded memory, whatever order they come in.

Files list spikes by time, by unit or by neither. So each spike becomes its cell of the (all rows' bins, units) matrix,
the cells are spooled in sorted runs, and the matrix is filled a slab at a time from its part of each run.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.slabs import SLAB_COUNTS, cut_rows, narrow
from raytrain_neuro.data.spool import Spool

RUN_SPIKES = 1 << 21


def bin_rows(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]],
    units: int,
    starts: np.ndarray,
    bins: np.ndarray,
    bin_size: float,
    scratch: Path | None = None,
) -> Iterator[np.ndarray]:
    """The (bins, units) counts of each row, from chunks of (seconds, unit index). Rows are sorted and don't overlap.

    A spike on an edge is in the bin that starts there, even where float division would say otherwise.
    """
    firsts = np.cumsum(bins) - bins
    cells = (_cells(times, unit, units, starts, bins, firsts, bin_size) for times, unit in chunks)
    return cut_rows(_slabs(cells, int(bins.sum()), units, scratch), firsts, bins)


def _cells(
    times: np.ndarray,
    unit: np.ndarray,
    units: int,
    starts: np.ndarray,
    bins: np.ndarray,
    firsts: np.ndarray,
    bin_size: float,
) -> np.ndarray:
    times = times + intervals.tolerance(starts[-1] + bins[-1] * bin_size)
    row = np.searchsorted(starts, times, side="right") - 1
    times -= starts[row]
    place = (times / bin_size).astype(np.int64)
    inside = (row >= 0) & (place < bins[row])
    place += firsts[row]
    place *= units
    place += unit
    return place[inside]


def _runs(cells: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    pending: list[np.ndarray] = []
    for part in cells:
        pending.append(part)
        if sum(map(len, pending)) >= RUN_SPIKES:
            run, pending = np.concatenate(pending), []
            yield run
    if pending:
        yield np.concatenate(pending)


def _slabs(cells: Iterable[np.ndarray], bins: int, units: int, scratch: Path | None) -> Iterator[np.ndarray]:
    size = max(1, SLAB_COUNTS // units) * units
    edges = np.r_[np.arange(0, bins * units, size), bins * units]
    spool = Spool(np.uint32, scratch)
    try:
        places: list[np.ndarray] = []
        for run in _runs(cells):
            run.sort()
            cuts = np.asarray(np.searchsorted(run, edges))
            # Only the low 32 bits are kept. They are enough, since a cell is read back as its distance from an edge.
            places.append(cuts + spool.append(run.astype(np.uint32)))
        for slab, (edge, length) in enumerate(zip(edges.astype(np.uint32), np.diff(edges), strict=False)):
            counts = np.zeros(length, np.uint32)
            for ends in places:
                if ends[slab] < ends[slab + 1]:
                    np.add.at(counts, spool.read(ends[slab], ends[slab + 1]) - edge, np.uint32(1))
            yield narrow(counts).reshape(-1, units)
    finally:
        spool.close()
