"""What `evaluate` needs of a model's results on the test split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from raytrain_neuro.metrics.sums import MetricState

# A result beats chance below this p-value.
LEVEL = 0.05
# The baseline that is beaten only if the null test says so.
CHANCE = "chance"
# By target: (samples,) times, and a model's (samples, columns) estimates for them.
TimedEstimates = Mapping[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class SessionResult:
    """One model on one session.

    Attributes:
        blocks: What the metrics saw in each block of consecutive samples.
        shifted: The same for a decoder's outputs with the spikes shifted in time, where those count as chance.
    """

    blocks: Sequence[MetricState]
    estimates: TimedEstimates = field(default_factory=dict)
    shifted: Sequence[MetricState] = ()
