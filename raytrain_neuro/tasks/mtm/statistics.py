"""Estimates from a session's training split: mean rates, input scales and principal components."""

import numpy as np
import torch

from raytrain_neuro.data.store import SessionData

# Components come from an even sample of windows, so that memory doesn't grow with the recording.
SAMPLE_ENTRIES = 16_000_000
COMPONENTS = 128
SMOOTHING_BINS = 0.7


def training_sample(data: SessionData) -> torch.Tensor:
    """(windows, bins, units) float32 counts."""
    entries = (data.session.window or 1) * len(data.session.info["regions"])
    return torch.from_numpy(data.read("train", limit=max(2, SAMPLE_ENTRIES // entries))["counts"].astype(np.float32))


def smooth(values: torch.Tensor, sigma: float, *, past_only: bool = False) -> torch.Tensor:
    """Gaussian smoothing of (windows, bins, units) over bins, within each window."""
    bins = torch.arange(values.shape[1], dtype=values.dtype)
    kernel = (-0.5 * ((bins[:, None] - bins) / sigma).square()).clamp_min(-30).exp()
    kernel = kernel.tril() if past_only else kernel
    return (kernel / kernel.sum(1, keepdim=True)) @ values


def principal_axes(centred: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The leading (count, features) axes of (samples, features) data, and the deviation along each."""
    count = min(count, *centred.shape)
    start = torch.randn(len(centred), min(count + 16, *centred.shape), generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(centred.T @ start).Q
    for _ in range(3):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    projected = centred @ basis
    variances, rotation = torch.linalg.eigh((projected.T @ projected).double() / len(centred))
    axes = (basis @ rotation.flip(1)[:, :count].float()).T
    return axes, variances.flip(0)[:count].clamp_min(0).sqrt().float()


def session_statistics(data: SessionData) -> dict[str, np.ndarray]:
    spikes, bins = np.zeros(len(data.session.info["regions"])), 0
    for chunk in data.chunks("train"):
        spikes += chunk["counts"].sum((0, 1), dtype=np.float64)
        bins += chunk["counts"].shape[0] * chunk["counts"].shape[1]
    # Half a spike gives a silent unit a finite log-rate.
    mean = torch.from_numpy(np.maximum(spikes, 0.5) / bins).float()
    # Poisson noise has a variance equal to the mean. The floor keeps near-silent units from being blown up.
    scale = (mean + 0.5 * mean.mean()).rsqrt()
    roots = training_sample(data).sqrt_()  # The root keeps a burst from outweighing the other units.
    centre = roots.mean((0, 1))
    axes, spread = principal_axes(smooth(roots.sub_(centre).mul_(scale), SMOOTHING_BINS).flatten(0, 1), COMPONENTS)
    real = spread > 1e-3 * spread[0]
    estimates = {"mean": mean, "centre": centre, "scale": scale, "axes": axes[real], "spread": spread[real]}
    return {name: values.numpy() for name, values in estimates.items()}
