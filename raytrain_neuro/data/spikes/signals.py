"""Behaviour and other values measured over time. A long signal is read a block at a time."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.source import reading
from raytrain_neuro.data.spikes import intervals, signal_evidence
from raytrain_neuro.data.spikes.clocks import Clock, Timing, ticks_of, timing_of
from raytrain_neuro.data.spikes.config import Variable, check_declared_columns
from raytrain_neuro.data.spikes.contents import (
    MAX_LOADED_VALUES,
    MAX_SECONDS,
    MAX_SIGNAL_VALUES,
    Array,
    Lazy,
    Series,
    Times,
)
from raytrain_neuro.data.spikes.expressions import Operand
from raytrain_neuro.data.spikes.names import in_axis_order
from raytrain_neuro.messages import InputError

# A signal of up to the first many values is one block, whose rows may be in any order.
WHOLE_VALUES, BLOCK_VALUES = 1 << 21, 1 << 19
# A wider signal is no tracker's, and isn't searched for codes or angles.
TRACKED_COLUMNS = 200


@dataclass
class _Meaning:
    """By column: the stored values that mean missing, and an angle's period and lowest value."""

    codes: dict[int, list[float]] = field(default_factory=dict)
    angles: dict[int, tuple[float, float]] = field(default_factory=dict)


class Signal:
    """Values with their own timestamps. They stay in the file until they are used, and so does any doubt about them.

    Attributes:
        shape: (samples, ...) of `values`. They are `size` in all, and `width` a sample.
        unit: As the file gives it, or "".
        columns: Their names, if the file has any.
    """

    def __init__(
        self, series: Series, clock: Clock | None = None, declared: Variable | None = None, file: str = ""
    ) -> None:
        self.series, self._clock, self._declared = series, clock or Clock(), declared or Variable()
        self.name, self.unit, self._file = series.name, series.unit, file
        self._stored = _samples_first(series)
        self._picked = self._places()
        self.shape = self._stored.shape if self._picked is None else (self._stored.shape[0], len(self._picked))
        self.columns = [series.columns[n] for n in self._picked or range(len(series.columns))] if series.columns else []
        self.size, self.width = math.prod(self.shape), math.prod(self.shape[1:])
        whole = math.prod(self._stored.shape) <= WHOLE_VALUES
        rows = max(1, self.shape[0] if whole else BLOCK_VALUES // math.prod(self._stored.shape[1:]), 256)
        self._rows = [slice(first, min(first + rows, self.shape[0])) for first in range(0, self.shape[0], rows)]
        self._labels, self._latest = False, dict[int, tuple[np.ndarray, np.ndarray]]()

    def __repr__(self) -> str:
        return f"Signal({self.name!r}, shape={self.shape}, unit={self.unit!r})"

    @property
    def timestamps(self) -> np.ndarray:
        """(samples,) seconds, on the spikes' clock."""
        with reading(self._file):
            return self._timing_of_all.seconds(self._all_rows())

    @cached_property
    def values(self) -> np.ndarray:
        """(samples, ...) in `unit`, with NaN for a missing value."""
        with reading(self._file):
            return self._measured(self._all_rows()).reshape(self.shape)

    @property
    def period(self) -> float | None:
        """That of an angle, if every column is one."""
        periods = {self._meaning.angles.get(column, (None,))[0] for column in range(self.width)}
        return periods.pop() if len(periods) == 1 else None

    def resample(self, starts: np.ndarray, bin_size: float) -> np.ndarray:
        """(bins, ...) values for the bins that begin at `starts`, and NaN where it wasn't measured.

        A bin with several samples gets their mean, and any other the value interpolated at its centre.
        Integers, which may be labels, come from the nearest sample. Angles are averaged round the circle.
        """
        starts, timing, angles = np.asarray(starts, np.float64), self._timing, self._meaning.angles
        plain = np.all(self.series.scale == 1) and not self.series.shift
        labels = bool(self._labels or (self._stored.dtype.kind in "biu" and plain))
        result, order = np.full((len(starts), self.width), np.nan), np.argsort(starts, kind="stable")
        homes = np.searchsorted(timing.edges[:, 0], starts[order])
        for bins in np.split(order, np.flatnonzero(np.diff(homes)) + 1) if len(starts) else ():
            times, values = self._between(starts[bins[0]] - 1e-6, starts[bins[-1]] + bin_size)
            if len(times):
                values = values if labels else values.astype(np.float64)
                for column, (period, _) in () if labels else angles.items():
                    values[:, column] = _unwrapped(values[:, column], period)
                result[bins] = _resampled(times, values, starts[bins], bin_size, timing.max_gap, labels=labels)
        for column, (period, lowest) in () if labels else angles.items():
            result[:, column] = (result[:, column] - lowest) % period + lowest
        return result.reshape(len(starts), *self.shape[1:])

    def pieces(self) -> Iterator[np.ndarray]:
        """`values`, a block at a time."""
        with reading(self._file):
            for rows in self._rows:
                yield self._measured(rows).reshape(-1, *self.shape[1:])

    def examples(self) -> np.ndarray:
        """All `values` of a short signal. Of a long one, an even sample that also has any rare label."""
        if len(self._rows) == 1:
            return self.values
        found = []
        for piece in self.pieces():
            found += [piece[:: max(1, self.size // BLOCK_VALUES)].copy()]
            found += [pd.unique(piece.ravel())[:1001].reshape(-1, *self.shape[1:]).copy()] * (piece[0].size == 1)
        return np.concatenate(found)

    def overview(self, points: int) -> tuple[np.ndarray, np.ndarray]:
        """The times and (samples, columns) values of about so many of its samples, from the first to the last."""
        step = self.shape[0] // points + 1
        blocks = (self._block(number) for number in range(len(self._timing.edges)))
        times, values = zip(*((times[::step].copy(), values[::step].copy()) for times, values in blocks), strict=True)
        return np.concatenate(times), np.concatenate(values)

    def unchecked(self) -> "Signal":
        """With its times and values as the file has them, whatever doubt there is about those."""
        first = dict(list(self.series.clocks.items())[:1]) if self._declared.times is None else self.series.clocks
        as_stored = self._declared.over(Variable(missing=[], period=0, by=[]))
        return Signal(replace(self.series, clocks=first), replace(self._clock, span=None), as_stored)

    def stored(self) -> Iterator[bytes]:
        """Whatever its values and times are made from, for a hash."""
        series = self.series
        yield repr([series.scale, series.shift, [(one.rate, one.start) for one in series.clocks.values()]]).encode()
        others = [series.measured, series.likelihood, *(one.values for one in series.clocks.values())]
        for array in (one for one in (self._stored, *others) if one is not None):
            for rows in self._rows if array.shape[0] == self.shape[0] else [slice(None)]:
                yield np.asarray(array[rows]).tobytes()

    def as_target(self, *, labels: bool, period: float, lowest: float) -> "Signal":
        """The same signal, known to be labels, an angle, or with a period of 0 neither."""
        angles = dict.fromkeys(range(self.width), (period, lowest)) if period else self._meaning.angles
        other = copy.copy(self)
        other._labels, other._meaning = labels, _Meaning(self._meaning.codes, angles)
        return other

    def operand(self, times: np.ndarray | None = None) -> Operand:
        """For an expression: its values in the order of time, or those at another signal's sorted `times`."""
        if times is None:
            values = self.overview(self._all_rows().stop + 1)[1]
        else:
            step = float(np.median(np.diff(times)))
            values = self.resample(times - step / 2, step).reshape(len(times), -1)
        periods = [self._meaning.angles.get(column, (0,))[0] for column in range(self.width)]
        return Operand(values.astype(np.float64), self.name, self.columns, periods, self.unit)

    def derived(self, name: str, evaluate: Callable[[np.ndarray, float], Operand]) -> "Signal":
        """Another signal at this one's times. `evaluate` gets those, and the longest wait that is no gap."""
        times, max_gap = self.overview(self._all_rows().stop + 1)[0], min(self._timing.max_gap, MAX_SECONDS)
        made = evaluate(times, max_gap)
        values, period = made.values[:, 0] if made.values.shape[1] == 1 else made.values, min(made.periods, default=0)
        declared = Variable(time_unit="s", missing=[], period=period, by=[], max_gap=max_gap)
        return Signal(Series(name, values, {"": Times(times, "s")}, made.unit, made.columns), declared=declared)

    def notes(self) -> list[str]:
        """What was found from the evidence. This raises any doubt about the signal."""
        timing, codes, name = self._timing, self._codes(), self.series.key
        notes = [timing.conversion.note]
        if codes and self._declared.missing is None:
            notes.append(f"{name} is taken to be missing where it is {' or '.join(f'{one:g}' for one in codes)}.")
        if self._min_likelihood and self._declared.min_likelihood is None:
            notes.append(f"{name} is taken to be missing where its likelihood is under {self._min_likelihood:g}.")
        if timing.in_gaps > 0.2 and self._declared.max_gap is None:
            notes.append(
                f"{name} has gaps for {timing.in_gaps:.0%} of its time, where its timestamps are over "
                f"{timing.max_gap:.2g} s apart. A max_gap in data.variables bridges them."
            )
        return list(filter(None, notes))

    def decisions(self) -> dict[str, Any]:
        """As `data.variables` takes them."""
        timing = self._timing
        found = {"times": timing.name or None, "missing": self._codes() or None, "period": self.period}
        found["min_likelihood"] = self._min_likelihood or None
        return found if timing.times.of_bins else found | timing.conversion.settings

    @property
    def _min_likelihood(self) -> float:
        declared = self._declared.min_likelihood
        return 0 if self.series.likelihood is None else self.series.min_likelihood if declared is None else declared

    def _codes(self) -> list[float]:
        return sorted({code for codes in self._meaning.codes.values() for code in codes})

    def _places(self) -> list[int] | None:
        """Of the columns that were declared, or else of x before y. A table's are chosen already."""
        wanted, width = self._declared.columns or in_axis_order(self.series.columns), math.prod(self._stored.shape[1:])
        if wanted == list(self.series.columns) or self.series.table:
            return None
        known = {str(place): place for place in range(width)} | {name: n for n, name in enumerate(self.series.columns)}
        check_declared_columns(self.name, wanted, known)
        return [known[name] for name in wanted]

    def _all_rows(self) -> slice:
        if self.size > MAX_LOADED_VALUES:
            raise InputError(f"the signal {self.name} has shape {self.shape}, too large to load. Use `resample`.")
        return slice(0, self.shape[0])

    def _raw(self, rows: slice) -> np.ndarray:
        values = np.asarray(self._stored[rows]).reshape(rows.stop - rows.start, -1)
        return values if self._picked is None else values[:, self._picked]

    def _measured(self, rows: slice) -> np.ndarray:
        values, series, least = self._raw(rows), self.series, self._min_likelihood
        lost = np.isinf(values)
        for column, codes in self._meaning.codes.items():
            lost[:, column] |= _is_code(values[:, column], codes)
        if least and series.likelihood is not None:
            lost |= ~(series.likelihood[rows].reshape(values.shape) >= least)
        if np.isfinite(series.scale).all() and (np.any(series.scale != 1) or series.shift):
            scale = np.broadcast_to(series.scale, self._stored.shape[1:]).reshape(-1)
            values = values * scale[self._picked or slice(None)] + series.shift
        return np.where(lost, np.nan, values) if lost.any() else values

    def _block(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """In seconds and in order. Bins are mostly asked for in order too, so the latest blocks are kept."""
        if number not in self._latest:
            timing, rows = self._timing, self._rows[number]
            with reading(self._file):
                times, values = ticks_of(timing.times, rows), self._measured(rows)
            if self.series.measured is not None:
                inside = intervals.holds(self.series.measured, times / timing.conversion.ticks + timing.times.start)
                values = np.where(inside[:, None], values, np.nan)
            self._latest = dict(list(self._latest.items())[-2:])
            self._latest[number] = _in_order(timing.conversion.seconds(times), values)
        return self._latest[number]

    def _between(self, start: float, end: float) -> tuple[np.ndarray, np.ndarray]:
        """The samples in that time, and one more on each side."""
        edges, parts = self._timing.edges, []
        first, last = int(np.searchsorted(edges[:, 0], start)) - 1, int(np.searchsorted(edges[:, 1], end, "right"))
        for number in range(max(0, first), min(last + 1, len(edges))):
            times, values = self._block(number)
            low, high = np.searchsorted(times, [start, end])
            parts.append((times[(kept := slice(max(0, low - 1), high + 1))], values[kept]))
        return parts[0] if len(parts) == 1 else _in_order(*map(np.concatenate, zip(*parts, strict=True)))

    @cached_property
    def _timing_of_all(self) -> Timing:
        if self.size > MAX_SIGNAL_VALUES:
            raise InputError(f"{self.name} has shape {self.shape}. The limit is {MAX_SIGNAL_VALUES:,} values.")
        return timing_of(self.series, self._rows, self._clock, self._declared)

    @cached_property
    def _timing(self) -> Timing:
        """Resampling also needs the rows to be one series."""
        with reading(self._file):
            (timing := self._timing_of_all).check_rises(self.name, self._rows)
            if self._declared.by is None and timing.times.values is not None:
                rows = self._rows[0]
                signal_evidence.check_one_thing(self.series.key, *_in_order(timing.seconds(rows), self._raw(rows)))
            return timing

    @cached_property
    def _meaning(self) -> _Meaning:
        declared, width, found = self._declared, self.width, _Meaning()
        if declared.min_likelihood and self.series.likelihood is None and not self.series.table:
            raise InputError(f"data.variables gives {self.name} a min_likelihood, but it has no likelihoods.")
        lows, highs, periods = np.full(width, np.inf), np.full(width, -np.inf), dict[int, float]()
        scales = np.nan_to_num(np.broadcast_to(self.series.scale, self._stored.shape[1:]).reshape(-1), nan=1)
        scales, labels = scales[self._picked or slice(None)], self.columns or [self.name] * width
        with reading(self._file):
            for rows in self._rows if width <= TRACKED_COLUMNS or declared.missing or declared.period else ():
                for place, column in enumerate(self._raw(rows).T):
                    label, codes = labels[place], declared.missing
                    if codes is None:
                        codes = signal_evidence.missing_codes(self.series.key, label, column)
                    if codes := sorted({*codes, *found.codes.get(place, ())}):
                        found.codes[place] = codes
                    known = np.isfinite(column) & ~_is_code(column, codes)
                    column = column[known].astype(np.float64) * scales[place] + self.series.shift
                    lows[place], highs[place] = column.min(initial=lows[place]), column.max(initial=highs[place])
                    if declared.period is None and place not in periods:
                        turn = signal_evidence.period(self.name, label, self.unit, column)
                        periods |= {place: turn} if turn else {}
        for place in range(width):
            turn = declared.period or periods.get(place)
            if turn and (declared.period or highs[place] - lows[place] <= 1.001 * turn):
                found.angles[place] = turn, -turn / 2 if lows[place] < -turn / 4 else 0.0
        return found


def _is_code(values: np.ndarray, codes: list[float]) -> np.ndarray:
    """Compared at the precision that the values are stored in."""
    return np.isin(values, np.array(codes, np.result_type(values, np.float32)))


def _in_order(times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if (times[1:] >= times[:-1]).all():
        return times, values
    order = np.argsort(times, kind="stable")[: np.sum(~np.isnan(times))]
    return times[order], values[order]


def _samples_first(series: Series) -> Array:
    """A matrix that was saved with a row for each column is turned round, for which it is loaded whole."""
    values = series.values
    counts = {math.prod(one.values.shape) for one in series.clocks.values() if one.values is not None}
    if len(values.shape) != 2 or values.shape[0] in counts or any(one.of_bins for one in series.clocks.values()):
        return values
    if values.shape[1] in counts or (not counts and values.shape[0] <= 16 and values.shape[1] >= 100):
        return Lazy.loaded_once(values.shape[::-1], lambda: values[:].T, values.dtype)
    return values


def _resampled(
    times: np.ndarray, values: np.ndarray, starts: np.ndarray, bin_size: float, max_gap: float, *, labels: bool
) -> np.ndarray:
    """(bins, columns), from sorted times and (samples, columns) values with NaN for a missing one."""
    centres = starts + bin_size / 2
    # A sample on an edge is in the bin that starts there, as a spike is.
    first, end = np.searchsorted(times, np.stack([starts, starts + bin_size]) - intervals.tolerance(starts))
    place = np.searchsorted(times, centres)
    before, after = np.maximum(place - 1, 0), np.minimum(place, len(times) - 1)
    waits, left, right = times[after] - times[before], values[before], values[after]
    shares = ((centres - times[before]) / np.where(waits > 0, waits, 1))[:, None]
    between = ((before < after) & (waits <= max_gap))[:, None] & np.isfinite(left) & np.isfinite(right)
    if labels:
        left, right = (
            np.where(between | ((first <= at) & (at < end))[:, None], values[at], np.nan) for at in (before, after)
        )
        return np.where(np.isnan(right) | ((shares < 0.5) & ~np.isnan(left)), left, right)
    # The spare row lets a bin end after the last sample.
    known, edges = np.isfinite(padded := np.vstack([values, values[-1:]])), np.column_stack([first, end]).ravel()
    sums, counts = (np.add.reduceat(one, edges, dtype=np.float64)[::2] for one in (np.where(known, padded, 0), known))
    counts *= (end > first)[:, None]
    means = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
    return np.where(between & (counts < 2), left + shares * (right - left), means)


def _unwrapped(column: np.ndarray, period: float) -> np.ndarray:
    column, known = column.copy(), np.isfinite(column)
    column[known] = np.unwrap(column[known], period=period)
    return column
