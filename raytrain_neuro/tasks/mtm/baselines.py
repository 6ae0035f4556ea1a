"""Classical models of one session, which get the same masked batches as the network."""

from collections.abc import Callable, Sequence

import torch

from raytrain_neuro.data.store import SessionData
from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from raytrain_neuro.models.statistics import Counts, sample, smooth
from raytrain_neuro.tasks.mtm.glm import Settings, SmoothedGlm, best_settings

Answer = Callable[[MaskedBatch], torch.Tensor]
# Where the trial average's settings start: smoothing in bins, and how many spikes' worth of evidence its mean is.
AVERAGE_START, AVERAGE_FACTORS = (2.0, 5.0), (2, 4)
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


def trial_average(train: Counts, mean: torch.Tensor, settings: Settings, *, leave_out: bool = False) -> torch.Tensor:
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


def average_settings(train: Counts, mean: torch.Tensor, val: Counts | None) -> Settings:
    if val is None:
        return AVERAGE_START

    def score(settings: Settings) -> float:
        metric, rates = BitsPerSpike(len(mean)), trial_average(train, mean, settings)
        metric.update(rates.log().expand_as(val.counts), val.counts, observed=val.observed)
        return float(metric.bits_per_spike_nlb())

    return best_settings(score, AVERAGE_START, AVERAGE_FACTORS)


def time_courses(train: Counts, mean: torch.Tensor, settings: Settings) -> torch.Tensor:
    """The GLM's regressor: the log of `trial_average` without each trial, less its level.

    That level falls as the trial's own count rises, so a GLM could read the answer from it.
    """
    logs = trial_average(train, mean, settings, leave_out=True).log_()
    return logs.sub_(logs.mean(1, keepdim=True))


def session_baselines(data: SessionData, masks: Sequence[Mask]) -> dict[str, Answer | TrueRates]:
    train, mean = sample(data, "train"), torch.from_numpy(data.statistics()["mean"])
    val = sample(data, "val") if data.session.rows["val"] else None
    models: dict[str, Answer | TrueRates] = {"mean rate": fixed_rates(mean[None])}
    courses = None
    if data.session.spikes.trials and data.extent("train").lengths.max() < 2 * train.counts.shape[1]:
        settings = average_settings(train, mean, val)
        models["trial average"] = fixed_rates(trial_average(train, mean, settings))
        courses = time_courses(train, mean, settings)
    glm = models["smoothing + GLM"] = SmoothedGlm(train, mean, courses)
    if val is not None:
        glm.choose_settings(val, masks)
    if "true_rates" in data.session.columns:
        models["ceiling"] = TrueRates()
    return models
