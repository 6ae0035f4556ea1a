"""The MtM network: a stitcher and a readout a session, around a shared transformer."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.tasks.mtm.config import MODES, ModelConfig
from raytrain_neuro.tasks.mtm.masked_batch import MaskedBatch
from raytrain_neuro.tasks.mtm.stitcher import Smoothing, Stitcher
from raytrain_neuro.tasks.mtm.transformer import Layer, drop


class SessionParts(nn.Module):
    """Everything that belongs to one session."""

    def __init__(self, session: Session, config: ModelConfig) -> None:
        super().__init__()
        units = len(session.info["regions"])
        self.stitcher = Stitcher(units, config)
        self.token = nn.Parameter(0.02 * torch.randn(config.width))
        self.readout = nn.Linear(config.width, units)
        self.positions = (
            nn.Parameter(torch.zeros(session.window or 1, config.width)) if config.session_positions else None
        )

    def start_from(self, statistics: Mapping[str, np.ndarray], config: ModelConfig) -> None:
        self.stitcher.start_from(statistics)
        if config.start == "data":
            self.readout.weight.zero_()
            self.readout.bias.copy_(torch.from_numpy(statistics["mean"]).log())


class MtmModel(nn.Module):
    def __init__(self, config: ModelConfig, sessions: Sequence[Session]) -> None:
        super().__init__()
        self.config = config
        width, stitched = config.width, config.stitcher_width or config.width
        widths = [one * config.smoothing_scale for one in config.smoothing]
        self.smoothing = Smoothing(config.channels, widths) if widths else None
        self.embed: nn.Module = nn.Identity()
        if config.stitcher_width:
            self.embed = nn.Sequential(nn.Linear(stitched, 2 * stitched), nn.Softsign(), nn.Linear(2 * stitched, width))
        self.positions = nn.Parameter(0.02 * torch.randn(max(session.window or 1 for session in sessions), width))
        self.mode_tokens = nn.Parameter(0.02 * torch.randn(len(MODES), width))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width) if config.final_norm else nn.Identity()
        self.sessions = nn.ModuleList(SessionParts(session, config) for session in sessions)

    def parts(self, session: int) -> SessionParts:
        # By name: indexing a ModuleList takes longer the more sessions it has.
        parts = getattr(self.sessions, str(session))
        assert isinstance(parts, SessionParts)
        return parts

    def forward(self, masked: MaskedBatch) -> torch.Tensor:
        readout = self.parts(masked.session).readout
        weight, bias = (
            part if masked.units is None else part.index_select(0, masked.units)
            for part in (readout.weight, readout.bias)
        )
        return F.linear(self.latents(masked), weight, bias)

    def latents(self, masked: MaskedBatch) -> torch.Tensor:
        """(windows, bins to predict, width): what the readout sees."""
        config, parts = self.config, self.parts(masked.session)
        channels = parts.stitcher(masked)
        windows, bins, _ = channels.shape
        tokens = self.embed(self.smoothing(channels, masked.visible) if self.smoothing else channels)
        tokens = drop(tokens, config.dropout if self.training else 0.0, each_token=config.dropout_style == "token")
        positions: torch.Tensor = self.positions[:bins]
        if parts.positions is not None:
            positions = positions + parts.positions[:bins]
        prefix = torch.stack([parts.token, self.mode_tokens[MODES.index(masked.mask.mode)]])
        tokens = torch.cat([prefix.expand(windows, -1, -1), tokens + positions], dim=1)
        first = len(prefix) + masked.mask.first_bin
        for number, layer in enumerate(self.layers, 1):
            tokens = layer(tokens, first if number == len(self.layers) else 0)
        return self.norm(tokens if self.layers else tokens[:, first:])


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


class MtmEnsemble(nn.Module):
    """The mean of its members' rates."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, masked: MaskedBatch) -> torch.Tensor:
        return torch.stack([member(masked) for member in self.members]).logsumexp(0) - math.log(len(self.members))
