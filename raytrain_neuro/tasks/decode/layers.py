"""What all sessions share: a body from (windows, steps, width) to `features`, and a head for each target."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.vq import kmeans2
from torch import nn

from raytrain_neuro.data.spikes import Label, Target
from raytrain_neuro.models.mtm import dropped
from raytrain_neuro.tasks.decode.config import DecoderConfig

RELATIVE_PLACES = 32
MOST_DILATIONS = 6
CENTRES = 128

# About the size of an LSTM's outputs.
RESIDUAL_SCALE = 0.3

# Of the usual distance between centres. Wider soft labels scored worse.
LABEL_WIDTH = 0.7

# The smoothing is in standard deviations.
MEDIAN_STEPS, MEDIAN_SMOOTHING = 6, 0.3

# Of a trial's length.
BUMP_WIDTH = 0.2


def _neighbours(steps: torch.Tensor, dilation: int, causal: bool) -> torch.Tensor:
    """Each step beside two others. A linear layer on this is a convolution, and faster than Conv1d on a CPU."""
    padded = F.pad(steps, (0, 0, 2 * dilation, 0) if causal else (0, 0, dilation, dilation))
    return torch.cat([padded[:, at * dilation : at * dilation + steps.shape[1]] for at in range(3)], dim=2)


class Recurrent(nn.Module):
    """An LSTM, which has a fused CPU kernel where a GRU hasn't. It trains on stretches of the context's length."""

    def __init__(self, config: DecoderConfig, *, whole_windows: bool) -> None:
        super().__init__()
        width = config.width
        self.lstm = nn.LSTM(width, width, config.layers, batch_first=True, bidirectional=not config.causal)
        self.features, self._whole_windows = width * (1 if config.causal else 2), whole_windows

    def forward(self, steps: torch.Tensor, context: int) -> torch.Tensor:
        windows, length, width = steps.shape
        chunks = max(1, round(length / context)) if self.training and not self._whole_windows else 1
        cut = F.pad(steps, (0, 0, 0, -length % chunks)).reshape(windows * chunks, -1, width)
        return self.lstm(cut)[0].reshape(windows, -1, self.features)[:, :length]

    def memory_shape(self, context: int) -> tuple[int, ...]:
        return 2, self.lstm.num_layers, self.features

    def continued(self, steps: torch.Tensor, memory: torch.Tensor, context: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A causal body's features for the next (steps, width), and its new memory, which starts as zeros."""
        if len(steps) > 1:
            features, states = self.lstm(steps, tuple(memory))
            return features, torch.stack(states)
        layers = []  # For one step, the fused kernel takes longer to set up than to run.
        for states, weights in zip(memory[:, :, None].unbind(1), self.lstm.all_weights, strict=True):
            steps, cell = torch.lstm_cell(steps, states.unbind(), *weights)
            layers.append(torch.cat([steps, cell]))
        return steps, torch.stack(layers, 1)


class Residual(Recurrent):
    """The LSTM reads a hidden layer, and adds to it."""

    def _hidden(self, steps: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(F.gelu(steps), steps.shape[-1:])

    def forward(self, steps: torch.Tensor, context: int) -> torch.Tensor:
        hidden = self._hidden(steps)
        both = hidden.repeat(1, 1, 1 + self.lstm.bidirectional)
        return torch.add(super().forward(hidden, context), both, alpha=RESIDUAL_SCALE)

    def continued(self, steps: torch.Tensor, memory: torch.Tensor, context: int) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self._hidden(steps)
        features, memory = super().continued(hidden, memory, context)
        return torch.add(features, hidden, alpha=RESIDUAL_SCALE), memory


class _FiniteReach(nn.Module):
    """Its memory is its latest inputs, with a last column that is 1 once there was such a step."""

    def continued(self, steps: torch.Tensor, memory: torch.Tensor, context: int) -> tuple[torch.Tensor, torch.Tensor]:
        every = torch.cat([memory, F.pad(steps, (0, 1), value=1.0)])
        return self(every[None, :, :-1], context, every[:, -1:])[0, len(memory) :], every[len(steps) :]


class Convolutional(_FiniteReach):
    """Residual convolutions whose dilations double until they span the context. `layers` repeats them."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self._config, self.features = config, config.width
        reach = config.context / config.stride / 2 / max(1, config.layers)
        self._dilations = min(max(1, round(math.log2(reach + 1))), MOST_DILATIONS)
        self.blocks = nn.ModuleList(
            nn.Linear(3 * config.width, config.width) for _ in range(config.layers * self._dilations)
        )

    def _each_dilation(self, context: int) -> list[int]:
        """Bins longer than the stride make the context fewer steps than was planned for."""
        return [min(2 ** (number % self._dilations), max(1, context // 4)) for number in range(len(self.blocks))]

    def memory_shape(self, context: int) -> tuple[int, ...]:
        return max(1, 2 * sum(self._each_dilation(context))), self.features + 1

    def forward(self, steps: torch.Tensor, context: int, real: torch.Tensor | None = None) -> torch.Tensor:
        for block, dilation in zip(self.blocks, self._each_dilation(context), strict=True):
            normed = F.layer_norm(steps, steps.shape[2:])
            seen = _neighbours(normed if real is None else normed * real, dilation, self._config.causal)
            steps = steps + dropped(F.gelu(block(seen)), self._config.dropout * self.training)
        return steps


class _AttentionLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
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


class Transformer(_FiniteReach):
    """Attention within the context, with a learned bias for each relative place, so that any length will do."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self._config, self.features, width = config, config.width, config.width
        self.stem = nn.Linear(3 * width, width)
        slopes = 0.5 ** torch.arange(config.heads)[:, None]
        self.bias = nn.Parameter(-slopes * torch.arange(-RELATIVE_PLACES, RELATIVE_PLACES + 1).abs())
        self.layers = nn.ModuleList(_AttentionLayer(config) for _ in range(config.layers))

    def memory_shape(self, context: int) -> tuple[int, ...]:
        return max(context, self._config.layers) + 2, self.features + 1

    def forward(self, steps: torch.Tensor, context: int, real: torch.Tensor | None = None) -> torch.Tensor:
        config, length = self._config, steps.shape[1]
        places = torch.arange(length, device=steps.device)
        ahead = places - places[:, None]
        reach = max(1, context // config.layers)
        barred = (ahead > 0) | (ahead < -reach) if config.causal else ahead.abs() > (reach + 1) // 2
        barred = barred if real is None else barred | ((real.T == 0) & (ahead != 0))
        relative = ahead.clamp(-RELATIVE_PLACES, RELATIVE_PLACES) + RELATIVE_PLACES
        bias = self.bias[:, relative].masked_fill(barred, -math.inf)
        steps = steps + F.gelu(self.stem(_neighbours(steps, 1, config.causal)))
        for layer in self.layers:
            steps = layer(steps, bias)
        return steps


def build_body(config: DecoderConfig, *, whole_windows: bool) -> Recurrent | Convolutional | Transformer:
    """Each takes the steps, and a context in steps. With no layers, it passes them on as they are."""
    if not config.layers or config.body == "convolutional":
        return Convolutional(config)
    if config.body == "transformer":
        return Transformer(config)
    return (Residual if config.body == "residual" else Recurrent)(config, whole_windows=whole_windows)


def cluster_centres(points: np.ndarray, most: int) -> np.ndarray:
    """The distinct points themselves, if they are few enough."""
    if len(points) <= most:
        return points
    with warnings.catch_warnings(action="ignore"):  # An empty cluster keeps its place, which is harmless.
        return np.asarray(kmeans2(points, most, minit="points", seed=0)[0])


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


class TargetHead(nn.Module):
    """With `model.head=classification`, a continuous value is the median of a distribution over cluster centres.

    That suits a position, where spikes may point to two places at once.
    """

    centres: torch.Tensor
    label_width: torch.Tensor

    def __init__(self, target: Target, classes: int, features: int, steps: int, config: DecoderConfig) -> None:
        super().__init__()
        self._kind, self._clustered = target.kind, config.head == "classification" and target.kind != "class"
        self.linear = nn.Linear(features, classes or (CENTRES if self._clustered else target.width))
        # A trial's value may show at one time more than at another.
        self.time_weights = nn.Parameter(_bumps(steps, features)) if target.per_trial else None
        if self._clustered:
            self.register_buffer("centres", torch.zeros(CENTRES, target.width))
            self.register_buffer("label_width", torch.ones(()))

    def start_from(self, examples: np.ndarray) -> None:
        if self._clustered and len(points := np.unique(examples, axis=0)) > 1:
            centres = torch.from_numpy(cluster_centres(points[:: len(points) // 4000 + 1], CENTRES))
            gaps = torch.cdist(centres, centres).topk(2, largest=False).values[:, 1]
            self.centres.copy_(centres[torch.arange(CENTRES) % len(centres)])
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

    def of_steps(self, features: torch.Tensor, of: TargetScale) -> torch.Tensor:
        """A signal's estimates at the steps themselves."""
        raw = self.linear(features)
        return self.estimate(raw.index_select(-1, of.places) if self._kind == "class" else raw, of)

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
