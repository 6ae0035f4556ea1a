"""Sessions saved as spike times: one pass checks them, and they are read again to be binned."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from raytrain_neuro.data.spikes import limits
from raytrain_neuro.data.spikes.binning import bin_rows
from raytrain_neuro.data.spikes.config import SpikeDataConfig, TimeUnit
from raytrain_neuro.errors import InputError

CHUNK_SPIKES = 1 << 19
# Each call goes through the session again, as arrays of times, in the file's unit, and of unit indices.
Chunks = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]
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
        return {None: 1.0, "s": 1.0, "ms": 1e3, "us": 1e6}[unit]
    if config.sample_rate is None:
        raise InputError("its times are in samples, but the sample rate is unknown. Set data.sample_rate, in Hz.")
    return config.sample_rate


@dataclass
class SpikeTimes:
    """An `Activity` whose times are `ticks` to the second.

    Attributes:
        first, last: The outermost valid spikes, in seconds.
        busy: The whole seconds in which any unit fires, in order.
    """

    chunks: Chunks
    ticks: float
    unit_spikes: np.ndarray
    first: float = math.inf
    last: float = -math.inf
    busy: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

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
        """A file's intervals. Where its spikes aren't in seconds, these may or may not be: their size tells."""
        spans = spans.astype(np.float64, copy=False)
        end = np.max(spans, initial=0.0, where=np.isfinite(spans))
        return spans / self.ticks if self.ticks != 1 and end > self.last * math.sqrt(self.ticks) else spans


def _seconds(times: np.ndarray, ticks: float) -> np.ndarray:
    if times.dtype.kind not in "iuf":
        raise InputError(f"its spike times are of type {times.dtype}. Save them as numbers.")
    return times.astype(np.float64, copy=False) if ticks == 1 else np.divide(times, ticks, dtype=np.float64)


def _valid(times: np.ndarray) -> np.ndarray | slice:
    if times.min(initial=0) >= 0 and times.max(initial=0) <= limits.MAX_TIME:
        return slice(None)
    return (times >= 0) & (times <= limits.MAX_TIME)


def scan(
    chunks: Chunks, units: int, config: SpikeDataConfig, notes: list[str], *, ticks: float | None = None
) -> SpikeTimes:
    """Check every spike. `ticks` is the time unit where the file states it, and then `data.time_unit` is ignored."""
    limits.check_units(units)
    assumed = ticks is None and config.time_unit is None
    spikes = SpikeTimes(chunks, ticks or ticks_a_second(config.time_unit, config), np.zeros(units, np.int64))
    dropped, whole_numbers = 0, assumed
    for raw, unit in chunks():
        if len(unit) and not (unit.min() >= 0 and unit.max() < units):
            raise InputError(f"its spikes have unit indices outside its {units} units. Write the file again.")
        spikes.unit_spikes += np.bincount(unit.astype(np.int64, copy=False), minlength=units)
        times = _seconds(raw, spikes.ticks)
        if isinstance(kept := _valid(times), np.ndarray):
            if not config.drop_invalid_times:
                _refuse_time(float(times[~kept][0]))
            dropped += int(np.sum(~kept))
            times = times[kept]
        if len(times):
            seconds = times.astype(np.int64)
            whole_numbers = whole_numbers and bool((seconds == times).all())
            _extend(spikes, times, seconds)
    if not len(spikes.busy):
        raise InputError("has no spikes with a valid time. Check data.time_unit, or leave it out of --data.")
    if dropped:
        notes.append(f"data.drop_invalid_times leaves out {dropped:,} of {spikes.unit_spikes.sum():,} spikes.")
    _check_rates(spikes, assumed, whole_numbers)
    return spikes


def _refuse_time(time: float) -> None:
    drop = "set data.drop_invalid_times=true to leave such spikes out"
    if math.isfinite(time) and time > 0:
        raise InputError(f"has a spike at {time:.4g} s, which can't be seconds. {SET_UNIT}, or {drop}.")
    kind = f"a negative spike time ({time:.4g} s)" if time < 0 else "a spike time that is missing, NaN or infinite"
    raise InputError(f"has {kind}. Correct the file, or {drop}.")


def _extend(spikes: SpikeTimes, times: np.ndarray, seconds: np.ndarray) -> None:
    low = float(times.min())
    spikes.first, spikes.last = min(spikes.first, low), max(spikes.last, float(times.max()))
    if spikes.last - spikes.first > limits.MAX_SECONDS:
        raise InputError(
            f"its spikes run from {spikes.first:.4g} to {spikes.last:.4g} s, past the limit of "
            f"{limits.MAX_SECONDS // 86_400} days, so they can't be seconds. {SET_UNIT}, or remove any stray spike."
        )
    start = int(spikes.first)
    busy = np.zeros(int(spikes.last) - start + 1, bool)
    busy[spikes.busy - start] = busy[seconds - start] = True
    spikes.busy = np.flatnonzero(busy) + start


def _check_rates(spikes: SpikeTimes, assumed: bool, whole_numbers: bool) -> None:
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
            "Check data.time_unit and data.sample_rate."
        )
    else:
        return
    raise InputError(f"its spike times {cause}, so they can't be seconds. {SET_UNIT}, or to s if they really are.")
