"""Each cell's training losses. They add over cells, so it doesn't matter how a batch is divided."""

from collections.abc import Mapping

import torch

from raytrain_neuro.tasks.cells.cells import Cells
from raytrain_neuro.tasks.cells.config import ERRORS, CellsModelConfig, Likelihood
from raytrain_neuro.tasks.cells.head import Reconstruction, entry_costs
from raytrain_neuro.tasks.cells.model import Autoencoder


def feature_count(cells: Cells) -> int:
    return sum(measured.values.shape[1] for measured in cells.modalities.values())


def reconstruction_loss(likelihood: Likelihood, outputs: Mapping[str, Reconstruction], cells: Cells) -> torch.Tensor:
    """(cells,) mean cost of an entry. RMSE is each cell's own root."""
    totals = [entry_costs(likelihood, outputs[name], measured).sum(1) for name, measured in cells.modalities.items()]
    mean = torch.stack(totals).sum(0) / feature_count(cells)
    return (mean + 1e-12).sqrt() if likelihood == "rmse" else mean


def cell_losses(
    model: Autoencoder,
    config: CellsModelConfig,
    cells: Cells,
    latent_noise: torch.Tensor | float = 0.0,
    discriminator_noise: torch.Tensor | float = 0.0,
) -> dict[str, torch.Tensor]:
    """Named (cells,) losses, with their weighted sum as "loss". The reconstruction and "kl" are per feature."""
    mean, variance = model.panel(cells.session).encode(cells.modalities)
    outputs = model.decode(mean + variance.sqrt() * latent_noise, cells)
    reconstruction = reconstruction_loss(config.likelihood, outputs, cells)
    kl = (mean.square() + variance - 1 - variance.log()).sum(1) / (2 * feature_count(cells))
    losses = {config.likelihood if config.likelihood in ERRORS else "nll": reconstruction, "kl": kl}
    total = reconstruction + config.kl_weight * kl
    if config.discriminator_weight and model.batch_count(cells.session) > 1:
        losses["batch_entropy"] = model.discriminate(mean + discriminator_noise, cells)
        total = total - config.discriminator_weight * losses["batch_entropy"]
    return losses | {"loss": total}
