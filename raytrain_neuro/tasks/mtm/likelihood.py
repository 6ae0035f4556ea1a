"""The Poisson likelihood of the hidden counts, as the training loss and as the exam's scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.decoding.estimates import mean_scores
from raytrain_neuro.metrics.poisson import BitsPerSpike, fast_exp, stirling
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from raytrain_neuro.models.mtm import MODES, MtmModel
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.task import Loss

# Of a batch's entries, about this share is scored. It keeps both divisors on one scale.
TYPICAL_SHARE = 0.3


class _PoissonSum(torch.autograd.Function):
    """The sum of exp(z) - y z where `scored`. By hand, it takes half the passes over the largest arrays."""

    @staticmethod
    def forward(
        context: Any, log_rates: torch.Tensor, counts: torch.Tensor, scored: torch.Tensor | None
    ) -> torch.Tensor:
        # `counts` is already zero where not scored.
        rates = fast_exp(log_rates)
        if scored is not None:
            rates.mul_(scored)
        total = rates.sum() - torch.dot(counts.reshape(-1), log_rates.reshape(-1))
        context.save_for_backward(rates.sub_(counts))
        return total

    @staticmethod
    def backward(context: Any, outer: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (gradient,) = context.saved_tensors
        # Asking a GPU for the value would wait for it.
        return gradient if outer.device == CPU and outer.item() == 1 else gradient * outer, None, None


def masked_loss(model: nn.Module, batch: Batch, mask: Mask, *, equal_entries: bool = False) -> Loss:
    """Poisson negative log-likelihood of the scored entries, with Stirling's term.

    A mean over them lets a batch that scores three units move them as far as one that scores three hundred.
    With `equal_entries` the divisor is the batch's size instead, so that every scored entry weighs the same.
    """
    counts = batch["counts"].to(batch.dtype)
    masked = MaskedBatch(batch.session.index, counts, mask)
    log_rates = model(masked).to(batch.dtype)
    hidden = (mask.hidden if mask.units is None else mask.hidden.take(mask.units, 2)) | bool(mask.first_bin)
    targets, scored = masked.wanted(counts), None if hidden.all() else 1 - masked.wanted(masked.visible)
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
        weights = model.parts(session.index).readout.weight.view(-1)
        entries = len(session.regions) * session.spikes.training_bins
        terms.append(torch.dot(weights, weights) * (strength / (2 * entries * len(sessions))))
    return {"readout_l2": sum(terms[1:], terms[0])}


def session_scores(metrics: Mapping[str, BitsPerSpike], session: Session) -> dict[str, float]:
    """As `score_MODE`. Whether a score exists depends on the counts alone, so this never hides a model's NaN."""
    scores, training_means = {}, torch.tensor(session.spikes.mean_counts, dtype=torch.float64)
    silent = {mode: metric.silent() for mode, metric in metrics.items()}
    for mode, metric in metrics.items():
        if metric.entries.any():
            scores[f"loss_{mode}"] = metric.loss()
        if metric.spikes.any():
            scores[f"bps_{mode}"] = metric.bits_per_spike()
            scores[f"bps_nlb_{mode}"] = metric.bits_per_spike_nlb()
            scores[f"bps_all_units_{mode}"] = metric.bits_per_spike_against(training_means)
        if metric.varied().any():
            scores[f"d2_{mode}"] = metric.d2()
        scores[f"silent_units_{mode}"] = silent[mode].sum()
    scores["silent_units"] = torch.stack(list(silent.values())).any(0).sum()
    return {name: score.item() for name, score in scores.items()}


def over_modes(sessions: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Scores are averaged over sessions for each mode, and then over modes. Silent units are added up."""
    means, summary = mean_scores(sessions), {}
    for name in ("bps", "bps_nlb", "d2", "loss", "bps_all_units"):
        if modes := {key: means[key] for mode in MODES if (key := f"{name}_{mode}") in means}:
            summary[name] = float(np.mean(list(modes.values())))
            summary |= modes if name != "bps_all_units" else {}
    return summary | {name: sum(one.get(name, 0) for one in sessions) for name in means if name.startswith("silent")}
