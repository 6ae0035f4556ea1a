"""Rows of counts, from spike times or from a file's own bins. No recording is ever whole in memory."""

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import (
    MAX_COUNT,
    MAX_INTERVALS,
    CountChunks,
    FileCounts,
    check_size,
    check_units,
)
from raytrain_neuro.data.spool import Spool
from raytrain_neuro.messages import InputError

RUN_SPIKES, CHUNK_COUNTS = 1 << 21, 1 << 21
# A unit of a binned file is known again by its first so many counts.
MARKED_BINS = 256


def bin_rows(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]],
    units: int,
    starts: np.ndarray,
    bins: np.ndarray,
    bin_size: float,
    scratch: Path | None = None,
) -> Iterator[np.ndarray]:
    """The (bins, units) counts of each row, from chunks of (seconds, unit index). Rows are sorted and don't overlap.

    Files list spikes by time, by unit or by neither. So each spike becomes its cell of the (all rows' bins, units)
    matrix, the cells are spooled in sorted runs, and the matrix is filled a chunk at a time from its part of each run.
    """

    def cells(times: np.ndarray, unit: np.ndarray) -> np.ndarray:
        # A spike on an edge is in the bin that starts there, even where float division would say otherwise.
        times = times + intervals.tolerance(starts[-1] + bins[-1] * bin_size)
        row = np.searchsorted(starts, times, side="right") - 1
        times -= starts[row]
        place = (times / bin_size).astype(np.int64)
        inside = (row >= 0) & (place < bins[row])
        place += firsts[row]
        place *= units
        place += unit
        return place[inside]

    firsts = np.cumsum(bins) - bins
    return cut_rows(_chunks(itertools.starmap(cells, chunks), int(bins.sum()), units, scratch), firsts, bins)


def _runs(cells: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    pending: list[np.ndarray] = []
    for part in cells:
        pending.append(part)
        if sum(map(len, pending)) >= RUN_SPIKES:
            run, pending = np.concatenate(pending), []
            yield run
    if pending:
        yield np.concatenate(pending)


def _chunks(cells: Iterable[np.ndarray], bins: int, units: int, scratch: Path | None) -> Iterator[np.ndarray]:
    size = max(1, CHUNK_COUNTS // units) * units
    edges = np.r_[np.arange(0, bins * units, size), bins * units]
    spool = Spool(np.uint32, scratch)
    try:
        places: list[np.ndarray] = []
        for run in _runs(cells):
            run.sort()
            cuts = np.asarray(np.searchsorted(run, edges))
            # Only the low 32 bits are kept. They are enough, since a cell is read back as its distance from an edge.
            places.append(cuts + spool.append(run.astype(np.uint32)))
        for chunk, (edge, length) in enumerate(zip(edges.astype(np.uint32), np.diff(edges), strict=False)):
            counts = np.zeros(length, np.uint32)
            for ends in places:
                if ends[chunk] < ends[chunk + 1]:
                    np.add.at(counts, spool.read(ends[chunk], ends[chunk + 1]) - edge, np.uint32(1))
            yield narrow(counts).reshape(-1, units)
    finally:
        spool.close()


def narrow(counts: np.ndarray) -> np.ndarray:
    """Whole, non-negative counts in the smallest unsigned type that holds them."""
    return counts.astype(np.min_scalar_type(int(counts.max(initial=0))), copy=False)


def cut_rows(chunks: Iterable[np.ndarray], firsts: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Rows `firsts[i] : firsts[i] + lengths[i]`, in rising order, of the (bins, units) chunks laid end to end."""
    stream = iter(chunks)
    chunk, chunk_start = np.zeros((0, 0)), 0
    for position, end in zip(firsts.tolist(), (firsts + lengths).tolist(), strict=True):
        parts = []
        while position < end:
            while position >= chunk_start + len(chunk):
                chunk_start += len(chunk)
                chunk = next(stream)
            parts.append(chunk[position - chunk_start : end - chunk_start])
            position += len(parts[-1])
        yield parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass(frozen=True)
class BinnedCounts:
    """A checked session in bins of `file_bin_size` seconds, on a clock that starts at the first bin."""

    chunks: CountChunks
    file_bin_size: float
    unit_spikes: np.ndarray
    unit_marks: np.ndarray
    observed: np.ndarray
    unit_observed: dict[int, np.ndarray]

    def rows(
        self, starts: np.ndarray, bins: np.ndarray, bin_size: float, scratch: Path | None = None
    ) -> Iterator[np.ndarray]:
        factor = round(bin_size / self.file_bin_size)
        for row in cut_rows(self.chunks(), np.rint(starts / self.file_bin_size).astype(np.int64), bins * factor):
            yield row if factor == 1 else row.reshape(-1, factor, row.shape[1]).sum(axis=1)

    def snapped(self, times: np.ndarray) -> np.ndarray:
        """Counts can be cut only at the edges of the file's own bins."""
        return np.rint(times / self.file_bin_size) * self.file_bin_size


def check_counts_shape(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "buif":
        raise InputError(f"its counts are of type {dtype}. Save them as numbers.")
    if len(shape) not in (2, 3) or 0 in shape:
        raise InputError(f"its counts have shape {shape}. Save them as (trials, bins, units) or (bins, units).")
    if len(shape) == 3 and shape[0] > MAX_INTERVALS:
        raise InputError(f"has {shape[0]:,} trials, and the limit is {MAX_INTERVALS:,}. Check its axes' order.")
    check_units(shape[-1])
    check_size(math.prod(shape[:-1]), shape[-1])


def fitted_bin_size(stated: float | None, config: SpikeDataConfig) -> float:
    """The file's bin size without its rounding error, so that a whole number of its bins make one of ours."""
    file_bin_size, bin_size = config.file_bin_size if stated is None else stated, config.bin_size
    if file_bin_size is None:
        raise InputError("doesn't say how long its bins are. Set data.file_bin_size, in seconds (such as 0.005).")
    if not 0 < file_bin_size < math.inf:
        raise InputError(f"its bin_size is {file_bin_size:g}. Save it as a positive number of seconds.")
    if config.keeps_bins(file_bin_size):
        return float(f"{file_bin_size:.7g}") if np.float32(file_bin_size).item() == file_bin_size else file_bin_size
    factor = round(bin_size / file_bin_size, 0)
    if not math.isclose(factor * file_bin_size, bin_size, rel_tol=1e-4):
        remedy = f"Set data.bin_size to a multiple of that, such as {max(factor, 1) * file_bin_size:g}."
        if file_bin_size >= 1:
            remedy = "If that is in milliseconds, save bin_size in seconds. Otherwise set data.bin_size to match."
        raise InputError(f"its bins of {file_bin_size:g} s can't make bins of {bin_size:g} s. {remedy}")
    return bin_size / factor


def scan_counts(counts: FileCounts) -> BinnedCounts:
    """Check every count."""
    unit_spikes, marks = np.zeros(counts.shape[-1], np.int64), list[int]()
    blank = [intervals.NONE]
    unit_blank: dict[int, list[np.ndarray]] = defaultdict(list)
    bins = 0
    for chunk in counts.chunks():
        unit_spikes += (whole := _whole_counts(chunk)).sum(axis=0, dtype=np.int64)
        marks = marks or [zlib.crc32(unit.tobytes()) for unit in whole[:MARKED_BINS].T.astype(np.uint32)]
        if chunk.dtype.kind == "f" and (missing := np.isnan(chunk)).any():
            everywhere = np.asarray(missing.all(axis=1))
            blank.append(intervals.runs(everywhere) + bins)
            for unit in np.flatnonzero(missing[~everywhere].any(axis=0)).tolist():
                unit_blank[unit].append(intervals.runs(missing[:, unit]) + bins)
        bins += len(chunk)

    def observed_outside(gaps: list[np.ndarray]) -> np.ndarray:
        return intervals.subtract(np.array([[0.0, bins]]), np.concatenate(gaps)) * counts.bin_size

    return BinnedCounts(
        lambda: map(_whole_counts, counts.chunks()),
        counts.bin_size,
        unit_spikes,
        np.array(marks),
        observed_outside(blank),
        {unit: observed_outside(gaps) for unit, gaps in unit_blank.items()},
    )


def _whole_counts(chunk: np.ndarray) -> np.ndarray:
    counts = chunk
    if chunk.dtype.kind == "f":
        chunk = np.where(np.isnan(chunk), 0, chunk)
        counts = np.rint(chunk)
    low, high = float(chunk.min()), float(chunk.max())
    odd = low if low < 0 else high if high > MAX_COUNT else None
    if odd is None and counts is not chunk and (fractional := np.abs(chunk - counts) > 1e-4).any():
        odd = float(chunk[fractional][0])
    if odd is not None:
        raise InputError(
            f"its counts hold {odd:g}, which isn't a number of spikes. Save raw spike counts, "
            "not rates or smoothed or normalised values, with NaN for what wasn't observed."
        )
    return narrow(counts)
