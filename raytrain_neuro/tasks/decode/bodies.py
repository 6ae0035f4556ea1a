"""The networks that all sessions share. Each maps (windows, steps, width) and a context in steps to `features`."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.models.dropout import dropped
from raytrain_neuro.tasks.decode.config import ModelConfig

RELATIVE_PLACES = 32
MOST_DILATIONS = 6


def _neighbours(steps: torch.Tensor, dilation: int, causal: bool) -> torch.Tensor:
    """Each step beside two others. A linear layer on this is a convolution, and faster than Conv1d on a CPU."""
    padded = F.pad(steps, (0, 0, 2 * dilation, 0) if causal else (0, 0, dilation, dilation))
    return torch.cat([padded[:, at * dilation : at * dilation + steps.shape[1]] for at in range(3)], dim=2)


class Recurrent(nn.Module):
    """An LSTM, which has a fused CPU kernel where a GRU hasn't. It trains on stretches of the context's length."""

    def __init__(self, config: ModelConfig, *, whole_windows: bool) -> None:
        super().__init__()
        self.lstm = nn.LSTM(
            config.width, config.width, config.layers, batch_first=True, bidirectional=not config.causal
        )
        self.features = config.width * (1 if config.causal else 2)
        self._whole_windows = whole_windows

    def forward(self, steps: torch.Tensor, context: int) -> torch.Tensor:
        windows, length, width = steps.shape
        pieces = max(1, round(length / context)) if self.training and not self._whole_windows else 1
        cut = F.pad(steps, (0, 0, 0, -length % pieces)).reshape(windows * pieces, -1, width)
        return self.lstm(cut)[0].reshape(windows, -1, self.features)[:, :length]


class Convolutional(nn.Module):
    """Residual convolutions whose dilations double until they span the context. `layers` repeats them."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._config, self.features = config, config.width
        reach = config.context / config.stride / 2 / config.layers
        self._dilations = min(max(1, round(math.log2(reach + 1))), MOST_DILATIONS)
        self.blocks = nn.ModuleList(
            nn.Linear(3 * config.width, config.width) for _ in range(config.layers * self._dilations)
        )

    def forward(self, steps: torch.Tensor, context: int) -> torch.Tensor:
        for number, block in enumerate(self.blocks):
            # Bins longer than the stride make the context fewer steps than was planned for.
            dilation = min(2 ** (number % self._dilations), max(1, context // 4))
            seen = _neighbours(F.layer_norm(steps, steps.shape[2:]), dilation, self._config.causal)
            steps = steps + dropped(F.gelu(block(seen)), self._config.dropout * self.training)
        return steps


class _AttentionLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._config, width = config, config.width
        self.query_key_value, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, steps: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        mixed = self.query_key_value(F.layer_norm(steps, steps.shape[2:])).unflatten(2, (3, self._config.heads, -1))
        query, key, value = mixed.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype)).transpose(1, 2).flatten(2)
        steps = steps + dropped(self.out(attended), self._config.dropout * self.training)
        return steps + dropped(self.feedforward(steps), self._config.dropout * self.training)


class Transformer(nn.Module):
    """Attention within the context, with a learned bias for each relative place, so that any length will do."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._config, self.features, width = config, config.width, config.width
        self.stem = nn.Linear(3 * width, width)
        slopes = 0.5 ** torch.arange(config.heads)[:, None]
        self.bias = nn.Parameter(-slopes * torch.arange(-RELATIVE_PLACES, RELATIVE_PLACES + 1).abs())
        self.layers = nn.ModuleList(_AttentionLayer(config) for _ in range(config.layers))

    def forward(self, steps: torch.Tensor, context: int) -> torch.Tensor:
        config, length = self._config, steps.shape[1]
        places = torch.arange(length, device=steps.device)
        ahead = places - places[:, None]
        reach = max(1, context // config.layers)
        barred = (ahead > 0) | (ahead < -reach) if config.causal else ahead.abs() > (reach + 1) // 2
        bias = self.bias[:, ahead.clamp(-RELATIVE_PLACES, RELATIVE_PLACES) + RELATIVE_PLACES].masked_fill(
            barred, -math.inf
        )
        steps = steps + F.gelu(self.stem(_neighbours(steps, 1, config.causal)))
        for layer in self.layers:
            steps = layer(steps, bias)
        return steps


class NoBody(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.features = config.width

    def forward(self, steps: torch.Tensor, context: int) -> torch.Tensor:
        return steps


Body = Recurrent | Convolutional | Transformer | NoBody


def build_body(config: ModelConfig, *, whole_windows: bool) -> Body:
    if not config.layers:
        return NoBody(config)
    if config.body == "recurrent":
        return Recurrent(config, whole_windows=whole_windows)
    return Convolutional(config) if config.body == "convolutional" else Transformer(config)
