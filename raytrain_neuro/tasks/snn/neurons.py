"""Leaky integrate-and-fire neurons with an arctangent surrogate gradient."""

from typing import Any

import torch

THRESHOLD = 1.0


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, excess: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(excess)
        # The product is zero, unless the potential is NaN or infinite, which must not pass for silence.
        return (excess > 0) + 0 * excess

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        (excess,) = context.saved_tensors
        # This is half of pi squared. torch.compile fails on a named number here.
        return gradient / (2 + 4.934802200544679 * excess.square())


def integrate_and_fire(
    current: torch.Tensor, potential: torch.Tensor, decay: float, slope: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """One step's spikes and potential. A spike takes the threshold off at the next step, outside the gradient."""
    reset = (potential > THRESHOLD).to(potential.dtype)
    potential = (current + decay * potential).sub(reset, alpha=THRESHOLD)
    return _Spike.apply(slope * (potential - THRESHOLD)), potential
