"""When a session of spike times was being recorded, where its file doesn't say."""

import numpy as np

from raytrain_neuro.data.spikes import intervals, limits
from raytrain_neuro.data.spikes.contents import Contents
from raytrain_neuro.data.spikes.times import SpikeTimes

# A silence of all units is a pause in the recording if it is this long, and this many spikes were due in it.
PAUSE_SECONDS, PAUSE_SPIKES = 5, 200
# The recording may reach as far past its outermost spikes as this many spikes take, or this long.
EDGE_SPIKES, EDGE_SECONDS = 10, 0.1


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
    observed = np.where(observed > last + limits.MAX_SECONDS, last, observed)
    return intervals.merge(np.where(observed < first - limits.MAX_SECONDS, first, observed)), stated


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
