"""MtM's optimiser."""

import math
from typing import Any

import torch
from torch import nn

from raytrain_neuro.models.mtm import MtmModel
from raytrain_neuro.tasks.mtm.config import MtmTrainConfig


def build_optimiser(model: nn.Module, config: MtmTrainConfig) -> torch.optim.AdamW:
    """AdamW, with no decay on biases, norms, embeddings or either end's session layers."""
    peak = config.base_lr * math.sqrt(config.batch_size)
    sessions = [model.parts(index) for index in range(len(model.sessions))] if isinstance(model, MtmModel) else []
    stitchers = [parameter for parts in sessions for parameter in parts.stitcher.parameters()]
    readouts = [parameter for parts in sessions for parameter in parts.readout.parameters()]
    readouts += [parts.history.weight for parts in sessions if parts.history]
    if not config.stitcher_lr_scale:
        for parameter in stitchers:
            parameter.requires_grad_(False)
    own = {*stitchers, *readouts}
    matrices = {module.weight for module in model.modules() if isinstance(module, nn.Linear | nn.Conv1d)}
    shared = [parameter for parameter in model.parameters() if parameter not in own]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in shared if p in matrices], "weight_decay": config.weight_decay},
        {"params": [p for p in shared if p not in matrices]},
        {"params": stitchers, "lr": peak * config.stitcher_lr_scale},
        {"params": readouts, "lr": peak * config.readout_lr_scale},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=peak, weight_decay=0.0, fused=True)
