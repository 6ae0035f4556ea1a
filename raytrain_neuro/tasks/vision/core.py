"""The convolutional core that all sessions share, and the fixed filters that spare it from learning edges."""

import math

import torch
from torch import nn
from torch.nn import functional

from raytrain_neuro.tasks.vision.config import ModelConfig

KERNEL, STRIDE = 7, 2
WAVELENGTHS = (3.0, 4.5, 8.4)
COLOUR_EVERY = 4
# Steps of the golden section spread any number of orientations evenly.
GOLDEN_SECTION = (3 - math.sqrt(5)) / 2
# Keeps the square root's slope finite on blank regions.
ENERGY_FLOOR = 0.02


def _gabor_bank(filters: int, channels: int) -> torch.Tensor:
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


def _grid_size(grid: int, height: int, width: int) -> tuple[int, int]:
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
        self.register_buffer("kernels", _gabor_bank(filters, channels))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """(..., channels, height, width) to (..., filters + channels, rows, columns)."""
        frames = images.flatten(0, -4).contiguous(memory_format=torch.channels_last)
        size = _grid_size(self._grid, *frames.shape[-2:])
        contrast = functional.conv2d(frames, self.kernels, stride=STRIDE, padding=KERNEL // 2).abs_()
        energy = (functional.adaptive_avg_pool2d(contrast, size) + ENERGY_FLOOR).sqrt()
        return torch.cat([energy, functional.adaptive_avg_pool2d(frames, size)], 1).unflatten(0, images.shape[:-3])


class CausalConv3d(nn.Conv3d):
    """Sees the current frame and earlier ones. The first frame stands for those before the clip."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        past = input[:, :, :1].expand(-1, -1, self.kernel_size[0] - 1, -1, -1)
        return super().forward(torch.cat([past, input], 2))


class Core(nn.Module):
    """Layers of convolution, batch norm and a nonlinearity, over images or over frames too.

    Attributes:
        channels: Channels of the output.
    """

    def __init__(self, config: ModelConfig, image_channels: int, behaviour_channels: int, *, video: bool) -> None:
        super().__init__()
        self._config, self._video, self._image_channels = config, video, image_channels
        self.gabor = (
            GaborEnergy(config.gabor_filters, image_channels, config.gabor_grid) if config.gabor_filters else None
        )
        seen = self.gabor.channels if self.gabor else image_channels
        self.input_norm = self._norm(seen) if self.gabor else nn.Identity()
        inputs, width = seen + behaviour_channels, config.width
        self.first = self._convolution(inputs, width, config.input_kernel, config.input_frames, pad=config.pad_input)
        self.layers = nn.ModuleList([self._finish(), *(self._hidden_layer() for _ in range(config.layers - 1))])
        self.channels = inputs + width * config.layers if config.read_all_layers else width
        self.dropout = nn.Dropout(config.dropout)

    def _convolution(
        self, inputs: int, outputs: int, size: int = 1, frames: int = 1, *, pad: bool = True, groups: int = 1
    ) -> nn.Conv2d | nn.Conv3d:
        margin, bias = size // 2 if pad else 0, not self._config.batch_norm
        if self._video:
            return CausalConv3d(inputs, outputs, (frames, size, size), 1, (0, margin, margin), groups=groups, bias=bias)
        return nn.Conv2d(inputs, outputs, size, 1, margin, groups=groups, bias=bias)

    def _norm(self, channels: int) -> nn.Module:
        if not self._config.batch_norm:
            return nn.Identity()
        return nn.BatchNorm3d(channels) if self._video else nn.BatchNorm2d(channels)

    def _finish(self, *convolutions: nn.Module) -> nn.Module:
        activation = nn.ELU() if self._config.activation == "elu" else nn.ReLU()
        return nn.Sequential(*convolutions, self._norm(self._config.width), activation)

    def _hidden_layer(self) -> nn.Module:
        width, size, frames = self._config.width, self._config.hidden_kernel, self._config.hidden_frames
        if not self._config.separable:
            return self._finish(self._convolution(width, width, size, frames))
        spatial = self._convolution(width, width, size, frames, groups=width)
        return self._finish(self._convolution(width, width), spatial, self._convolution(width, width))

    def forward(self, images: torch.Tensor, behaviour: torch.Tensor | None = None) -> torch.Tensor:
        """(samples, [frames,] channels, height, width) in and out. `behaviour` may have a height and width of 1."""
        images = images.expand(*images.shape[:-3], self._image_channels, -1, -1)
        features = self.input_norm(self._swap(self.gabor(images) if self.gabor else images))
        if behaviour is not None:
            # Values are spread over the frame only here, for one batch.
            spread = functional.adaptive_avg_pool2d(behaviour.flatten(0, -4), (features.shape[-2], features.shape[-1]))
            features = torch.cat([features, self._swap(spread.unflatten(0, behaviour.shape[:-3]))], 1)
        trim = 0 if self._config.pad_input else self._config.input_kernel // 2
        outputs = [features[..., trim : -trim or None, trim : -trim or None]]
        features = self.first(features)
        for layer in self.layers:
            features = layer(features)
            outputs.append(features)
        return self._swap(self.dropout(torch.cat(outputs, 1) if self._config.read_all_layers else features))

    def _swap(self, maps: torch.Tensor) -> torch.Tensor:
        """Between frames before channels, as rows are stored, and channels before frames, as torch convolves."""
        return maps.transpose(1, 2) if self._video else maps

    def roughness(self) -> torch.Tensor:
        """The squared Laplacian of the first kernels over space, as a share of their squared weights."""
        kernels = self.first.weight.flatten(0, -3)
        padded = functional.pad(kernels, (1, 1, 1, 1))
        neighbours = padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
        laplacian = 4 * kernels - neighbours
        return laplacian.square().sum() / kernels.square().sum()


def output_size(config: ModelConfig, height: int, width: int) -> tuple[int, int]:
    """The height and width of the core's output, which are under 1 if the images are too small."""
    if config.gabor_filters:
        height, width = _grid_size(config.gabor_grid, height, width)
    lost = 0 if config.pad_input else config.input_kernel - 1
    return height - lost, width - lost
