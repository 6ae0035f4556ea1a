"""A model with no latent: the autoencoder's own likelihood, with each batch's parameters and each cell's depth."""

import copy
import math

import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import Piece, Planner, tile
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.tasks.cells.cells import Cells
from raytrain_neuro.tasks.cells.config import CellsConfig, Likelihood
from raytrain_neuro.tasks.cells.head import Head, Reconstruction, entry_costs
from raytrain_neuro.tasks.cells.losses import reconstruction_loss
from raytrain_neuro.tasks.cells.statistics import FeatureSums
from raytrain_neuro.training.exam import CPU

STEPS, CHECK_EVERY, PEAK_RATE = 120, 10, 0.1
# Entries in a step and in the validation sample, which keep the fit to seconds for any size of data.
STEP_VALUES, VALIDATION_VALUES = 1 << 17, 1 << 20


class NoLatent(nn.Module):
    def __init__(self, likelihood: Likelihood, data: SessionData) -> None:
        super().__init__()
        self.names, statistics = list(data.session.info["modalities"]), data.statistics()
        self.heads = nn.ModuleList()
        for name in self.names:
            sums = FeatureSums.load(statistics, name)
            head = Head(likelihood, *sums.cells.shape)
            head.start(sums)
            self.heads.append(head)

    def forward(self, cells: Cells) -> dict[str, Reconstruction]:
        heads = zip(self.names, self.heads.to(cells.batches.device), strict=True)
        return {name: head(None, cells.batches, cells.modalities[name]) for name, head in heads}


@torch.enable_grad()
def fit_no_latent(data: SessionData, config: CellsConfig) -> NoLatent:
    """Fitted to the training cells under the exam's masking, and stopped where validation is best."""
    likelihood = config.model.likelihood
    model = NoLatent(likelihood, data)
    features = sum(len(about["features"]) for about in data.session.info["modalities"].values())

    def gather(split: Split, piece: Piece) -> Cells:
        return Cells.of(Batch.gather(data, split, piece, CPU, torch.float32), config.exam.ratio)

    rows, offsets = (array[:: 1 + len(array) * features // VALIDATION_VALUES] for array in tile(data.extent("val")))
    validation = gather("val", Piece(0, rows, offsets, ("no latent",), 0, len(rows))) if len(rows) else None
    planner = Planner([data.extent("train")], min(128, max(16, STEP_VALUES // features)), drop_last=True)
    pieces = (step[0] for epoch in range(STEPS) for step in planner.epoch(epoch))
    optimiser = torch.optim.Adam(model.parameters())
    best, lowest = model, math.inf
    for step in range(STEPS + 1):
        if validation and step % CHECK_EVERY == 0 and (cost := _hidden_cost(likelihood, model, validation)) < lowest:
            best, lowest = copy.deepcopy(model), cost
        if step < STEPS:
            cells = gather("train", next(pieces))
            optimiser.param_groups[0]["lr"] = PEAK_RATE * (1 - step / STEPS) ** 2
            optimiser.zero_grad()
            reconstruction_loss(likelihood, model(cells), cells).sum().backward()
            optimiser.step()
    return best


@torch.no_grad()
def _hidden_cost(likelihood: Likelihood, model: NoLatent, cells: Cells) -> float:
    pairs = zip(model(cells).values(), (cells.modalities[name] for name in model.names), strict=True)
    return sum(float((entry_costs(likelihood, output, one) * (1 - one.visible)).sum()) for output, one in pairs)
