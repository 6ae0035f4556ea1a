"""Negative log-likelihoods of responses in standard deviations, an entry at a time."""

from collections.abc import Callable

import torch

from raytrain_neuro.tasks.vision.scales import Prediction

MIN_RATE = 1e-8
# A gamma density is zero or infinite at 0, so smaller responses count as this one.
MIN_GAMMA_RESPONSE = 1e-3


def poisson(rates: torch.Tensor, responses: torch.Tensor, shape: torch.Tensor) -> torch.Tensor:
    """Without the term ln y!, which the model can't change and which needs whole numbers."""
    return rates - responses * (rates + MIN_RATE).log()


def gamma(rates: torch.Tensor, responses: torch.Tensor, shape: torch.Tensor) -> torch.Tensor:
    """For the gamma distribution whose mean is the rate."""
    responses = responses.clamp_min(MIN_GAMMA_RESPONSE)
    scaled = shape * responses / (rates + MIN_RATE)
    return scaled - shape * scaled.log() + responses.log() + shape.lgamma()


def exponential(rates: torch.Tensor, responses: torch.Tensor, shape: torch.Tensor) -> torch.Tensor:
    """For the exponential distribution whose mean is the rate."""
    return responses / (rates + MIN_RATE) + (rates + MIN_RATE).log()


LOSSES: dict[str, Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "poisson": poisson,
    "gamma": gamma,
    "exponential": exponential,
}


def entry_losses(name: str, prediction: Prediction, responses: torch.Tensor) -> torch.Tensor:
    """The loss of each of the recorded `responses`, and 0 where they are NaN."""
    scaled = responses.to(prediction.std.dtype).nan_to_num(1) / prediction.std
    return LOSSES[name](prediction.rates, scaled, prediction.shape).masked_fill(responses.isnan(), 0)
