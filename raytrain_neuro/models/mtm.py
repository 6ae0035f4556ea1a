"""The MtM network: a stitcher and a readout a session, around a shared transformer."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.inference.ensemble import members_of
from raytrain_neuro.models.config import MODES, MtmModelConfig
from raytrain_neuro.models.dropout import add_dropped
from raytrain_neuro.models.forecast import ForecastHead, SpikeHistory
from raytrain_neuro.models.masked_batch import MaskedBatch
from raytrain_neuro.models.stitcher import Smoothing, Stitcher
from raytrain_neuro.models.transformer import Layer


class SessionParts(nn.Module):
    """Everything that belongs to one session."""

    def __init__(self, session: Session, config: MtmModelConfig) -> None:
        super().__init__()
        units = len(session.regions)
        self.stitcher = Stitcher(units, config)
        self.token = nn.Parameter(0.02 * torch.randn(config.width)) if config.prefix_tokens else None
        self.readout = nn.Linear(config.width, units)
        self.positions = (
            nn.Parameter(torch.zeros(session.window or 1, config.width)) if config.session_positions else None
        )
        self.history = SpikeHistory(units, config.spike_history) if config.spike_history else None

    def start_from(self, statistics: Mapping[str, np.ndarray], config: MtmModelConfig) -> None:
        self.stitcher.start_from(statistics)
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
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width) if config.final_norm else nn.Identity()
        self.forecast = ForecastHead(config) if config.autoregressive else None
        self.sessions = nn.ModuleList(SessionParts(session, config) for session in sessions)

    def parts(self, session: int) -> SessionParts:
        # By name: indexing a ModuleList takes longer the more sessions it has.
        parts = getattr(self.sessions, str(session))
        assert isinstance(parts, SessionParts)
        return parts

    def forward(self, masked: MaskedBatch) -> torch.Tensor:
        parts = self.parts(masked.session)
        weight, bias = (
            part if masked.units is None else part.index_select(0, masked.units)
            for part in (parts.readout.weight, parts.readout.bias)
        )
        log_rates = F.linear(self.latents(masked), weight, bias)
        return parts.history(log_rates, masked) if parts.history and masked.mask.first_bin else log_rates

    def latents(self, masked: MaskedBatch) -> torch.Tensor:
        """(windows, bins to predict, width): what the readout sees."""
        config, parts = self.config, self.parts(masked.session)
        forecast = self.forecast if masked.mask.first_bin else None
        channels = parts.stitcher(masked)
        windows, bins, _ = channels.shape
        if smoothing := forecast.smoothing if forecast else self.smoothing:
            channels = smoothing(channels, masked.visible, past_only=bool(forecast))
        positions, mode = _first(self.positions, bins), self.mode_tokens[MODES.index(masked.mask.mode)]
        if parts.positions is not None:
            positions = positions + _first(parts.positions, bins)
        tokens = add_dropped(
            positions + mode if parts.token is None else positions,
            self.embed(channels),
            config.dropout if self.training else 0.0,
            each_token=config.dropout_style == "token",
        )
        if parts.token is not None:
            tokens = torch.cat([torch.stack([parts.token, mode]).expand(windows, -1, -1), tokens], dim=1)
        prefix = tokens.shape[1] - bins
        first = 0 if forecast else prefix + masked.mask.first_bin
        for number, layer in enumerate(self.layers, 1):
            tokens = layer(tokens, first if number == len(self.layers) else 0, causal=bool(forecast))
        if forecast:
            return self.norm(forecast(tokens[:, prefix:] if prefix else tokens, masked))
        return self.norm(tokens if self.layers else tokens[:, first:])


def _first(rows: torch.Tensor, count: int) -> torch.Tensor:
    # Even a slice of all the rows costs a copy in the backward pass.
    return rows if len(rows) == count else rows[:count]


class OwnNetwork(nn.Module):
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
