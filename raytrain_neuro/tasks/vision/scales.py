"""Standardises one session's inputs and responses by its training split."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.images.estimates import scaled_columns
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
        self._behaviour_is_map = len(session.info["behaviour_shape"]) == 2
        for name, size in scaled_columns(session).items():
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_std", torch.ones(size))

    def adopt(self, estimates: Mapping[str, np.ndarray]) -> None:
        for name, buffer in self.named_buffers():
            buffer.copy_(torch.tensor(estimates[name]))

    def images(self, images: torch.Tensor) -> torch.Tensor:
        return (images.to(self.images_mean.dtype) - self.images_mean) / self.images_std

    def standardised(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """Missing samples get the mean."""
        mean, std = self.get_buffer(f"{name}_mean"), self.get_buffer(f"{name}_std")
        return ((values.to(mean.dtype) - mean) / std).nan_to_num(0, 0, 0)

    def behaviour(self, behaviour: torch.Tensor, behaviour_map: torch.Tensor | None = None) -> torch.Tensor:
        """(..., channels, 1, 1) for values alone, or (..., channels, height, width) with a map as the last channel."""
        scaled = self.standardised("behaviour", behaviour)
        scaled = scaled.unsqueeze(-3) if self._behaviour_is_map else scaled[..., None, None]
        if behaviour_map is None:
            return scaled
        last = self.standardised("behaviour_map", behaviour_map).unsqueeze(-3)
        return torch.cat([scaled.expand(*scaled.shape[:-2], *last.shape[-2:]), last], -3)

    def mean_rates(self) -> torch.Tensor:
        """(units,) mean responses, in standard deviations."""
        return (self.responses_mean / self.responses_std).clamp_min(SILENT_RATE)

    def moment_shapes(self) -> torch.Tensor:
        """(units,) shapes of the gamma distributions that have the responses' mean and variance."""
        return self.mean_rates().square().clamp(0.01, 1000)
