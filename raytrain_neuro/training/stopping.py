"""Decides, after each validation, whether to go on, cut the rate, go back to the best weights, or stop."""

from dataclasses import dataclass
from typing import Literal

from raytrain_neuro.training.config import TrainConfig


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
