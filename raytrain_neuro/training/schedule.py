"""What follows from the step and the validations: learning rates, cuts on a plateau, and early stopping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim.lr_scheduler import ReduceLROnPlateau

from raytrain_neuro.messages import InputError
from raytrain_neuro.training.config import Objective, TrainConfig
from raytrain_neuro.training.task import Phase

MOMENTUM_AT_PEAK, MOMENTUM_AT_ENDS = 0.85, 0.95


class Rates:
    """Sets every group's rate, unless its phase has a scheduler. The cycle is torch's OneCycleLR, with no state."""

    def __init__(self, phases: Sequence[Phase], config: TrainConfig, total_steps: int) -> None:
        self._optimisers = [phase.optimiser for phase in phases if not phase.scheduler]
        self._peaks = [[group["lr"] for group in optimiser.param_groups] for optimiser in self._optimisers]
        self._config, self._total_steps = config, total_steps
        self._schedulers = [
            (one.scheduler, "validation" if isinstance(one.scheduler, ReduceLROnPlateau) else one.interval)
            for one in phases
            if one.scheduler
        ]
        for key in () if self._optimisers else ("lr_schedule", "warmup_steps", "plateau_patience", "lr_decay_steps"):
            if getattr(config, key) != TrainConfig.model_fields[key].default:
                raise InputError(f"The task has its own scheduler, so train.{key} has nothing to act on. Leave it out.")

    def after(self, interval: Literal["step", "epoch", "validation"], *score: float) -> None:
        """Step the task's own schedulers."""
        for scheduler, own in self._schedulers:
            if own == interval:
                scheduler.step(*score)  # type: ignore[arg-type]

    def check_direction(self, monitor: Objective) -> None:
        for scheduler, _ in self._schedulers:
            if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != monitor.direction:
                raise InputError(f'ReduceLROnPlateau watches {monitor.name}, so it needs mode="{monitor.direction}".')

    def state_dict(self) -> list[dict[str, Any]]:
        return [scheduler.state_dict() for scheduler, _ in self._schedulers]

    def load_state_dict(self, states: Sequence[dict[str, Any]]) -> None:
        for (scheduler, _), state in zip(self._schedulers, states, strict=True):
            scheduler.load_state_dict(state)

    def apply(self, step: int, cuts: int) -> None:
        config = self._config
        share, momentum = self._cycle(step) if config.lr_schedule == "onecycle" else (1.0, None)
        share *= min(1, (step + 1) / max(1, config.warmup_steps))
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


@dataclass
class Stopping:
    """The counters of the plateau schedule and of early stopping. Higher scores are better."""

    reference: float | None = None
    misses: int = 0
    plateau_misses: int = 0
    cuts: int = 0
    rounds: int = 0

    def observe(self, score: float, epoch: int, config: TrainConfig) -> Literal["continue", "restore", "stop"]:
        if self.reference is None or score > self.reference + config.tolerance:
            self.reference, self.misses, self.plateau_misses = score, 0, 0
            return "continue"
        if epoch <= config.burn_in:
            return "continue"
        if config.patience is not None and self.cuts >= config.wait_n_lrs:
            self.misses += 1
            if self.misses >= config.patience:
                return self._end_round(config)
        if config.plateau_patience is not None:
            self.plateau_misses += 1
            if self.plateau_misses >= config.plateau_patience:
                self.cuts, self.plateau_misses = self.cuts + 1, 0
        return "continue"

    def _end_round(self, config: TrainConfig) -> Literal["continue", "restore", "stop"]:
        self.rounds += 1
        if self.rounds >= config.lr_decay_steps:
            return "stop"
        self.cuts, self.misses, self.plateau_misses = self.cuts + 1, 0, 0
        return "restore" if config.restore_best else "continue"
