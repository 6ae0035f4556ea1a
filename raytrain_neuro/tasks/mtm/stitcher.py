"""Turns one session's visible counts into channels that every session shares, and smooths them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.tasks.mtm.config import ModelConfig
from raytrain_neuro.tasks.mtm.masked_batch import MaskedBatch

# The prior's weight on the strongest component, against 1 for seeing all the units. Weaker ones get more.
PRIOR = 0.1
# The correction's cost grows with the square of this, and more scored no better.
MOST_CORRECTED = 16


class Stitcher(nn.Module):
    """A linear map from units to channels.

    Hiding units shrinks and mixes the channels, differently for each mask. With `model.correct_for_mask`, the
    leading ones are corrected for that by least squares, as factor analysis does for missing data.
    """

    centre: torch.Tensor
    scale: torch.Tensor
    axes: torch.Tensor
    gains: torch.Tensor

    def __init__(self, units: int, config: ModelConfig) -> None:
        super().__init__()
        self._config = config
        self.linear = nn.Linear(units, config.channels)
        corrected = min(MOST_CORRECTED, config.channels) if config.correct_for_mask else 0
        self.register_buffer("centre", torch.zeros(units))
        self.register_buffer("scale", torch.ones(units))
        self.register_buffer("axes", torch.zeros(corrected, units))
        self.register_buffer("gains", torch.ones(corrected))

    def start_from(self, statistics: Mapping[str, np.ndarray]) -> None:
        centre, scale, axes, spread = (
            torch.from_numpy(statistics[name]) for name in ("centre", "scale", "axes", "spread")
        )
        if self._config.scale_inputs:
            self.centre.copy_(centre)
            self.scale.copy_(scale)
        if self._config.start == "data" and len(spread):
            # Halfway to whitening: the weak components are mostly noise.
            gains = (spread * spread[0]).rsqrt()
            started, corrected = min(len(axes), self.linear.out_features), min(len(axes), len(self.axes))
            self.linear.weight.mul_(0.1)
            self.linear.weight[:started] = (axes * gains[:, None] * scale / self.scale)[:started]
            self.linear.bias.zero_()
            self.axes[:corrected], self.gains[:corrected] = axes[:corrected], gains[:corrected]

    def forward(self, masked: MaskedBatch) -> torch.Tensor:
        """(windows, bins, channels)."""
        if not self._config.scale_inputs:
            channels = masked.project(self.linear.weight)
        else:
            # Scaling and centring are linear, so they are applied to the weights and not to every count.
            weight = self.linear.weight * self.scale
            channels = masked.project(weight, roots=True) - F.linear(masked.visible * self.centre, weight)
        if len(self.axes) and not masked.mask.first_bin:
            leading, rest = channels.tensor_split([len(self.axes)], dim=2)
            channels = torch.cat([leading @ self._correction(masked), rest], dim=2)
        return channels + self.linear.bias

    @torch.no_grad()
    def _correction(self, masked: MaskedBatch) -> torch.Tensor:
        """(windows or 1, channels, channels), which is the identity when every unit is visible."""
        axes, visible = masked.narrow(self.axes), masked.narrow(masked.visible).amax(1, keepdim=True)
        with torch.autocast(visible.device.type, enabled=False):
            seen = (axes * visible) @ axes.T
            prior = PRIOR * (self.gains / self.gains[0]).square()
            inverse = torch.linalg.inv_ex(seen + prior.diag()).inverse  # inv would wait for a GPU, to check it.
            return inverse * self.gains * ((self.axes.square().sum(1) + prior) / self.gains)[:, None]


class Smoothing(nn.Module):
    """Gaussian smoothing over bins, to one copy of the channels for each starting width. Widths are learned."""

    def __init__(self, channels: int, widths: Sequence[float]) -> None:
        super().__init__()
        self.log_width = nn.Parameter(torch.tensor(widths).log().repeat_interleave(channels))
        self._copies = len(widths)

    def forward(self, channels: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        bins = centres = torch.arange(channels.shape[1], device=channels.device)
        barred: torch.Tensor | float = 0.0
        if visible.shape[1] > 1:
            # A wholly hidden bin gives nothing, and takes the smoothed value of the nearest visible one.
            barred = 1e6 * (1 - visible.amax((0, 2)))
            centres = ((bins[:, None] - bins).abs() + barred).argmin(1)
        closeness = (centres[:, None] - bins).square() * (-0.5 * (-2 * self.log_width).exp())[:, None, None] - barred
        smoothed = torch.bmm(closeness.softmax(2), channels.permute(2, 1, 0).repeat(self._copies, 1, 1))
        # Through a flat view, so that the gradient comes back contiguous: bmm is slow on strided ones.
        return smoothed.view(-1).view_as(smoothed).permute(2, 1, 0).contiguous()
