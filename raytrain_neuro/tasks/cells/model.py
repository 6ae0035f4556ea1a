"""The autoencoder: shared by sessions with the same features, with a head for each session's batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.functional import batch_norm, softplus

from raytrain_neuro.data.session import Session
from raytrain_neuro.tasks.cells.cells import Cells, Measured, panel_key
from raytrain_neuro.tasks.cells.config import CellsModelConfig
from raytrain_neuro.tasks.cells.head import Head, Reconstruction
from raytrain_neuro.tasks.cells.statistics import FeatureSums

LEAK = 0.2


class BatchNorm(nn.BatchNorm1d):
    """Uses its running statistics for a lone cell, which has no variance."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if len(values) > 1:
            return super().forward(values)
        assert self.running_mean is not None and self.running_var is not None
        mean, variance = self.running_mean.clone(), self.running_var.clone()
        return batch_norm(values, mean, variance, self.weight, self.bias, eps=self.eps)


class Standardiser(nn.Module):
    """Centres and scales one modality's visible levels by the training cells."""

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def start(self, sums: Sequence[FeatureSums]) -> None:
        cells, levels, squares = (
            torch.cat([getattr(one, name) for one in sums]).sum(0) for name in ("cells", "levels", "squares")
        )
        self.centre.copy_(levels / cells)
        variance = (squares / cells - (levels / cells).square()).clamp_min(0)
        # Adding the typical variance keeps a rare feature's few counts from being blown up.
        self.spread.copy_(((variance + variance.mean()) / 2).sqrt().clamp_min(1e-6))

    def inputs(self, measured: Measured) -> torch.Tensor:
        # As in dropout, a hidden entry reads as average and the rest are scaled up.
        shown = measured.visible / measured.visible.mean(1, keepdim=True).clamp_min(1e-6)
        return ((measured.visible_levels() - self.centre) / self.spread * shown).to(self.centre.dtype)


class Encoder(Standardiser):
    """One modality's evidence about the latent: a mean and a precision, each (cells, latent)."""

    def __init__(self, features: int, config: CellsModelConfig, shared: bool) -> None:
        super().__init__(features)
        layers: list[nn.Module] = []
        # A training batch has one session's cells. Batch norm would take out the differences between sessions, which
        # would hide them from the discriminator and leave them in the embedding.
        kind = nn.Identity if not config.batch_norm else nn.LayerNorm if shared else BatchNorm
        for _ in range(config.layers):
            norm = kind(config.width)
            layers += [nn.Linear(features, config.width), nn.LeakyReLU(LEAK), norm, nn.Dropout(config.dropout)]
            features = config.width
        self.layers = nn.Sequential(*layers, nn.Linear(features, 2 * config.latent))

    def forward(self, measured: Measured) -> tuple[torch.Tensor, torch.Tensor]:
        mean, precision = self.layers(self.inputs(measured)).to(self.centre.dtype).chunk(2, dim=1)
        return mean, softplus(precision).square() + 1e-4


class Panel(nn.Module):
    """What sessions with the same features share: an encoder and a linear decoder a modality, and a discriminator."""

    def __init__(self, modalities: Mapping[str, Any], config: CellsModelConfig, shared: bool) -> None:
        super().__init__()
        self.names = sorted(modalities)
        sizes = [len(modalities[name]["features"]) for name in self.names]
        self.encoders = nn.ModuleList(Encoder(size, config, shared) for size in sizes)
        self.decoders = nn.ModuleList(nn.Linear(config.latent, size, bias=False) for size in sizes)
        for weight in self.decoders.parameters():
            nn.init.normal_(weight, std=0.1 / config.latent**0.5)
        self.discriminator = nn.Sequential(
            nn.Linear(config.latent, config.width),
            nn.LeakyReLU(LEAK),
            nn.Linear(config.width, config.width),
            nn.LeakyReLU(LEAK),
        )

    def encode(self, modalities: Mapping[str, Measured]) -> tuple[torch.Tensor, torch.Tensor]:
        """The posterior's (cells, latent) mean and variance: the product of the prior and the given modalities."""
        experts = [
            encoder(modalities[name])
            for name, encoder in zip(self.names, self.encoders, strict=True)
            if name in modalities
        ]
        means, precisions = (torch.stack(part) for part in zip(*experts, strict=True))
        variance = 1 / (1 + precisions.sum(0))
        return (means * precisions).sum(0) * variance, variance


class SessionPart(nn.Module):
    """A head for each modality, and the discriminator's outputs for this session's batches."""

    def __init__(self, session: Session, config: CellsModelConfig) -> None:
        super().__init__()
        batches, modalities = len(session.info["batches"]), session.info["modalities"]
        self.heads = nn.ModuleList(
            Head(config.likelihood, batches, len(modalities[name]["features"])) for name in sorted(modalities)
        )
        self.verdict = nn.Linear(config.width, batches)


class Autoencoder(nn.Module):
    def __init__(self, config: CellsModelConfig, sessions: Sequence[Session]) -> None:
        super().__init__()
        self.keys = [panel_key(session.info["modalities"]) for session in sessions]
        panels = {key: session.info["modalities"] for key, session in zip(self.keys, sessions, strict=True)}
        self.panels: Any = nn.ModuleDict(
            {key: Panel(modalities, config, self.keys.count(key) > 1) for key, modalities in panels.items()}
        )
        self.parts: Any = nn.ModuleList(SessionPart(session, config) for session in sessions)

    def panel(self, session: Session) -> Panel:
        return self.panels[self.keys[session.index]]

    def peers(self, session: Session) -> list[int]:
        """The index of every session in this one's latent space, itself included."""
        return [index for index, key in enumerate(self.keys) if key == self.keys[session.index]]

    def batch_count(self, session: Session) -> int:
        """How many batches the discriminator tells apart in this session's latent space."""
        return sum(self.parts[index].verdict.out_features for index in self.peers(session))

    def discriminator_parameters(self) -> list[nn.Parameter]:
        modules = [panel.discriminator for panel in self.panels.values()] + [part.verdict for part in self.parts]
        return [parameter for module in modules for parameter in module.parameters()]

    def decode(self, latent: torch.Tensor, cells: Cells) -> dict[str, Reconstruction]:
        panel, heads = self.panel(cells.session), self.parts[cells.session.index].heads
        return {
            name: head(decoder(latent), cells.batches, cells.modalities[name])
            for name, decoder, head in zip(panel.names, panel.decoders, heads, strict=True)
        }

    def discriminate(self, latent: torch.Tensor, cells: Cells) -> torch.Tensor:
        """(cells,) cross-entropy of the discriminator's guess at each cell's batch."""
        hidden, peers = self.panel(cells.session).discriminator(latent), self.peers(cells.session)
        logits = [self.parts[index].verdict(hidden) for index in peers]
        first = sum(block.shape[1] for block in logits[: peers.index(cells.session.index)])
        return nn.functional.cross_entropy(torch.cat(logits, 1), first + cells.batches, reduction="none")

    def forward(self, cells: Cells) -> dict[str, Reconstruction]:
        """Every entry's reconstruction from the visible entries, at the posterior mean."""
        return self.decode(self.panel(cells.session).encode(cells.modalities)[0], cells)
