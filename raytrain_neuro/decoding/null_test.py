"""Says which sessions can support a claim, and tests a decoder on those against circular shifts (Harris 2020)."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.ndimage import uniform_filter1d
from scipy.special import ndtr, ndtri

from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes import LEAST_VARIANCE, autocorrelation, correlation_time, moments, standardised
from raytrain_neuro.data.splits import TEST, TRAIN
from raytrain_neuro.decoding.estimates import SCORE_KINDS, targets_of
from raytrain_neuro.decoding.timeline import Sampling, Timeline, distances
from raytrain_neuro.messages import listed
from raytrain_neuro.training.outputs import Methods

# A result beats chance below this p-value.
LEVEL = 0.05

# The baseline that is beaten only if the null test says so.
CHANCE = "chance"

# By target: (samples,) times, and a model's (samples, columns) estimates for them.
TimedEstimates = Mapping[str, tuple[np.ndarray, np.ndarray]]
DRAWS = 9999
# A shift that puts more of the gaps in the test split than this allows has a noisier correlation than the real one.
LEAST_KNOWN = 0.8
# What changes more slowly than this is taken out of the true values, since drift can carry it across any gap. It is the
# longest of so many samples, so many correlation times, and this share of the session.
TREND_SAMPLES, TREND_TIMES, TREND_SHARE = 15, 6, 0.05
# Each fold's model has learnt from the others' test data, which can double the variance of a score under the null.
FOLDS_SPREAD = 2**0.5
# If more than this share of the shifts give back the same values, as in a fixed cycle, the values are also played
# faster and slower. That asks whether the spikes follow this rhythm better than they follow nearby ones.
MOST_REPEATS, SPEEDS = 0.01, np.geomspace(2 / 3, 3 / 2, 24)

# The fewest correlation times that a session must last, and that all sessions must last together.
FEWEST_BLOCKS, FEWEST_IN_ALL = 4, 8

# Training data must be at least this many correlation times from the test data. New splits are a whole one apart.
LEAST_GAP = 1 / 3

# Nor may the target be more correlated than this with itself at that distance.
MOST_CORRELATION = 0.35

# An interval's blocks last so many correlation times.
BLOCK_TIMES = 2

SHIFTED_SPIKES = "From a signal's decoded values we first subtracted the network's output for time-shifted spikes. "
BONFERRONI = ", with Bonferroni's correction for the targets"
HARRIS = "Harris KD (2020). Nonsense correlations in neuroscience. bioRxiv 2020.11.29.402719."
WESTFALL_YOUNG = "Westfall PH, Young SS (1993). Resampling-Based Multiple Testing. Wiley."


@dataclass(frozen=True)
class ShiftedCorrelations:
    """One session's `correlations` under each shift, starting with none. `shifts` are their sorted shares of all."""

    correlations: np.ndarray
    shifts: np.ndarray


def _by_column(placed: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(shifts, columns) sums of products, for each circular shift of `values` and then of `values` reversed in time."""
    first, second = fft.rfft(placed, axis=0).conj(), fft.rfft(values, axis=0)
    return np.concatenate([fft.irfft(first * one, len(values), axis=0) for one in (second, second.conj())])


def _summed(placed: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.asarray(_by_column(placed, values).sum(1))


def shifted_correlations(truths: np.ndarray, places: np.ndarray, estimates: np.ndarray) -> ShiftedCorrelations:
    """`truths` is the whole session's (samples, columns), and `estimates` are for these places in it."""
    centre, scale = moments(truths)
    truths, estimates = ((one - centre)[:, scale > 0] / scale[scale > 0] for one in (truths, estimates))
    width = round(max(TREND_SAMPLES, TREND_TIMES * correlation_time(truths), TREND_SHARE * len(truths))) | 1
    values, known = np.nan_to_num(truths), np.isfinite(truths).astype(float)
    sums, weights = (uniform_filter1d(one, width, axis=0, mode="constant") for one in (values, known))
    detrended = (values - sums / weights.clip(1e-9)) * known

    tested, placed = np.zeros((2, *truths.shape))
    tested[places] = known[places]
    # Test samples that are more than a trend's width apart are centred separately.
    for run in np.split(np.arange(len(places)), np.flatnonzero(np.diff(places) > width) + 1):
        placed[places[run]] = (estimates[run] - estimates[run].mean(0)) * tested[places[run]]

    def compared(decoded: np.ndarray, order: np.ndarray) -> np.ndarray:
        """For each shift of the true values in this order: the correlation, the values known, and their variance."""
        norms = _summed(decoded**2, known[order]).clip(0) * _summed(tested, detrended[order] ** 2).clip(0)
        entries = _summed(tested, known[order]).clip(1e-9)
        means = np.square(_by_column(tested, values[order])).sum(1) * max(1, truths.shape[1]) / entries
        variances = (_summed(tested, values[order] ** 2) - means) / entries
        return np.stack([_summed(decoded, detrended[order]) / np.sqrt(norms.clip(1e-12)), entries, variances])

    found = compared(placed, order := np.arange(len(truths)))
    if np.sum(compared(detrended * tested, order)[0, 1:] > 0.99) > MOST_REPEATS * found.shape[1]:
        played = (compared(placed, (order * speed).astype(int) % len(order)) for speed in SPEEDS)
        found = np.hstack([found[:, :1], *played])
    correlations, entries, variances = found
    # The test split was placed where the target varies, so only a shift that varies there could be the real one.
    least = LEAST_VARIANCE if variances[0] >= LEAST_VARIANCE else variances[0] / 2
    usable = np.flatnonzero((entries >= LEAST_KNOWN * entries[0]) & (variances >= min(least, variances[0])))
    return ShiftedCorrelations(correlations[usable].round(9), usable / len(correlations))


# A statistic, and its value under each draw of shifts.
Null = tuple[float, np.ndarray]


def _null(groups: Iterable[Sequence[ShiftedCorrelations]]) -> Null:
    """The sessions of a group have the same true values, so they are shifted together. A group may be empty."""
    observed, null = 0.0, np.zeros(DRAWS)
    for number, group in ((number, group) for number, group in enumerate(groups) if group):
        # Evenly over the shifts and in a random order, so that one session's p-value has no sampling error.
        drawn = group[0].shifts[keyed_generator("shifts", number).permutation(DRAWS) * len(group[0].shifts) // DRAWS]
        for one in group:
            scores = (one.correlations - one.correlations.mean()) / max(one.correlations.std(), 1e-9)
            observed, null = observed + scores[0], null + scores[np.searchsorted(one.shifts, drawn) % len(scores)]
    return observed, null


def _above(null: np.ndarray, threshold: float) -> float:
    return float((1 + np.sum(null >= threshold - 1e-9)) / (1 + DRAWS))


def p_value(observed: float, null: np.ndarray, *, folds: bool = False) -> float:
    """One-sided."""
    if not folds:
        return _above(null, observed)
    # Both are right for a normal null. The first isn't held up by the smallest shifts, nor the second by few shifts.
    return min(float(ndtr(ndtri(_above(null, observed)) / FOLDS_SPREAD)), _above(null, observed / FOLDS_SPREAD))


def shift_p_value(groups: Iterable[Sequence[ShiftedCorrelations]], *, folds: bool = False) -> float:
    return p_value(*_null(groups), folds=folds)


def corrected_p_values(nulls: Sequence[Null], *, folds: bool = False) -> list[float]:
    """For tests under the same draws: how often the largest of those that are no stronger reaches each one."""
    scaled = [(observed / (spread := max(null.std(), 1e-9)), null / spread) for observed, null in nulls]
    order, largest, found = (
        np.argsort([observed for observed, _ in scaled]),
        np.full(DRAWS, -np.inf),
        np.ones(len(nulls)),
    )
    for place in order:
        largest = np.maximum(largest, scaled[place][1])
        found[place] = _above(largest, scaled[place][0] / (FOLDS_SPREAD if folds else 1))
    found[order[::-1]] = np.maximum.accumulate(found[order[::-1]])
    return list(map(float, found))


class _TargetSeries:
    """One target of one session, evenly spaced as `truths`, with NaN in the gaps between its splits.

    `places` has the place in `truths` of each of the timeline's samples, and `time` is the correlation time in those.
    """

    def __init__(self, timeline: Timeline, *, by_trial: bool) -> None:
        waits = np.diff(timeline.times)
        usual = np.median(waits) if len(waits) else 1
        # A pause longer than all that was recorded says no more than one that long.
        steps = np.where(np.diff(timeline.splits) != 0, np.rint(waits / usual).clip(1, len(waits) // 4 + 1), 1)
        self.timeline, self.places = timeline, np.r_[0, np.cumsum(steps)].astype(np.int64)
        self.lengths_differ = by_trial and bool(np.ptp(timeline.bins))
        self.truths = np.full((self.places[-1] + 1, timeline.values.shape[1]), np.nan)
        self.truths[self.places] = self._without_length(timeline.values, timeline.bins)
        self.time = correlation_time(self.truths)
        self.independent_blocks = len(self.places) / self.time

    def _without_length(self, values: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """What is left of each trial's values, once a smooth function of its length is taken out."""
        if not self.lengths_differ:
            return values
        design = np.vander(standardised(np.log(bins)[:, None]).sum(1), min(4, 1 + len(bins) // 8))
        known = np.isfinite(values)
        filled = np.where(known, values, np.nansum(values, 0) / known.sum(0).clip(1))
        return np.asarray(values - design @ np.linalg.lstsq(design, filled)[0])

    def _matching(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The timeline's samples that are at these times, and which of the times those are."""
        return np.intersect1d(self.timeline.times.round(5), times.round(5), return_indices=True)[1:]

    def leaks(self, fold: Timeline) -> bool:
        """Whether a fold's training data is so near to its test data that it tells of the target there."""
        train, test = (self.places[self._matching(fold.times[fold.splits == one])[0]] for one in (TRAIN, TEST))
        gap, correlations = distances(test, train).min(initial=np.inf), autocorrelation(self.truths)
        # Past the first lag that isn't positive, a correlation comes from a cycle or from luck.
        lasting = np.minimum.accumulate(np.r_[correlations, 0])[int(min(gap, len(correlations)))]
        return bool(gap < LEAST_GAP * self.time or lasting > MOST_CORRELATION)

    def shifted(self, times: np.ndarray, estimates: np.ndarray) -> ShiftedCorrelations:
        own, given = self._matching(times)
        estimates = self._without_length(estimates[given].astype(np.float64), self.timeline.bins[own])
        return shifted_correlations(self.truths, self.places[own], estimates)


class ShiftTest:
    """A decoder's test against chance. It goes by the prepared data alone, whatever made its splits.

    Args:
        sessions: Each with its targets' timelines, for every fold.
        padded: A model sees all of each trial, and so its length.
    """

    def __init__(self, sessions: Sequence[tuple[Session, list[dict[str, Timeline]]]], *, padded: bool = True) -> None:
        self._folds, self._padded = len(sessions[0][1]) > 1, padded
        self._targets = targets_of(sessions[0][0])
        self._series: dict[str, dict[str, _TargetSeries]] = {}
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
            + (BONFERRONI if len(self._targets) > 1 else "")
            + (", and the null's spread was widened by √2 because folds share data." if self._folds else "."),
            [HARRIS],
        )

    def _add(self, known: Session, folds: list[dict[str, Timeline]]) -> None:
        session, series, blocks = known.id, {}, []
        for name, target in targets_of(known).items():
            each = [fold[name] for fold in folds]
            whole = Timeline.join([*(own[own.splits == TEST] for own in each), each[0]])
            one = series[name] = _TargetSeries(whole, by_trial=Sampling(known, target).by_trial)
            tested = np.sum(one.timeline.splits == TEST)
            blocks.append(int(tested / max(1, BLOCK_TIMES * (one.time - 1))))
            if self._padded and target.per_trial and one.lengths_differ:
                self.left_out[session] = f"its trials differ in length, which can give {name} away"
            elif (count := one.independent_blocks) < FEWEST_BLOCKS:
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
            if (count := sum(one[name].independent_blocks for one in self._series.values())) < FEWEST_IN_ALL:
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
            reached, least = (
                min(1, len(self._targets) * shift_p_value(list(one.values()), folds=self._folds))
                for one in (ours, perfect)
            )
            correlation = float(np.mean([one.correlations[0] for group in ours.values() for one in group]))
            found[name] = {"correlation": correlation, "p_value": reached, "least_p_value": least}
        return found

    def null(self, name: str, estimates: Mapping[str, TimedEstimates]) -> Null:
        """For one target. A session gets the same shifts, whichever others have estimates."""
        groups: dict[object, list[ShiftedCorrelations]] = {group: [] for group in self._groups.values()}
        for session in (session for session in self._series if session in estimates):
            groups[self._groups[session]].append(self._series[session][name].shifted(*estimates[session][name]))
        return _null(groups.values())

    def targets_of(self, score: str) -> list[str]:
        return [name for name, target in self._targets.items() if SCORE_KINDS.get(score, target.kind) == target.kind]
