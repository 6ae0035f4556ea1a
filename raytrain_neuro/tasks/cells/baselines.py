"""Simple models with the autoencoder's own likelihood, each batch's parameters and each cell's depth."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import Planner, SessionBatch, tile
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.tasks.cells.config import CellsConfig
from raytrain_neuro.tasks.cells.levels import Cells, FeatureSums, Standardiser
from raytrain_neuro.tasks.cells.model import BatchHead, Reconstruction, entry_costs, reconstruction_loss
from raytrain_neuro.training.exam import CPU

STEPS, CHECK_EVERY, PEAK_RATE = 120, 10, 0.1
# Entries in a step and in the validation sample, which keep the fit to seconds for any size of data.
STEP_VALUES, VALIDATION_VALUES = 1 << 17, 1 << 20
# The principal components come from about this many entries.
COMPONENT_VALUES = 1 << 24
# Their number and the peak rate. Fewer and slower suit cells that say little.
COMPONENT_FITS = ((6, 0.02), (12, 0.06), (16, 0.15))


class Glm(nn.Module):
    """A linear decoder, as the autoencoder has, of a fixed embedding of some `size`, which may be 0."""

    def __init__(self, heads: Sequence[BatchHead], size: int, embed: Callable[[Cells], torch.Tensor]) -> None:
        super().__init__()
        self.heads: Any = nn.ModuleList(map(copy.deepcopy, heads))
        self.decoders = nn.ParameterList(torch.zeros(size, head.bias.shape[1]) for head in heads)
        self._embed = embed

    def forward(self, cells: Cells) -> dict[str, Reconstruction]:
        latent = self._embed(cells).to(cells.batches.device)
        parts = zip(sorted(cells.modalities), self.to(latent.device).heads, self.decoders, strict=True)
        return {name: head(latent @ weights, cells.batches, cells.modalities[name]) for name, head, weights in parts}


@torch.enable_grad()
def cell_baselines(data: SessionData, config: CellsConfig) -> dict[str, nn.Module]:
    """Each is fitted to the training cells under the exam's masking, and stopped where validation is best."""
    likelihood, heads, standardisers = config.model.likelihood, [], {}
    for name, sums in FeatureSums.of(data).items():
        heads.append(BatchHead(likelihood, *sums.cells.shape))
        heads[-1].start(sums)
        standardisers[name] = Standardiser(sums.cells.shape[1])
        standardisers[name].start([sums])
    features = sum(head.bias.shape[1] for head in heads)

    def gather(split: Split, piece: SessionBatch, hidden_share: float = config.exam.ratio) -> Cells:
        return Cells.of(Batch.gather(data, split, piece, CPU, torch.float32), hidden_share)

    def sample(split: Split, values: int) -> SessionBatch:
        rows, offsets = (array[:: 1 + len(array) * features // values] for array in tile(data.extent(split)))
        return SessionBatch(0, rows, offsets, ("no latent",), 0, len(rows))

    validation = gather("val", sample("val", VALIDATION_VALUES)) if data.session.rows["val"] else None
    planner = Planner([data.extent("train")], min(128, max(16, STEP_VALUES // features)), drop_last=True)

    def fitted(model: Glm, peak_rate: float) -> tuple[float, Glm]:
        pieces = (step[0] for epoch in range(STEPS) for step in planner.epoch(epoch))
        optimiser = torch.optim.Adam(model.parameters())
        best, lowest = model, math.inf
        for step in range(STEPS + 1):
            if validation and not step % CHECK_EVERY and (cost := _hidden_cost(model, validation)) < lowest:
                best, lowest = copy.deepcopy(model), cost
            if step < STEPS:
                cells = gather("train", next(pieces))
                optimiser.param_groups[0]["lr"] = peak_rate * (1 - step / STEPS) ** 2
                optimiser.zero_grad()
                reconstruction_loss(likelihood, model(cells), cells).sum().backward()
                optimiser.step()
        return lowest, best

    def inputs(cells: Cells) -> torch.Tensor:
        device = cells.batches.device
        return torch.cat([one.to(device).inputs(cells.modalities[name]) for name, one in standardisers.items()], 1)

    def on_components(axes: torch.Tensor) -> Glm:
        return Glm(no_latent.heads, axes.shape[1], lambda cells: inputs(cells) @ axes.to(cells.batches.device))

    no_latent = fitted(Glm(heads, 0, lambda cells: torch.zeros(len(cells.batches), 0)), PEAK_RATE)[1]
    levels = inputs(gather("train", sample("train", COMPONENT_VALUES), 0.0))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, sizes, axes = torch.svd_lowrank(levels, min(COMPONENT_FITS[-1][0] + 10, *levels.shape), niter=4)
    axes = axes * math.sqrt(len(levels)) / sizes[0].clamp_min(1e-6)
    fits = (fitted(on_components(axes[:, :count]), rate) for count, rate in COMPONENT_FITS)
    return {"no latent": no_latent, "GLM on principal components": min(fits, key=lambda fit: fit[0])[1]}


@torch.no_grad()
def _hidden_cost(model: Glm, cells: Cells) -> float:
    pairs = ((output, cells.modalities[name]) for name, output in model(cells).items())
    return sum(float((entry_costs(output, measured) * (1 - measured.visible)).sum()) for output, measured in pairs)
