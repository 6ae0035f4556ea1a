"""How the networks and the baselines estimate from a session's spikes: samples, smoothing, components and settings."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData

SAMPLE_ENTRIES = 16_000_000
COMPONENTS = 128
SMOOTHING_BINS = 0.7


@dataclass(frozen=True)
class ObservedCounts:
    """Float32 counts. Where some units weren't always observed, `observed` is 0, and the counts are made up."""

    counts: torch.Tensor
    observed: torch.Tensor | None = None

    @classmethod
    def of(cls, columns: Mapping[str, np.ndarray]) -> "ObservedCounts":
        names = [name for name in ("counts", "observed") if name in columns]
        return cls(*(torch.from_numpy(columns[name].astype(np.float32)) for name in names))

    @cached_property
    def spikes(self) -> torch.Tensor:
        """The counts that were observed, and zero elsewhere."""
        return self.counts if self.observed is None else self.counts * self.observed


def even_sample(data: SessionData, split: Split) -> dict[str, np.ndarray]:
    """Evenly spread windows of each column, so that memory doesn't grow with the recording. Empty if the split is."""
    entries = (data.session.window or 1) * len(data.session.unit_ids)
    return data.read(split, limit=max(2, SAMPLE_ENTRIES // entries))


def gaussian(centres: torch.Tensor, bins: int, sigma: float, *, causal: bool = False) -> torch.Tensor:
    """(centres, bins) weights that add up to 1. Causal ones give later bins exactly nothing."""
    ahead = torch.arange(bins) - centres[:, None]
    closeness = (-0.5 * (ahead / max(sigma, 1e-2)).square()).clamp_min(-30)  # Denormal weights would be slow.
    return (closeness.masked_fill(ahead > 0, -math.inf) if causal else closeness).softmax(1)


def smooth(values: torch.Tensor, sigma: float, *, causal: bool = False) -> torch.Tensor:
    """Gaussian smoothing of (windows, bins, units) over bins, within each window."""
    return gaussian(torch.arange(values.shape[1]), values.shape[1], sigma, causal=causal) @ values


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


def climb(score: Callable[..., float], *grids: Sequence[Any], least_gain: float) -> tuple[Any, list[tuple[float, Any]]]:
    """From the middle of the grids, steps along one at a time while the score rises, so that wide grids cost little.

    `score` takes a value from each grid. This returns the values where it ends, and all (score, values), best first.
    """
    tried: dict[tuple[int, ...], tuple[float, Any]] = {}

    def height(place: tuple[int, ...]) -> float:
        if place not in tried:
            values = tuple(grid[index] for grid, index in zip(grids, place, strict=True))
            tried[place] = score(*values), values
        return tried[place][0]

    place, before = tuple(len(grid) // 2 for grid in grids), None
    height(place)
    while place != before:
        before = place
        for axis, step in itertools.product(range(len(grids)), (1, -1)):
            while 0 <= place[axis] + step < len(grids[axis]):
                onward = (*place[:axis], place[axis] + step, *place[axis + 1 :])
                if not height(onward) > height(place) + least_gain:  # NaN is no gain either.
                    break
                place = onward
    return tried[place][1], sorted(tried.values(), key=lambda one: -one[0])


def input_statistics(data: SessionData) -> dict[str, np.ndarray]:
    """What MtM's network starts from: mean rates, input scales and principal components."""
    spikes, bins = np.zeros((2, len(data.session.regions)))
    for chunk in data.chunks("train"):
        counts, observed = chunk["counts"], chunk.get("observed")
        spikes += (counts if observed is None else counts * observed).sum((0, 1), dtype=np.float64)
        bins += counts.shape[0] * counts.shape[1] if observed is None else np.count_nonzero(observed, (0, 1))
    # Half a spike gives a silent unit a finite log-rate.
    mean = torch.from_numpy(np.maximum(spikes, 0.5) / np.where(bins > 0, bins, bins.max())).float()
    # Poisson noise has a variance equal to the mean. The floor keeps near-silent units from being blown up.
    scale = (mean + 0.5 * mean.mean()).rsqrt()
    train = ObservedCounts.of(even_sample(data, "train"))
    roots = train.spikes.sqrt_()  # The root keeps a burst from outweighing the other units.
    centre = roots.mean((0, 1))
    if train.observed is not None:
        centre /= train.observed.mean((0, 1)).clamp_min(1e-9)
        roots.addcmul_(1 - train.observed, centre)
    axes, spread = principal_axes(smooth(roots.sub_(centre).mul_(scale), SMOOTHING_BINS).flatten(0, 1), COMPONENTS)
    real = spread > 1e-3 * spread[0]
    estimates = {"mean": mean, "centre": centre, "scale": scale, "axes": axes[real], "spread": spread[real]}
    if train.observed is not None:
        estimates["observed_share"] = train.observed.mean((0, 1))
    return {name: values.numpy() for name, values in estimates.items()}
