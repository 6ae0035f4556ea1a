"""Places the splits of earlier runs on a recording, even if it is now on another clock or in other bins.

A recording is known again by its anchors, which are short runs of single units' spikes.
The intervals within a run don't depend on the other units, on the rest of the recording or on where its clock starts.
Both sides count them in bins that both can make, at each phase at which the two grids may line up.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from raytrain_neuro.data.lineage import SEEN, Lineage, Seen, equal_places, row_index, units_digest
from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.binning import BinnedCounts
from raytrain_neuro.data.spikes.recording import Activity, Recording
from raytrain_neuro.data.spikes.spike_times import SpikeTimes
from raytrain_neuro.messages import InputError

ANCHORS = 384
# The intervals that are hashed. Fewer fit in a trial, and more tell units apart in wide bins.
SHORT, LONG = 16, 32
# In seconds: the step in which spike times are stored, and the bins in which two sets of them are compared.
TICK, TIMES_BIN = 1e-4, 0.01
PHASES = 8
# A match must be this many bits less likely than the number of comparisons allows.
SPARE_BITS = 6
# The spikes that are sorted at a time, and the counts that are turned into spikes.
HELD_SPIKES, CENTRED_COUNTS = 1 << 23, 1 << 16
# A binned trial's first hash depends on the units' order. The second doesn't, but very short trials often share it.
TRIAL_HASHES = ("trials", "trials_in_any_unit_order")
# These only tell that it is the same recording, where trials are too short to hold an anchor.
UNIT_HASHES = "units_in_any_trial_order"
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
        size = activity.file_bin_size

        def chunks() -> Iterator[Chunk]:
            done = 0
            for chunk in activity.chunks():
                yield from centres(chunk, done * size, size)
                done += len(chunk)

        return cls(chunks, activity.unit_spikes, (0.0, activity.observed.max(initial=0)), size)


def centres(counts: np.ndarray, start: float, bin_size: float) -> Iterator[Chunk]:
    """(bins, units) counts as spikes in the middle of their bins."""
    step = max(1, CENTRED_COUNTS // counts.shape[1])
    for first in range(0, len(counts), step):
        flat = counts[first : first + step].reshape(-1)
        places = np.flatnonzero(flat != 0)
        bins, units = np.divmod(np.repeat(places, flat[places].astype(np.int64)), counts.shape[1])
        yield start + (first + bins + 0.5) * bin_size, units


def anchors_of(spikes: Spikes) -> dict[str, np.ndarray]:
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


def _shifts(spikes: Spikes, sessions: tuple[Seen, ...]) -> Mapping[Seen, tuple[float | None, bool]]:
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


@dataclass(frozen=True)
class Placement:
    """Earlier runs' splits on one recording's clock.

    Attributes:
        splits: The union over those runs. Empty if none had this recording.
        same_as: The digests of the sessions that are this one, with its units in the same order.
        unplaced: Why some sessions of this recording are left out of `splits`.
    """

    splits: Mapping[str, np.ndarray]
    same_as: list[str]
    unplaced: Mapping[Seen, str]


def content_of(recording: Recording) -> dict[str, np.ndarray]:
    """Its anchors, and for binned trials hashes of each, which find them in any selection or order."""
    activity, trials = recording.activity, recording.trials
    content = anchors_of(Spikes.of(activity))
    if isinstance(activity, BinnedCounts) and recording.own_clocks and len(trials) and recording.file_trials > 1:
        bins = round((trials.end.iloc[0] - trials.start.iloc[0]) / activity.file_bin_size)
        weights = keyed_generator("trials").integers(1 << 64, size=bins, dtype=np.uint64)
        starts = np.arange(recording.file_trials) * bins * activity.file_bin_size
        places = keyed_generator("units").integers(1 << 64, size=len(recording.units), dtype=np.uint64)
        hashes = np.zeros((len(TRIAL_HASHES), len(starts)), np.uint64)
        of_units = np.zeros(len(places), np.uint64)
        for trial, counts in enumerate(activity.rows(starts, np.full(len(starts), bins), activity.file_bin_size)):
            each = weights @ counts.astype(np.uint64)
            mixed = each * (each ^ (each >> np.uint64(29)))
            hashes[:, trial] = each @ places, mixed.sum()
            of_units += mixed
        content |= dict(zip(TRIAL_HASHES, hashes, strict=True))
        content[UNIT_HASHES] = of_units[activity.unit_spikes > LONG]
        content["trial_seconds"] = np.array(bins * activity.file_bin_size)
    return content


def remember(recording: Recording, source: Source, folder: Path) -> None:
    """Heed the earlier runs that had this recording, and store in `folder` what later runs will know it by."""
    own = Seen(
        session=source.id, content=content_of(recording), units=units_digest(source.id, recording.units.index.tolist())
    )
    if source.lineage:
        own = replace(own, digest=source.digest())
        own = replace(own, same_as=inherit(recording, own, source.lineage))
    (folder / SEEN).write_bytes(Lineage.of([own]).stored)


def inherit(recording: Recording, own: Seen, lineage: Lineage) -> list[str]:
    """Set the recording's `earlier_splits`, and return its `Placement.same_as`."""
    placement = place(Spikes.of(recording.activity), own, lineage)
    for seen, why in placement.unplaced.items():
        if seen.weights:
            raise InputError(
                f"holds the same recording as {seen}, which the starting weights were trained on, but {why}. None of "
                "it is sure to be unseen. Leave it out of --data, or start from a run that hasn't seen it."
            )
        recording.notes.append(f"The settings were chosen on {seen}, which may overlap its test split: {why}.")
    recording.earlier_splits = placement.splits
    return placement.same_as


def place(spikes: Spikes, own: Seen, lineage: Lineage) -> Placement:
    size, found = spikes.bin_size, _shifts(spikes, lineage.sessions)
    kinds = [kind for kind in TRIAL_HASHES[::-1] if kind in own.content]
    by_trial = {one: kind for kind in kinds for one in row_index(lineage.sessions, kind).sharing(own.content[kind])}
    by_unit = row_index(lineage.sessions, UNIT_HASHES).sharing(own.content[UNIT_HASHES]) if kinds else []
    placed, unplaced = list[Mapping[Split, np.ndarray]](), {}
    for one in lineage.sessions:
        if not (one in found or one in by_trial or one in by_unit or one.may_be(own)):
            continue
        shift, old_size = found.get(one, (None, False))[0], float(one.content.get("bin_size", 0))
        if one.splits is None:
            unplaced[one] = "that run didn't store its splits, and its prepared data is gone"
        elif one in by_trial:
            moved = partial(_same_trials, old=one.content, new=own.content, kind=by_trial[one])
            placed.append({name: moved(part) for name, part in one.splits.items()})
        elif shift is not None:
            # Bins blur a shift, and most often there is none.
            shift = shift if abs(shift) > max(size, old_size, TICK) / 4 else 0.0
            placed.append({name: part + shift for name, part in one.splits.items()})
        elif one.digest == own.digest:
            placed.append(one.splits)
        else:
            unplaced[one] = "its time has been cut up or reordered, so that run's splits can't be placed on it"
    splits = (
        {str(name): _on_bins(_union(placed, name), size if spikes.on_grid else 0) for name in SPLITS} if placed else {}
    )
    same = [one for one, (_, same_units) in found.items() if same_units]
    same += [one for one, kind in by_trial.items() if kind == TRIAL_HASHES[0]]
    return Placement(splits, sorted({one.digest for one in same}), unplaced)


def _union(placed: Sequence[Mapping[Split, np.ndarray]], name: Split) -> np.ndarray:
    return intervals.merge(np.concatenate([one.get(name, intervals.NONE) for one in placed]))


def _same_trials(
    part: np.ndarray, old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray], kind: str
) -> np.ndarray:
    """Intervals on the old clock, moved with their trials to wherever those are now."""
    edges = np.arange(len(old[kind]) + 1) * old["trial_seconds"]
    pieces, trials = intervals.clip(np.column_stack([edges[:-1], edges[1:]]), intervals.merge(part))
    order, filled = np.argsort(new[kind]), old[kind][trials] != 0
    pieces, trials = pieces[filled] / old["trial_seconds"] - trials[filled, None], trials[filled]
    own, places = equal_places(new[kind][order], old[kind][trials])
    return np.asarray((pieces[own] + order[places, None]) * new["trial_seconds"])


def _on_bins(part: np.ndarray, size: float) -> np.ndarray:
    """A bin that is partly in an interval is taken as all in it, beyond what a shift can be off by."""
    if not size:
        return part
    bins = np.column_stack([np.floor(part[:, 0] / size + 0.25), np.ceil(part[:, 1] / size - 0.25)])
    return intervals.merge(bins * size)
