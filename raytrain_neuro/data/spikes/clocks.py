"""Puts a variable's times on the spikes' clock, and checks that they then cover the same time at a believable rate."""

import math
from dataclasses import dataclass, replace

import numpy as np

from raytrain_neuro.data.spikes.config import TICKS, Variable, asking
from raytrain_neuro.data.spikes.contents import Series, Times
from raytrain_neuro.data.spikes.signal_evidence import longest_step
from raytrain_neuro.messages import InputError, suggest

# The shorter of the two must lie at least this much in the other.
LEAST_OVERLAP = 1 / 3
# A conversion matches the spikes if the time that both cover is this share of the time that either does.
MATCH = 0.8
# How many times longer than the spikes a variable may run. A clock that counts, or is slow, is sooner suspected.
LONGEST = {"counter": 1.5, "slow": 5, "stated": 20, "fast": 50, "declared": 300}
# A believable signal, and a believable table of trials, take fewer seconds than this from one row to the next.
SLOWEST_SIGNAL, SLOWEST_TRIALS = 0.5, 60
# Of each block's times, for the signal's extent and rhythm.
SAMPLED = 2000


def as_numbers(times: np.ndarray) -> np.ndarray:
    """Durations become seconds, and dates seconds since 1970."""
    if times.dtype.kind in "mM":
        return (times if times.dtype.kind == "m" else times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return times.astype(np.float64, copy=False)


@dataclass(frozen=True)
class TimeExtent:
    """A variable's times in the file's unit. `step` is the usual one from row to row."""

    first: float
    last: float
    step: float
    slowest: float = SLOWEST_SIGNAL

    @classmethod
    def of(cls, times: np.ndarray, step: float, slowest: float = SLOWEST_SIGNAL) -> "TimeExtent | None":
        """A few stray times don't count."""
        if not len(known := times[np.isfinite(times)]):
            return None
        first, last = np.quantile(known, [0.002, 0.998], method="nearest")
        return cls(float(first), float(last), step, slowest)


@dataclass(frozen=True)
class Conversion:
    """From a file's times to seconds. `ticks` make one. `note` is set if the unit was found from the evidence."""

    unit: str = "s"
    ticks: float = 1
    offset: float = 0
    note: str = ""

    @property
    def settings(self) -> dict[str, str | float]:
        """As `data.variables` takes them."""
        return {"rate": self.ticks} if self.unit == "samples" else {"time_unit": self.unit}

    def seconds(self, times: np.ndarray) -> np.ndarray:
        return as_numbers(times) / self.ticks + self.offset


@dataclass(frozen=True)
class Clock:
    """The spikes' clock.

    Attributes:
        span: Their first and last second. Without it, nothing is checked.
        unit: Theirs in the file, whose other times may be in it too.
        origin: The time on the file's clock at which this one starts.
        doubt: Why nothing that has times of its own can be placed on it, unless it is given an offset.
    """

    span: tuple[float, float] | None = None
    sample_rate: float | None = None
    unit: str | None = None
    origin: float = 0.0
    doubt: str = ""

    def conversion(self, name: str, extent: TimeExtent | None, times: Times, declared: Variable) -> Conversion:
        """The declared unit, or else the stated one, or else the only one that fits."""
        rate, offset = declared.rate or times.rate or self.sample_rate, times.start + (declared.offset or 0)
        if times.of_bins:
            return Conversion("samples", times.rate or 1, offset)
        every = {
            unit: Conversion(unit, ticks, offset - self.origin)
            for unit, ticks in (TICKS | {"samples": rate or 0}).items()
            if 0 < ticks < math.inf
        }
        told = declared.time_unit or (declared.rate and "samples")
        unit = told or (times.unit if times.values is not None else "samples")
        usual = every.get("samples" if unit == "frames" else unit or "s")
        if self.span is None or extent is None:
            return usual or every["s"]
        if self.doubt and declared.offset is None:
            raise asking(name, f"it has times of its own, but {self.doubt}", "offset: 0", "role: unused")
        # A camera's frames aren't the spikes' samples, unless they plainly are.
        if usual is None or (unit == "frames" and self._shared(extent, usual) < MATCH):
            problem = f"it is timed in {unit}, and how many make a second isn't known"
            raise asking(name, problem, "rate: HZ")
        problem = self._problem(extent, usual, unit, sure=bool(told) and declared.offset is not None)
        others = [] if told or times.values is None else [one for one in every.values() if one.ticks != usual.ticks]
        # Clocks that tick in tenths of a unit are never taken, but they are a reason to ask.
        tenths = [Conversion("", usual.ticks * factor, usual.offset) for factor in (10, 100) if others]
        rivals = [one for one in (*others, *tenths) if self._matches(extent, one)]
        if not problem and not rivals:
            return usual
        inside = [one for one in others if not self._problem(extent, one, None) and self._within(extent, one) > 0.9]
        own = every.get(self.unit or "")
        if problem and unit in (None, "s") and own in inside and (rivals or inside) == [own]:
            return own
        if problem and unit is None and len(inside) == 1 and inside == rivals:
            note = f"The times of {name} are read as {inside[0].unit}, the only unit that fits the spikes' clock."
            return replace(inside[0], note=note)
        raise self._question(name, extent, usual, problem, [*inside, *rivals], times)

    def of_events(
        self, name: str, firsts: np.ndarray, lasts: np.ndarray, unit: str | None, declared: Variable
    ) -> Conversion:
        """For the rows of a table of intervals."""
        steps = np.diff(np.unique(firsts[np.isfinite(firsts)]))
        times = np.r_[firsts, np.where(np.abs(lasts) < 1e30, lasts, np.nan)]
        extent = TimeExtent.of(times, float(np.median(steps)) if len(steps) else 0, SLOWEST_TRIALS)
        return self.conversion(name, extent, Times(times, unit), declared)

    def _question(
        self, name: str, extent: TimeExtent, usual: Conversion, problem: str, others: list[Conversion], times: Times
    ) -> InputError:
        assert self.span
        first, last = self._ends(extent, usual)
        read_as = f"at a rate of {usual.ticks:g} Hz" if usual.unit == "samples" else f"read as {usual.unit}"
        found = (
            f"{read_as}, it runs from {first:,.10g} to {last:,.10g} s, and the spikes from {self.span[0]:,.1f} to "
            f"{self.span[1]:,.1f} s. {problem or 'It would match them in another unit'}, so its clock is in doubt"
        )
        units = [f"time_unit: {one.unit}" if one.unit else f"rate: {one.ticks:g}" for one in others]
        units = list(dict.fromkeys(units)) or ["rate: HZ" if times.values is None else "time_unit: UNIT"]
        same = f"rate: {usual.ticks:g}" if usual.unit == "samples" else f"time_unit: {usual.unit}"
        return asking(name, found, *units, f"{same}, offset: SECONDS")

    @staticmethod
    def _ends(extent: TimeExtent, conversion: Conversion) -> tuple[float, float]:
        return extent.first / conversion.ticks + conversion.offset, extent.last / conversion.ticks + conversion.offset

    def _lengths(self, extent: TimeExtent, conversion: Conversion) -> tuple[float, float, float]:
        """Its own, the spikes', and what both cover. A lone moment lasts a little, so that it can lie inside."""
        assert self.span
        (first, last), (start, end) = self._ends(extent, conversion), (self.span[0] - 0.1, self.span[1] + 0.1)
        last = max(last, first + 1e-5)
        return last - first, end - start, max(0, min(last, end) - max(first, start))

    def _within(self, extent: TimeExtent, conversion: Conversion) -> float:
        own, _, both = self._lengths(extent, conversion)
        return both / own

    def _shared(self, extent: TimeExtent, conversion: Conversion) -> float:
        own, spikes, both = self._lengths(extent, conversion)
        return both / (own + spikes - both)

    def _matches(self, extent: TimeExtent, conversion: Conversion) -> bool:
        return self._shared(extent, conversion) >= MATCH and extent.step / conversion.ticks < extent.slowest

    def _problem(self, extent: TimeExtent, conversion: Conversion, unit: str | None, *, sure: bool = False) -> str:
        """With `sure`, the user has given both the unit and the offset, and only the impossible is a problem."""
        assert self.span
        own, spikes, both = self._lengths(extent, conversion)
        step = extent.step / conversion.ticks
        kind = "stated" if unit in TICKS else "counter" if step == 1 and not unit else "slow"
        kind = "fast" if step < SLOWEST_SIGNAL else kind
        if own > LONGEST["declared" if sure else kind] * max(spikes, 10):
            return f"It lasts {own / spikes:,.0f} times as long"
        if both <= (0 if sure else LEAST_OVERLAP) * min(own, spikes):
            return "The two barely meet" if both else "The two never meet"
        # Minutes that are read as seconds end within the first sixtieth.
        share = 1 / 50 if conversion.unit == "s" and 60 * step < extent.slowest else 1 / 500
        if not sure and extent.last > extent.first and self._ends(extent, conversion)[1] < share * self.span[1]:
            return "It is over in the first moment"
        return ""


@dataclass(frozen=True)
class Timing:
    """`edges` has each block's first and last second."""

    name: str
    times: Times
    conversion: Conversion
    edges: np.ndarray
    max_gap: float
    in_gaps: float

    def seconds(self, rows: slice) -> np.ndarray:
        return self.conversion.seconds(ticks_of(self.times, rows))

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
    if times.values is None:
        edges, waits, extent = _survey(times, blocks)
    elif (count := math.prod(times.values.shape)) != blocks[-1].stop:
        raise InputError(f"the signal {series.name} has {blocks[-1].stop:,} samples, but {count:,} timestamps.")
    else:
        if (size := blocks[0].stop) not in times.surveys:
            times.surveys[size] = _survey(times, blocks)
        edges, waits, extent = times.surveys[size]
    in_seconds = times.values is not None and times.values.dtype.kind in "mM"
    conversion = clock.conversion(series.key, extent, Times(times.values, "s") if in_seconds else times, declared)
    waits = waits / conversion.ticks
    max_gap = declared.max_gap or (math.inf if series.on_change else longest_step(waits))
    in_gaps = waits[waits > max_gap].sum() / max(waits.sum(), 1e-9)
    return Timing(name, times, conversion, conversion.seconds(edges), max_gap, in_gaps)


def _survey(times: Times, blocks: list[slice]) -> tuple[np.ndarray, np.ndarray, TimeExtent | None]:
    """In the file's unit: each block's first and last time, some of the waits between samples, and their extent."""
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
    return np.array(edges), waits, TimeExtent.of(np.concatenate(sample), step)
