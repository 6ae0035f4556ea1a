"""The part of a decoder that differs between batches, and the likelihood that it gives."""

import math

import torch
from torch import nn
from torch.distributions import Distribution
from torch.nn.functional import embedding, softplus

from raytrain_neuro.tasks.cells.cells import Measured
from raytrain_neuro.tasks.cells.config import COUNT_LIKELIHOODS, ERRORS, Likelihood
from raytrain_neuro.tasks.cells.distributions import NB, ZILN, ZIN, ZINB
from raytrain_neuro.tasks.cells.statistics import FeatureSums

# A distribution over each entry, or for MSE and RMSE, which have none, the predicted levels.
Reconstruction = Distribution | torch.Tensor
# Without a floor, a feature with one distinct value would have an infinite density.
MIN_SCALE = 0.01
START_TOTAL_COUNT, START_ZERO_LOGIT = 3.0, -4.0


class Head(nn.Module):
    """A scale, bias, dispersion and zero logit for each batch and feature, as far as the likelihood has them."""

    def __init__(self, likelihood: Likelihood, batches: int, features: int) -> None:
        super().__init__()
        self.likelihood = likelihood

        def table(used: bool = True) -> nn.Parameter:
            return nn.Parameter(torch.zeros(batches, features if used else 0), requires_grad=used)

        self.log_scale, self.bias = table(), table()
        self.log_spread = table(likelihood not in ERRORS)
        self.zero_logits = table(likelihood.startswith("zi"))

    @torch.no_grad()
    def start(self, sums: FeatureSums) -> None:
        """Begin as a model with no latent: each batch's average cell."""
        sums = sums.smoothed()
        if self.likelihood in COUNT_LIKELIHOODS:
            # A feature that training never saw gets a small share of an average feature's.
            self.bias.copy_(((sums.shares + 0.05 / sums.shares.shape[1]) / sums.cells).log())
            self.log_spread.fill_(math.log(START_TOTAL_COUNT))
            self.zero_logits.fill_(START_ZERO_LOGIT)
        elif self.likelihood in ERRORS:
            self.bias.copy_(sums.levels / sums.cells)
        else:
            first, second = (sums.levels, sums.squares) if self.likelihood == "zin" else (sums.logs, sums.log_squares)
            # One more value, drawn from all features, steadies those that are seldom above zero.
            seen = sums.nonzero.sum().clamp_min(1)
            mean, square = ((total + total.sum() / seen) / (sums.nonzero + 1) for total in (first, second))
            self.bias.copy_(mean)
            self.log_spread.copy_((square - mean.square()).clamp_min(MIN_SCALE**2).log() / 2)
            self.zero_logits.copy_(((sums.cells - sums.nonzero).clamp_min(0) + 0.5).log() - (sums.nonzero + 0.5).log())

    def forward(self, drive: torch.Tensor | None, batches: torch.Tensor, measured: Measured) -> Reconstruction:
        """From the latent's (cells, features) linear `drive`, or None for no latent, in the type of `measured`."""

        def rows(table: torch.Tensor) -> torch.Tensor:
            return embedding(batches, table).to(measured.values.dtype)

        linear = rows(self.bias)
        if drive is not None:
            linear = linear + rows(softplus(self.log_scale) / math.log(2)) * drive
        if self.likelihood in ERRORS:
            return linear
        # Checks are off so that a NaN is reported as divergence, and no step waits for the device.
        if self.likelihood not in COUNT_LIKELIHOODS:
            family = ZIN if self.likelihood == "zin" else ZILN
            return family(rows(self.zero_logits), linear, rows(self.log_spread.exp()) + MIN_SCALE, validate_args=False)
        # The softmax and the library size both come from the visible entries, so hidden counts can't leak in.
        shown = (measured.visible > 0) | (measured.visible.sum(1, keepdim=True) == 0)
        log_visible_share = linear.masked_fill(~shown, -math.inf).logsumexp(1, keepdim=True)
        log_total_count = rows(self.log_spread)
        logits = linear + (measured.visible_total().log() - log_visible_share) - log_total_count
        if self.likelihood == "nb":
            return NB(log_total_count.exp(), logits, validate_args=False)
        return ZINB(rows(self.zero_logits), log_total_count.exp(), logits, validate_args=False)


def target(likelihood: Likelihood, measured: Measured) -> torch.Tensor:
    """What a likelihood models: the counts for NB and ZINB, and the levels for the rest."""
    return measured.values if likelihood in COUNT_LIKELIHOODS else measured.levels()


def entry_costs(likelihood: Likelihood, reconstruction: Reconstruction, measured: Measured) -> torch.Tensor:
    """(cells, features) negative log-likelihoods, or squared errors for MSE and RMSE."""
    if isinstance(reconstruction, Distribution):
        return -reconstruction.log_prob(target(likelihood, measured))
    return (reconstruction - target(likelihood, measured)).square()
