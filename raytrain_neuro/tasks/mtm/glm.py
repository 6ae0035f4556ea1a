"""The GLM baseline: a Poisson regression for each unit, fitted anew for each mask."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize

from raytrain_neuro.metrics.poisson import fast_exp
from raytrain_neuro.models.forecast import PRIOR_SPIKES
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch, square_roots
from raytrain_neuro.models.statistics import Counts, principal_axes, smooth

Settings = tuple[float, ...]
# Smoothing in bins, the number of principal components, and the penalty on their weights.
START, FACTORS = (3.0, 24.0, 15.0), (2, 2, 4)
# A change of setting must gain this many bits per spike.
LEAST_GAIN = 2e-4
# Settings that are chosen on fewer units suit those alone.
FEWEST_UNITS = 16
HISTORY_BINS = (1.0, 5.0, 25.0)
# On the weights of a unit's own history and trial average. Choosing it too gained nothing.
OWN_PENALTY = 15.0
HIGHEST_LOG_RATE = 8.0


def best_settings(score: Callable[[Settings], float], start: Settings, factors: Sequence[int]) -> Settings:
    """Multiplies or divides one setting at a time by its factor, until no such step gains. So the grid has no edge."""
    score, best, before = cache(score), start, None
    while best != before:
        before = best
        for at, factor in enumerate(factors):
            for step in (1 / factor, factor):
                while score(best) + LEAST_GAIN < score(tried := (*best[:at], best[at] * step, *best[at + 1 :])):
                    best = tried
    return best


def _log_rates(shared: torch.Tensor, own: Sequence[torch.Tensor], weights: torch.Tensor) -> torch.Tensor:
    total = shared @ weights[: shared.shape[-1]]
    for regressor, weight in zip(own, weights[shared.shape[-1] :], strict=True):
        total.addcmul_(regressor, weight)
    return total


def fit_poisson(
    shared: torch.Tensor, own: Sequence[torch.Tensor], targets: Counts, penalty: float, start: torch.Tensor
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
    lags = torch.arange(counts.shape[1])[first:, None] - torch.arange(counts.shape[1])
    logs = []
    for constant in HISTORY_BINS:
        kernel = (-lags.abs() / constant).clamp_min(-30).exp() * (lags >= 0)
        usual = kernel.sum(1, keepdim=True) * mean + PRIOR_SPIKES
        logs.append((kernel @ counts).add_(PRIOR_SPIKES).div_(usual).log2_().mul_(math.log(2)))
    # Differences are less correlated, which speeds the solver.
    for fast, slow in itertools.pairwise(logs):
        fast -= slow
    return logs


def _roots(counts: torch.Tensor, mask: Mask, smoothing: float) -> torch.Tensor:
    shown = counts[:, : mask.first_bin] if mask.first_bin else counts[..., ~mask.hidden[0, 0]]
    return square_roots(smooth(shown, smoothing, past_only=bool(mask.first_bin)))


@dataclass(frozen=True)
class _Fit:
    """`centre` and `projection` give the principal components of `_roots`."""

    smoothing: float
    centre: torch.Tensor
    projection: torch.Tensor
    weights: torch.Tensor

    def log_rates(self, roots: torch.Tensor, own: Sequence[torch.Tensor]) -> torch.Tensor:
        shared = F.pad((roots - self.centre) @ self.projection, (1, 0), value=1.0)
        return _log_rates(shared, own, self.weights).clamp_(max=HIGHEST_LOG_RATE)


class _Samples:
    """Some windows under a mask, as a regression's (samples, ...) inputs and targets.

    The window's end alone would give too few forecasts, so there is one from each bin from `origin` on. Its target is
    the mean of the bins that are `ahead` of it, where 0 is the next.
    """

    def __init__(
        self, data: Counts, mean: torch.Tensor, courses: torch.Tensor | None, mask: Mask, origin: int, ahead: slice
    ) -> None:
        self._counts, self._mask, self._origin = data.counts, mask, origin
        first, bins = mask.first_bin, data.counts.shape[1]
        units = slice(None) if mask.units is None else torch.from_numpy(mask.units)

        def scored(values: torch.Tensor) -> torch.Tensor:
            if first:
                values = values[:, origin + 1 :].unfold(1, bins - first, 1)[..., ahead].mean(3)
            return values[..., units].expand(len(data.counts), -1, -1).flatten(0, 1)

        self.targets = Counts(scored(data.spikes), None if data.observed is None else scored(data.observed))
        self.own = [] if courses is None else [scored(courses)]
        self.own += [one.flatten(0, 1) for one in _history(data.counts[:, :first], mean, origin)] if first else []
        self.means = mean[units]

    def roots(self, smoothing: float) -> torch.Tensor:
        return _roots(self._counts, self._mask, smoothing)[:, self._origin :].flatten(0, 1)

    def log_likelihood(self, fit: _Fit) -> float:
        logs, observed = fit.log_rates(self.roots(fit.smoothing), self.own), self.targets.observed
        return float((self.targets.counts * logs - fast_exp(logs) * (1 if observed is None else observed)).sum())


class _Regression:
    """Fits to the same samples, each of which starts from the last one's rates."""

    def __init__(self, samples: _Samples) -> None:
        self._samples = samples
        self._shared = torch.ones(len(samples.targets.counts), 1)
        self._weights = F.pad(samples.means.log()[None], (0, 0, 0, len(samples.own)))
        self._components: dict[tuple[float, int], tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}

    def fit(self, settings: Settings) -> _Fit:
        smoothing, count, penalty = settings[0], math.ceil(settings[1]), settings[2]
        key = smoothing, max(count, 2 * int(START[1]))  # More at once cost little, and the next step may want them.
        if key not in self._components:
            roots = self._samples.roots(smoothing)
            centre = roots.mean(0)
            axes, spread = principal_axes(roots.sub_(centre), key[1])
            # They aren't whitened, so the penalty shrinks the weak ones most.
            projection = axes.T / spread[:1].clamp_min(1e-4)
            self._components[key] = centre, projection, roots @ projection
        centre, projection, components = self._components[key]
        shared = F.pad(components[:, :count], (1, 0), value=1.0)
        start, own = self._weights.split([self._shared.shape[1], len(self._samples.own)])
        start = (shared.T @ self._shared) / (shared.square().sum(0)[:, None] + 1e-3) @ start
        self._weights = fit_poisson(
            shared, self._samples.own, self._samples.targets, penalty, torch.vstack([start, own])
        )
        self._shared = shared
        return _Fit(smoothing, centre, projection[:, :count], self._weights)


class SmoothedGlm:
    """A GLM on principal components of the visible counts, a unit's trial average and, in a forecast, its own past.

    Args:
        courses: Where windows are trials, (windows + 1, bins, units) logs of the trial average: for each training
            window without that window, and last for any other.
    """

    def __init__(self, train: Counts, mean: torch.Tensor, courses: torch.Tensor | None) -> None:
        self._samples = partial(_Samples, train, mean, None if courses is None else courses[:-1])
        self._mean, self._course = mean, None if courses is None else courses[-1:]
        self.settings: dict[str, Settings] = {}
        self._fits: dict[tuple[Mask, int], _Fit] = {}

    def choose_settings(self, val: Counts, masks: Sequence[Mask]) -> None:
        """Pick each mode's settings by the likelihood of validation windows, under the first of its masks."""
        for mode in dict.fromkeys(mask.mode for mask in masks):
            group = [mask for mask in masks if mask.mode == mode]
            units = np.cumsum([0 if mask.units is None else len(mask.units) for mask in group])
            self.settings[mode] = self._best(val, group[: np.searchsorted(units, FEWEST_UNITS) + 1])

    def _best(self, val: Counts, masks: Sequence[Mask]) -> Settings:
        every = slice(None)
        regressions = [_Regression(self._samples(mask, 0, every)) for mask in masks]
        held = [_Samples(val, self._mean, self._course, mask, mask.first_bin // 2, every) for mask in masks]
        spikes = max(1, sum(float(one.targets.counts.sum()) for one in held))
        shown = max(1, *(int((~mask.hidden[0, 0]).sum()) for mask in masks))

        @cache
        def score(*settings: float) -> float:
            fits = [regression.fit(settings) for regression in regressions]
            return sum(map(_Samples.log_likelihood, held, fits)) / (math.log(2) * spikes)

        start = (START[0], min(START[1], shown), START[2])
        return best_settings(lambda one: score(one[0], min(math.ceil(one[1]), shown), one[2]), start, FACTORS)

    def _fit(self, mask: Mask, ahead: slice) -> _Fit:
        if (mask, ahead.start) not in self._fits:
            regression = _Regression(self._samples(mask, 0, ahead))
            self._fits[mask, ahead.start] = regression.fit(self.settings.get(mask.mode, START))
        return self._fits[mask, ahead.start]

    def __call__(self, masked: MaskedBatch) -> torch.Tensor:
        mask, first = masked.mask, masked.mask.first_bin
        roots = _roots(masked.counts, mask, self.settings.get(mask.mode, START)[0])
        course = [] if self._course is None else [masked.wanted(self._course)]
        if not first:
            return self._fit(mask, slice(None)).log_rates(roots, course)
        history, bins = _history(masked.counts[:, :first], self._mean, first - 1), masked.counts.shape[1] - first
        # The past says less of later bins, so they have fits of their own: the next bin, then 2, then 4 and so on.
        spans = [slice(2**power - 1, min(2 ** (power + 1) - 1, bins)) for power in range(bins.bit_length())]
        parts = []
        for ahead in spans:
            latest = roots[:, -1:].expand(-1, ahead.stop - ahead.start, -1)
            parts.append(self._fit(mask, ahead).log_rates(latest, [one[:, ahead] for one in course] + history))
        return torch.cat(parts, 1)
