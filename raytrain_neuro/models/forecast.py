"""The parts of the network that only the causal mode uses."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.models.config import MtmModelConfig
from raytrain_neuro.models.masked_batch import MaskedBatch
from raytrain_neuro.models.stitcher import Smoothing

# Smoothing over the past alone lags behind, so it starts narrower.
NARROWING = 0.5
# A unit's recent rate is shrunk to its mean by this many spikes' worth of evidence.
PRIOR_SPIKES = 0.5
# The log-rate starts by following this share of a change in the recent one.
START_WEIGHT = 0.3


class ForecastHead(nn.Module):
    """Carries the latents of a forecast's origin to a later bin, by a linear map that changes with the horizon."""

    def __init__(self, config: MtmModelConfig) -> None:
        super().__init__()
        widths = [NARROWING * one for one in config.smoothing_widths]
        self.smoothing = Smoothing(config.channels, widths) if widths else None
        self.change = nn.Linear(2 * config.width, config.width)
        nn.init.zeros_(self.change.weight)
        nn.init.zeros_(self.change.bias)

    def forward(self, tokens: torch.Tensor, masked: MaskedBatch) -> torch.Tensor:
        reach = to_device(np.log(masked.horizons[:, None]), tokens.device).to(tokens.dtype)
        known = tokens.index_select(1, to_device(masked.origins, tokens.device))
        return known + self.change(torch.cat([known, known * reach], dim=2))


class SpikeHistory(nn.Module):
    """Adds what a unit's own recent spikes say of its log-rate, which the few shared channels can't carry."""

    mean: torch.Tensor

    def __init__(self, units: int, time_constants: Sequence[float]) -> None:
        super().__init__()
        self._time_constants = np.array(time_constants)
        self.weight = nn.Parameter(torch.full((len(time_constants), units), START_WEIGHT / len(time_constants)))
        self.register_buffer("mean", torch.ones(units))

    def forward(self, log_rates: torch.Tensor, masked: MaskedBatch) -> torch.Tensor:
        lags = masked.origins[:, None] - np.arange(masked.counts.shape[1])
        filters = np.exp(-np.abs(lags) / self._time_constants[:, None, None]) * (lags >= 0)
        filters = to_device(filters, log_rates.device).to(self.mean.dtype)
        evidence = filters.sum(2, keepdim=True)
        if masked.mask.hidden[
            :, : masked.origins.max() + 1
        ].any():  # A hidden entry doesn't say that its unit was quiet.
            evidence = filters[:, None] @ masked.visible.expand(-1, filters.shape[2], -1)
        expected = evidence * self.mean + PRIOR_SPIKES
        # In bits, since torch's natural log is slow on some processors.
        for one, usual, weight in zip(filters, expected, math.log(2) * self.weight, strict=True):
            log_rates = torch.addcmul(log_rates, (one @ masked.counts).add_(PRIOR_SPIKES).div_(usual).log2_(), weight)
        return log_rates
