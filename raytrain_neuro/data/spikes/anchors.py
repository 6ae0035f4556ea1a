"""Knows a recording by short runs of single units' spikes, and finds them again on another clock or in other bins.

The intervals within a run don't depend on the other units, on the rest of the recording or on where its clock starts.
Both sides count them in bins that both can make, at each phase at which the two grids may line up.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np
import pandas as pd

from raytrain_neuro.data.keys import keyed_generator
from raytrain_neuro.data.lineage import Seen, equal_places
from raytrain_neuro.data.spikes.counts import BinnedCounts
from raytrain_neuro.data.spikes.recording import Activity
from raytrain_neuro.data.spikes.times import SpikeTimes

ANCHORS = 384
# The intervals that are hashed. Fewer fit in a trial, and more tell units apart in wide bins.
SHORT, LONG = 16, 32
# In seconds: the step in which spike times are stored, and the bins in which two sets of them are compared.
TICK, TIMES_BIN = 1e-4, 0.01
PHASES = 8
# A match must be this many bits less likely than the number of comparisons allows.
SPARE_BITS = 6
# The spikes that are sorted at a time, and the counts that are turned into spikes.
HELD_SPIKES, CHUNK_COUNTS = 1 << 23, 1 << 16
_WEIGHTS = keyed_generator("anchors").integers(1 << 64, size=LONG, dtype=np.uint64) | np.uint64(1)

Chunk = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Spikes:
    """A whole recording, left in its file.

    Attributes:
        chunks: Each call goes through it again in any order, as times in seconds and their units' indices.
        totals: Each unit's number of spikes.
        bin_size: The length of the file's bins, or 0 for spike times.
        on_grid: Whether those bins start at multiples of their length.
    """

    chunks: Callable[[], Iterable[Chunk]]
    totals: np.ndarray
    span: tuple[float, float]
    bin_size: float
    on_grid: bool = True

    @classmethod
    def of(cls, activity: Activity) -> "Spikes":
        if isinstance(activity, SpikeTimes):
            return cls(activity.valid, activity.unit_spikes, (activity.first, activity.last), 0.0)
        assert isinstance(activity, BinnedCounts)
        size = activity.file_bin_size

        def chunks() -> Iterator[Chunk]:
            done = 0
            for slab in activity.slabs():
                yield from centres(slab, done * size, size)
                done += len(slab)

        return cls(chunks, activity.unit_spikes, (0.0, activity.observed.max(initial=0)), size)


def centres(counts: np.ndarray, start: float, bin_size: float) -> Iterator[Chunk]:
    """(bins, units) counts as spikes in the middle of their bins."""
    step = max(1, CHUNK_COUNTS // counts.shape[1])
    for first in range(0, len(counts), step):
        flat = counts[first : first + step].reshape(-1)
        places = np.flatnonzero(flat != 0)
        bins, units = np.divmod(np.repeat(places, flat[places].astype(np.int64)), counts.shape[1])
        yield start + (first + bins + 0.5) * bin_size, units


def take(spikes: Spikes) -> dict[str, np.ndarray]:
    """A recording's anchors, from one pass over it."""
    totals, span, bin_size = spikes.totals, spikes.span, spikes.bin_size
    # Each unit's time is cut into stretches that hold an anchor's spikes on average, and some of those are kept.
    stretches = np.maximum(1, totals // (LONG + 8))
    firsts, owners = np.cumsum(stretches) - stretches, np.repeat(np.arange(len(totals)), stretches)
    # Half go to the units alike, so that a subset has some, and half by rate, since fast units' are the shortest.
    weights = (1 / len(totals) / stretches + 1 / len(owners)) * np.where(totals > SHORT, 1, 1e-9)
    draws = keyed_generator("anchors").exponential(size=len(owners)) / weights[owners]
    wanted = np.zeros(len(owners), bool)
    wanted[np.argsort(draws)[:ANCHORS]] = True
    scale, kept = stretches / max(span[1] - span[0], TICK) * (1 - 1e-9), [(np.zeros(0), np.zeros(0, np.int64))]
    for times, units in spikes.chunks():
        places = firsts[units] + ((times.clip(*span) - span[0]) * scale[units]).astype(np.int64)
        chosen = wanted[places]
        kept.append((times[chosen], places[chosen]))
    times, places = map(np.concatenate, zip(*kept, strict=True))
    order = np.lexsort((times, places))
    times, (places, starts, sizes) = times[order], np.unique(places[order], return_index=True, return_counts=True)
    places, starts, sizes = (one[sizes > SHORT] for one in (places, starts, sizes))
    runs = times.take(starts[:, None] + np.arange(LONG + 1), mode="clip")
    steps = np.diff(np.rint((runs - runs[:, :1]) / (bin_size or TICK)), axis=1).clip(0, 2**31 - 1)
    return {
        "bin_size": np.array(bin_size),
        "starts": runs[:, 0],
        "units": owners[places].astype(np.int32),
        "steps": np.where(np.arange(1, LONG + 1) < sizes[:, None], steps, -1).astype(np.int32),
    }


def _grids(old: float, new: float) -> tuple[float, list[float], list[float]]:
    """Bins that both resolutions can make, and the phases at which the old and the new side must try them."""

    def phases(size: float, width: float) -> list[float]:
        count = round(width / size) if size else PHASES
        return (np.arange(0, count, -(-count // (2 * PHASES))) * width / count).tolist()

    if not (old and new):
        width = old or new or TIMES_BIN
        return (width, [0.0], phases(0, width)) if old else (width, phases(0, width), [0.0])
    ratio = Fraction(max(old, new) / min(old, new)).limit_denominator(8)
    width = max(old, new) * ratio.denominator
    return width, phases(old, width), phases(new, width)


def _intervals(times: np.ndarray, width: float, phase: float) -> np.ndarray:
    return np.diff(np.floor((times - phase) / width + 1e-6).astype(np.int64)).astype(np.uint64)


def _informative(gaps: np.ndarray, places: np.ndarray, length: int, bits: float) -> np.ndarray:
    """The runs that carry so many bits, both among all the unit's intervals and among their own.

    A burst is rare in its unit, but much like any other burst.
    """
    _, kinds, counts = np.unique(gaps, return_inverse=True, return_counts=True)
    carried = np.r_[0, np.cumsum(np.log2(len(gaps) / counts)[kinds])]
    places = places[carried[places + length] - carried[places] >= bits]
    runs = gaps[places[:, None] + np.arange(length)]
    repeats = np.sum(runs[:, :, None] == runs[:, None, :], axis=2)
    return places[np.log2(length / repeats).sum(axis=1) >= bits]


class _Index:
    """The hashes of all anchors of one resolution, in the bins that a recording of another can make."""

    def __init__(self, sessions: Sequence[Seen], old: float, new: float) -> None:
        self.width, old_phases, self.phases = _grids(old, new)
        own = {n: one.content for n, one in enumerate(sessions) if one.content.get("bin_size") == old}
        self.owners = np.repeat(list(own), [len(one["starts"]) for one in own.values()])
        self.units = np.concatenate([one["units"] for one in own.values()])
        # Where bins blur the times, their mean places an anchor better than its first spike.
        self.averaged = SHORT + 1 if old or new else 1
        self.times, hashes, anchors, first = np.zeros(len(self.units)), [], [], 0
        for one in own.values():
            times = one["starts"][:, None] + np.cumsum(np.pad(one["steps"], ((0, 0), (1, 0))), axis=1) * (old or TICK)
            self.times[first : first + len(times)] = times[:, : self.averaged].mean(axis=1)
            gaps = np.stack([_intervals(times, self.width, phase) for phase in old_phases])
            for length in (SHORT, LONG):
                whole = np.flatnonzero(one["steps"][:, length - 1] >= 0).astype(np.int32)
                hashes.append((gaps[:, whole, :length] @ _WEIGHTS[:length]).reshape(-1))
                anchors.append(np.tile(first + whole, len(old_phases)))
            first += len(times)
        order = np.argsort(joined := np.concatenate(hashes))
        self._hashes, self._anchors = joined[order], np.concatenate(anchors)[order]
        # Looking in this table first spares most of the searches.
        bits = min(26, (64 * len(joined) + 1).bit_length())
        self._shift, self._present = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._present[joined >> self._shift] = True

    def matches(self, times: np.ndarray, unit: int, bits: float) -> Iterator[dict[str, np.ndarray]]:
        """The anchors in one unit's sorted spikes whose intervals carry so many bits."""
        for phase in self.phases:
            gaps = _intervals(times, self.width, phase)
            for length in (length for length in (SHORT, LONG) if length <= len(gaps)):
                hashes = np.correlate(gaps, _WEIGHTS[:length])
                places = np.flatnonzero(self._present[hashes >> self._shift])
                nearest = self._hashes.take(np.searchsorted(self._hashes, hashes[places]), mode="clip")
                if not len(places := places[nearest == hashes[places]]):
                    continue
                places = _informative(gaps, places, length, bits)
                own, found = equal_places(self._hashes, hashes[places])
                anchors, at = self._anchors[found], times[places[own, None] + np.arange(self.averaged)].mean(axis=1)
                yield {
                    "session": self.owners[anchors],
                    "anchor": anchors,
                    "shift": at - self.times[anchors],
                    "width": np.full(len(anchors), self.width),
                    "same_unit": self.units[anchors] == unit,
                }


@lru_cache(maxsize=2)
def _indexes(sessions: tuple[Seen, ...], new: float) -> list[_Index]:
    sizes = {float(one.content["bin_size"]) for one in sessions if len(one.content.get("starts", ()))}
    return [_Index(sessions, old, new) for old in sorted(sizes)]


def _trains(spikes: Spikes) -> Iterator[tuple[int, np.ndarray]]:
    """Each unit's sorted times. A long recording is read once for each group of units."""
    groups = np.cumsum(spikes.totals) // HELD_SPIKES
    for group in np.unique(groups):
        chunks = (
            (times[own := groups[units] == group], units[own].astype(np.int32)) for times, units in spikes.chunks()
        )
        times, units = map(np.concatenate, zip(*chunks, strict=True))
        parts = np.split(times[np.argsort(units, kind="stable")], np.cumsum(np.bincount(units))[:-1])
        yield from ((unit, np.sort(part)) for unit, part in enumerate(parts) if len(part) > SHORT)


def find(spikes: Spikes, sessions: tuple[Seen, ...]) -> Mapping[Seen, tuple[float | None, bool]]:
    """The sessions that this recording holds some of, and whether their units are in the same places.

    With each comes what to add to its times to get this clock's, or None if no one shift fits.
    """
    if not (indexes := _indexes(sessions, spikes.bin_size)):
        return {}
    bits = math.log2(max(1, spikes.totals.sum()) * ANCHORS * PHASES) + SPARE_BITS
    hits = [hit for unit, times in _trains(spikes) for index in indexes for hit in index.matches(times, unit, bits)]
    if not hits:
        return {}
    table = pd.DataFrame({name: np.concatenate([hit[name] for hit in hits]) for name in hits[0]})
    found: dict[Seen, tuple[float | None, bool]] = {}
    for number in table.session.unique():
        own = table[table.session == number]
        agree = (own["shift"] - own["shift"].quantile(0.5, interpolation="lower")).abs() < 0.9 * own.width
        agreeing, others = own.anchor[agree].nunique(), own.anchor[~agree].nunique()
        same_units = bool(own.groupby("anchor").same_unit.any().all())
        if agreeing >= 2 and others <= min(1, agreeing // 10):
            found[sessions[number]] = (float(own["shift"][agree].median()), same_units)
        elif own.anchor.nunique() >= 3:
            found[sessions[number]] = (None, same_units)
    return found
