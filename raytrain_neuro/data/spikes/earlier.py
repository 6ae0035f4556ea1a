"""Places the splits of earlier runs on a recording's clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from raytrain_neuro.data.keys import keyed_generator
from raytrain_neuro.data.lineage import Lineage, Seen, equal_places, row_index
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.spikes import anchors, intervals
from raytrain_neuro.data.spikes.anchors import Spikes
from raytrain_neuro.data.spikes.counts import BinnedCounts
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.messages import InputError

# The first depends on the units' order. The second doesn't, but then very short trials are often alike.
TRIAL_HASHES = ("trials", "trials_in_any_unit_order")
# These only tell that it is the same recording, where trials are too short to hold an anchor.
UNIT_HASHES = "units_in_any_trial_order"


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
    content = anchors.take(Spikes.of(activity))
    if isinstance(activity, BinnedCounts) and "clock_zero" in trials and len(trials) and recording.file_trials > 1:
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
        content[UNIT_HASHES] = of_units[activity.unit_spikes > anchors.LONG]
        content["trial_seconds"] = np.array(bins * activity.file_bin_size)
    return content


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
    size, found = spikes.bin_size, anchors.find(spikes, lineage.sessions)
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
            shift = shift if abs(shift) > max(size, old_size, anchors.TICK) / 4 else 0.0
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
