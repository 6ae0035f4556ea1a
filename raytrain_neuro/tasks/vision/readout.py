"""One session's units, each reading the core's output around a position of its own."""

import math

import torch
from torch import nn
from torch.nn import functional

from raytrain_neuro.tasks.vision.config import ModelConfig


class GaussianReadout(nn.Module):
    """Each unit has a Gaussian over the feature map, and a weight a channel. The map runs from -1 to 1.

    A "sample" readout reads one point: drawn from the Gaussian in training, and its centre in evaluation.
    An "average" readout weights the whole map by the Gaussian, which suits large receptive fields.
    """

    def __init__(self, config: ModelConfig, channels: int, units: int) -> None:
        super().__init__()
        self.samples = config.readout == "sample"
        self.raw_position = nn.Parameter(torch.zeros(units, 2))
        self.log_spread = nn.Parameter(torch.full((units, 2), math.log(config.readout_spread)))
        self.shear = nn.Parameter(torch.zeros(units))
        self.weight = nn.Parameter(torch.zeros(units, channels))
        self.bias = nn.Parameter(torch.zeros(units))

    def position(self) -> torch.Tensor:
        """(units, 2) centres as (x, y), with (-1, -1) at the top left."""
        return self.raw_position.tanh()

    def factor(self) -> torch.Tensor:
        """(units, 2, 2) lower-triangular L, where the covariance is L Lᵀ."""
        x, y = self.log_spread.exp().unbind(1)
        return torch.stack([x, torch.zeros_like(x), self.shear * y, y], 1).unflatten(1, (2, 2))

    def start_at(self, rates: torch.Tensor) -> None:
        """Predict these (units,) rates while the weights are zero."""
        self.bias.copy_(torch.where(rates >= 1, rates - 1, rates.log()))

    def forward(
        self, features: torch.Tensor, noise: torch.Tensor | None = None, shift: torch.Tensor | None = None
    ) -> torch.Tensor:
        """(samples, [frames,] channels, height, width) to (samples, [frames,] units) rates.

        `noise` is (samples, units, 2) standard normal draws, which move the points that are sampled.
        `shift` is (samples, [frames,] 2), and moves every unit's position.
        """
        if shift is not None and shift.ndim == 3:  # Each frame is then read like a sample of its own.
            noise = None if noise is None else noise.repeat_interleave(shift.shape[1], 0)
            return self(features.flatten(0, 1), noise, shift.flatten(0, 1)).unflatten(0, shift.shape[:2])
        maps, positions = (
            features.flatten(1, -3),
            self.position() if shift is None else self.position() + shift[:, None],
        )
        read = self._at_points(maps, positions, noise) if self.samples else self._averaged(maps, positions)
        drive = (read.unflatten(1, features.shape[1:-2]) * self.weight.T).sum(-2) + self.bias
        # ELU + 1, written so that a small rate keeps its precision and its gradient.
        return drive.clamp_max(0).exp() + functional.relu(drive)

    def _at_points(self, maps: torch.Tensor, positions: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
        points = positions.expand(len(maps), -1, -1)
        if noise is not None:
            points = points + (self.factor() * noise[:, :, None]).sum(-1)
        maps = maps.to(points.dtype)
        return functional.grid_sample(maps, points[:, :, None], padding_mode="border", align_corners=True)[..., 0]

    def _averaged(self, maps: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        rows, columns = (torch.linspace(-1, 1, n, dtype=self.bias.dtype, device=maps.device) for n in maps.shape[-2:])
        cells = torch.cartesian_prod(rows, columns).flip(1)
        x, y = ((cells[:, None] - positions.unsqueeze(-3)) / self.log_spread.exp()).unbind(-1)
        return maps.flatten(2) @ (-(x.square() + (y - self.shear * x).square()) / 2).softmax(-2)
