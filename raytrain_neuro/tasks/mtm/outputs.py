"""What a trained MtM model says of counts that it may see in full."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.inference.ensemble import members_of
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch, square_roots
from raytrain_neuro.models.mtm import MtmModel

# A unit's gain is estimated under a Gaussian of this many bins, with a Gamma prior worth this many spikes.
GAIN_BINS, PRIOR_SPIKES = 5.0, 1.0


def model_outputs(
    model: nn.Module, counts: torch.Tensor, session: Session, masks: Sequence[Mask]
) -> dict[str, torch.Tensor]:
    """`rates` and `denoised` in spikes a second, and `latents`. The neuron `masks` hide each unit once."""
    expected, roots = torch.empty_like(counts), square_roots(counts)
    for mask in masks:
        if mask.mode == "neuron":
            masked = MaskedBatch(session.index, counts, mask, roots)
            expected[..., masked.units] = model(masked).exp()
    bins = torch.arange(counts.shape[1], device=counts.device, dtype=counts.dtype)
    near = (-0.5 * ((bins[:, None] - bins) / GAIN_BINS).square()).clamp_min(-30).exp()
    gains = (near @ counts + PRIOR_SPIKES) / (near @ expected + PRIOR_SPIKES)
    outputs = {"rates": expected / session.bin_size, "denoised": expected * gains / session.bin_size}
    # Each member of an ensemble has a latent space of its own, so these are the best one's.
    leader = members_of(model)[0]
    if isinstance(leader, MtmModel):
        nothing = Mask("neuron", np.zeros((1, 1, counts.shape[2]), bool))
        outputs["latents"] = leader.latents(MaskedBatch(session.index, counts, nothing, roots))
    return outputs
