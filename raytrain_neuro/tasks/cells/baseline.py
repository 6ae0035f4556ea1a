"""Simple models with the autoencoder's own likelihood, each batch's parameters and each cell's depth."""

import copy
import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import Planner, SessionBatch, tile
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.tasks.cells.cells import Cells
from raytrain_neuro.tasks.cells.config import CellsConfig, Likelihood
from raytrain_neuro.tasks.cells.head import Head, Reconstruction, entry_costs
from raytrain_neuro.tasks.cells.losses import reconstruction_loss
from raytrain_neuro.tasks.cells.model import Standardiser
from raytrain_neuro.tasks.cells.statistics import FeatureSums
from raytrain_neuro.training.exam import CPU

STEPS, CHECK_EVERY, PEAK_RATE = 120, 10, 0.1
# Entries in a step and in the validation sample, which keep the fit to seconds for any size of data.
STEP_VALUES, VALIDATION_VALUES = 1 << 17, 1 << 20
# The principal components come from about this many entries.
COMPONENT_VALUES = 1 << 24
# Their number and the peak rate. Fewer and slower suit cells that say little.
COMPONENT_FITS = ((6, 0.02), (12, 0.06), (16, 0.15))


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


class OnComponents(nn.Module):
    """A linear decoder, as the autoencoder has, of the leading principal components of the visible entries."""

    def __init__(self, start: NoLatent, inputs: Callable[[Cells], torch.Tensor], axes: torch.Tensor) -> None:
        super().__init__()
        self.names, self.heads, self._inputs, self._axes = start.names, copy.deepcopy(start.heads), inputs, axes
        sizes = [head.get_parameter("bias").shape[1] for head in self.heads]
        self.decoders = nn.ParameterList(torch.zeros(axes.shape[1], size) for size in sizes)

    def forward(self, cells: Cells) -> dict[str, Reconstruction]:
        device = cells.batches.device
        latent = self._inputs(cells) @ self._axes.to(device)
        parts = zip(self.names, self.to(device).heads, self.decoders, strict=True)
        return {name: head(latent @ weights, cells.batches, cells.modalities[name]) for name, head, weights in parts}


Model = TypeVar("Model", NoLatent, OnComponents)


@torch.enable_grad()
def fit_baselines(data: SessionData, config: CellsConfig) -> dict[str, nn.Module]:
    """Each is fitted to the training cells under the exam's masking, and stopped where validation is best."""
    likelihood, about = config.model.likelihood, data.session.info["modalities"]
    features = sum(len(one["features"]) for one in about.values())

    def gather(split: Split, piece: SessionBatch, hidden_share: float = config.exam.ratio) -> Cells:
        return Cells.of(Batch.gather(data, split, piece, CPU, torch.float32), hidden_share)

    def sample(split: Split, values: int) -> SessionBatch:
        rows, offsets = (array[:: 1 + len(array) * features // values] for array in tile(data.extent(split)))
        return SessionBatch(0, rows, offsets, ("no latent",), 0, len(rows))

    validation = gather("val", sample("val", VALIDATION_VALUES)) if data.session.rows["val"] else None
    planner = Planner([data.extent("train")], min(128, max(16, STEP_VALUES // features)), drop_last=True)

    def fitted(model: Model, peak_rate: float) -> tuple[float, Model]:
        pieces = (step[0] for epoch in range(STEPS) for step in planner.epoch(epoch))
        optimiser = torch.optim.Adam(model.parameters())
        best, lowest = model, math.inf
        for step in range(STEPS + 1):
            if validation and not step % CHECK_EVERY and (cost := _hidden_cost(likelihood, model, validation)) < lowest:
                best, lowest = copy.deepcopy(model), cost
            if step < STEPS:
                cells = gather("train", next(pieces))
                optimiser.param_groups[0]["lr"] = peak_rate * (1 - step / STEPS) ** 2
                optimiser.zero_grad()
                reconstruction_loss(likelihood, model(cells), cells).sum().backward()
                optimiser.step()
        return lowest, best

    no_latent = fitted(NoLatent(likelihood, data), PEAK_RATE)[1]
    standardisers = {name: Standardiser(len(one["features"])) for name, one in about.items()}
    for name, standardiser in standardisers.items():
        standardiser.start([FeatureSums.load(data.statistics(), name)])

    def inputs(cells: Cells) -> torch.Tensor:
        device = cells.batches.device
        return torch.cat([one.to(device).inputs(cells.modalities[name]) for name, one in standardisers.items()], 1)

    levels = inputs(gather("train", sample("train", COMPONENT_VALUES), 0.0))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, sizes, axes = torch.svd_lowrank(levels, min(COMPONENT_FITS[-1][0] + 10, *levels.shape), niter=4)
    axes = axes * math.sqrt(len(levels)) / sizes[0].clamp_min(1e-6)
    fits = (fitted(OnComponents(no_latent, inputs, axes[:, :count]), rate) for count, rate in COMPONENT_FITS)
    return {"no latent": no_latent, "GLM on principal components": min(fits, key=lambda fit: fit[0])[1]}


@torch.no_grad()
def _hidden_cost(likelihood: Likelihood, model: NoLatent | OnComponents, cells: Cells) -> float:
    pairs = zip(model(cells).values(), (cells.modalities[name] for name in model.names), strict=True)
    return sum(float((entry_costs(likelihood, output, one) * (1 - one.visible)).sum()) for output, one in pairs)
