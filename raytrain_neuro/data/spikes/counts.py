"""Sessions that were binned before they were saved."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes import intervals, limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.slabs import cut_rows, narrow
from raytrain_neuro.messages import InputError

MARKED_BINS = 256
# Each call goes through the session again, as (bins, units) arrays with trials laid end to end.
Slabs = Callable[[], Iterable[np.ndarray]]


@dataclass(frozen=True)
class Counts:
    """A (trials, bins, units) or (bins, units) array in a file, not yet checked. NaN marks what wasn't observed."""

    slabs: Slabs
    shape: tuple[int, ...]
    bin_size: float

    def trials(self) -> pd.DataFrame:
        edges = np.arange(self.shape[0] + 1) * self.shape[1] * self.bin_size
        return pd.DataFrame({"start": edges[:-1], "end": edges[1:], "clock_zero": edges[:-1]})


@dataclass(frozen=True)
class BinnedCounts:
    """An `Activity` in bins of `file_bin_size` seconds, on a clock that starts at the first bin."""

    slabs: Slabs
    file_bin_size: float
    unit_spikes: np.ndarray
    unit_marks: np.ndarray
    observed: np.ndarray
    unit_observed: dict[int, np.ndarray]

    def rows(
        self, starts: np.ndarray, bins: np.ndarray, bin_size: float, scratch: Path | None = None
    ) -> Iterator[np.ndarray]:
        factor = round(bin_size / self.file_bin_size)
        for row in cut_rows(self.slabs(), np.rint(starts / self.file_bin_size).astype(np.int64), bins * factor):
            yield row if factor == 1 else row.reshape(-1, factor, row.shape[1]).sum(axis=1)


def check_layout(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "buif":
        raise InputError(f"its counts are of type {dtype}. Save them as numbers.")
    if len(shape) not in (2, 3) or 0 in shape:
        raise InputError(f"its counts have shape {shape}. Save them as (trials, bins, units) or (bins, units).")
    if len(shape) == 3 and shape[0] > limits.MAX_INTERVALS:
        raise InputError(f"has {shape[0]:,} trials, and the limit is {limits.MAX_INTERVALS:,}. Check its axes' order.")
    limits.check_units(shape[-1])
    limits.check_size(math.prod(shape[:-1]), shape[-1])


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


def scan_counts(counts: Counts) -> BinnedCounts:
    """Check every count."""
    unit_spikes, marks = np.zeros(counts.shape[-1], np.int64), list[int]()
    blank = [intervals.NONE]
    unit_blank: dict[int, list[np.ndarray]] = defaultdict(list)
    bins = 0
    for slab in counts.slabs():
        unit_spikes += (whole := _whole_counts(slab)).sum(axis=0, dtype=np.int64)
        marks = marks or [zlib.crc32(unit.tobytes()) for unit in whole[:MARKED_BINS].T.astype(np.uint32)]
        if slab.dtype.kind == "f" and (missing := np.isnan(slab)).any():
            everywhere = np.asarray(missing.all(axis=1))
            blank.append(intervals.runs(everywhere) + bins)
            for unit in np.flatnonzero(missing[~everywhere].any(axis=0)).tolist():
                unit_blank[unit].append(intervals.runs(missing[:, unit]) + bins)
        bins += len(slab)

    def observed_outside(gaps: list[np.ndarray]) -> np.ndarray:
        return intervals.subtract(np.array([[0.0, bins]]), np.concatenate(gaps)) * counts.bin_size

    return BinnedCounts(
        lambda: map(_whole_counts, counts.slabs()),
        counts.bin_size,
        unit_spikes,
        np.array(marks),
        observed_outside(blank),
        {unit: observed_outside(gaps) for unit, gaps in unit_blank.items()},
    )


def _whole_counts(slab: np.ndarray) -> np.ndarray:
    counts = slab
    if slab.dtype.kind == "f":
        slab = np.where(np.isnan(slab), 0, slab)
        counts = np.rint(slab)
    low, high = float(slab.min()), float(slab.max())
    odd = low if low < 0 else high if high > limits.MAX_COUNT else None
    if odd is None and counts is not slab and (fractional := np.abs(slab - counts) > 1e-4).any():
        odd = float(slab[fractional][0])
    if odd is not None:
        raise InputError(
            f"its counts hold {odd:g}, which isn't a number of spikes. Save raw spike counts, "
            "not rates or smoothed or normalised values, with NaN for what wasn't observed."
        )
    return narrow(counts)
