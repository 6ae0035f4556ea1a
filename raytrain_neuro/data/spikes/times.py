"""Sessions saved as spike times: one pass checks them, and they are read again to be binned."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from raytrain_neuro.data.spikes import limits, restarts
from raytrain_neuro.data.spikes.binning import bin_rows
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.declaration import TimeUnit
from raytrain_neuro.data.spikes.names import TICKS
from raytrain_neuro.messages import InputError

CHUNK_SPIKES = 1 << 19
# Each call goes through the session again, as arrays of times, in the file's unit, and of unit indices.
Chunks = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]
# Kilosort shifts a spike by part of its waveform, which can put it just before the first sample.
EARLY_SECONDS = 0.01
SET_UNIT = "Set data.time_unit to ms, us or samples"


def _are_small(ids: np.ndarray) -> bool:
    """Whether ids can index a table, which is much quicker than searching for each."""
    return bool(ids.dtype.kind in "iu" and len(ids) and ids.min() >= 0 and ids.max() < 1 << 22)


class UnitNumbers:
    """Turns the ids that spikes carry into indices of `ids`."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids
        self._order = np.argsort(ids, kind="stable")
        self._sorted = ids[self._order]
        self._table = None
        if _are_small(ids):
            self._table = np.zeros(int(ids.max()) + 1, np.int64)
            self._table[ids] = np.arange(len(ids))

    @classmethod
    def found_in(cls, pieces: Iterable[np.ndarray]) -> "UnitNumbers":
        ids = None
        for piece in pieces:
            seen = np.flatnonzero(np.bincount(piece.astype(np.int64))) if _are_small(piece) else np.unique(piece)
            ids = seen.astype(piece.dtype) if ids is None else np.union1d(ids, seen.astype(piece.dtype))
            limits.check_units(len(ids))
        if ids is None:
            raise InputError("has no spikes. Leave it out of --data.")
        return cls(ids)

    def index(self, piece: np.ndarray) -> np.ndarray:
        if self._table is not None and piece.dtype.kind in "iu":
            index = self._table.take(piece.astype(np.int64), mode="clip")
        else:
            index = self._order.take(np.searchsorted(self._sorted, piece), mode="clip")
        if (unknown := self.ids[index] != piece).any():
            raise InputError(f"a spike is of unit {piece[unknown][0]}, which isn't among its units. Save both again.")
        return index


def ticks_a_second(unit: TimeUnit | None, config: SpikeDataConfig) -> float:
    if unit != "samples":
        return TICKS[unit or "s"]
    if config.sample_rate is None:
        raise InputError("its times are in samples, but the sample rate is unknown. Set data.sample_rate, in Hz.")
    return config.sample_rate


@dataclass
class SpikeTimes:
    """An `Activity` whose times are `ticks` to the second.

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
    if times.min(initial=0) >= 0 and times.max(initial=0) <= limits.MAX_TIME:
        return slice(None)
    return (times >= 0) & (times <= limits.MAX_TIME)


def scan(
    chunks: Chunks, units: int, config: SpikeDataConfig, notes: list[str], *, ticks: float | None, one_clock: bool
) -> SpikeTimes:
    """Check every spike. `ticks` is the time unit where the file states it, and then `data.time_unit` is ignored."""
    limits.check_units(units)
    assumed = ticks is None and config.time_unit is None
    rate = ticks or ticks_a_second(config.time_unit, config)
    spikes = SpikeTimes(chunks, rate, np.zeros(units, np.int64), np.zeros(units))
    order, invalid, whole_numbers = restarts.Order(), _InvalidTimes(), assumed
    for raw, unit in chunks():
        if len(unit) and not (unit.min() >= 0 and unit.max() < units):
            raise InputError(f"its spikes have unit indices outside its {units} units. Write the file again.")
        times, unit = _seconds(raw, spikes.ticks), unit.astype(np.int64, copy=False)
        spikes.unit_spikes += np.bincount(unit, minlength=units)
        order.add(times, unit)
        if isinstance(kept := _valid(times), np.ndarray):
            invalid.add(times[~kept])
            times, unit = times[kept], unit[kept]
        if len(times):
            spikes.unit_seconds += np.bincount(unit, times, minlength=units)
            seconds = times.astype(np.int64)
            whole_numbers = whole_numbers and bool((seconds == times).all())
            _extend(spikes, times, seconds, _unit_remedy(ticks))
    if order.may_restart(units) and not one_clock:
        restarts.refuse_restarts(((_seconds(raw, spikes.ticks), unit) for raw, unit in chunks()), units)
    invalid.report(int(spikes.unit_spikes.sum()), config, _unit_remedy(ticks), notes)
    if not len(spikes.busy):
        raise InputError(f"has no spikes with a valid time. {_unit_remedy(ticks)}, or leave it out of --data.")
    _check_rates(spikes, assumed, whole_numbers, stated=ticks is not None)
    return spikes


def _unit_remedy(stated_ticks: float | None) -> str:
    return SET_UNIT if stated_ticks is None else "Correct the time unit or sample rate that it states"


@dataclass
class _InvalidTimes:
    """`example` is the first that is more than a moment early."""

    count: int = 0
    example: float | None = None

    def add(self, times: np.ndarray) -> None:
        self.count += len(times)
        if self.example is None and len(odd := times[~((times < 0) & (times >= -EARLY_SECONDS))]):
            self.example = float(odd[0])

    def report(self, total: int, config: SpikeDataConfig, unit_remedy: str, notes: list[str]) -> None:
        time, share = self.example, f"{self.count:,} of {total:,} spikes"
        if time is None or config.drop_invalid_times:
            early = f"{self.count:,} spikes are left out: they are a moment before the recording's start."
            if self.count:
                notes.append(early if time is None else f"data.drop_invalid_times leaves out {share}.")
            return
        if math.isfinite(time) and time > 0:
            problem = f"a spike at {time:.4g} s, which can't be seconds. {unit_remedy}"
        elif -math.inf < time < 0:
            problem = f"a negative spike time ({time:.4g} s). Add a constant to all its times, so that they start at 0"
        else:
            problem = "a spike time that is missing, NaN or infinite. Correct the file"
        # Where they are many, leaving them out would hide the real fault.
        few = self.count <= max(1, total // 20)
        drop = f", or set data.drop_invalid_times=true to leave out {share}" if few else f". This affects {share}"
        raise InputError(f"has {problem}{drop}.")


def _extend(spikes: SpikeTimes, times: np.ndarray, seconds: np.ndarray, remedy: str) -> None:
    low = float(times.min())
    spikes.first, spikes.last = min(spikes.first, low), max(spikes.last, float(times.max()))
    if spikes.last - spikes.first > limits.MAX_SECONDS:
        raise InputError(
            f"its spikes run from {spikes.first:.4g} to {spikes.last:.4g} s, past the limit of "
            f"{limits.MAX_SECONDS // 86_400} days, so they can't be seconds. {remedy}, or remove any stray spike."
        )
    start = int(spikes.first)
    busy = np.zeros(int(spikes.last) - start + 1, bool)
    busy[spikes.busy - start] = busy[seconds - start] = True
    spikes.busy = np.flatnonzero(busy) + start


def _check_rates(spikes: SpikeTimes, assumed: bool, whole_numbers: bool, *, stated: bool) -> None:
    """Neurons fire within a known range of rates, which a wrong time unit misses a thousandfold."""
    # A few long gaps are pauses or stray spikes, and say nothing of the rate.
    seconds = spikes.last - spikes.first - np.sum(np.sort(np.diff(spikes.busy) - 1)[-3:])
    fired = spikes.unit_spikes[spikes.unit_spikes > 0]
    if whole_numbers and fired.sum() >= 100:
        cause = "are all whole numbers"
    elif assumed and seconds > 600 and fired.max() < 0.2 * seconds:
        cause = f"would have its busiest unit fire at {fired.max() / seconds:.2g} Hz for {seconds:,.0f} s"
    elif assumed and seconds > 86_400 and np.median(fired) < 0.05 * seconds:
        cause = f"would have most units fire at under 0.05 Hz for {seconds / 86_400:.1f} days"
    elif spikes.ticks != 1 and fired.sum() >= 1000 and np.median(fired) > 500 * seconds:
        raise InputError(
            f"its {fired.sum():,} spikes would all fall within {seconds:.3g} s, too fast for neurons. "
            + (f"{_unit_remedy(spikes.ticks)}." if stated else "Check data.time_unit and data.sample_rate.")
        )
    else:
        return
    raise InputError(f"its spike times {cause}, so they can't be seconds. {SET_UNIT}, or to s if they really are.")
