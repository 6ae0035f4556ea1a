"""The Kalman filter and the Bayesian decoder, with their settings chosen on validation data."""

import itertools
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from scipy.cluster.vq import kmeans2

from raytrain_neuro.tasks.decode.linear import MOST_FEATURES, MOST_ROWS, Fit, Problem, complete_rows
from raytrain_neuro.tasks.decode.resampling import gaussian

LAGS = (0.0, 0.06, 0.12, 0.2)
# Spikes in neighbouring bins aren't independent evidence, so both decoders discount them.
NOISE_SCALES = (1.0, 4.0, 16.0)
TEMPERATURES = (1.0, 3.0)
FIELD_WIDTHS = (0.07, 0.14, 0.28)
PLACES = 400
Matrices = tuple[torch.Tensor, ...]


def _regress(inputs: torch.Tensor, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The (outputs, inputs) least-squares map, and the covariance of what it leaves."""
    weights = torch.linalg.solve(inputs.T @ inputs + 1e-6 * torch.eye(inputs.shape[1]), inputs.T @ outputs)
    left = outputs - inputs @ weights
    return weights.T, left.T @ left / len(left) + 1e-6 * torch.eye(outputs.shape[1])


def _filter(evidence: torch.Tensor, information: torch.Tensor, dynamics: Matrices, *, causal: bool) -> torch.Tensor:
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


def fit_kalman(problem: Problem) -> Fit:
    """The state is the target and its change from the bin before. The observations are square roots of counts."""
    train, standardise = problem.train, problem.standardiser(MOST_FEATURES)
    truths, columns = train.truths.double(), train.truths.shape[2]
    centre = truths.nanmean((0, 1))
    scale = (truths - centre).square().nanmean((0, 1)).sqrt().clamp_min(1e-9)
    states = torch.cat([truths - centre, truths.diff(dim=1, prepend=truths[:, :1] * torch.nan)], dim=2) / scale.repeat(
        2
    )
    pairs = torch.cat([states[:, :-1], states[:, 1:]], dim=2)
    before, after = complete_rows(pairs, pairs, 10 * MOST_ROWS)[0].chunk(2, dim=1)
    dynamics = (*_regress(before, after), before.T @ before / len(before) + 1e-6 * torch.eye(2 * columns))

    def observed(lag: int, activity: torch.Tensor, recorded: torch.Tensor) -> torch.Tensor:
        return standardise(activity, recorded)[:, (torch.arange(activity.shape[1]) - lag).clamp_min(0)].double()

    def estimates(lag: int, weights: torch.Tensor, tuning: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        means = _filter(observed(lag, *inputs) @ weights, tuning.T @ weights, dynamics, causal=problem.causal)
        return (means[..., :columns] * scale + centre).float()

    def fits() -> Iterator[Fit]:
        for lag in sorted({round(seconds / problem.bin_size) for seconds in LAGS}):
            tuning, noise = _regress(
                *complete_rows(observed(lag, train.activity, train.recorded), states, 10 * MOST_ROWS)[::-1]
            )
            weights = torch.linalg.solve(noise + 1e-3 * torch.eye(len(noise)), tuning)
            yield from (partial(estimates, lag, weights / factor, tuning) for factor in NOISE_SCALES)

    return problem.best(fits())


def fit_bayesian(problem: Problem) -> Fit:
    """Poisson units with smoothed tuning curves, and the occupancy as the prior. It gives the posterior's mean."""
    counts, truths = complete_rows(problem.train.activity.square(), problem.train.truths, 5 * MOST_ROWS)
    centre, scale = truths.mean(0), truths.std(0, correction=0).clamp_min(1e-9)
    places = (values := (truths - centre) / scale)[:: len(truths) // 4000 + 1].unique(dim=0)
    if len(places) > PLACES:
        with warnings.catch_warnings(action="ignore"):  # An empty cluster keeps its place, which is harmless.
            places = torch.from_numpy(kmeans2(places.numpy(), PLACES, minit="points", seed=0)[0])
    squares, mean = torch.cdist(places, values).square(), counts.mean(0) + 1 / len(counts)
    log_prior = (squares.argmin(0).bincount(minlength=len(places)) + 0.5).log()

    def estimates(
        rates: torch.Tensor, sigma: float, temperature: float, roots: torch.Tensor, recorded: torch.Tensor
    ) -> torch.Tensor:
        weights = gaussian(torch.arange(roots.shape[1]), roots.shape[1], sigma, causal=problem.causal)
        weights = weights / weights.amax(1, keepdim=True) / temperature
        logs = (weights @ roots.square()) @ rates.log().T - (weights @ recorded[..., None]) * rates.sum(1) + log_prior
        return (logs - logs.amax(-1, keepdim=True)).clamp_min(-30).softmax(-1) @ places * scale + centre

    def fits() -> Iterator[Fit]:
        for width in FIELD_WIDTHS:
            near = (-0.5 * squares / width**2).clamp_min(-30).exp()
            rates = (near @ counts + mean) / (near.sum(1, keepdim=True) + 1)
            yield from (
                partial(estimates, rates, *one) for one in itertools.product(problem.time_scales(), TEMPERATURES)
            )

    return problem.best(fits())
