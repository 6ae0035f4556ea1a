"""A target's output layer, which all sessions share, and its loss."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import nn

from raytrain_neuro.data.spikes.targets import Label, Target
from raytrain_neuro.tasks.decode.config import ModelConfig

CENTRES = 128
# Of the usual distance between centres. Wider soft labels scored worse.
LABEL_WIDTH = 0.7
# The smoothing is in standard deviations.
MEDIAN_STEPS, MEDIAN_SMOOTHING = 6, 0.3
# Of a trial's length.
BUMP_WIDTH = 0.2


def _bumps(steps: int, features: int) -> torch.Tensor:
    """Each feature starts with a part of the trial of its own. From equal weights, none finds one in time."""
    bumps = (-0.5 * ((torch.linspace(0, 1, steps)[:, None] - torch.linspace(0, 1, features)) / BUMP_WIDTH) ** 2).exp()
    return bumps / bumps.square().mean(0).sqrt()


class TargetScale(nn.Module):
    """One session's view of a target: its mean and deviation, or its classes' weights and places in the head."""

    centre: torch.Tensor
    scale: torch.Tensor
    places: torch.Tensor

    def __init__(self, target: Target, classes: Sequence[Label]) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(target.width))
        self.register_buffer("scale", torch.ones(target.width))
        places = torch.tensor([classes.index(one) for one in target.classes], dtype=torch.long)
        self.register_buffer("places", places, persistent=False)


class Head(nn.Module):
    """With `model.head=classification`, a continuous value is the median of a distribution over cluster centres.

    That suits a position, where spikes may point to two places at once.
    """

    centres: torch.Tensor
    label_width: torch.Tensor

    def __init__(self, target: Target, classes: int, features: int, steps: int, config: ModelConfig) -> None:
        super().__init__()
        self._kind, self._clustered = target.kind, config.head == "classification" and target.kind != "class"
        self.linear = nn.Linear(features, classes or (CENTRES if self._clustered else target.width))
        # A trial's value may show at one time more than at another.
        self.time_weights = nn.Parameter(_bumps(steps, features)) if target.per_trial else None
        if self._clustered:
            self.register_buffer("centres", torch.zeros(CENTRES, target.width))
            self.register_buffer("label_width", torch.ones(()))

    def start_from(self, examples: np.ndarray) -> None:
        if self._clustered and len(centres := np.unique(examples, axis=0)) > 1:
            if len(centres) > CENTRES:
                with warnings.catch_warnings(action="ignore"):  # An empty cluster keeps its place, which is harmless.
                    centres = kmeans2(centres[:: len(centres) // 4000 + 1], CENTRES, minit="points", seed=0)[0]
            gaps = torch.cdist(torch.from_numpy(centres), torch.from_numpy(centres)).topk(2, largest=False).values[:, 1]
            self.centres.copy_(torch.from_numpy(centres[np.arange(CENTRES) % len(centres)]))
            self.label_width.fill_(LABEL_WIDTH * gaps.mean().clamp_min(1e-3))

    def forward(
        self, features: torch.Tensor, recorded: torch.Tensor, up: torch.Tensor, of: TargetScale
    ) -> torch.Tensor:
        """Logits or standardised values, from (windows, steps, features). `recorded` is (windows, steps, 1)."""
        if self.time_weights is None:
            raw = up @ self.linear(features)
        else:
            weighted = features * self.time_weights[: features.shape[1]] * recorded
            raw = self.linear(weighted.sum(1) / recorded.sum(1))
        return (raw.index_select(-1, of.places) if self._kind == "class" else raw).to(up.dtype)

    def estimate(self, raw: torch.Tensor, of: TargetScale) -> torch.Tensor:
        if self._kind == "class":
            return raw.softmax(-1)
        return (self._median(raw.softmax(-1)) if self._clustered else raw) * of.scale + of.centre

    def _median(self, probabilities: torch.Tensor) -> torch.Tensor:
        """A smoothed geometric median, by Weiszfeld's iteration. The mean would fall between two likely places."""
        estimate = probabilities @ self.centres
        for _ in range(MEDIAN_STEPS):
            weights = probabilities * (torch.cdist(estimate, self.centres).square() + MEDIAN_SMOOTHING**2).rsqrt()
            estimate = weights @ self.centres / weights.sum(-1, keepdim=True)
        return estimate

    def losses(self, raw: torch.Tensor, truth: torch.Tensor, of: TargetScale) -> torch.Tensor:
        """One for each bin or trial, which is zero where `truth` is missing."""
        if self._kind == "class":
            return -(raw.log_softmax(-1) * truth.nan_to_num() * of.scale).sum(-1)
        known, truth = truth.isfinite(), ((truth - of.centre) / of.scale).nan_to_num(0, 0, 0)
        if not self._clustered:
            # Pseudo-Huber, because tracking has outliers.
            return (((raw - truth) * known).square().sum(-1) + 1).sqrt() - 1
        closeness = (truth @ self.centres.T - 0.5 * self.centres.square().sum(1)) / self.label_width.square()
        labels = (closeness - closeness.amax(-1, keepdim=True)).clamp_min(-30).softmax(-1)
        logs = raw.log_softmax(-1)
        distance = ((logs.exp() @ self.centres - truth).square().sum(-1) + 1e-4).sqrt()
        return (distance - (labels * logs).sum(-1)) * known.all(-1)
