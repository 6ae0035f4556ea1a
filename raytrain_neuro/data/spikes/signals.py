"""Behaviour and other values measured over time, and their resampling onto bins."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.errors import InputError

MAX_VALUES = 5 * 10**8
# Samples further apart than this many of the usual steps have a gap between them.
GAP_STEPS = 1.5
PERIODS = (2 * math.pi, 360.0)


@dataclass(frozen=True, repr=False)
class Signal:
    """Values with their own timestamps. They stay in the file until they are used.

    Attributes:
        shape: (samples, ...) of `values`.
        load: Reads the timestamps and the values.
        unit: As the file gives it, or "".
        measured: (intervals, 2) seconds outside which the values don't count, if the file says.
        on_change: True for a device that records only when its value changes, so that a wait is no gap.
        labels, known_period: Set if the values are known to be labels, or angles of this period.
    """

    name: str
    shape: tuple[int, ...]
    load: Callable[[], tuple[np.ndarray, np.ndarray]]
    unit: str = ""
    measured: np.ndarray | None = None
    on_change: bool = False
    labels: bool = False
    known_period: float | None = None

    def __repr__(self) -> str:
        return f"Signal({self.name!r}, shape={self.shape}, unit={self.unit!r})"

    @cached_property
    def _loaded(self) -> tuple[np.ndarray, np.ndarray]:
        if math.prod(self.shape) > MAX_VALUES:
            raise InputError(f"the signal {self.name} has shape {self.shape}, too large to load. Downsample it.")
        times, values = map(np.asarray, self.load())
        if times.size != len(values):
            raise InputError(f"the signal {self.name} has {len(values):,} values but {times.size:,} timestamps.")
        return times.reshape(-1).astype(np.float64), values

    @property
    def timestamps(self) -> np.ndarray:
        """(samples,) seconds, on the spikes' clock."""
        return self._loaded[0]

    @property
    def values(self) -> np.ndarray:
        """(samples, ...) in `unit`."""
        return self._loaded[1]

    @cached_property
    def _columns(self) -> list["_Column"]:
        times, values = self.timestamps, self.values.reshape(len(self.timestamps), -1)
        known = np.flatnonzero(np.isfinite(times))
        if len(back := np.flatnonzero(np.diff(times[known]) < -1)) and len(back) < len(known) / 4:
            raise InputError(
                f"the times of the signal {self.name} go back after {times[known[back[0]]]:g} s. "
                "Save them on the spikes' clock."
            )
        order = known[np.argsort(times[known], kind="stable")]
        times, steps = times[order], np.diff(times[order])
        usual = float(np.median(steps[steps > 0])) if steps.any() else 0.0
        counted = np.ones(len(times), bool) if self.measured is None else intervals.holds(self.measured, times)
        gaps = steps > (math.inf if self.on_change else GAP_STEPS * usual)
        return [_Column(times, column[order], counted, gaps, self) for column in values.T]

    def resample(self, starts: np.ndarray, bin_size: float) -> np.ndarray:
        """(bins, ...) values for the bins that begin at `starts`, and NaN where it wasn't measured.

        A bin with several samples gets their mean, and any other the value interpolated at its centre.
        Integers, which may be labels, come from the nearest sample. Angles are averaged round the circle.
        """
        starts = np.asarray(starts, np.float64)
        columns = [column.resample(starts, bin_size) for column in self._columns]
        return np.stack(columns, axis=1).reshape(len(starts), *self.values.shape[1:])

    @property
    def period(self) -> float | None:
        """2 pi or 360, if every column is an angle that wraps round."""
        periods = {column.period for column in self._columns}
        return periods.pop() if len(periods) == 1 else None


class _Column:
    """The samples that have a value. `stretches` numbers their runs, which gaps and missing values end."""

    def __init__(
        self, times: np.ndarray, values: np.ndarray, counted: np.ndarray, gaps: np.ndarray, of: Signal
    ) -> None:
        kept = counted & np.isfinite(values)
        self._discrete = of.labels or values.dtype.kind in "biu"
        self._stretches = np.cumsum(np.r_[False, gaps][: len(kept)] | ~kept)[kept]
        self._times, self._values = times[kept], values[kept].astype(np.float64)
        self.period = of.known_period or _period(self._values)
        if self.period and len(self._values) and not self._discrete:
            self._lowest = -self.period / 2 if self._values.min() < -self.period / 4 else 0.0
            self._values = np.unwrap(self._values, period=self.period)
        self._sums = np.r_[0, np.cumsum(self._values - self._values[:1])]

    def resample(self, starts: np.ndarray, bin_size: float) -> np.ndarray:
        times, values, centres = self._times, self._values, starts + bin_size / 2
        if not len(times):
            return np.full(len(starts), np.nan)
        # A sample on an edge is in the bin that starts there, as a spike is.
        edges = np.stack([starts, starts + bin_size]) - intervals.tolerance(starts)
        first, end = np.searchsorted(times, edges)
        place = np.searchsorted(times, centres)
        before, after = np.maximum(place - 1, 0), np.minimum(place, len(times) - 1)
        between = (before < after) & (self._stretches[before] == self._stretches[after])
        nearest = values[np.where(centres - times[before] < times[after] - centres, before, after)]
        result = np.where(between | (end > first), nearest, np.nan)
        if self._discrete:
            return result
        result = np.where(between, np.interp(centres, times, values), result)
        means = (self._sums[end] - self._sums[first]) / np.maximum(end - first, 1) + values[0]
        result = np.where(end - first > 1, means, result)
        return (result - self._lowest) % self.period + self._lowest if self.period else result


def _period(values: np.ndarray) -> float | None:
    """An angle stays within one turn, and moves smoothly except where it jumps by nearly a turn."""
    steps = np.abs(np.diff(values))
    for period in PERIODS if len(steps) else ():
        wraps = np.ptp(values) <= period * 1.001 and steps.max() > 0.8 * period
        if wraps and -0.501 * period < values.min() < 0.1 * period and np.median(steps) < period / 8:
            return period
    return None


def on_bins(name: str, shape: tuple[int, ...], load: Callable[[], np.ndarray], bin_size: float) -> Signal:
    """A signal of (bins, ...) that was binned with the spikes. `load` may keep trials as an axis of their own."""
    return Signal(name, shape, lambda: ((np.arange(shape[0]) + 0.5) * bin_size, load().reshape(shape)))
