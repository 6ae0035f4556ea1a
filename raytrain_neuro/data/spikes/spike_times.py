"""Sessions saved as spike times. One pass checks them and finds when they were recorded, and another bins them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.binning import bin_rows
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import MAX_SECONDS, MAX_TIME, Chunks, Contents, check_units
from raytrain_neuro.messages import InputError

CHUNK_SPIKES = 1 << 19
# Kilosort shifts a spike by part of its waveform, which can put it just before the first sample.
EARLY_SECONDS = 0.01
SET_UNIT = "Set data.time_unit to ms, us or samples"
CORRECT_UNIT = "Correct the time unit or sample rate that it states"
# A sorter's batches overlap by less than this.
STEP_BACK = 0.1
MOST_RUNS = 5000
# A silence of all units is a pause in the recording if it is this long, and this many spikes were due in it.
PAUSE_SECONDS, PAUSE_SPIKES = 5, 200
# The recording may reach as far past its outermost spikes as this many spikes take, or this long.
EDGE_SPIKES, EDGE_SECONDS = 10, 0.1


@dataclass
class SpikeTimes:
    """A checked session whose times are `ticks` to the second.

    Attributes:
        first, last: The outermost valid spikes, in seconds.
        unit_seconds: The sum of each unit's times.
        busy: The whole seconds in which any unit fires, in order.
    """

    chunks: Chunks
    ticks: float
    unit_spikes: np.ndarray
    unit_seconds: np.ndarray
    first: float = math.inf
    last: float = -math.inf
    busy: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def unit_marks(self) -> np.ndarray:
        """The mean time, coarse enough to survive another format's rounding."""
        return np.rint(100 * self.unit_seconds / np.maximum(self.unit_spikes, 1)).astype(np.int64)

    @property
    def span(self) -> tuple[float, float]:
        """From the first spike to the last, but for a few stray ones."""
        first, last = np.quantile(self.busy, [0.002, 0.998], method="nearest")
        return max(self.first, float(first)), min(self.last, float(last) + 1)

    def valid(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Chunks in seconds, without any invalid times."""
        for ticks, units in self.chunks():
            times = _seconds(ticks, self.ticks)
            kept = _valid(times)
            yield times[kept], units[kept].astype(np.int64, copy=False)

    def rows(
        self, starts: np.ndarray, bins: np.ndarray, bin_size: float, scratch: Path | None = None
    ) -> Iterator[np.ndarray]:
        return bin_rows(self.valid(), len(self.unit_spikes), starts, bins, bin_size, scratch)

    def snapped(self, times: np.ndarray) -> np.ndarray:
        """Unlike counts, spike times can be cut anywhere."""
        return times

    def in_seconds(self, spans: np.ndarray) -> np.ndarray:
        """A file's observed time or splits. Those hold the spikes, so their size tells if they are in the same unit."""
        spans = spans.astype(np.float64, copy=False)
        end = np.max(spans, initial=0.0, where=np.isfinite(spans))
        return spans / self.ticks if self.ticks != 1 and end > self.last * math.sqrt(self.ticks) else spans


def _seconds(times: np.ndarray, ticks: float) -> np.ndarray:
    if times.dtype.kind not in "iuf":
        raise InputError(f"its spike times are of type {times.dtype}. Save them as numbers.")
    if times.dtype == np.uint64:  # A negative time has wrapped round.
        times = times.view(np.int64)
    return times.astype(np.float64, copy=False) if ticks == 1 else np.divide(times, ticks, dtype=np.float64)


def _valid(times: np.ndarray) -> np.ndarray | slice:
    if times.min(initial=0) >= 0 and times.max(initial=0) <= MAX_TIME:
        return slice(None)
    return (times >= 0) & (times <= MAX_TIME)


def scan_times(contents: Contents, config: SpikeDataConfig) -> SpikeTimes:
    """Check every spike. Where the file states its time unit, `data.time_unit` is ignored."""
    assert callable(contents.spikes)
    check_units(units := len(contents.units))
    ticks = contents.ticks or config.ticks_a_second(config.time_unit)
    spikes = SpikeTimes(contents.spikes, ticks, np.zeros(units, np.int64), np.zeros(units))
    remedy = SET_UNIT if contents.ticks is None else CORRECT_UNIT
    whole_numbers = assumed = contents.ticks is None and config.time_unit is None
    order, invalid, odd = _Order(), 0, list[float]()
    for raw, unit in spikes.chunks():
        if len(unit) and not (unit.min() >= 0 and unit.max() < units):
            raise InputError(f"its spikes have unit indices outside its {units} units. Write the file again.")
        times, unit = _seconds(raw, ticks), unit.astype(np.int64, copy=False)
        spikes.unit_spikes += np.bincount(unit, minlength=units)
        order.add(times, unit)
        if isinstance(kept := _valid(times), np.ndarray):
            invalid += len(lost := times[~kept])
            odd += lost[~((lost < 0) & (lost >= -EARLY_SECONDS))][:1].tolist()
            times, unit = times[kept], unit[kept]
        if len(times):
            spikes.unit_seconds += np.bincount(unit, times, minlength=units)
            seconds = times.astype(np.int64)
            whole_numbers = whole_numbers and bool((seconds == times).all())
            _extend(spikes, times, seconds, remedy)
    total = int(spikes.unit_spikes.sum())
    if order.may_restart(total, units) and not (contents.one_clock or config.one_clock):
        _refuse_restarts(((_seconds(raw, ticks), unit) for raw, unit in spikes.chunks()), units)
    if odd and not config.drop_invalid_times:
        raise _invalid_time(odd[0], invalid, total, remedy)
    if odd:
        contents.notes.append(f"data.drop_invalid_times leaves out {invalid:,} of {total:,} spikes.")
    elif invalid:
        contents.notes.append(f"{invalid:,} spikes are left out: they are a moment before the recording's start.")
    if not len(spikes.busy):
        raise InputError(f"has no spikes with a valid time. {remedy}, or leave it out of --data.")
    _check_rates(spikes, assumed, whole_numbers, stated=contents.ticks is not None)
    return spikes


def _invalid_time(time: float, count: int, total: int, unit_remedy: str) -> InputError:
    if math.isfinite(time) and time > 0:
        problem = f"a spike at {time:.4g} s, which can't be seconds. {unit_remedy}"
    elif -math.inf < time < 0:
        problem = f"a negative spike time ({time:.4g} s). Add a constant to all its times, so that they start at 0"
    else:
        problem = "a spike time that is missing, NaN or infinite. Correct the file"
    # Where they are many, leaving them out would hide the real fault.
    drop = ", or set data.drop_invalid_times=true to leave out" if count <= max(1, total // 20) else ". This affects"
    return InputError(f"has {problem}{drop} {count:,} of {total:,} spikes.")


def _extend(spikes: SpikeTimes, times: np.ndarray, seconds: np.ndarray, remedy: str) -> None:
    spikes.first, spikes.last = min(spikes.first, float(times.min())), max(spikes.last, float(times.max()))
    if spikes.last - spikes.first > MAX_SECONDS:
        raise InputError(
            f"its spikes run from {spikes.first:.4g} to {spikes.last:.4g} s, past the limit of "
            f"{MAX_SECONDS // 86_400} days, so they can't be seconds. {remedy}, or remove any stray spike."
        )
    start = int(spikes.first)
    busy = np.zeros(int(spikes.last) - start + 1, bool)
    busy[spikes.busy - start] = busy[seconds - start] = True
    spikes.busy = np.flatnonzero(busy) + start


def _check_rates(spikes: SpikeTimes, assumed: bool, whole_numbers: bool, *, stated: bool) -> None:
    """Neurons fire within a known range of rates, which a wrong time unit misses a thousandfold."""
    # A few long gaps are pauses or stray spikes, and say nothing of the rate.
    seconds = spikes.last - spikes.first - np.sum(np.sort(np.diff(spikes.busy) - 1)[-3:])
    fired, cause = spikes.unit_spikes[spikes.unit_spikes > 0], ""
    if whole_numbers and fired.sum() >= 100:
        cause = "are all whole numbers"
    elif assumed and seconds > 600 and fired.max() < 0.2 * seconds:
        cause = f"would have its busiest unit fire at {fired.max() / seconds:.2g} Hz for {seconds:,.0f} s"
    elif assumed and seconds > 86_400 and np.median(fired) < 0.05 * seconds:
        cause = f"would have most units fire at under 0.05 Hz for {seconds / 86_400:.1f} days"
    if cause:
        raise InputError(f"its spike times {cause}, so they can't be seconds. {SET_UNIT}, or to s if they really are.")
    if spikes.ticks != 1 and fired.sum() >= 1000 and np.median(fired) > 500 * seconds:
        remedy = CORRECT_UNIT if stated else "Check data.time_unit and data.sample_rate"
        raise InputError(
            f"its {fired.sum():,} spikes would all fall within {seconds:.3g} s, too fast for neurons. {remedy}."
        )


def _steps_back(times: np.ndarray, previous: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.flatnonzero(np.diff(times, prepend=previous) < -STEP_BACK)


class _Order:
    """Counts the places where a file's times go back. That is cheap, and clears most files of restarts."""

    back = back_in_a_unit = unit_changes = 0
    time, unit = -np.inf, -1

    def add(self, times: np.ndarray, units: np.ndarray) -> None:
        if len(times):
            back, changes = _steps_back(times, self.time), np.r_[units[0] != self.unit, units[1:] != units[:-1]]
            self.back += len(back)
            self.back_in_a_unit += int(np.count_nonzero(~changes[back]))
            self.unit_changes += int(np.count_nonzero(changes))
            self.time, self.unit = times[-1], units[-1]

    def may_restart(self, spikes: int, units: int) -> bool:
        """False for spikes in order of time, in order of unit and time, or in no order at all."""
        by_unit = self.unit_changes <= units and not self.back_in_a_unit
        return 0 < self.back < 0.4 * spikes and not by_unit


def _refuse_restarts(chunks: Iterable[tuple[np.ndarray, np.ndarray]], units: int) -> None:
    """Times that start again, in each trial or recording, would be binned on top of each other.

    This adds up each unit's runs of rising times. They restart if they overlap, and most begin near the start.
    Trials that are on one clock but out of order also make runs that overlap, and those begin anywhere.
    """
    first, last, lengths = np.full(units, np.inf), np.full(units, -np.inf), np.zeros(units)
    runs, previous, starts = 0, -np.inf, list[float]()
    for times, unit in chunks:
        times, unit = times[valid := np.isfinite(times)], unit[valid].astype(np.int64)
        cuts = _steps_back(times, previous)[: MOST_RUNS - runs + 1]
        starts += times[cuts].tolist()
        for start, end in zip([0, *cuts][: MOST_RUNS - runs], [*cuts, len(times)], strict=False):
            low, high = np.full(units, np.inf), np.full(units, -np.inf)
            np.minimum.at(low, unit[start:end], times[start:end])
            np.maximum.at(high, unit[start:end], times[start:end])
            first, last, lengths = np.minimum(first, low), np.maximum(last, high), lengths + np.maximum(high - low, 0)
        runs, previous = runs + len(cuts), times[-1] if len(times) else previous
        if runs >= MOST_RUNS:
            break
    spans = (last - first)[fired := last > first]
    overlap = np.sum(lengths[fired] > spans + STEP_BACK) > len(spans) / 2
    if overlap and np.mean(starts) < first.min() + 0.2 * (last.max() - first.min()):
        raise InputError(
            f"its units' spike times go back and cover the same {np.median(spans):.3g} s again, so they seem to start "
            "again in each trial or recording. Add each one's start to its times, or save them as a table with a "
            "`trial` or `session` column. If they are on one clock and only unsorted, set data.one_clock=true."
        )


def observed_time(
    spikes: SpikeTimes, contents: Contents, trials: np.ndarray | None, bin_size: float
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """The session's intervals, and those of each unit that has fewer."""
    stated = {unit: intervals.merge(spikes.in_seconds(own)) for unit, own in contents.unit_observed.items()}
    # A unit that has spikes and no intervals has simply not been given any.
    stated = {unit: own for unit, own in stated.items() if len(own) or not spikes.unit_spikes[unit]}
    observed = None if contents.observed is None else intervals.merge(spikes.in_seconds(contents.observed))
    if len(stated) == len(spikes.unit_spikes) and contents.observed_by_units:
        observed = intervals.merge(np.concatenate(list(stated.values())))
        stated = {unit: own for unit, own in stated.items() if not np.array_equal(own, observed)}
    # An automatic domain, from the first spike to the last, says nothing of the recording's own ends.
    if observed is None or (contents.observed is not None and np.array_equal(observed, [[spikes.first, spikes.last]])):
        return _from_spikes(spikes, bin_size, trials, contents.notes), stated
    # Open-ended intervals are written with an infinite or absurd end.
    first, last = on_grid(np.array([[spikes.first, spikes.last]]), bin_size)[0]
    observed = np.where(observed > last + MAX_SECONDS, last, observed)
    return intervals.merge(np.where(observed < first - MAX_SECONDS, first, observed)), stated


def on_grid(spans: np.ndarray, bin_size: float) -> np.ndarray:
    """Pairs of first and last spike, widened to the whole bins of the session's clock that hold them."""
    return (np.floor((spans + intervals.tolerance(spans)) / bin_size) + np.array([0, 1])) * bin_size


def _from_spikes(spikes: SpikeTimes, bin_size: float, trials: np.ndarray | None, notes: list[str]) -> np.ndarray:
    gaps = np.diff(spikes.busy) - 1
    rate = spikes.unit_spikes.sum() / (len(spikes.busy) + np.minimum(gaps, 10 * PAUSE_SECONDS).sum())
    pauses = np.flatnonzero((gaps >= PAUSE_SECONDS) & (gaps * rate >= PAUSE_SPIKES))
    spans = np.array([[spikes.first, spikes.last]])
    if len(pauses):
        spans = _between(spikes, spikes.busy[pauses + 1])
        seconds = spikes.last - spikes.first - intervals.duration(spans)
        notes.append(f"No unit fires for {seconds:,.0f} s, taken as {len(pauses)} pause(s) in the recording.")
    margin = EDGE_SPIKES / rate
    if spans[0, 0] < margin:
        spans[0, 0] = 0
    observed = on_grid(spans, bin_size)
    if trials is not None:  # A trial shouldn't be cut for starting a moment before the first spike.
        reach = intervals.merge(observed + np.array([-1, 1]) * max(margin, EDGE_SECONDS))
        observed = np.concatenate([observed, intervals.intersect(intervals.merge(trials), reach)])
    return intervals.merge(observed)


def _between(spikes: SpikeTimes, cuts: np.ndarray) -> np.ndarray:
    """The first and last spike of each stretch that `cuts` divide the session into."""
    firsts, lasts = np.full(len(cuts) + 1, np.inf), np.full(len(cuts) + 1, -np.inf)
    for times, _ in spikes.valid():
        stretch = np.searchsorted(cuts, times, side="right")
        np.minimum.at(firsts, stretch, times)
        np.maximum.at(lasts, stretch, times)
    return np.column_stack([firsts, lasts])
