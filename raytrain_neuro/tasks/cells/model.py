"""The autoencoder: shared by sessions with the same features, with a head for each session's batches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution
from torch.nn.functional import batch_norm, cross_entropy, embedding, softplus

from raytrain_neuro.data.cells import CellInfo, ModalityInfo
from raytrain_neuro.data.session import Session
from raytrain_neuro.tasks.cells.config import COUNT_LIKELIHOODS, ERRORS, CellsModelConfig, Likelihood
from raytrain_neuro.tasks.cells.distributions import NB, ZILN, ZIN, ZINB
from raytrain_neuro.tasks.cells.levels import Cells, FeatureSums, Measured, Standardiser

# A distribution over each entry, or for MSE and RMSE, which have none, the predicted levels.
Reconstruction = Distribution | torch.Tensor
# Without a floor, a feature with one distinct value would have an infinite density.
MIN_SCALE = 0.01
START_TOTAL_COUNT, START_ZERO_LOGIT = 3.0, -4.0
LEAK = 0.2


class BatchHead(nn.Module):
    """A scale, bias, dispersion and zero logit for each batch and feature, as far as the likelihood has them."""

    def __init__(self, likelihood: Likelihood, batches: int, features: int) -> None:
        super().__init__()
        self.likelihood = likelihood

        def table(used: bool = True) -> nn.Parameter:
            return nn.Parameter(torch.zeros(batches, features if used else 0), requires_grad=used)

        self.log_scale, self.bias = table(), table()
        self.log_spread = table(likelihood not in ERRORS)
        self.zero_logits = table(likelihood.startswith("zi"))

    @torch.no_grad()
    def start(self, sums: FeatureSums) -> None:
        """Begin as a model with no latent: each batch's average cell."""
        sums = sums.smoothed()
        if self.likelihood in COUNT_LIKELIHOODS:
            # A feature that training never saw gets a small share of an average feature's.
            self.bias.copy_(((sums.shares + 0.05 / sums.shares.shape[1]) / sums.cells).log())
            self.log_spread.fill_(math.log(START_TOTAL_COUNT))
            self.zero_logits.fill_(START_ZERO_LOGIT)
        elif self.likelihood in ERRORS:
            self.bias.copy_(sums.levels / sums.cells)
        else:
            first, second = (sums.levels, sums.squares) if self.likelihood == "zin" else (sums.logs, sums.log_squares)
            # One more value, drawn from all features, steadies those that are seldom above zero.
            seen = sums.nonzero.sum().clamp_min(1)
            mean, square = ((total + total.sum() / seen) / (sums.nonzero + 1) for total in (first, second))
            self.bias.copy_(mean)
            self.log_spread.copy_((square - mean.square()).clamp_min(MIN_SCALE**2).log() / 2)
            self.zero_logits.copy_(((sums.cells - sums.nonzero).clamp_min(0) + 0.5).log() - (sums.nonzero + 0.5).log())

    def forward(self, drive: torch.Tensor, batches: torch.Tensor, measured: Measured) -> Reconstruction:
        """From the latent's (cells, features) linear `drive`, in the type of `measured`."""

        def rows(table: torch.Tensor) -> torch.Tensor:
            return embedding(batches, table).to(measured.values.dtype)

        linear = rows(self.bias) + rows(softplus(self.log_scale) / math.log(2)) * drive
        if self.likelihood in ERRORS:
            return linear
        # Checks are off so that a NaN is reported as divergence, and no step waits for the device.
        if self.likelihood not in COUNT_LIKELIHOODS:
            family = ZIN if self.likelihood == "zin" else ZILN
            return family(rows(self.zero_logits), linear, rows(self.log_spread.exp()) + MIN_SCALE, validate_args=False)
        # The softmax and the library size both come from the visible entries, so hidden counts can't leak in.
        shown = (measured.visible > 0) | (measured.visible.sum(1, keepdim=True) == 0)
        log_visible_share = linear.masked_fill(~shown, -math.inf).logsumexp(1, keepdim=True)
        log_total_count = rows(self.log_spread)
        logits = linear + (measured.visible_total().log() - log_visible_share) - log_total_count
        if self.likelihood == "nb":
            return NB(log_total_count.exp(), logits, validate_args=False)
        return ZINB(rows(self.zero_logits), log_total_count.exp(), logits, validate_args=False)


def entry_costs(reconstruction: Reconstruction, measured: Measured) -> torch.Tensor:
    """(cells, features) negative log-likelihoods, of the counts or the levels, or else the levels' squared errors."""
    if isinstance(reconstruction, Distribution):
        return -reconstruction.log_prob(measured.values if isinstance(reconstruction, NB | ZINB) else measured.levels())
    return (reconstruction - measured.levels()).square()


def reconstruction_loss(likelihood: Likelihood, outputs: Mapping[str, Reconstruction], cells: Cells) -> torch.Tensor:
    """(cells,) mean cost of an entry. RMSE is each cell's own root."""
    totals = [entry_costs(outputs[name], measured).sum(1) for name, measured in cells.modalities.items()]
    mean = torch.stack(totals).sum(0) / cells.features
    return (mean + 1e-12).sqrt() if likelihood == "rmse" else mean


class BatchNorm(nn.BatchNorm1d):
    """Uses its running statistics for a lone cell, which has no variance."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if len(values) > 1:
            return super().forward(values)
        assert self.running_mean is not None and self.running_var is not None
        mean, variance = self.running_mean.clone(), self.running_var.clone()
        return batch_norm(values, mean, variance, self.weight, self.bias, eps=self.eps)


class ModalityEncoder(Standardiser):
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

    def __init__(self, modalities: Mapping[str, ModalityInfo], config: CellsModelConfig, shared: bool) -> None:
        super().__init__()
        self.names = sorted(modalities)
        sizes = [len(modalities[name]["features"]) for name in self.names]
        self.encoders = nn.ModuleList(ModalityEncoder(size, config, shared) for size in sizes)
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


class SessionHeads(nn.Module):
    """A head for each modality, and the discriminator's outputs for this session's batches."""

    def __init__(self, info: CellInfo, config: CellsModelConfig) -> None:
        super().__init__()
        sizes = [len(about["features"]) for _, about in sorted(info.modalities.items())]
        self.heads = nn.ModuleList(BatchHead(config.likelihood, len(info.batches), size) for size in sizes)
        self.verdict = nn.Linear(config.width, len(info.batches))


class Autoencoder(nn.Module):
    def __init__(self, config: CellsModelConfig, sessions: Sequence[Session]) -> None:
        super().__init__()
        infos = [CellInfo(session.info) for session in sessions]
        self.config, self.keys = config, [info.panel for info in infos]
        panels = dict(zip(self.keys, infos, strict=True))
        self.panels: Any = nn.ModuleDict(
            {key: Panel(info.modalities, config, self.keys.count(key) > 1) for key, info in panels.items()}
        )
        self.parts: Any = nn.ModuleList(SessionHeads(info, config) for info in infos)

    def panel(self, session: Session) -> Panel:
        return self.panels[self.keys[session.index]]

    def _peers(self, session: Session) -> list[int]:
        """The index of every session in this one's latent space, itself included."""
        return [index for index, key in enumerate(self.keys) if key == self.keys[session.index]]

    def discriminates(self, session: Session) -> bool:
        """Whether the discriminator is on, and has batches to tell apart in this session's latent space."""
        batches = sum(self.parts[index].verdict.out_features for index in self._peers(session))
        return bool(self.config.discriminator_weight) and batches > 1

    def discriminator_parameters(self) -> list[nn.Parameter]:
        modules = [panel.discriminator for panel in self.panels.values()] + [part.verdict for part in self.parts]
        return [parameter for module in modules for parameter in module.parameters()]

    def discriminate(self, latent: torch.Tensor, cells: Cells) -> torch.Tensor:
        """(cells,) cross-entropy of the discriminator's guess at each cell's batch."""
        hidden, peers = self.panel(cells.session).discriminator(latent), self._peers(cells.session)
        logits = [self.parts[index].verdict(hidden) for index in peers]
        first = sum(block.shape[1] for block in logits[: peers.index(cells.session.index)])
        return cross_entropy(torch.cat(logits, 1), first + cells.batches, reduction="none")

    def decode(self, latent: torch.Tensor, cells: Cells) -> dict[str, Reconstruction]:
        panel, heads = self.panel(cells.session), self.parts[cells.session.index].heads
        return {
            name: head(decoder(latent), cells.batches, cells.modalities[name])
            for name, decoder, head in zip(panel.names, panel.decoders, heads, strict=True)
        }

    def forward(self, cells: Cells) -> dict[str, Reconstruction]:
        """Every entry's reconstruction from the visible entries, at the posterior mean."""
        return self.decode(self.panel(cells.session).encode(cells.modalities)[0], cells)

    def losses(
        self, cells: Cells, latent_noise: torch.Tensor | float = 0.0, discriminator_noise: torch.Tensor | float = 0.0
    ) -> dict[str, torch.Tensor]:
        """Named (cells,) losses, with their weighted sum as "loss". The reconstruction and "kl" are per feature."""
        config, (mean, variance) = self.config, self.panel(cells.session).encode(cells.modalities)
        outputs = self.decode(mean + variance.sqrt() * latent_noise, cells)
        reconstruction = reconstruction_loss(config.likelihood, outputs, cells)
        kl = (mean.square() + variance - 1 - variance.log()).sum(1) / (2 * cells.features)
        losses = {config.likelihood if config.likelihood in ERRORS else "nll": reconstruction, "kl": kl}
        total = reconstruction + config.kl_weight * kl
        if self.discriminates(cells.session):
            losses["batch_entropy"] = self.discriminate(mean + discriminator_noise, cells)
            total = total - config.discriminator_weight * losses["batch_entropy"]
        return losses | {"loss": total}
