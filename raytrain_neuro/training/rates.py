"""Learning rates as a function of the step and the number of cuts, so that they need no state."""

import math
from collections.abc import Sequence

import torch

from raytrain_neuro.training.config import TrainConfig

MOMENTUM_AT_PEAK, MOMENTUM_AT_ENDS = 0.85, 0.95


class Rates:
    """Sets every group's rate. The cycle is torch's OneCycleLR with cosine annealing."""

    def __init__(self, optimisers: Sequence[torch.optim.Optimizer], config: TrainConfig, total_steps: int) -> None:
        self._optimisers = optimisers
        self._peaks = [[group["lr"] for group in optimiser.param_groups] for optimiser in optimisers]
        self._config = config
        self._total_steps = total_steps

    def apply(self, step: int, cuts: int) -> None:
        config = self._config
        share, momentum = self._cycle(step) if config.lr_schedule == "onecycle" else (1.0, None)
        for optimiser, peaks in zip(self._optimisers, self._peaks, strict=True):
            for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                group["lr"] = share * max(peak * config.lr_decay**cuts, min(peak, config.min_lr))
                if momentum is not None and config.cycle_momentum and "betas" in group:
                    group["betas"] = (momentum, group["betas"][1])

    def _cycle(self, step: int) -> tuple[float, float]:
        start = 1 / self._config.div_factor
        top = self._config.warmup * self._total_steps - 1
        if step < top:
            low, height = start, (1 - math.cos(math.pi * step / top)) / 2
        else:
            top = max(top, 0)
            fallen = (step - top) / max(self._total_steps - 1 - top, 1e-9)
            low, height = start / self._config.final_div_factor, (1 + math.cos(math.pi * fallen)) / 2
        return low + (1 - low) * height, MOMENTUM_AT_ENDS + (MOMENTUM_AT_PEAK - MOMENTUM_AT_ENDS) * height
