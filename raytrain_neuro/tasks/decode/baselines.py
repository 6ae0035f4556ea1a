"""Classical decoders of one session, and the best guess without spikes. All are scored as the network is."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch.nn.functional import normalize

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.spikes import Target
from raytrain_neuro.data.splits import TRAIN, VAL
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import Estimates, targets_of
from raytrain_neuro.decoding.linear import (
    MOST_AVERAGED,
    MOST_FEATURES,
    MOST_ROWS,
    DecodingProblem,
    Fit,
    complete_rows,
    fit_linear,
)
from raytrain_neuro.decoding.null_test import CHANCE
from raytrain_neuro.decoding.timeline import Sampling, TargetRows, Timeline, timelines
from raytrain_neuro.models.statistics import gaussian, smooth
from raytrain_neuro.tasks.decode.layers import cluster_centres
from raytrain_neuro.tasks.decode.model import spike_examples

# Seconds by which the spikes lead the target.
LAGS = (0.04, 0.08, 0.12, 0.2, 0.32, 0.5)
# Spikes in neighbouring bins aren't independent evidence, so both decoders discount them by one of these.
DISCOUNTS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
# Both are in standard deviations of the target.
FIELD_WIDTHS = (0.018, 0.035, 0.07, 0.14, 0.28, 0.56, 1.1)
STEP_WIDTHS = (0.02, 0.035, 0.06, 0.1, 0.17, 0.3, 0.5, 1.0)
PLACES, BINS_A_PLACE = 400, 8
TINY = 1e-12  # Denormal probabilities would be slow.
NEIGHBOURS = (1, 4, 16, 64, 256)

# Neighbours replace the mean only if they leave at most this share of its validation error, which luck seldom does.
CLEARLY_LESS = 0.8

MOST_KALMAN_COLUMNS, MOST_BAYESIAN_COLUMNS = 24, 3
FEWEST_EXAMPLES = 3
Matrices = tuple[torch.Tensor, ...]
Guess = Callable[..., np.ndarray]


def _regress(inputs: torch.Tensor, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The (outputs, inputs) least-squares map, and the covariance of what it leaves."""
    weights = torch.linalg.solve(inputs.T @ inputs + 1e-6 * torch.eye(inputs.shape[1]), inputs.T @ outputs)
    left = outputs - inputs @ weights
    return weights.T, left.T @ left / len(left) + 1e-6 * torch.eye(outputs.shape[1])


def kalman_means(
    evidence: torch.Tensor, information: torch.Tensor, dynamics: Matrices, *, causal: bool
) -> torch.Tensor:
    """(windows, bins, state) means. Unless causal, the Rauch-Tung-Striebel smoother follows."""
    transition, noise, covariance = dynamics
    mean, steps = torch.zeros_like(evidence[:, 0]), []
    for seen in evidence.unbind(1):
        posterior = torch.linalg.inv(torch.linalg.inv(covariance) + information)
        filtered = mean + (seen - mean @ information) @ posterior
        mean, covariance = filtered @ transition.T, transition @ posterior @ transition.T + noise
        steps.append((filtered, mean, torch.linalg.solve(covariance, transition @ posterior)))
    means = [steps[-1][0]]
    for filtered, predicted, gain in steps[-2::-1]:
        means.append(filtered if causal else filtered + (means[-1] - predicted) @ gain)
    return torch.stack(means[::-1], dim=1)


def _lags(problem: DecodingProblem) -> list[int]:
    """In bins, with zero in the middle, where a climb starts. A causal decoder can't use later spikes."""
    longest = problem.train.activity.shape[1] // 4
    leads = sorted({min(round(seconds / problem.bin_size), longest) for seconds in LAGS} - {0})
    return [*(0 if problem.causal else -lead for lead in leads[::-1]), 0, *leads]


def _delayed(values: torch.Tensor, lag: int) -> torch.Tensor:
    return values[:, (torch.arange(values.shape[1]) - lag).clamp(0, values.shape[1] - 1)]


def fit_kalman(problem: DecodingProblem) -> Fit:
    """The state is the target and up to two of its differences over time. It observes square roots of the counts."""
    train, standardise = problem.train, problem.standardiser(MOST_FEATURES)
    truths, columns = train.truths.double(), train.truths.shape[2]
    centre = truths.nanmean((0, 1))
    scale = (truths - centre).square().nanmean((0, 1)).sqrt().clamp_min(1e-9)
    orders = [(truths - centre) / scale]
    while len(orders) < 3 and truths.diff(len(orders) + 1, dim=1).isfinite().all(2).any():
        orders.append(orders[-1].diff(dim=1, prepend=truths[:, :1] * torch.nan))

    def observed(lag: int, sigma: float, activity: torch.Tensor, recorded: torch.Tensor) -> torch.Tensor:
        return _delayed(smooth(standardise(activity, recorded), sigma, causal=problem.causal), lag).double()

    @cache
    def model(lag: int, order: int, sigma: float) -> tuple[torch.Tensor, torch.Tensor, Matrices]:
        states = torch.cat(orders[:order], dim=2)
        pairs = torch.cat([states[:, :-1], states[:, 1:]], dim=2)
        before, after = complete_rows(pairs, pairs, 10 * MOST_ROWS)[0].chunk(2, dim=1)
        eye = torch.eye(order * columns).double()
        dynamics = (0 * eye, eye, eye)  # If no two bins in a row have a value, each stands alone.
        if len(before):
            dynamics = (*_regress(before, after), before.T @ before / len(before) + 1e-6 * eye)
        rows = complete_rows(observed(lag, sigma, train.activity, train.recorded), states, 10 * MOST_ROWS)
        tuning, noise = _regress(*rows[::-1])
        return torch.linalg.solve(noise + 1e-3 * torch.eye(len(noise)), tuning), tuning, dynamics

    def estimates(lag: int, discount: float, order: int, sigma: float, *inputs: torch.Tensor) -> torch.Tensor:
        weights, tuning, dynamics = model(lag, order, sigma)
        evidence, information = observed(lag, sigma, *inputs) @ weights, tuning.T @ weights
        means = kalman_means(evidence / discount, information / discount, dynamics, causal=problem.causal)
        return (means[..., :columns] * scale + centre).float()

    grids = _lags(problem), DISCOUNTS, range(1, len(orders) + 1), [0.0, *problem.time_scales()[:4]]
    return problem.mean_of_best(problem.tried(estimates, *grids))


def markov_posteriors(
    likelihoods: torch.Tensor, prior: torch.Tensor, moves: torch.Tensor, *, causal: bool
) -> torch.Tensor:
    """(windows, bins, places) posteriors of a Markov chain: the forward pass, and unless causal the backward pass."""
    forward, expected = [], prior
    for seen in likelihoods.unbind(1):
        forward.append(normalize(seen * expected, p=1, dim=1, eps=1e-37))
        expected = forward[-1].clamp_min(TINY) @ moves
    later = torch.ones_like(forward[0])
    for bin_ in range(0 if causal else len(forward) - 1, 0, -1):
        later = normalize(likelihoods[:, bin_] * later, p=1, dim=1, eps=1e-37).clamp_min(TINY) @ moves.T
        forward[bin_ - 1] = forward[bin_ - 1] * later
    return normalize(torch.stack(forward, 1), p=1, dim=2, eps=1e-37)


def fit_bayesian(problem: DecodingProblem) -> Fit:
    """Poisson units with smoothed tuning curves, and the occupancy as the prior. It gives the posterior's mean.

    It either pools spikes over a window, or links the bins by a random walk of the target: the continuity constraint.
    """
    train = problem.train
    truths = complete_rows(train.truths, train.truths, 5 * MOST_ROWS)[0]
    centre, scale = truths.mean(0), truths.std(0, correction=0).clamp_min(1e-9)
    values, most = (truths - centre) / scale, min(PLACES, max(16, len(truths) // BINS_A_PLACE))
    places = torch.from_numpy(cluster_centres(values[:: len(values) // 4000 + 1].unique(dim=0).numpy(), most))
    squares, apart = torch.cdist(places, values).square(), torch.cdist(places, places).square()
    prior = normalize(squares.argmin(0).bincount(minlength=len(places)) + 0.5, p=1, dim=0)

    @cache
    def tuning_curves(lag: int, width: float) -> torch.Tensor:
        counts = complete_rows(_delayed(train.activity, lag), train.truths, 5 * MOST_ROWS)[0].square()
        near = (-0.5 * squares / width**2).clamp_min(-30).exp()
        return (near @ counts + counts.mean(0) + 1 / len(counts)) / (near.sum(1, keepdim=True) + 1)

    def estimates(
        lag: int, width: float, discount: float, sigma: float, step: float, roots: torch.Tensor, recorded: torch.Tensor
    ) -> torch.Tensor:
        rates, bins = tuning_curves(lag, width), roots.shape[1]
        weights = gaussian(torch.arange(bins), bins, sigma, causal=problem.causal)
        weights = _delayed((weights / weights.amax(1, keepdim=True) / discount)[None], lag)[0]
        logs = (weights @ roots.square()) @ rates.log().T - (weights @ recorded[..., None]) * rates.sum(1)
        likelihoods = (logs - logs.amax(-1, keepdim=True)).clamp_min(-30).exp()
        if math.isinf(step):
            posterior = normalize(likelihoods * prior, p=1, dim=2)
        else:
            moves = normalize((-0.5 * apart / step**2).clamp_min(-20).exp() * prior.sqrt(), p=1, dim=1)
            posterior = markov_posteriors(likelihoods, prior, moves, causal=problem.causal)
        return posterior @ places * scale + centre

    shared = (_lags(problem), FIELD_WIDTHS, DISCOUNTS[:-2])
    pooled = problem.tried(estimates, *shared, problem.time_scales(), [math.inf])
    linked = problem.tried(estimates, *shared, [0.0], STEP_WIDTHS)
    return problem.mean_of_best([*pooled[: MOST_AVERAGED // 2], *linked[: MOST_AVERAGED // 2]])


def _neighbours(train: Timeline, by: str, count: int) -> Guess:
    """The mean of the `count` training samples on each side that are nearest `by` their `times` or their `bins`."""
    order = np.argsort(getattr(train, by), kind="stable")
    places, values = getattr(train, by)[order], train.values[order].astype(np.float64)
    sums, known = (np.pad(np.cumsum(one, 0), ((1, 0), (0, 0))) for one in (np.nan_to_num(values), np.isfinite(values)))

    def guess(**wanted: np.ndarray) -> np.ndarray:
        low = (np.searchsorted(places, wanted[by], "left") - count).clip(0)
        high = (np.searchsorted(places, wanted[by], "right") + count).clip(max=len(places))
        # A tenth of a sample at the mean keeps a class's probability above zero.
        prior = 0.1 * sums[-1] / known[-1].clip(1)
        return np.asarray((sums[high] - sums[low] + prior) / (known[high] - known[low] + 0.1))

    return guess


def _best_guess(timeline: Timeline, sampling: Sampling) -> tuple[Guess, np.ndarray]:
    """It, and the mean of the training samples."""
    train, val = timeline[timeline.splits == TRAIN], timeline[timeline.splits == VAL]
    orders = ["times", "bins"] if sampling.by_trial and np.ptp(train.bins) else ["times"]
    mean = _neighbours(train, "times", len(train.times))

    def error(guess: Guess) -> float:
        return float(np.nansum(np.square(guess(times=val.times, bins=val.bins) - val.values)))

    best = min((_neighbours(train, by, count) for by in orders for count in NEIGHBOURS), key=error)
    return best if error(best) < CLEARLY_LESS * error(mean) else mean, mean(times=np.zeros(1))


class Chance:
    """The best guess that uses no spike: all that a recording's order and its trials' lengths give away.

    For a signal within trials, each guess is a whole time course.
    """

    def __init__(self, data: SessionData) -> None:
        self._targets = targets_of(data.session)
        self._samplings = {name: Sampling(data.session, target) for name, target in self._targets.items()}
        known = timelines(data, ("train", "val"))
        self._guesses = {name: _best_guess(known[name], one) for name, one in self._samplings.items()}
        self._bins = {one: TargetRows.of(data, one).bins for one in ("val", "test") if data.session.rows[one]}

    def __call__(self, batch: Batch) -> Estimates:
        return {name: torch.from_numpy(self._guess(name, one, batch)).float() for name, one in self._targets.items()}

    def _guess(self, name: str, target: Target, batch: Batch) -> np.ndarray:
        sampling, (guess, mean), starts = self._samplings[name], self._guesses[name], batch["start"].numpy()
        bins = self._bins[batch.split][batch.indices.rows]
        places = batch.indices.offsets[:, None] + np.arange(batch["counts"].shape[1])
        if sampling.by_trial:
            values = guess(times=starts, bins=bins).reshape(len(batch), sampling.points, -1)
            points = (places * sampling.points // bins[:, None]).clip(max=sampling.points - 1)
            values = values[:, 0] if target.per_trial else values[np.arange(len(batch))[:, None], points]
        else:
            values = guess(times=starts[:, None] + places * sampling.bin_size)
        if target.classes:  # Classes weigh the same in the scores.
            values = (values + 1e-9) / (mean.reshape(sampling.points, -1).mean(0) + 1e-9)
            return np.asarray(values / values.sum(-1, keepdims=True))
        return values


def decoding_baselines(data: SessionData, *, causal: bool) -> dict[str, Callable[..., Estimates]]:
    """Each is one that suits every target. Without validation data, the settings are chosen on the training data."""
    targets, train = targets_of(data.session), spike_examples(data, "train")
    if any(one.truths.isfinite().all(-1).sum() < FEWEST_EXAMPLES for one in train.values()):
        return {CHANCE: Chance(data)}
    val, size = spike_examples(data, "val") or train, data.session.bin_size

    def fitted(method: Callable[[DecodingProblem], Fit]) -> Callable[..., Estimates]:
        fits = {name: method(DecodingProblem(targets[name], train[name], val[name], size, causal)) for name in targets}
        return lambda counts, recorded, _: {name: fits[name](counts.float().sqrt(), recorded.float()) for name in fits}

    linear = sorted({"logistic regression" if target.classes else "ridge" for target in targets.values()})
    models = {" and ".join(linear): fitted(fit_linear)}
    if not any(target.per_trial or target.classes for target in targets.values()):
        widest = max(target.width for target in targets.values())
        if widest <= MOST_KALMAN_COLUMNS and (data.session.window or 1) > 2:
            models["Kalman filter"] = fitted(fit_kalman)
        if widest <= MOST_BAYESIAN_COLUMNS:
            models["Bayesian decoder"] = fitted(fit_bayesian)
    return models | {CHANCE: Chance(data)}
