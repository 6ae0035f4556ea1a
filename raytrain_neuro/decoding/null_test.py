"""Says which sessions' splits can support a claim, and tests a decoder on those against circular shifts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes.autocorrelation import autocorrelation, correlation_time, standardised
from raytrain_neuro.data.splits import TEST, TRAIN
from raytrain_neuro.decoding import shifts
from raytrain_neuro.decoding.results import TimedEstimates
from raytrain_neuro.decoding.targets import KINDS, targets_of
from raytrain_neuro.decoding.timeline import Sampling, Timeline, distances
from raytrain_neuro.messages import listed
from raytrain_neuro.training.outputs import Methods

# The fewest correlation times that a session must last, and that all sessions must last together.
FEWEST_BLOCKS, FEWEST_IN_ALL = 4, 8
# Training data must be at least this many correlation times from the test data. New splits are a whole one apart.
LEAST_GAP = 1 / 3
# Nor may the target be more correlated than this with itself at that distance.
MOST_CORRELATION = 0.35
# An interval's blocks last so many correlation times.
BLOCK_TIMES = 2
SHIFTED_SPIKES = "From a signal's decoded values we first subtracted the network's output for time-shifted spikes. "
HARRIS = "Harris KD (2020). Nonsense correlations in neuroscience. bioRxiv 2020.11.29.402719."


@dataclass(frozen=True)
class _Series:
    """One target of one session, evenly spaced, with NaN in the gaps between its splits.

    `places` has the place in `truths` of each of the timeline's samples, and `time` is in those places.
    """

    timeline: Timeline
    places: np.ndarray
    truths: np.ndarray
    time: float
    lengths_differ: bool

    @classmethod
    def of(cls, timeline: Timeline, *, by_trial: bool) -> "_Series":
        waits = np.diff(timeline.times)
        usual = np.median(waits) if len(waits) else 1
        # A pause longer than all that was recorded says no more than one that long.
        steps = np.where(np.diff(timeline.splits) != 0, np.rint(waits / usual).clip(1, len(waits) // 4 + 1), 1)
        places = np.r_[0, np.cumsum(steps)].astype(np.int64)
        truths = np.full((places[-1] + 1, timeline.values.shape[1]), np.nan)
        differ = by_trial and bool(np.ptp(timeline.bins))
        truths[places] = _without_length(timeline.values, timeline.bins) if differ else timeline.values
        return cls(timeline, places, truths, correlation_time(truths), differ)

    @property
    def independent(self) -> float:
        """How many independent blocks it has."""
        return len(self.places) / self.time

    def places_of(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these times have a known sample, and those samples' numbers."""
        _, own, given = np.intersect1d(self.timeline.times.round(5), times.round(5), return_indices=True)
        return given, own

    def leaks(self, fold: Timeline) -> bool:
        """Whether a fold's training data is so near to its test data that it tells of the target there."""
        train, test = (self.places[self.places_of(fold.times[fold.splits == one])[1]] for one in (TRAIN, TEST))
        gap, correlations = distances(test, train).min(initial=np.inf), autocorrelation(self.truths)
        # Past the first lag that isn't positive, a correlation comes from a cycle or from luck.
        lasting = np.minimum.accumulate(np.r_[correlations, 0])[int(min(gap, len(correlations)))]
        return bool(gap < LEAST_GAP * self.time or lasting > MOST_CORRELATION)

    def shifted(self, times: np.ndarray, estimates: np.ndarray) -> shifts.Shifted:
        given, own = self.places_of(times)
        estimates, tested = estimates[given].astype(np.float64), self.timeline[own]
        if self.lengths_differ:
            estimates = _without_length(estimates, tested.bins)
        return shifts.shifted(self.truths, self.places[own], estimates)


def _without_length(values: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """What is left of each trial's values, once a smooth function of its length is taken out."""
    design = np.vander(standardised(np.log(bins)[:, None]).sum(1), min(4, 1 + len(bins) // 8))
    known = np.isfinite(values)
    filled = np.where(known, values, np.nansum(values, 0) / known.sum(0).clip(1))
    return np.asarray(values - design @ np.linalg.lstsq(design, filled)[0])


class ShiftTest:
    """The `NullTest` of a decoder. It goes by the prepared data alone, whatever made its splits.

    Args:
        sessions: Each with its targets' timelines, for every fold.
        padded: A model sees all of each trial, and so its length.
    """

    def __init__(self, sessions: Sequence[tuple[Session, list[dict[str, Timeline]]]], *, padded: bool = True) -> None:
        self._folds, self._padded = len(sessions[0][1]) > 1, padded
        self._targets = targets_of(sessions[0][0])
        self._series: dict[str, dict[str, _Series]] = {}
        self._groups = {session.id: session.spikes.targets_digest or session.id for session, _ in sessions}
        self.left_out: dict[str, str] = {}
        self.blocks: dict[str, int] = {}
        for session, folds in sessions:
            self._add(session, folds)
        self.cannot_tell = self._cannot_tell()
        if self.cannot_tell and len(self._targets) > 1:
            self.cannot_tell += ". The scores mix all the targets, so decode the others in a run of their own"
        self.methods = Methods(
            "We tested the decoded values against circular shifts of the true ones over each whole session, which keep "
            "their autocorrelation (Harris 2020). The statistic was their correlation on the test data, after taking "
            "slow trends out of the true values, summed over sessions as z-scores. "
            + (SHIFTED_SPIKES if any(not target.per_trial for target in self._targets.values()) else "")
            + "The test was one-sided"
            + (", with Bonferroni's correction for the targets" if len(self._targets) > 1 else "")
            + (", and the null's spread was widened by √2 because folds share data." if self._folds else "."),
            [HARRIS],
        )

    def _add(self, known: Session, folds: list[dict[str, Timeline]]) -> None:
        session, series, blocks = known.id, {}, []
        for name, target in targets_of(known).items():
            each = [fold[name] for fold in folds]
            whole = Timeline.join([*(own[own.splits == TEST] for own in each), each[0]])
            one = series[name] = _Series.of(whole, by_trial=Sampling(known, target).by_trial)
            tested = np.sum(one.timeline.splits == TEST)
            blocks.append(int(tested / max(1, BLOCK_TIMES * (one.time - 1))))
            if self._padded and target.per_trial and one.lengths_differ:
                self.left_out[session] = f"its trials differ in length, which can give {name} away"
            elif (count := one.independent) < FEWEST_BLOCKS:
                self.left_out[session] = f"it has too few independent blocks of {name} (about {count:.0f})"
            elif any(map(one.leaks, each)):
                self.left_out[session] = (
                    f"{name} changes so slowly that its training and test data aren't independent: "
                    "it has too few independent blocks, or its splits interleave"
                )
            elif tested < 2:
                self.left_out[session] = f"its test split has under two values of {name}"
        if session not in self.left_out:
            self._series[session], self.blocks[session] = series, min(blocks)

    def _cannot_tell(self) -> str | None:
        if not self._series:
            return listed([f"in {session}, {why}" for session, why in self.left_out.items()], 3, "; ")
        for name in self._targets:
            if (count := sum(one[name].independent for one in self._series.values())) < FEWEST_IN_ALL:
                return f"there are too few independent blocks of {name} (about {count:.0f}) to tell decoding from drift"
        return None

    def results(self, estimates: Mapping[str, TimedEstimates]) -> dict[str, dict[str, float]]:
        found = {}
        for name in self._targets:
            ours, perfect = defaultdict(list), defaultdict(list)
            for session, series in self._series.items():
                if name in estimates.get(session, ()):
                    tested = (one := series[name]).timeline[one.timeline.splits == TEST]
                    ours[self._groups[session]].append(one.shifted(*estimates[session][name]))
                    perfect[self._groups[session]].append(one.shifted(tested.times, np.nan_to_num(tested.values)))
            p_value, least = (
                min(1, len(self._targets) * shifts.p_value(list(one.values()), folds=self._folds))
                for one in (ours, perfect)
            )
            correlation = float(np.mean([one.correlations[0] for group in ours.values() for one in group]))
            found[name] = {"correlation": correlation, "p_value": p_value, "least_p_value": least}
        return found

    def targets_of(self, score: str) -> list[str]:
        return [name for name, target in self._targets.items() if KINDS.get(score, target.kind) == target.kind]
