"""Units that were observed for only part of a session: which units and time to keep, and what stands in the gaps."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from scipy import fft

from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.binning import cut_rows
from raytrain_neuro.data.spikes.holding_out import standardised
from raytrain_neuro.data.spikes.intervals import Segments
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.targets import Targets, target_columns
from raytrain_neuro.messages import InputError

# A unit needs this share of the time, and a stretch of time this share of the units.
LEAST_SHARE = 0.25
# Probes seldom start and stop together. Up to this share of the time is cut off the ends, which saves a mask.
TRIMMED_SHARE = 0.01
MASK_BINS = 1 << 15
# The units' gaps follow a target if they correlate this well, or this many deviations better than their shifts.
PLAIN_CORRELATION, PLAIN_DEVIATIONS = 0.7, 5
COMPARED_PIECES = 4000
FILL_NOTE = (
    "Some units were unobserved for part of the time. Those counts are never scored, "
    "and the model gets random draws at the unit's training mean in their place."
)


def _own(recording: Recording, units: np.ndarray) -> dict[int, np.ndarray]:
    return {unit: recording.unit_observed[unit] for unit in units.tolist() if unit in recording.unit_observed}


def _census(recording: Recording, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Stretches that tile the observed time, and how many of the units were observed in each."""
    own = _own(recording, units)
    edges = np.concatenate([recording.observed, *own.values()])
    weights = np.ones(len(edges))
    weights[: len(recording.observed)] = len(units) - len(own)
    times, places = np.unique(edges.reshape(-1), return_inverse=True)
    changes = np.bincount(places, np.column_stack([weights, -weights]).reshape(-1))
    return np.column_stack([times[:-1], times[1:]]), np.cumsum(changes)[:-1]


def _time_with(recording: Recording, units: np.ndarray, least: float) -> np.ndarray:
    """When at least so many of the units were observed."""
    if not _own(recording, units):
        return recording.observed
    stretches, counts = _census(recording, units)
    return intervals.intersect(recording.observed, intervals.merge(stretches[counts >= least]))


def choose(recording: Recording, units: np.ndarray, *, fill: bool) -> tuple[np.ndarray, np.ndarray]:
    """The units and the time to use. Without `fill`, every one of those units was observed for all of that time."""
    if not _own(recording, units):
        return units, recording.observed
    kept, observed = (_mostly_observed if fill else _wholly_observed)(recording, units)
    if len(kept) < len(units):
        lost = f"{len(units) - len(kept)} of {len(units)} units"
        recording.notes.append(f"{lost} are left out: they were observed for too little of it.")
    _note_lost_time(recording, observed)
    return kept, observed


def time_for_model(recording: Recording, units: np.ndarray, *, fill: bool) -> np.ndarray:
    """A unit that wasn't observed mustn't pass for a silent one, so without `fill` the model needs all its units."""
    observed = _time_with(recording, units, len(units) * (LEAST_SHARE if fill else 1))
    if len(recording.observed) and not len(observed):
        lacking = recording.units.index[list(_own(recording, units))]
        raise InputError(
            f"has no time in which {'enough' if fill else 'all'} of the model's units were observed ({len(lacking)} "
            f"have gaps: {', '.join(lacking[:5])}). Fit the model to the others with `train --init-from`."
        )
    _note_lost_time(recording, observed)
    return observed


def _note_lost_time(recording: Recording, observed: np.ndarray) -> None:
    if (lost := intervals.duration(recording.observed) - intervals.duration(observed)) > 1e-6:
        recording.notes.append(f"{lost:.4g} s are left out, because only some of the units were observed then.")


def _wholly_observed(recording: Recording, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Units are added from the longest observed down, and the set that keeps the most unit-seconds wins."""
    own = _own(recording, units)
    order = sorted(own, key=lambda unit: -intervals.duration(own[unit]))
    always = len(units) - len(own)
    common = observed = recording.observed
    best, added = always * intervals.duration(common), 0
    for count, unit in enumerate(order, 1):
        common = intervals.intersect(common, own[unit])
        if (kept := (always + count) * intervals.duration(common)) >= best:
            best, added, observed = kept, count, common
    return np.setdiff1d(units, order[added:]), observed


def _mostly_observed(recording: Recording, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    stretches, counts = _census(recording, units)
    if not counts.any():
        return units, intervals.NONE
    # The median by unit-seconds is moved neither by one unit that was observed for long, nor by many seen briefly.
    usual = np.quantile(counts, 0.5, weights=counts * (stretches[:, 1] - stretches[:, 0]), method="inverted_cdf")
    observed = _time_with(recording, units, LEAST_SHARE * usual)
    own = (recording.unit_observed.get(unit, observed) for unit in units.tolist())
    seconds = np.array([intervals.duration(intervals.intersect(one, observed)) for one in own])
    kept = units[seconds >= LEAST_SHARE * seconds.max()]
    observed, common = (
        intervals.intersect(observed, _time_with(recording, kept, 1)),
        _time_with(recording, kept, len(kept)),
    )
    only_ends = len(intervals.clip(common, observed)[0]) == len(observed)
    trim = only_ends and intervals.duration(common) >= (1 - TRIMMED_SHARE) * intervals.duration(observed)
    return kept, common if trim else observed


def has_gaps(recording: Recording, units: np.ndarray, rows: Segments) -> bool:
    lengths = rows.bins * recording.bin_size
    return not all(intervals.covers(own, rows.starts, lengths).all() for own in _own(recording, units).values())


def masks(recording: Recording, units: np.ndarray, rows: Segments) -> Iterator[np.ndarray]:
    """Each row's (bins, units) flags: whether the unit was observed for all of the bin."""
    owners, places = intervals.repeat(rows.bins)
    starts = rows.starts[owners] + places * recording.bin_size

    def chunk(first: int) -> np.ndarray:
        part = starts[first : first + MASK_BINS]
        flags = np.ones((len(units), len(part)), bool)
        for place, unit in enumerate(units.tolist()):
            if unit in recording.unit_observed:
                flags[place] = intervals.covers(recording.unit_observed[unit], part, recording.bin_size)
        return flags.T

    return cut_rows(map(chunk, range(0, len(starts), MASK_BINS)), np.cumsum(rows.bins) - rows.bins, rows.bins)


def mean_counts(recording: Recording, rows: Segments, scratch: Path | None) -> np.ndarray:
    """Every unit's mean over the bins of these rows in which it was observed, or NaN if there are none."""
    units = np.arange(len(recording.units))
    sums, bins = np.zeros((2, len(units)))
    counts = recording.activity.rows(rows.starts, rows.bins, recording.bin_size, scratch)
    for row, mask in zip(counts, masks(recording, units, rows), strict=True):
        sums += row.sum(axis=0, where=mask)
        bins += mask.sum(axis=0)
    return sums / np.where(bins > 0, bins, np.nan)


def fillable(units: np.ndarray, means: np.ndarray, notes: list[str]) -> np.ndarray:
    """Those of the units that have a training mean."""
    kept = units[np.isfinite(means[units])]
    if not len(kept):
        raise InputError("has no unit that was observed for a whole bin of its training split. Lower data.bin_size.")
    if len(kept) < len(units):
        notes.append(f"{len(units) - len(kept)} of {len(units)} units are left out: no training bin has them.")
    return kept


def filled(
    counts: Iterable[np.ndarray], observed: Iterable[np.ndarray], means: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """A constant would stand out from real counts far more than Poisson draws do."""
    for row, mask in zip(counts, observed, strict=True):
        whole = row.astype(np.int64)
        whole[~mask] = random.poisson(np.broadcast_to(means, mask.shape)[~mask])
        yield whole


def gaps_follow_targets(recording: Recording, units: np.ndarray, rows: Segments, targets: Targets) -> bool:
    """Whether a target can be told from which units were observed. No filling of the gaps would hide that."""
    size, step = recording.bin_size, -(-int(rows.bins.sum()) // COMPARED_PIECES)
    own = _own(recording, units).values()
    for name, one in targets.items():
        pieces = rows if one.target.per_trial else rows.cut(step, 1, size)
        seen = np.column_stack([intervals.covers(spans, pieces.starts, pieces.bins * size) for spans in own])
        masks, values = (
            np.nan_to_num(standardised(columns))
            for columns in (np.column_stack([seen, seen.mean(1)]), target_columns(pieces, recording, {name: one})[0][0])
        )
        spectra, strength = fft.rfft(masks, axis=0), np.zeros(len(pieces))
        for column in fft.rfft(values, axis=0).conj().T:
            squares = np.square(fft.irfft(spectra * column[:, None], len(pieces), axis=0) / len(pieces))
            strength += squares.sum(1)
            if squares[0].max(initial=0) > PLAIN_CORRELATION**2:
                return True
        if len(pieces) > 1 and strength[0] > strength[1:].mean() + PLAIN_DEVIATIONS * strength[1:].std():
            return True
    return False
