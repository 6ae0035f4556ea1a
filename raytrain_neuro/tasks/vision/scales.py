"""Standardises one session's inputs and responses by its training split."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.images.estimates import behaviour_channels
from raytrain_neuro.data.session import Session

# The mean rate given to a unit that was silent in training, in standard deviations.
SILENT_RATE = 1e-3


class Prediction(NamedTuple):
    """(samples, [frames,] units) `rates` in standard deviations, with each unit's `std` and gamma `shape`."""

    rates: torch.Tensor
    std: torch.Tensor
    shape: torch.Tensor


class Scales(nn.Module):
    images_mean: torch.Tensor
    images_std: torch.Tensor
    responses_mean: torch.Tensor
    responses_std: torch.Tensor
    behaviour_mean: torch.Tensor
    behaviour_std: torch.Tensor

    def __init__(self, session: Session) -> None:
        super().__init__()
        shape = session.info["behaviour_shape"]
        self._behaviour_is_map = len(shape) == 2
        sizes = {"images": 1, "responses": len(session.info["unit_ids"]), "behaviour": behaviour_channels(shape)}
        for name, size in sizes.items():
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_std", torch.ones(size))

    def adopt(self, estimates: Mapping[str, np.ndarray]) -> None:
        for name, buffer in self.named_buffers():
            buffer.copy_(torch.tensor(estimates[name]))

    def images(self, images: torch.Tensor) -> torch.Tensor:
        return (images.to(self.images_mean.dtype) - self.images_mean) / self.images_std

    def behaviour(self, behaviour: torch.Tensor) -> torch.Tensor:
        """(..., channels, 1, 1) for values, or (..., 1, height, width) for a map. Missing samples get the mean."""
        scaled = ((behaviour.to(self.behaviour_mean.dtype) - self.behaviour_mean) / self.behaviour_std).nan_to_num(
            0, 0, 0
        )
        return scaled.unsqueeze(-3) if self._behaviour_is_map else scaled[..., None, None]

    def mean_rates(self) -> torch.Tensor:
        """(units,) mean responses, in standard deviations."""
        return (self.responses_mean / self.responses_std).clamp_min(SILENT_RATE)

    def moment_shapes(self) -> torch.Tensor:
        """(units,) shapes of the gamma distributions that have the responses' mean and variance."""
        return self.mean_rates().square().clamp(0.01, 1000)
