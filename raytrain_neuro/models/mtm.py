"""The MtM network and its settings: a stitcher and a readout for each session, around a shared transformer."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import nn

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.data.config import Section
from raytrain_neuro.data.session import Session
from raytrain_neuro.inference.ensemble import members_of
from raytrain_neuro.models.masked_batch import MaskedBatch
from raytrain_neuro.models.stitcher import Smoothing, Stitcher
from raytrain_neuro.models.unit_terms import Coupling, NearestNeighbours, SpikeHistory
from raytrain_neuro.training.plugins import NamedPlugin

MODES = ("neuron", "causal", "inter_region", "intra_region")
MTM_PAPER = (
    'Zhang Y, et al. (2024). Towards a "universal translator" for neural dynamics at single-cell, single-spike '
    "resolution. NeurIPS 37."
)
# Smoothing over the past alone lags behind, so it starts narrower.
NARROWING = 0.5

# Under `softplus`, a rate starts at this point of the curve, with this slope, and never falls below the floor.
SOFTPLUS_START, SOFTPLUS_SLOPE, SOFTPLUS_FLOOR = 0.5, 1.7, 0.02
# Under `sigmoid`, a log-rate stays this near its unit's own.
SIGMOID_REACH = 5.0


class MtmModelConfig(Section):
    """The defaults are the published recipe. docs/mtm.md explains each key."""

    body: Literal["transformer", "feedforward", "recurrent"] = "transformer"
    width: PositiveInt = 256
    layers: NonNegativeInt = 12
    heads: PositiveInt = 8
    feedforward: PositiveInt = 4
    dropout: float = Field(default=0.2, ge=0, lt=1)
    dropout_style: Literal["token", "window"] = "token"
    stitcher_width: PositiveInt | None = 668
    final_norm: bool = True
    start: Literal["random", "data"] = "random"
    scale_inputs: bool = False
    smoothing: list[PositiveFloat] = Field(default_factory=list)
    smoothing_scale: PositiveFloat = 1.0
    extend_smoothing: bool = False
    correct_for_mask: bool = False
    session_positions: bool = False
    prefix_tokens: bool = True
    autoregressive: bool = False
    spike_history: list[PositiveFloat] = Field(default_factory=list)
    forecast_dropout: float = Field(default=0.0, ge=0, lt=1)
    coupling: bool = False
    nearest_neighbours: bool = False
    nonlinearity: Literal["exp", "softplus", "sigmoid"] = "exp"
    network: NamedPlugin | None = None

    @property
    def smoothing_widths(self) -> list[float]:
        """In bins."""
        given = self.smoothing
        extended = self.extend_smoothing and given and (self.stitcher_width or self.width) % (len(given) + 2) == 0
        widths = [min(given) / 3, *given, 3 * max(given)] if extended else given
        return [one * self.smoothing_scale for one in widths]

    @property
    def channels(self) -> int:
        """The stitcher's outputs. Each smoothing width makes a copy of them."""
        return (self.stitcher_width or self.width) // (len(self.smoothing_widths) or 1)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.body == "transformer" and self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads, {self.heads}")
        if (self.stitcher_width or self.width) % (len(self.smoothing_widths) or 1):
            raise ValueError(
                f"the stitcher's width must be a multiple of the {len(self.smoothing_widths)} smoothing widths"
            )
        return self


def dropped(values: torch.Tensor, share: float) -> torch.Tensor:
    """Dropout on (windows, steps, features) with one mask a window, which draws far fewer random numbers."""
    return values * torch.bernoulli(values.detach()[:, :1], 1 - share).div_(1 - share) if share else values


def _add_dropped(base: torch.Tensor, branch: torch.Tensor, share: float, each_token: bool) -> torch.Tensor:
    """`base` plus `branch` under dropout. `each_token` makes it the usual kind, with a mask for every step."""
    if each_token or not share:
        return base + F.dropout(branch, share)
    return torch.addcmul(base, branch, torch.bernoulli(branch.detach()[:, :1], 1 - share), value=1 / (1 - share))


class TransformerLayer(nn.Module):
    """Pre-norm. Without attention, a bin knows of others only through the smoothing."""

    def __init__(self, config: MtmModelConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads if config.body == "transformer" else 0
        self.dropout = config.dropout
        self.each_token = config.dropout_style == "token"
        # In this order, because a stored optimiser state goes by the order of the parameters.
        if self.heads:
            self.attention_norm = nn.LayerNorm(width)
        self.feedforward_norm = nn.LayerNorm(width)
        if self.heads:
            self.query_key_value, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, config.feedforward * width), nn.Linear(config.feedforward * width, width)
        ends = [self.attention_out, self.down] if self.heads else [self.down]
        with torch.no_grad():
            if config.start == "data":
                # Small branches let the readout use the principal components from the first step.
                for linear in ends:
                    linear.weight.mul_(0.1)
                    linear.bias.zero_()
            else:
                t_fixup = 0.67 * config.layers**-0.25
                if self.heads:
                    self.query_key_value.weight[2 * width :].mul_(t_fixup * 2**0.5)
                for linear in (self.up, *ends):
                    linear.weight.mul_(t_fixup)

    def forward(self, tokens: torch.Tensor, first: int = 0, *, causal: bool = False) -> torch.Tensor:
        """The tokens from `first` on. The earlier ones are only attended to. With `causal`, `first` must be 0."""
        share = self.dropout if self.training else 0.0
        kept = tokens[:, first:] if first else tokens
        if self.heads:
            branch = self.attend(tokens, first, causal, share if self.each_token else 0.0)
            kept = _add_dropped(kept, branch, share, self.each_token)
        return _add_dropped(kept, self.feed_forward(kept), share, self.each_token)

    def attend(self, tokens: torch.Tensor, first: int, causal: bool, dropout: float) -> torch.Tensor:
        windows, length, width = tokens.shape
        mixed = self.query_key_value(self.attention_norm(tokens)).view(windows, length, 3, self.heads, -1)
        query, key, value = (part.transpose(1, 2) for part in mixed.unbind(2))
        query = query[:, :, first:] if first else query
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=causal)
        return self.attention_out(attended.transpose(1, 2).reshape(windows, -1, width))

    def feed_forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.down(F.gelu(self.up(self.feedforward_norm(tokens))))


class RecurrentLayer(nn.Module):
    """A residual pair of LSTMs. A forecast leaves out the one that runs backwards."""

    def __init__(self, config: MtmModelConfig) -> None:
        super().__init__()
        width, self.dropout, self.each_token = config.width, config.dropout, config.dropout_style == "token"
        self.norm = nn.LayerNorm(width)
        self.onwards, self.back = (nn.LSTM(width, size, batch_first=True) for size in (width, (width + 1) // 2))
        self.onwards_out, self.back_out = (
            nn.Linear(one.hidden_size, width, False) for one in (self.onwards, self.back)
        )
        with torch.no_grad():
            self.onwards_out.weight.mul_(0.1)
            self.back_out.weight.mul_(0.1)

    def forward(self, tokens: torch.Tensor, first: int = 0, *, causal: bool = False) -> torch.Tensor:
        normed = self.norm(tokens)
        branch = self.onwards_out(self.onwards(normed)[0])
        if not causal:
            branch = branch + self.back_out(self.back(normed.flip(1))[0].flip(1))
        return _add_dropped(tokens, branch, self.dropout * self.training, self.each_token)[:, first:]


class ForecastHead(nn.Module):
    """Carries the latents of a forecast's origin to a later bin, by a linear map that changes with the horizon."""

    def __init__(self, config: MtmModelConfig) -> None:
        super().__init__()
        widths = [NARROWING * one for one in config.smoothing_widths]
        self.smoothing = Smoothing(config.channels, widths) if widths else None
        self.change = nn.Linear(2 * config.width, config.width)
        nn.init.zeros_(self.change.weight)
        nn.init.zeros_(self.change.bias)

    def forward(self, tokens: torch.Tensor, masked: MaskedBatch) -> torch.Tensor:
        reach = to_device(np.log(masked.horizons[:, None]), tokens.device).to(tokens.dtype)
        known = tokens.index_select(1, to_device(masked.origins, tokens.device))
        return known + self.change(torch.cat([known, known * reach], dim=2))


class SessionParts(nn.Module):
    """Everything that belongs to one session."""

    def __init__(self, session: Session, config: MtmModelConfig) -> None:
        super().__init__()
        units, bins = len(session.regions), session.window or 1
        self.stitcher = Stitcher(units, config.channels, scaled=config.scale_inputs, corrected=config.correct_for_mask)
        self.token = nn.Parameter(0.02 * torch.randn(config.width)) if config.prefix_tokens else None
        self.readout = nn.Linear(config.width, units)
        self.positions = nn.Parameter(torch.zeros(bins, config.width)) if config.session_positions else None
        self.history = SpikeHistory(units, config.spike_history) if config.spike_history else None
        self.coupling = Coupling() if config.coupling else None
        self.neighbours = NearestNeighbours(units, bins, len(MODES)) if config.nearest_neighbours else None

    def start_from(self, statistics: Mapping[str, np.ndarray], config: MtmModelConfig) -> None:
        self.stitcher.start_from(statistics, components=config.start == "data")
        if self.history:
            self.history.mean.copy_(torch.from_numpy(statistics["mean"]))
        if config.start == "data":
            self.readout.weight.zero_()
            self.readout.bias.copy_(torch.from_numpy(statistics["mean"]).log())


class MtmModel(nn.Module):
    def __init__(self, config: MtmModelConfig, sessions: Sequence[Session]) -> None:
        super().__init__()
        self.config = config
        width, stitched = config.width, config.stitcher_width or config.width
        self.smoothing = Smoothing(config.channels, config.smoothing_widths) if config.smoothing else None
        self.embed: nn.Module = nn.Identity()
        if config.stitcher_width:
            self.embed = nn.Sequential(nn.Linear(stitched, 2 * stitched), nn.Softsign(), nn.Linear(2 * stitched, width))
        self.positions = nn.Parameter(0.02 * torch.randn(max(session.window or 1 for session in sessions), width))
        self.mode_tokens = nn.Parameter(0.02 * torch.randn(len(MODES), width))
        layer = RecurrentLayer if config.body == "recurrent" else TransformerLayer
        self.layers = nn.ModuleList(layer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width) if config.final_norm else nn.Identity()
        self.forecast = ForecastHead(config) if config.autoregressive else None
        self.sessions = nn.ModuleList(SessionParts(session, config) for session in sessions)

    def parts(self, session: int) -> SessionParts:
        return cast(SessionParts, self.sessions[session])

    def forward(self, masked: MaskedBatch) -> torch.Tensor:
        parts = self.parts(masked.session)
        weight: torch.Tensor = parts.readout.weight
        bias: torch.Tensor = parts.readout.bias
        if masked.units is not None:
            weight, bias = weight.index_select(0, masked.units), bias.index_select(0, masked.units)
        latents, forecast = self.latents(masked), bool(masked.mask.first_bin)
        if forecast:
            latents = dropped(latents, self.config.forecast_dropout * self.training / 3)
        elif parts.neighbours:
            bias = bias + parts.neighbours(masked, MODES.index(masked.mask.mode))
        log_rates = _log_rates(self.config.nonlinearity, latents, weight, bias)
        term = parts.history if forecast else parts.coupling
        return term(log_rates, masked) if term else log_rates

    def latents(self, masked: MaskedBatch) -> torch.Tensor:
        """(windows, bins to predict, width): what the readout sees."""
        config, parts = self.config, self.parts(masked.session)
        forecast = self.forecast if masked.mask.first_bin else None
        # With no unit hidden, nothing else would keep a forecast from learning its training windows by heart.
        channels = parts.stitcher(masked, config.forecast_dropout * self.training * bool(masked.mask.first_bin))
        windows, bins, _ = channels.shape
        if smoothing := forecast.smoothing if forecast else self.smoothing:
            channels = smoothing(channels, masked.visible, past_only=bool(forecast))
        positions, mode = _first(self.positions, bins), self.mode_tokens[MODES.index(masked.mask.mode)]
        if parts.positions is not None:
            positions = positions + _first(parts.positions, bins)
        base, share = positions + mode if parts.token is None else positions, config.dropout * self.training
        tokens = _add_dropped(base, self.embed(channels), share, config.dropout_style == "token")
        if parts.token is not None:
            tokens = torch.cat([torch.stack([parts.token, mode]).expand(windows, -1, -1), tokens], dim=1)
        prefix = tokens.shape[1] - bins
        first = 0 if forecast else prefix + masked.mask.first_bin
        for number, layer in enumerate(self.layers, 1):
            tokens = layer(tokens, first if number == len(self.layers) else 0, causal=bool(forecast))
        if forecast:
            return self.norm(forecast(tokens[:, prefix:] if prefix else tokens, masked))
        return self.norm(tokens if self.layers else tokens[:, first:])


def _log_rates(nonlinearity: str, latents: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Each gives the bias where the drive is zero. Under `exp`, one unusual window can give an enormous rate."""
    if nonlinearity == "exp":
        return F.linear(latents, weight, bias) if bias.ndim == 1 else F.linear(latents, weight) + bias
    if nonlinearity == "sigmoid":
        return torch.add(bias, F.linear(latents / SIGMOID_REACH, weight).tanh(), alpha=SIGMOID_REACH)
    drive = F.linear(latents * SOFTPLUS_SLOPE, weight, weight.new_full(weight.shape[:1], SOFTPLUS_START))
    at_start = math.log(math.log1p(math.exp(SOFTPLUS_START)) + SOFTPLUS_FLOOR)
    # In bits, since torch's natural log is slow on some processors.
    return torch.add(bias - at_start, F.softplus(drive).add_(SOFTPLUS_FLOOR).log2(), alpha=math.log(2))


def _first(rows: torch.Tensor, count: int) -> torch.Tensor:
    # Even a slice of all the rows costs a copy in the backward pass.
    return rows if len(rows) == count else rows[:count]


class OwnMtmNetwork(nn.Module):
    """Gives MtM's masked batches to a lab's network, which gives log-rates for every bin and unit."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, masked: MaskedBatch) -> torch.Tensor:
        hidden = (masked.visible == 0).expand_as(masked.counts)
        log_rates = self.network(masked.counts, hidden, masked.session, masked.mask.mode)
        if log_rates.shape != hidden.shape:
            raise ValueError(f"model.network must return {tuple(hidden.shape)}, not {tuple(log_rates.shape)}.")
        return masked.wanted(log_rates)


def is_autoregressive(model: nn.Module) -> bool:
    """Whether it keeps later bins out of a forecast by itself."""
    return all(isinstance(member, MtmModel) and member.config.autoregressive for member in members_of(model))
