"""Fixed filters in front of the core, which spare it from learning edges on few images."""

import math

import torch
from torch import nn
from torch.nn import functional

KERNEL, STRIDE = 7, 2
WAVELENGTHS = (3.0, 4.5, 8.4)
COLOUR_EVERY = 4
# Steps of the golden section spread any number of orientations evenly.
GOLDEN_SECTION = (3 - math.sqrt(5)) / 2
# Keeps the square root's slope finite on blank regions.
ENERGY_FLOOR = 0.02


def gabor_bank(filters: int, channels: int) -> torch.Tensor:
    """(filters, channels, 7, 7) kernels of unit norm and zero mean. Every fourth sees a colour contrast."""
    axis = torch.arange(KERNEL, dtype=torch.float64) - KERNEL // 2
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    kernels = []
    for number in range(filters):
        angle, wavelength = math.pi * number * GOLDEN_SECTION, WAVELENGTHS[number % len(WAVELENGTHS)]
        envelope = torch.exp(-(x**2 + y**2) / (2 * min(0.45 * wavelength, KERNEL / 4) ** 2))
        across = x * math.cos(angle) + y * math.sin(angle)
        wave = envelope * torch.cos(2 * math.pi * across / wavelength + number % 2 * math.pi / 2)
        turn, place = divmod(number, COLOUR_EVERY)
        contrast = 1 + turn % (channels - 1) if channels > 1 and place == COLOUR_EVERY - 1 else 0
        colour = torch.cos(math.pi * contrast * (torch.arange(channels) + 0.5) / channels)
        kernel = colour[:, None, None] * (wave - envelope * wave.sum() / envelope.sum())
        kernels.append(kernel / kernel.norm())
    return torch.stack(kernels).float()


def grid_size(grid: int, height: int, width: int) -> tuple[int, int]:
    """Up to `grid` rows, and the columns that keep the cells square."""
    rows = min(grid, math.ceil(height / STRIDE))
    return rows, max(1, round(rows * width / height))


class GaborEnergy(nn.Module):
    """Local contrast at each orientation and scale, and the local colour, on a coarse grid."""

    kernels: torch.Tensor

    def __init__(self, filters: int, channels: int, grid: int) -> None:
        super().__init__()
        self.channels = filters + channels
        self._grid = grid
        self.register_buffer("kernels", gabor_bank(filters, channels))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """(..., channels, height, width) to (..., filters + channels, rows, columns)."""
        frames = images.flatten(0, -4).contiguous(memory_format=torch.channels_last)
        size = grid_size(self._grid, *frames.shape[-2:])
        contrast = functional.conv2d(frames, self.kernels, stride=STRIDE, padding=KERNEL // 2).abs_()
        energy = (functional.adaptive_avg_pool2d(contrast, size) + ENERGY_FLOOR).sqrt()
        return torch.cat([energy, functional.adaptive_avg_pool2d(frames, size)], 1).unflatten(0, images.shape[:-3])
