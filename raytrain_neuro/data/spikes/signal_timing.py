"""When a signal's samples are, on the spikes' clock."""

import math
from dataclasses import dataclass

import numpy as np

from raytrain_neuro.data.spikes import signal_evidence
from raytrain_neuro.data.spikes.clocks import Clock, Extent, Reading, as_numbers
from raytrain_neuro.data.spikes.contents import Series, Times
from raytrain_neuro.data.spikes.declaration import Variable, asking
from raytrain_neuro.messages import InputError, suggest

# Of each block's times, for the signal's extent and rhythm.
SAMPLED = 2000


@dataclass(frozen=True)
class Timing:
    """`edges` has each block's first and last second."""

    name: str
    times: Times
    reading: Reading
    edges: np.ndarray
    max_gap: float
    in_gaps: float

    def seconds(self, rows: slice) -> np.ndarray:
        return self.reading.seconds(ticks_of(self.times, rows))

    def check_rises(self, name: str, blocks: list[slice]) -> None:
        """Rows in no order at all are fine, if they are one block."""
        latest = -math.inf
        for times in map(self.seconds, blocks if self.times.values is not None else ()):
            back = np.flatnonzero(np.diff(known := np.r_[latest, times[np.isfinite(times)]]) < -1)
            if len(back) and (len(back) < len(known) / 4 or len(blocks) > 1):
                raise InputError(
                    f"the times of the signal {name} go back after {known[back[0]]:g} s. "
                    "Save them in order, on the spikes' clock."
                )
            latest = known[-1]


def ticks_of(times: Times, rows: slice) -> np.ndarray:
    if times.values is None:
        return np.arange(rows.start, rows.stop, dtype=np.float64)
    return as_numbers(np.asarray(times.values[rows]).reshape(-1))


def timing_of(series: Series, blocks: list[slice], clock: Clock, declared: Variable) -> Timing:
    """Of several clocks that it may have, the one that fits the spikes'."""
    clocks, wanted = series.clocks, declared.times
    if wanted is not None and wanted not in clocks:
        known = suggest(wanted, clocks) if any(clocks) else "Leave that key out."
        raise InputError(f"data.variables gives {series.name} the times {wanted!r}, which it doesn't have. {known}")
    if not clocks and not declared.rate:
        raise asking(series.key, "it has no timestamps", "times: NAME", "rate: HZ")
    found, doubts = [], []
    for name, times in ({wanted: clocks[wanted]} if wanted else clocks or {"": Times()}).items():
        try:
            found.append(_timed_by(name, times, series, blocks, clock, declared))
        except InputError as doubt:
            doubts.append(doubt)
    if not found:
        raise doubts[0]
    if any(np.abs(one.edges - found[0].edges).max() > max(0.05, one.max_gap) for one in found[1:]):
        problem = "it has several clocks that differ, and each could be the spikes'"
        raise asking(series.key, problem, *(f"times: {one.name}" for one in found))
    return found[0]


def _timed_by(name: str, times: Times, series: Series, blocks: list[slice], clock: Clock, declared: Variable) -> Timing:
    if times.values is not None and (count := math.prod(times.values.shape)) != blocks[-1].stop:
        raise InputError(f"the signal {series.name} has {blocks[-1].stop:,} samples, but {count:,} timestamps.")
    edges, steps, sample = list[list[float]](), [], []
    for rows in blocks:
        ticks = ticks_of(times, rows if times.values is not None else slice(rows.start, rows.start + 2))
        ticks = np.sort(ticks[np.isfinite(ticks)])
        last = ticks[-1:] if times.values is not None else [rows.stop - 1]
        edges.append([ticks[0], *last] if len(ticks) else edges[-1][1:] * 2 if edges else [-math.inf] * 2)
        steps.append(np.diff(ticks[: None if len(blocks) == 1 else SAMPLED]))
        sample += [ticks[:: len(ticks) // SAMPLED + 1].copy(), np.array(edges[-1])]
    waits = np.concatenate(steps)
    step = float(np.mean(waits[waits <= np.quantile(waits, 0.98)])) if len(waits) else 0.0
    extent = Extent.of(np.concatenate(sample), step)
    in_seconds = times.values is not None and times.values.dtype.kind in "mM"
    stated = Times(times.values, "s") if in_seconds else times
    reading = clock.reading(series.key, extent, stated, declared)
    waits = waits / reading.ticks
    max_gap = declared.max_gap or (math.inf if series.on_change else signal_evidence.longest_step(waits))
    in_gaps = waits[waits > max_gap].sum() / max(waits.sum(), 1e-9)
    return Timing(name, times, reading, reading.seconds(np.array(edges)), max_gap, in_gaps)
