"""Smooths bins down to a body's coarser steps, and brings its outputs back to the bins. Each is one matrix."""

import math
from functools import lru_cache

import torch

from raytrain_neuro.data.batch import to_device


def gaussian(centres: torch.Tensor, bins: int, sigma: float, *, causal: bool) -> torch.Tensor:
    """(centres, bins) weights that add up to 1. Causal ones give later bins exactly nothing."""
    ahead = torch.arange(bins) - centres[:, None]
    closeness = (-0.5 * (ahead / max(sigma, 1e-2)).square()).clamp_min(-30)  # Denormal weights would be slow.
    return (closeness.masked_fill(ahead > 0, -math.inf) if causal else closeness).softmax(1)


@lru_cache(maxsize=64)
def resampling(
    bins: int, stride: int, sigma: float, causal: bool, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, float]:
    """(steps, bins) smoothing, (bins, steps) interpolation, and the gain that restores white noise's variance."""
    steps, times = torch.arange(-(-bins // stride)), torch.arange(bins)[:, None]
    centres = (steps * stride + (0 if causal else (stride - 1) / 2)).double()
    # Widened, so that no bin falls between two steps.
    sigma = math.sqrt(sigma**2 + (stride > 1) * stride**2 / (3 if causal else 12))
    down = gaussian(centres, bins, sigma, causal=causal)
    up = (times // stride == steps).double() if causal else (1 - (times - centres).abs() / stride).clamp_min(0)
    gain = math.sqrt(max(1, sigma * math.sqrt(math.pi) * (1 if causal else 2)))
    down, up = (to_device(one.to(dtype).numpy(), device) for one in (down, up / up.sum(1, keepdim=True)))
    return down, up, gain
