"""Ridge and logistic regression on lagged activity, with the time scale and penalty chosen on validation data."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from raytrain_neuro.data.spikes.targets import Target
from raytrain_neuro.tasks.decode.resampling import gaussian
from raytrain_neuro.tasks.decode.scores import scores_of
from raytrain_neuro.tasks.mtm.statistics import principal_axes

# From (windows, bins, features) and (windows, bins) of 1 where recorded, to a target's estimates.
Fit = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
TIME_SCALES = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8)
TRIAL_PIECES = (1, 2, 4, 8)
LAGS = 7
PENALTIES = (1e3, 1e2, 30, 10, 3, 1, 0.3, 0.1, 1e-2, 1e-3)
MOST_FEATURES, MOST_ROWS, MOST_LOGISTIC_ROWS, MOST_LOGISTIC_FEATURES = 100, 10_000, 3000, 300


@dataclass(frozen=True)
class Examples:
    """(windows, bins, features) `activity`, which bins were `recorded`, and one target's encoded `truths`."""

    activity: torch.Tensor
    recorded: torch.Tensor
    truths: torch.Tensor

    def shuffled(self) -> "Examples":
        order = torch.randperm(len(self.truths), generator=torch.Generator().manual_seed(0))
        return replace(self, truths=self.truths[order])


@dataclass(frozen=True)
class Problem:
    """One session's data for one target."""

    target: Target
    train: Examples
    val: Examples
    bin_size: float
    causal: bool = False

    def best(self, fits: Iterable[Fit]) -> Fit:
        def merit(fit: Fit) -> float:
            score = scores_of(self.target, fit(self.val.activity, self.val.recorded), self.val.truths).get(
                "d2", math.nan
            )
            return -math.inf if math.isnan(score) else score

        return max(fits, key=merit)

    def time_scales(self) -> list[float]:
        """In bins."""
        return sorted({min(max(0.5, scale / self.bin_size), self.train.activity.shape[1] / 4) for scale in TIME_SCALES})

    def standardiser(self, most: float = math.inf) -> Fit:
        """Centres and scales the features, and keeps their `most` leading components."""
        values = self.train.activity[self.train.recorded > 0]
        centre, variance = values.mean(0), values.var(0, correction=0)
        scale = (variance + 0.5 * variance.mean()).clamp_min(1e-12).rsqrt()
        if values.shape[1] <= most:
            return lambda activity, recorded: (activity - centre) * scale * recorded[..., None]
        smoothing = gaussian(
            torch.arange(bins := self.train.activity.shape[1]), bins, 0.1 / self.bin_size, causal=False
        )
        axes = principal_axes((smoothing[::3] @ (self.train.activity - centre) * scale).flatten(0, 1), int(most))[0]
        return lambda activity, recorded: (activity - centre) @ (axes * scale).T * recorded[..., None]


def _lagged(
    standardise: Fit, scale: float, causal: bool, activity: torch.Tensor, recorded: torch.Tensor
) -> torch.Tensor:
    bins = torch.arange(activity.shape[1])
    smoothed = gaussian(bins, len(bins), scale, causal=causal) @ standardise(activity, recorded)
    lags = (torch.arange(LAGS) - (LAGS - 1 if causal else LAGS // 2)) * max(1, round(1.5 * scale))
    return smoothed[:, (bins[:, None] + lags).clamp(0, len(bins) - 1)].flatten(2)


def _by_piece(standardise: Fit, pieces: int, activity: torch.Tensor, recorded: torch.Tensor) -> torch.Tensor:
    parts = zip(standardise(activity, recorded).tensor_split(pieces, 1), recorded.tensor_split(pieces, 1), strict=True)
    return torch.cat([values.sum(1) / seen.sum(1, keepdim=True).clamp_min(1) for values, seen in parts], dim=1)


def complete_rows(features: torch.Tensor, truths: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows = truths.flatten(0, -2).isfinite().all(1).nonzero()[:, 0]
    rows = rows[:: len(rows) // most + 1]
    return features.flatten(0, -2)[rows], truths.flatten(0, -2)[rows]


def _components(centred: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The (features, components) principal axes and their variances, smallest first, by the smaller Gram matrix."""
    wide = centred.shape[1] > len(centred)
    variances, axes = torch.linalg.eigh((centred @ centred.T if wide else centred.T @ centred).double() / len(centred))
    real = variances > 1e-6 * variances[-1]
    variances, axes = variances[real].float(), axes[:, real].float()
    return (centred.T @ axes / (variances * len(centred)).sqrt() if wide else axes), variances


def _weights(
    features: torch.Tensor, truths: torch.Tensor, classes: bool
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The weights and the bias for each penalty."""
    centre = features.mean(0)
    axes, variances = _components(features - centre)
    unit = float(variances.sum() / features.shape[1]) or 1.0
    present = truths.sum(0) > 0
    if not classes or present.sum() < 2 or not len(variances):
        products = ((features - centre) @ axes).T @ (truths - truths.mean(0)) / len(features)
        for penalty in PENALTIES:
            weights = axes @ (products / (variances + penalty * unit)[:, None])
            yield weights, truths.mean(0) - centre @ weights
        return
    from sklearn.linear_model import LogisticRegression  # Slow to import.

    axes = axes[:, -MOST_LOGISTIC_FEATURES:] / math.sqrt(unit)
    model = LogisticRegression(class_weight="balanced", warm_start=True, max_iter=100)
    for penalty in PENALTIES:
        with warnings.catch_warnings(action="ignore"):  # The weakest penalties needn't converge to lose.
            model.set_params(C=1 / (penalty * 0.2 * len(features))).fit((features - centre) @ axes, truths.argmax(1))
        weights, bias = torch.zeros(len(centre), len(present)), torch.where(present, 0.0, -20.0)
        fitted = present.nonzero()[-len(model.coef_) :, 0]  # Of two classes, only the second has weights.
        weights[:, fitted] = axes @ torch.from_numpy(model.coef_).float().T
        bias[fitted] = torch.from_numpy(model.intercept_).float()
        yield weights, bias - centre @ weights


def fit_linear(problem: Problem, *, shuffled: bool = False) -> Fit:
    """With `shuffled`, each window gets another's truths. In validation too, or tuning would pick out luck."""
    if shuffled:
        problem = replace(problem, train=problem.train.shuffled(), val=problem.val.shuffled())
    target, train, val = problem.target, problem.train, problem.val
    truths, classes = train.truths, target.kind == "class"
    designs: list[Fit]
    if target.per_trial:
        designs = [partial(_by_piece, problem.standardiser(), pieces) for pieces in TRIAL_PIECES]
    else:
        standardise = problem.standardiser(MOST_FEATURES)
        designs = [partial(_lagged, standardise, scale, problem.causal) for scale in problem.time_scales()]

    def estimates(weights: torch.Tensor, bias: torch.Tensor, features: torch.Tensor, _: object = None) -> torch.Tensor:
        return (features @ weights + bias).softmax(-1) if classes else features @ weights + bias

    def tuned(design: Fit) -> Fit:
        rows = complete_rows(
            design(train.activity, train.recorded), truths, MOST_LOGISTIC_ROWS if classes else MOST_ROWS
        )
        on_features = Problem(target, train, Examples(design(val.activity, val.recorded), val.recorded, val.truths), 0)
        fit = on_features.best(partial(estimates, *one) for one in _weights(*rows, classes))
        return lambda activity, recorded: fit(design(activity, recorded), recorded)

    if not shuffled:
        return problem.best(map(tuned, designs))
    chance = tuned(designs[len(designs) // 2])
    return lambda activity, recorded: chance(_rotated(activity), recorded)


def _rotated(activity: torch.Tensor) -> torch.Tensor:
    """Rotates each window's units by an amount of its own, because one shuffle's weights may be right by luck."""
    units = torch.arange(activity.shape[2])
    offsets = (activity[:, :1].square().round().long() * (units + 1)).sum(2, keepdim=True) % max(1, len(units) - 1) + 1
    return activity.gather(2, ((units + offsets) % len(units)).expand_as(activity))
