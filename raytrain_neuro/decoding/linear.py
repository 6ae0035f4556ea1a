"""Ridge and logistic regression on smoothed activity, with their settings chosen on validation data."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.spikes import Target
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import encoded, scores_of, targets_of
from raytrain_neuro.models.statistics import climb, even_sample, gaussian, principal_axes, smooth

# From (windows, bins, features) and (windows, bins) of 1 where recorded, to a target's estimates.
Fit = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
LinearWeights = tuple[torch.Tensor, torch.Tensor]  # and the bias
TIME_SCALES = (0.0125, 0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
LAGS = 7
TRIAL_PARTS = (1, 4, 16)
# Features are scaled by their F-ratio to these powers: a soft form of feature selection.
RELEVANCE_POWERS = (0.0, 0.5, 1.0)
PENALTIES = (1e4, 1e3, 1e2, 30, 10, 3, 1, 0.3, 0.1, 0.03, 1e-2, 1e-3, 1e-4)
# About p(1 - p), which makes a penalty as strong for the logistic regression as for the ridge.
LOGISTIC_CURVATURE = 0.2
# A climb ends where a step adds less than this to D².
LEAST_GAIN = 3e-4
MOST_AVERAGED, FEWEST_EXAMPLES = 6, 3
MOST_FEATURES, MOST_ROWS, MOST_LOGISTIC_ROWS, MOST_LOGISTIC_FEATURES = 100, 10_000, 3000, 300


@dataclass(frozen=True)
class Examples:
    """(windows, bins, features) `activity`, which bins were `recorded`, and one target's encoded `truths`."""

    activity: torch.Tensor
    recorded: torch.Tensor
    truths: torch.Tensor

    def moments(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each feature's mean, and a factor that standardises it. A floor keeps quiet units from being blown up."""
        values = self.activity[self.recorded > 0]
        variance = values.var(0, correction=0)
        return values.mean(0), (variance + 0.5 * variance.mean()).clamp_min(1e-12).rsqrt()


def examples_of(rows: Mapping[str, np.ndarray], session: Session) -> dict[str, Examples]:
    """By target, some windows with the square roots of their counts."""
    roots = torch.from_numpy(rows["counts"].astype(np.float32)).sqrt_()
    recorded = torch.from_numpy(rows["recorded"]).float() if "recorded" in rows else roots.new_ones(roots.shape[:2])
    return {
        name: Examples(roots, recorded, encoded(target, torch.from_numpy(rows[name]).float()))
        for name, target in targets_of(session).items()
    }


def spike_examples(data: SessionData, split: Split) -> dict[str, Examples]:
    """Of a sample of the split. Empty if the split is."""
    return examples_of(rows, data.session) if (rows := even_sample(data, split)) else {}


@dataclass(frozen=True)
class DecodingProblem:
    """One session's data for one target."""

    target: Target
    train: Examples
    val: Examples
    bin_size: float
    causal: bool = False

    def score(self, estimates: torch.Tensor) -> float:
        """D² of estimates for the validation examples."""
        score = scores_of(self.target, estimates, self.val.truths).get("d2", math.nan)
        return -math.inf if math.isnan(score) else score

    def tried(self, estimates: Callable[..., torch.Tensor], *grids: Sequence[Any]) -> list[tuple[float, Fit]]:
        """A climb's scores and fits, best first. `estimates` takes a value from each grid, then a `Fit`'s inputs."""

        def score(*values: Any) -> float:
            return self.score(estimates(*values, self.val.activity, self.val.recorded))

        return [(one, partial(estimates, *values)) for one, values in climb(score, *grids, least_gain=LEAST_GAIN)[1]]

    def mean_of_best(self, scored: Iterable[tuple[float, Fit]]) -> Fit:
        """The validation split is too small to single out one setting, so the best few are averaged.

        Each weighs as a Gaussian likelihood of its errors would. The numbers of samples were set on real recordings.
        """
        scores, fits = zip(*sorted(scored, key=lambda one: -one[0])[:MOST_AVERAGED], strict=True)
        samples = len(self.val.truths) * (0.25 if self.target.per_trial else 4)
        shares = (-samples / 2 * (1 - torch.tensor(scores)).clamp(1e-6, 1e6).log()).softmax(0).tolist()
        kept = [(share, fit) for share, fit in zip(shares, fits, strict=True) if share > 0.02]
        total = sum(share for share, _ in kept)
        return lambda *inputs: torch.stack([share / total * fit(*inputs) for share, fit in kept]).sum(0)

    def time_scales(self) -> list[float]:
        """In bins."""
        return sorted({min(max(0.5, scale / self.bin_size), self.train.activity.shape[1] / 4) for scale in TIME_SCALES})

    def trial_parts(self) -> list[int]:
        return sorted({min(parts, self.train.activity.shape[1]) for parts in TRIAL_PARTS})

    def standardiser(self, most: float = math.inf) -> Fit:
        return partial(standardised, **scaling_of(self.train, most, self.bin_size))


def scaling_of(train: Examples, most: float, bin_size: float) -> dict[str, torch.Tensor]:
    """With this, `standardised` centres and scales the features, and keeps their `most` leading components."""
    (centre, scale), bins = train.moments(), train.activity.shape[1]
    if len(centre) > most:
        smoothing = gaussian(torch.arange(0, bins, 3), bins, 0.1 / bin_size)
        scale = principal_axes((smoothing @ (train.activity - centre) * scale).flatten(0, 1), int(most))[0] * scale
    return {"centre": centre, "scale": scale}


def standardised(
    activity: torch.Tensor, recorded: torch.Tensor, centre: torch.Tensor, scale: torch.Tensor
) -> torch.Tensor:
    return ((activity - centre) * scale if scale.ndim == 1 else (activity - centre) @ scale.T) * recorded[..., None]


def features_of(
    values: torch.Tensor,
    recorded: torch.Tensor,
    scale: float = 0,
    lags: int = LAGS,
    causal: bool = False,
    parts: int = 0,
) -> torch.Tensor:
    """A regression's inputs: for each bin, smoothed over `scale` bins and taken at several lags.

    With `parts` they are for a whole trial instead: the means over so many overlapping parts of it.
    """
    bins = values.shape[1]
    if parts:
        weights = gaussian((torch.arange(parts) + 0.5) * bins / parts - 0.5, bins, 0.5 * bins / parts)
        return (weights @ values / (weights @ recorded[..., None]).clamp_min(0.25)).flatten(1)
    shifts = (torch.arange(lags) - (lags - 1 if causal else lags // 2)) * max(1, round(1.5 * scale))
    return smooth(values, scale, causal=causal)[:, (torch.arange(bins)[:, None] + shifts).clamp(0, bins - 1)].flatten(2)


def f_ratios(features: torch.Tensor, truths: torch.Tensor) -> torch.Tensor:
    """For each of (trials, ...) features, the variance that the trials' values explain over what they leave."""
    values, truths = (one - one.mean(0) for one in (features.flatten(1), truths))
    fitted = truths @ (torch.linalg.pinv(truths, rtol=1e-4) @ values)
    noise = (values - fitted).square().sum(0)
    return (fitted.square().sum(0) / (noise + 0.1 * noise.mean())).view(features.shape[1:])


def _signal_designs(problem: DecodingProblem) -> Iterable[Fit]:
    """Ways to turn activity into a regression's inputs: smoothed at each time scale, and taken at several lags."""
    standardise, causal = problem.standardiser(MOST_FEATURES), problem.causal

    def lagged(scale: float, activity: torch.Tensor, recorded: torch.Tensor) -> torch.Tensor:
        return features_of(standardise(activity, recorded), recorded, scale, causal=causal)

    return [partial(lagged, scale) for scale in problem.time_scales()]


def _trial_designs(problem: DecodingProblem) -> Iterable[Fit]:
    """The same for a trial's value: means over overlapping parts of the trial, weighted by their F-ratios."""
    standardise, train = problem.standardiser(), problem.train

    def in_parts(parts: int, scale: Any, activity: torch.Tensor, recorded: torch.Tensor) -> torch.Tensor:
        return features_of(standardise(activity, recorded), recorded, parts=parts) * scale

    for parts in problem.trial_parts():
        plain = in_parts(parts, 1, train.activity, train.recorded)
        ratios = f_ratios(*complete_rows(plain, train.truths, MOST_ROWS)).view(parts, -1)
        # That of each feature over all parts, times that of each part over all features.
        relevance = (ratios.mean(0) * ratios.mean(1, keepdim=True) / ratios.mean().square()).nan_to_num(1, 1)
        yield from (partial(in_parts, parts, relevance.flatten() ** power) for power in RELEVANCE_POWERS)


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


def _logistic(penalty: float, inputs: np.ndarray, truths: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The weights and, in the last row, the bias. `inputs` are principal components, and every class counts the same.

    scikit-learn gives the same, but on small data its checks take several times as long as this does.
    """
    shares = truths / truths.sum(0) / truths.shape[1]
    rows, penalties = shares.sum(1, keepdims=True), np.append(np.full(len(variances), penalty), 0)[:, None]
    # Steps are scaled by the curvature at the start, so that few are needed.
    steps = (np.append(variances, 1)[:, None] / truths.shape[1] + penalties) ** -0.5
    inputs = np.column_stack([inputs, np.ones(len(inputs))])

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(len(steps), -1) * steps
        logs = log_softmax(inputs @ weights, axis=1)
        gradient = inputs.T @ (np.exp(logs) * rows - shares) + penalties * weights
        return (penalties * weights**2).sum() / 2 - (shares * logs).sum(), (gradient * steps).ravel()

    start, limits = np.zeros(len(steps) * truths.shape[1]), {"maxiter": 100, "gtol": 3e-4}
    return minimize(loss, start, jac=True, method="L-BFGS-B", options=limits).x.reshape(len(steps), -1) * steps


def linear_solver(features: torch.Tensor, truths: torch.Tensor, *, classes: bool) -> Callable[[float], LinearWeights]:
    """A function of the penalty, as a multiple of a feature's variance. For classes it gives the logits' weights."""
    centre = features.mean(0)
    axes, variances = _components(features - centre)
    unit = float(variances.sum() / features.shape[1]) or 1.0
    if classes:
        axes, variances = axes[:, -MOST_LOGISTIC_FEATURES:], variances[-MOST_LOGISTIC_FEATURES:]
    inputs, present = (features - centre) @ axes, truths.sum(0) > 0
    products = inputs.T @ (truths - truths.mean(0)) / len(features)

    def ridge(penalty: float) -> LinearWeights:
        weights = axes @ (products / (variances + penalty * unit)[:, None])
        return weights, truths.mean(0) - centre @ weights

    def logistic(penalty: float) -> LinearWeights:
        arrays = (one.double().numpy() for one in (inputs, truths[:, present], variances))
        found = torch.zeros(len(variances) + 1, len(present))
        found[:, present] = torch.from_numpy(_logistic(LOGISTIC_CURVATURE * penalty * unit, *arrays)).float()
        weights = axes @ found[:-1]
        return weights, found[-1].where(present, -20) - centre @ weights

    return logistic if classes else ridge


def _tuned(problem: DecodingProblem, design: Fit) -> tuple[float, Fit]:
    """The validation score and the fit of the design's best penalty."""
    train, val, classes = problem.train, problem.val, problem.target.kind == "class"

    def estimates(inputs: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return (inputs @ weights + bias).softmax(-1) if classes else inputs @ weights + bias

    most, held = MOST_LOGISTIC_ROWS if classes else MOST_ROWS, design(val.activity, val.recorded)
    rows = complete_rows(design(train.activity, train.recorded), train.truths, most)
    solve = cache(linear_solver(*rows, classes=classes))
    _, tried = climb(lambda one: problem.score(estimates(held, *solve(one))), PENALTIES, least_gain=LEAST_GAIN)
    score, best = tried[0][0], solve(*tried[0][1])
    return score, lambda *inputs: estimates(design(*inputs), *best)


def fit_linear(problem: DecodingProblem) -> Fit:
    """The best designs' estimates are averaged."""
    designs = (_trial_designs if problem.target.per_trial else _signal_designs)(problem)
    return problem.mean_of_best(_tuned(problem, design) for design in designs)


def best_scale(problem: DecodingProblem) -> float:
    """The `parts` of a trial, or else the `scale`, with which `features_of` suits the linear model best."""
    if problem.target.per_trial:
        scales, designs = problem.trial_parts(), list(_trial_designs(problem))[:: len(RELEVANCE_POWERS)]
    else:
        scales, designs = problem.time_scales(), list(_signal_designs(problem))  # type: ignore[assignment]
    (place,), _ = climb(lambda place: _tuned(problem, designs[place])[0], range(len(scales)), least_gain=LEAST_GAIN)
    return float(scales[place])
