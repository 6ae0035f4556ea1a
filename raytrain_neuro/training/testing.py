"""What a task gives `evaluate`: a model's results on the test split, and a test of them against chance."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from raytrain_neuro.training.outputs import Methods

# A result beats chance below this p-value.
LEVEL = 0.05
# The baseline that is beaten only if the null test says so.
CHANCE = "chance"

# By target: (samples,) times, and a model's (samples, columns) estimates for them.
TimedEstimates = Mapping[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class SessionResult:
    """One model on one session. `sums` has the metrics' packed states for each block of consecutive samples.

    `shifted_sums` are the same for the model's outputs with the spikes shifted in time, where those count as chance.
    """

    sums: torch.Tensor
    estimates: TimedEstimates = field(default_factory=dict)
    shifted_sums: torch.Tensor | None = None


class NullTest(Protocol):
    """Tells results from what the order of the data could give by itself.

    Attributes:
        left_out: Why a session's score can't be trusted, by its id.
        cannot_tell: Why no score can, if so.
        blocks: How many independent blocks each session's test data has.
    """

    left_out: dict[str, str]
    cannot_tell: str | None
    blocks: dict[str, int]
    methods: Methods

    def results(self, estimates: Mapping[str, TimedEstimates]) -> dict[str, dict[str, float]]:
        """By target: the `correlation`, its `p_value`, and the `least_p_value`, which a perfect model would get."""

    def targets_of(self, score: str) -> list[str]:
        """Those that a score is the mean of."""
