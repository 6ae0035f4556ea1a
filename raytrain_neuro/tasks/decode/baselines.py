"""Classical decoders of one session, which are scored as the network is."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.chance import Chance
from raytrain_neuro.decoding.estimates import Estimates, decoded, targets_of
from raytrain_neuro.decoding.linear import (
    FEWEST_EXAMPLES,
    MOST_AVERAGED,
    MOST_FEATURES,
    MOST_ROWS,
    DecodingProblem,
    Fit,
    complete_rows,
    fit_linear,
    spike_examples,
)
from raytrain_neuro.decoding.null_test import CHANCE
from raytrain_neuro.models.statistics import gaussian, smooth
from raytrain_neuro.tasks.decode.layers import cluster_centres

# Seconds by which the spikes lead the target.
LAGS = (0.04, 0.08, 0.12, 0.2, 0.32, 0.5)
# Spikes in neighbouring bins aren't independent evidence, so both decoders discount them by one of these.
DISCOUNTS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
# Both are in standard deviations of the target.
FIELD_WIDTHS = (0.018, 0.035, 0.07, 0.14, 0.28, 0.56, 1.1)
STEP_WIDTHS = (0.02, 0.035, 0.06, 0.1, 0.17, 0.3, 0.5, 1.0)
PLACES, BINS_A_PLACE = 400, 8
TINY = 1e-12  # Denormal probabilities would be slow.
MOST_KALMAN_COLUMNS, MOST_BAYESIAN_COLUMNS = 24, 3
GRID_POINTS = 50
Matrices = tuple[torch.Tensor, ...]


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
    """Poisson units with smoothed tuning curves, and the occupancy as the prior.

    Its fit gives the posterior's mean of the target, or of a function of it that comes as a third argument. It
    either pools spikes over a window, or links the bins by a random walk of the target: the continuity constraint.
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
        lag: int,
        width: float,
        discount: float,
        sigma: float,
        step: float,
        roots: torch.Tensor,
        recorded: torch.Tensor,
        of: Callable[[torch.Tensor], torch.Tensor] | None = None,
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
        return posterior @ of(places * scale + centre) if of else posterior @ places * scale + centre

    shared = (_lags(problem), FIELD_WIDTHS, DISCOUNTS[:-2])
    pooled = problem.tried(estimates, *shared, problem.time_scales(), [math.inf])
    linked = problem.tried(estimates, *shared, [0.0], STEP_WIDTHS)
    return problem.mean_of_best([*pooled[: MOST_AVERAGED // 2], *linked[: MOST_AVERAGED // 2]])


class BayesianDecoder:
    """It also gives (bins, columns, points) `posterior/TARGET`, for each column over its row of `grid/TARGET`."""

    def __init__(self, problems: dict[str, DecodingProblem]) -> None:
        self._targets = {name: problem.target for name, problem in problems.items()}
        self._fits: dict[str, Any] = {name: fit_bayesian(problem) for name, problem in problems.items()}
        self.about = {}
        for name, problem in problems.items():
            values, target = self._values(name, problem.train.truths.flatten(0, 1)), problem.target
            low, high = np.nanmin(values, 0), np.nanmax(values, 0) + 1e-3
            if target.period:
                low = np.full(target.columns, target.lowest + target.period / GRID_POINTS / 2)
                high = low + target.period * (1 - 1 / GRID_POINTS)
            self.about[f"grid/{name}"] = np.linspace(low, high, GRID_POINTS, axis=1)

    def _values(self, name: str, estimates: torch.Tensor) -> np.ndarray:
        key = f"decoded/{name}"
        return decoded(self._targets, {key: estimates.numpy()})[key].reshape(len(estimates), -1)

    def _with_shares(self, name: str, places: torch.Tensor) -> torch.Tensor:
        """Each place, and its shares of the two grid points beside it."""
        grid = self.about[f"grid/{name}"]
        apart = np.abs(self._values(name, places)[..., None] - grid) / np.diff(grid)[:, :1]
        shares = normalize(torch.from_numpy((1 - apart).clip(1e-9)).float(), p=1, dim=2)
        return torch.hstack([places, shares.flatten(1)])

    def __call__(self, counts: torch.Tensor, recorded: torch.Tensor, _: object) -> Estimates:
        found: Estimates = {}
        for name, fit in self._fits.items():
            both, width = (
                fit(counts.float().sqrt(), recorded.float(), partial(self._with_shares, name)),
                self._targets[name].width,
            )
            found |= {name: both[..., :width], f"posterior/{name}": both[..., width:].unflatten(2, (-1, GRID_POINTS))}
        return found


def decoding_baselines(data: SessionData, *, causal: bool) -> dict[str, Callable[..., Estimates]]:
    """Each is one that suits every target. Without validation data, the settings are chosen on the training data."""
    targets, train = targets_of(data.session), spike_examples(data, "train")
    if any(one.truths.isfinite().all(-1).sum() < FEWEST_EXAMPLES for one in train.values()):
        return {CHANCE: Chance(data)}
    val, size = spike_examples(data, "val") or train, data.session.bin_size
    problems = {name: DecodingProblem(target, train[name], val[name], size, causal) for name, target in targets.items()}

    def fitted(method: Callable[[DecodingProblem], Fit]) -> Callable[..., Estimates]:
        fits = {name: method(problem) for name, problem in problems.items()}
        return lambda counts, recorded, _: {name: fits[name](counts.float().sqrt(), recorded.float()) for name in fits}

    linear = sorted({"logistic regression" if target.classes else "ridge" for target in targets.values()})
    models = {" and ".join(linear): fitted(fit_linear)}
    if not any(target.per_trial or target.classes for target in targets.values()):
        widest = max(target.width for target in targets.values())
        if widest <= MOST_KALMAN_COLUMNS and (data.session.window or 1) > 2:
            models["Kalman filter"] = fitted(fit_kalman)
        if widest <= MOST_BAYESIAN_COLUMNS:
            models["Bayesian decoder"] = BayesianDecoder(problems)
    return models | {CHANCE: Chance(data)}
