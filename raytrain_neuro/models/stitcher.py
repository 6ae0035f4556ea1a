"""Turns one session's visible counts into channels that every session shares, and smooths them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.models.masked_batch import MaskedBatch

# The prior's weight on the strongest component, against 1 for seeing all the units. Weaker ones get more.
PRIOR = 0.1
# The correction's cost grows with the square of this, and more scored no better.
MOST_CORRECTED = 16
BARRED = 1e9


class Stitcher(nn.Module):
    """A linear map from units to channels.

    Hiding units shrinks and mixes the channels, differently for each mask. With `corrected`, the leading ones are
    corrected for that by least squares, as factor analysis does for missing data.
    """

    centre: torch.Tensor
    scale: torch.Tensor
    axes: torch.Tensor
    gains: torch.Tensor
    prior: torch.Tensor
    rescaling: torch.Tensor
    identity: torch.Tensor
    by_unit: torch.Tensor

    def __init__(self, units: int, channels: int, *, scaled: bool, corrected: bool) -> None:
        super().__init__()
        self._scaled = scaled
        self.linear = nn.Linear(units, channels)
        leading = min(MOST_CORRECTED, channels) if corrected else 0
        self.register_buffer("centre", torch.zeros(units))
        self.register_buffer("scale", torch.ones(units))
        self.register_buffer("axes", torch.zeros(leading, units))
        self.register_buffer("gains", torch.ones(leading))
        self.register_buffer("prior", PRIOR * torch.eye(leading), persistent=False)
        self.register_buffer("rescaling", torch.full((leading, leading), PRIOR), persistent=False)
        self.register_buffer("identity", torch.eye(channels if corrected else 0), persistent=False)
        self.register_buffer("by_unit", torch.zeros(2 + leading, units), persistent=False)
        self.by_unit[0] = 1
        self.register_load_state_dict_post_hook(Stitcher._derive)

    def start_from(self, statistics: Mapping[str, np.ndarray], *, components: bool) -> None:
        """With `components`, the channels start as the principal components."""
        scale, axes, spread = (torch.from_numpy(statistics[name]) for name in ("scale", "axes", "spread"))
        if self._scaled:
            self.centre.copy_(torch.from_numpy(statistics["centre"]))
            self.scale.copy_(scale)
        if components and len(spread):
            # Halfway to whitening: the weak components are mostly noise.
            gains = (spread * spread[0]).rsqrt()
            started, corrected = min(len(axes), self.linear.out_features), min(len(axes), len(self.axes))
            self.linear.weight.mul_(0.1)
            self.linear.weight[:started] = (axes * gains[:, None] * scale / self.scale)[:started]
            self.linear.bias.zero_()
            self.axes[:corrected], self.gains[:corrected] = axes[:corrected], gains[:corrected]
        self._derive()

    def forward(self, masked: MaskedBatch, dropout: float = 0.0) -> torch.Tensor:
        """(windows, bins, channels). `dropout` is of whole units."""
        by_unit = masked.narrow(self.by_unit)
        inputs = masked.standardised(by_unit[0], by_unit[1]) if self._scaled else masked.raw()
        weight, bias = masked.narrow(self.linear.weight), self.linear.bias
        if dropout:
            weight = weight * F.dropout(torch.ones_like(weight[0]), dropout)
        if not len(self.axes) or masked.mask.first_bin:
            return F.linear(inputs, weight, bias)
        correction = self._correction(by_unit[2:], masked.gaps)
        if correction.ndim == 2:
            return F.linear(F.linear(inputs, weight), correction.T, bias)
        return torch.baddbmm(bias, F.linear(inputs, weight), correction)

    @torch.no_grad()
    def _derive(self, *_: object) -> None:
        """What no mask changes. `by_unit` is one array, so that a mask's units are picked from it at once."""
        self.by_unit.copy_(torch.vstack([self.scale, -self.centre * self.scale, self.axes]))
        prior = PRIOR * (self.gains / self.gains[:1]).square()
        self.prior.copy_(prior.diag())
        self.rescaling.copy_(self.gains * ((self.axes.square().sum(1) + prior) / self.gains)[:, None])

    @torch.no_grad()
    def _correction(self, axes: torch.Tensor, visible: torch.Tensor | None) -> torch.Tensor:
        """(channels, channels), or one for each window. It is the identity when every unit is visible."""
        if visible is not None and visible.shape[1] > 1:
            visible = visible.amax(1, keepdim=True)
        with torch.autocast(axes.device.type, enabled=False):
            if visible is None or len(visible) == 1:
                seen = torch.addmm(self.prior, axes if visible is None else axes * visible[0], axes.T)
            else:
                seen = (axes * visible) @ axes.T + self.prior
            inverse = torch.linalg.inv_ex(seen).inverse  # inv would wait for a GPU, to check it.
            correction = self.identity.expand(*seen.shape[:-2], -1, -1).clone()
            torch.mul(inverse, self.rescaling, out=correction[..., : len(axes), : len(axes)])
            return correction


@lru_cache(maxsize=64)
def _log_gaussians(bins: int, device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """(bins, bins) logs of Gaussians of width 1, and what to add to leave out later bins."""
    lags = np.arange(bins)[:, None] - np.arange(bins)
    with torch.inference_mode(False):
        return tuple(to_device(one, device).to(dtype) for one in (-0.5 * lags**2, -BARRED * (lags < 0)))


class Smoothing(nn.Module):
    """Gaussian smoothing over bins, to one copy of the channels for each starting width. Widths are learned."""

    def __init__(self, channels: int, widths: Sequence[float]) -> None:
        super().__init__()
        self.log_width = nn.Parameter(torch.tensor(widths).log().repeat_interleave(channels))
        self._copies = len(widths)

    def forward(self, channels: torch.Tensor, visible: torch.Tensor, *, past_only: bool = False) -> torch.Tensor:
        logs, later = _log_gaussians(channels.shape[1], channels.device, self.log_width.dtype)
        precision = (-2 * self.log_width).exp()[:, None, None]
        if past_only:
            closeness = logs * precision + later
        elif visible.shape[1] > 1:
            # A wholly hidden bin gives nothing, and takes the smoothed value of the nearest visible one.
            barred = BARRED * (1 - visible.amax((0, 2)))
            closeness = logs[(logs - barred).argmax(1)] * precision - barred
        else:
            closeness = logs * precision
        smoothed = torch.bmm(closeness.softmax(2), torch.cat([channels.permute(2, 1, 0)] * self._copies))
        # Through a flat view, so that the gradient comes back contiguous: bmm is slow on strided ones.
        return smoothed.view(-1).view_as(smoothed).permute(2, 1, 0).contiguous()
