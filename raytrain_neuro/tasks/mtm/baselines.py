"""Classical models of one session, which get the same masked batches as the network."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from raytrain_neuro.data.store import SessionData
from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.tasks.mtm.masked_batch import MaskedBatch
from raytrain_neuro.tasks.mtm.masks import Mask
from raytrain_neuro.tasks.mtm.statistics import principal_axes, smooth, training_sample

Answer = Callable[[MaskedBatch], torch.Tensor]
GLM_COMPONENTS = 24
GLM_SMOOTHING = (1.5, 3.0, 6.0)
GLM_PENALTIES = (240.0, 60.0, 15.0)
DESCRIPTIONS = {
    "mean rate": "The mean-rate baseline predicted each unit's mean count in the training data.",
    "trial average": (
        "The trial-average baseline predicted each unit's smoothed average over the training trials, with the "
        "smoothing chosen on validation data."
    ),
    "smoothing + GLM": (
        "The GLM was a ridge-penalised Poisson regression for each unit on principal components of the smoothed "
        "visible counts, on its trial average where windows were aligned to trials, and in forecasts on its own spike "
        "history, with the smoothing, penalty and number of components chosen on validation data."
    ),
    "ceiling": "The ceiling is the score of the simulator's own rates.",
}


class TrueRates:
    """Marks the simulator's own rates, which no model can beat but by luck."""


def fixed_rates(rates: torch.Tensor) -> Answer:
    """Answers with (bins or 1, units) rates, whatever it is shown."""
    return lambda masked: masked.wanted(rates.log().expand_as(masked.counts))


def trial_average(train: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    """Each unit's smoothed average over trials, shrunk to its mean by five spikes' worth of evidence."""
    prior_trials = 5 / (mean * train.shape[1])
    return (smooth(train.sum(0, keepdim=True), 2.0)[0] + prior_trials * mean) / (len(train) + prior_trials)


def fit_poisson(design: torch.Tensor, counts: torch.Tensor, penalty: float, start: torch.Tensor) -> torch.Tensor:
    """(features, units) weights by Newton's method. The first column is an intercept, with no penalty."""
    size = design.shape[1]
    ridge = torch.full((size,), penalty)
    ridge[0] = 1e-3
    upper = torch.triu_indices(size, size)
    pairs = design[:, upper[0]] * design[:, upper[1]]
    drive = design.T @ counts
    drive[0].clamp_(min=0.5)  # Half a spike keeps a silent unit's intercept finite.
    weights = start.clone()
    for _ in range(25):
        rates = (design @ weights).clamp_(max=8).exp_()
        curvature = torch.zeros(counts.shape[1], size, size)
        curvature[:, upper[0], upper[1]] = curvature[:, upper[1], upper[0]] = rates.T @ pairs
        slope = drive - design.T @ rates - ridge[:, None] * weights
        change = torch.linalg.solve(curvature + ridge.diag(), slope.T).T
        # Full steps overshoot on the exponential.
        weights += change / change.norm(dim=0).mul(2).clamp_min(1)
        if change.abs().max() < 0.02:
            break
    return weights


class SmoothedGlm:
    """Smoothing, a square root, principal components and a Poisson GLM, fitted anew for each mask."""

    def __init__(self, train: torch.Tensor, mean: torch.Tensor) -> None:
        self._train, self._mean = train, mean
        self._settings: dict[str, tuple[float, float]] = {}
        self._fitted: dict[Mask, Answer] = {}

    def choose_settings(self, val: torch.Tensor, masks: Sequence[Mask]) -> None:
        """Pick each mode's smoothing and penalty by the likelihood of (windows, bins, units) validation counts."""
        for mode, group in itertools.groupby(masks, lambda mask: mask.mode):
            fits = {mask: {s: self._fit(mask, s, GLM_PENALTIES) for s in GLM_SMOOTHING} for mask in group}
            losses = {}
            for sigma, penalty in itertools.product(GLM_SMOOTHING, GLM_PENALTIES):
                metric = BitsPerSpike(val.shape[2])
                for mask, answers in fits.items():
                    masked = MaskedBatch(0, val, mask)
                    metric.update(answers[sigma][penalty](masked), masked.wanted(val), masked.units)
                losses[sigma, penalty] = float(metric.loss())
            sigma, penalty = self._settings[mode] = min(losses, key=losses.__getitem__)
            self._fitted |= {mask: answers[sigma][penalty] for mask, answers in fits.items()}

    def __call__(self, masked: MaskedBatch) -> torch.Tensor:
        mask = masked.mask
        if mask not in self._fitted:
            sigma, penalty = self._settings.get(mask.mode, (3.0, 60.0))
            self._fitted[mask] = self._fit(mask, sigma, [penalty])[penalty]
        return self._fitted[mask](masked)

    def _fit(self, mask: Mask, sigma: float, penalties: Sequence[float]) -> dict[float, Answer]:
        seen = torch.from_numpy(np.flatnonzero(~mask.hidden[0, 0]))
        if not len(seen):
            return dict.fromkeys(penalties, fixed_rates(self._mean[None]))
        ahead = self._train.shape[1] - mask.first_bin if mask.first_bin else 0

        def smoothed(counts: torch.Tensor) -> torch.Tensor:
            return smooth(counts[:, : mask.first_bin or None].index_select(2, seen), sigma, past_only=ahead > 0).sqrt_()

        inputs = smoothed(self._train)
        centre = inputs.mean((0, 1))
        axes, spread = principal_axes((inputs - centre).flatten(0, 1), GLM_COMPONENTS)
        projection = (axes / spread.clamp_min(1e-4)[:, None]).T

        def design(values: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.pad((values - centre) @ projection, (1, 0), value=1.0)

        def answer(weights: torch.Tensor, masked: MaskedBatch) -> torch.Tensor:
            values = smoothed(masked.counts)
            return (design(values[:, -1:].expand(-1, ahead, -1) if ahead else values) @ weights).clamp(max=8)

        # A forecast is learnt from every bin and those that follow it, not from the window's end alone.
        targets = self._train[:, 1:].unfold(1, ahead, 1).mean(3) if ahead else self._train[..., mask.units]
        features, targets = design(inputs).flatten(0, 1), targets.flatten(0, 1)
        weights = torch.zeros(features.shape[1], targets.shape[1])
        weights[0] = (targets.sum(0).clamp_min(0.5) / len(targets)).log()
        answers: dict[float, Answer] = {}
        for penalty in penalties:
            weights = fit_poisson(features, targets, penalty, weights)
            answers[penalty] = partial(answer, weights)
        return answers


def session_baselines(data: SessionData, masks: Sequence[Mask]) -> dict[str, Answer | TrueRates]:
    train, mean = training_sample(data), torch.from_numpy(data.statistics()["mean"])
    models: dict[str, Answer | TrueRates] = {"mean rate": fixed_rates(mean[None])}
    lengths = data.extent("train").lengths
    if data.session.info["trials"] and lengths.max() < 2 * train.shape[1]:
        models["trial average"] = fixed_rates(trial_average(train, mean))
    glm = models["smoothing + GLM"] = SmoothedGlm(train, mean)
    if val := data.read("val", limit=len(train)):
        glm.choose_settings(torch.from_numpy(val["counts"].astype(np.float32)), masks)
    if "true_rates" in data.session.columns:
        models["ceiling"] = TrueRates()
    return models
