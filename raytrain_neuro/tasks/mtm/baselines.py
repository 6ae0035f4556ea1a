"""Classical models of one session, which get the same masked batches as the network."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize

from raytrain_neuro.data.store import SessionData
from raytrain_neuro.metrics.poisson import BitsPerSpike, fast_exp
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch, square_roots
from raytrain_neuro.models.statistics import ObservedCounts, climb, even_sample, principal_axes, smooth
from raytrain_neuro.models.unit_terms import PRIOR_SPIKES, history_filters

Settings = tuple[float, ...]
# From `_roots` and each unit's own regressors to log-rates.
GlmFit = Callable[[torch.Tensor, Sequence[torch.Tensor]], torch.Tensor]
# Where the trial average's settings start: smoothing in bins, and how many spikes' worth of evidence its mean is.
AVERAGE_START, AVERAGE_FACTORS = (2.0, 5.0), (2, 4)
# Where the GLM's start: smoothing in bins, the number of principal components, and the penalty on their weights.
START, FACTORS = (3.0, 24.0, 15.0), (2, 2, 4)
# A change of setting must gain this many bits per spike.
LEAST_GAIN = 2e-4
# Settings that are chosen on fewer units suit those alone.
FEWEST_UNITS = 16
HISTORY_BINS = (1.0, 5.0, 25.0)
# On the weights of a unit's own history and trial average. Choosing it too gained nothing.
OWN_PENALTY = 15.0
HIGHEST_LOG_RATE = 8.0


def best_settings(score: Callable[..., float], start: Settings, factors: Sequence[int]) -> Settings:
    """Multiplies or divides one setting at a time by its factor, for as long as that gains."""
    grids = [[one / factor**power for power in range(-30, 31)] for one, factor in zip(start, factors, strict=True)]
    return climb(score, *grids, least_gain=LEAST_GAIN)[0]


def _log_rates(shared: torch.Tensor, own: Sequence[torch.Tensor], weights: torch.Tensor) -> torch.Tensor:
    total = shared @ weights[: shared.shape[-1]]
    for regressor, weight in zip(own, weights[shared.shape[-1] :], strict=True):
        total.addcmul_(regressor, weight)
    return total


def fit_poisson(
    shared: torch.Tensor, own: Sequence[torch.Tensor], targets: ObservedCounts, penalty: float, start: torch.Tensor
) -> torch.Tensor:
    """(regressors, units) weights by L-BFGS.

    Args:
        shared: (samples, features) regressors of every unit, after a column of ones, which has no penalty.
        own: (samples, units) regressors. Their weights are shrunk to a value that is common to all units, so a unit
            with few spikes gets the weights that suit the others.
    """

    def products(values: torch.Tensor) -> torch.Tensor:
        return torch.vstack([shared.T @ values, *((one * values).sum(0) for one in own)])

    # The parameters are each unit's differences from the common weights, and then a column of those.
    has_common = (torch.arange(len(start)) >= shared.shape[1])[:, None]

    def with_common(by_unit: torch.Tensor) -> torch.Tensor:
        return torch.hstack([by_unit, by_unit.sum(1, keepdim=True) * has_common])

    penalties = torch.where(has_common, OWN_PENALTY, penalty)
    penalties[0] = 1e-3
    drive = products(targets.counts)
    spikes = drive[0].clamp_(min=0.5)  # Half a spike keeps a silent unit's intercept finite.
    total = float(spikes.sum())
    squares = [shared.square().mean(0)[:, None].expand(-1, len(spikes)), *(one.square().mean(0) for one in own)]
    # On this scale the curvature is about 1 in every direction, so few steps are needed.
    scale = (total / (with_common(torch.vstack(squares) * spikes) + penalties)).sqrt()

    def parameters(scaled: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        parts = torch.from_numpy(scaled).float().view_as(scale) * scale
        return parts, parts[:, :-1] + parts[:, -1:]

    def loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        parts, weights = parameters(scaled)
        rates = fast_exp(_log_rates(shared, own, weights).clamp_(max=2 * HIGHEST_LOG_RATE))
        expected = products(rates if targets.observed is None else rates.mul_(targets.observed))
        value = expected[0].sum() - (drive * weights).sum() + (penalties * parts.square()).sum() / 2
        slope = with_common(expected - drive) + penalties * parts
        return float(value) / total, (slope * scale / total).double().numpy().ravel()

    common = start.mean(1, keepdim=True) * has_common
    first = (torch.hstack([start - common, common]) / scale).double().numpy().ravel()
    return parameters(minimize(loss, first, jac=True, method="L-BFGS-B", options={"ftol": 1e-5, "maxcor": 4}).x)[1]


def _history(counts: torch.Tensor, mean: torch.Tensor, first: int) -> list[torch.Tensor]:
    """For the bins from `first` on, logs of each unit's recent rate over its mean."""
    bins, logs = counts.shape[1], []
    for kernel in torch.from_numpy(history_filters(HISTORY_BINS, np.arange(bins)[first:], bins)).float():
        usual = kernel.sum(1, keepdim=True) * mean + PRIOR_SPIKES
        logs.append((kernel @ counts).add_(PRIOR_SPIKES).div_(usual).log2_().mul_(math.log(2)))
    # Differences are less correlated, which speeds the solver.
    for fast, slow in itertools.pairwise(logs):
        fast -= slow
    return logs


def _roots(counts: torch.Tensor, mask: Mask, smoothing: float) -> torch.Tensor:
    shown = counts[:, : mask.first_bin] if mask.first_bin else counts[..., ~mask.hidden[0, 0]]
    return square_roots(smooth(shown, smoothing, causal=bool(mask.first_bin)))


class _MaskedGlm:
    """Some windows under one mask, as a regression's (samples, ...) inputs and targets.

    The window's end alone would give too few forecasts, so there is one from each bin from `origin` on. Its target is
    the mean of the bins that are `ahead` of it, where 0 is the next.
    """

    def __init__(
        self,
        data: ObservedCounts,
        mean: torch.Tensor,
        courses: torch.Tensor | None,
        mask: Mask,
        origin: int,
        ahead: slice,
    ) -> None:
        first, bins = mask.first_bin, data.counts.shape[1]
        units = slice(None) if mask.units is None else torch.from_numpy(mask.units)

        def scored(values: torch.Tensor) -> torch.Tensor:
            if first:
                values = values[:, origin + 1 :].unfold(1, bins - first, 1)[..., ahead].mean(3)
            return values[..., units].expand(len(data.counts), -1, -1).flatten(0, 1)

        self.targets = ObservedCounts(scored(data.spikes), None if data.observed is None else scored(data.observed))
        self._own = [] if courses is None else [scored(courses)]
        self._own += [one.flatten(0, 1) for one in _history(data.counts[:, :first], mean, origin)] if first else []
        self._roots = lambda smoothing: _roots(data.counts, mask, smoothing)[:, origin:].flatten(0, 1)
        self._shared = torch.ones(len(self.targets.counts), 1)
        self._weights = F.pad(mean[units].log()[None], (0, 0, 0, len(self._own)))
        self._components: dict[tuple[float, int], tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}

    def fit(self, smoothing: float, count: float, penalty: float) -> GlmFit:
        """Each fit starts from the last one's rates."""
        count = math.ceil(count)
        key = smoothing, max(count, 2 * int(START[1]))  # More at once cost little, and the next step may want them.
        if key not in self._components:
            roots = self._roots(smoothing)
            centre = roots.mean(0)
            axes, spread = principal_axes(roots.sub_(centre), key[1])
            # They aren't whitened, so the penalty shrinks the weak ones most.
            projection = axes.T / spread[:1].clamp_min(1e-4)
            self._components[key] = centre, projection, roots @ projection
        centre, projection, components = self._components[key]
        shared = F.pad(components[:, :count], (1, 0), value=1.0)
        start, own_start = self._weights.split([self._shared.shape[1], len(self._own)])
        start = (shared.T @ self._shared) / (shared.square().sum(0)[:, None] + 1e-3) @ start
        weights = fit_poisson(shared, self._own, self.targets, penalty, torch.vstack([start, own_start]))
        self._shared, self._weights = shared, weights

        def log_rates(roots: torch.Tensor, own: Sequence[torch.Tensor]) -> torch.Tensor:
            inputs = F.pad((roots - centre) @ projection[:, :count], (1, 0), value=1.0)
            return _log_rates(inputs, own, weights).clamp_(max=HIGHEST_LOG_RATE)

        return log_rates

    def log_likelihood(self, fit: GlmFit, smoothing: float) -> float:
        logs, observed = fit(self._roots(smoothing), self._own), self.targets.observed
        return float((self.targets.counts * logs - fast_exp(logs) * (1 if observed is None else observed)).sum())


class SmoothedGlm:
    """A GLM on principal components of the visible counts, a unit's trial average and, in a forecast, its own past.

    Args:
        courses: Where windows are trials, (windows + 1, bins, units) logs of the trial average: for each training
            window without that window, and last for any other.
    """

    def __init__(self, train: ObservedCounts, mean: torch.Tensor, courses: torch.Tensor | None) -> None:
        self._training = partial(_MaskedGlm, train, mean, None if courses is None else courses[:-1])
        self._mean, self._course = mean, None if courses is None else courses[-1:]
        self.settings: dict[str, Settings] = {}
        self._fits: dict[tuple[Mask, int], GlmFit] = {}

    def choose_settings(self, val: ObservedCounts, masks: Sequence[Mask]) -> None:
        """Pick each mode's settings by the likelihood of validation windows, under the first of its masks."""
        for mode in dict.fromkeys(mask.mode for mask in masks):
            group = [mask for mask in masks if mask.mode == mode]
            units = np.cumsum([0 if mask.units is None else len(mask.units) for mask in group])
            self.settings[mode] = self._best(val, group[: np.searchsorted(units, FEWEST_UNITS) + 1])

    def _best(self, val: ObservedCounts, masks: Sequence[Mask]) -> Settings:
        training = [self._training(mask, 0, slice(None)) for mask in masks]
        held = [_MaskedGlm(val, self._mean, self._course, mask, mask.first_bin // 2, slice(None)) for mask in masks]
        spikes = max(1, sum(float(one.targets.counts.sum()) for one in held))
        shown = max(1, *(int((~mask.hidden[0, 0]).sum()) for mask in masks))

        @cache
        def bits_per_spike(smoothing: float, count: int, penalty: float) -> float:
            fits = zip(held, (one.fit(smoothing, count, penalty) for one in training), strict=True)
            return sum(one.log_likelihood(fit, smoothing) for one, fit in fits) / (math.log(2) * spikes)

        def score(smoothing: float, count: float, penalty: float) -> float:
            return bits_per_spike(smoothing, min(math.ceil(count), shown), penalty)

        return best_settings(score, (START[0], min(START[1], shown), START[2]), FACTORS)

    def _fit(self, mask: Mask, ahead: slice) -> GlmFit:
        if (mask, ahead.start) not in self._fits:
            self._fits[mask, ahead.start] = self._training(mask, 0, ahead).fit(*self.settings.get(mask.mode, START))
        return self._fits[mask, ahead.start]

    def __call__(self, masked: MaskedBatch) -> torch.Tensor:
        mask, first = masked.mask, masked.mask.first_bin
        roots = _roots(masked.counts, mask, self.settings.get(mask.mode, START)[0])
        course = [] if self._course is None else [masked.wanted(self._course)]
        if not first:
            return self._fit(mask, slice(None))(roots, course)
        history, bins = _history(masked.counts[:, :first], self._mean, first - 1), masked.counts.shape[1] - first
        # The past says less of later bins, so they have fits of their own: the next bin, then 2, then 4 and so on.
        spans = [slice(2**power - 1, min(2 ** (power + 1) - 1, bins)) for power in range(bins.bit_length())]
        parts = []
        for ahead in spans:
            latest = roots[:, -1:].expand(-1, ahead.stop - ahead.start, -1)
            parts.append(self._fit(mask, ahead)(latest, [one[:, ahead] for one in course] + history))
        return torch.cat(parts, 1)


class TrueRates:
    """Marks the simulator's own rates, which no model can beat but by luck."""


def trial_average(
    train: ObservedCounts, mean: torch.Tensor, settings: Settings, *, leave_out: bool = False
) -> torch.Tensor:
    """(1, bins, units): each unit's smoothed average over trials, shrunk to its mean.

    With `leave_out`, that comes last, after an average for each trial of all the others.
    """
    smoothing, prior_spikes = settings
    prior_trials = prior_spikes / (mean * train.counts.shape[1])

    def summed(values: torch.Tensor) -> torch.Tensor:
        total = values.sum(0, keepdim=True)
        return smooth(torch.cat([total - values, total]) if leave_out else total, smoothing)

    trials = summed(torch.ones_like(train.counts[..., :1]) if train.observed is None else train.observed)
    return (summed(train.spikes) + prior_trials * mean) / (trials + prior_trials)


def time_courses(train: ObservedCounts, mean: torch.Tensor, settings: Settings) -> torch.Tensor:
    """The GLM's regressor: the log of `trial_average` without each trial, less its level.

    That level falls as the trial's own count rises, so a GLM could read the answer from it.
    """
    logs = trial_average(train, mean, settings, leave_out=True).log_()
    return logs.sub_(logs.mean(1, keepdim=True))


def mtm_baselines(data: SessionData, masks: Sequence[Mask]) -> dict[str, Any]:
    train, mean = ObservedCounts.of(even_sample(data, "train")), torch.from_numpy(data.statistics()["mean"])
    val = ObservedCounts.of(even_sample(data, "val")) if data.session.rows["val"] else None

    def fixed(rates: torch.Tensor) -> Callable[[MaskedBatch], torch.Tensor]:
        return lambda masked: masked.wanted(rates.log().expand_as(masked.counts))

    def average_score(held: ObservedCounts, *settings: float) -> float:
        metric, rates = BitsPerSpike(len(mean)), trial_average(train, mean, settings)
        metric.update(rates.log().expand_as(held.counts), held.counts, observed=held.observed)
        return float(metric.bits_per_spike_nlb())

    models: dict[str, Any] = {"mean rate": fixed(mean[None])}
    courses = None
    if data.session.spikes.trials and data.extent("train").lengths.max() < 2 * train.counts.shape[1]:
        settings = best_settings(partial(average_score, val), AVERAGE_START, AVERAGE_FACTORS) if val else AVERAGE_START
        models["trial average"] = fixed(trial_average(train, mean, settings))
        courses = time_courses(train, mean, settings)
    glm = models["smoothing + GLM"] = SmoothedGlm(train, mean, courses)
    if val:
        glm.choose_settings(val, masks)
    return models | ({"ceiling": TrueRates()} if "true_rates" in data.session.columns else {})
