"""MtM's training loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.metrics.poisson import fast_exp, stirling
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from raytrain_neuro.models.mtm import MtmModel
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.task import Loss

# Of a batch's entries, about this share is scored. It keeps both divisors on one scale.
TYPICAL_SHARE = 0.3


class _PoissonSum(torch.autograd.Function):
    """The sum of exp(z) - y z where `scored`. By hand, it takes half the passes over the largest arrays."""

    @staticmethod
    def forward(context, log_rates: torch.Tensor, counts: torch.Tensor, scored: torch.Tensor | None) -> torch.Tensor:  # type: ignore[no-untyped-def]
        # `counts` is already zero where not scored.
        rates = fast_exp(log_rates)
        if scored is not None:
            rates.mul_(scored)
        total = rates.sum() - torch.dot(counts.reshape(-1), log_rates.reshape(-1))
        context.save_for_backward(rates.sub_(counts))
        return total

    @staticmethod
    def backward(context, outer: torch.Tensor) -> tuple[torch.Tensor, None, None]:  # type: ignore[no-untyped-def]
        (gradient,) = context.saved_tensors
        # Asking a GPU for the value would wait for it.
        return gradient if outer.device == CPU and outer.item() == 1 else gradient * outer, None, None


class _SquaredNorm(torch.autograd.Function):
    """`share` times the sum of squares, in half the operations."""

    @staticmethod
    def forward(context, weight: torch.Tensor, share: float) -> torch.Tensor:  # type: ignore[no-untyped-def]
        context.save_for_backward(weight)
        context.slope = 2 * share
        return torch.dot(weight.view(-1), weight.view(-1)) * share

    @staticmethod
    def backward(context, outer: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[no-untyped-def]
        return context.saved_tensors[0] * (context.slope * outer), None


def masked_loss(model: nn.Module, batch: Batch, mask: Mask, *, equal_entries: bool = False) -> Loss:
    """Poisson negative log-likelihood of the scored entries, with Stirling's term.

    A mean over them lets a batch that scores three units move them as far as one that scores three hundred.
    With `equal_entries` the divisor is the batch's size instead, so that every scored entry weighs the same.
    """
    counts = batch["counts"].to(batch.dtype)
    masked = MaskedBatch(batch.session.index, counts, mask)
    log_rates = model(masked).to(batch.dtype)
    hidden = (mask.hidden if mask.units is None else mask.hidden.take(mask.units, 2)) | bool(mask.first_bin)
    targets, scored = masked.wanted(counts), None
    if not hidden.all():
        scored = 1 - masked.wanted(masked.visible)
    if "observed" in batch.tensors:
        observed = masked.wanted(batch["observed"]).to(batch.dtype)
        scored = observed if scored is None else scored * observed
    if scored is not None:
        targets = targets * scored
    with torch.autocast(batch.device.type, enabled=False):
        total = _PoissonSum.apply(log_rates, targets, scored) + stirling(targets)
    # Counting this batch's observed entries would wait for a GPU, so the session's share of them stands in.
    share = batch.session.spikes.observed_share
    count = share * (int(np.count_nonzero(hidden)) * targets.numel() // max(hidden.size, 1))
    divisor = TYPICAL_SHARE * share * counts.numel() if equal_entries and not mask.empty else count
    return Loss(total, divisor, {"loss": (total, count), f"loss_{mask.mode}": (total, count)})


def readout_penalty(model: MtmModel, strength: float, sessions: Sequence[Session]) -> dict[str, torch.Tensor]:
    """A Gaussian prior on each unit's readout weights, on the scale of a mean loss an entry.

    Unlike weight decay, this shrinks a unit with few spikes more than one with many.
    """
    terms = []
    for session in sessions:
        weight = model.parts(session.index).readout.weight
        share = strength / (2 * len(weight) * session.spikes.training_bins * len(sessions))
        terms.append(_SquaredNorm.apply(weight, share))
    return {"readout_l2": sum(terms[1:], terms[0])}
