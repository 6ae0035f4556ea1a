"""Turns images into an input for each step. A lab's own stimulus has the same form as the two here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.tasks.snn.config import StimulusConfig


@dataclass(frozen=True)
class Showing:
    """What a stimulus is called with.

    Attributes:
        images: (samples, ...), divided by the largest training value, in the model's type and on its device.
        steps: The length of the simulation. The images belong in `start <= step < end`.
        uniform: Gives draws from [0, 1), shaped like `images`, that are always the same for a step.
    """

    images: torch.Tensor
    steps: int
    start: int
    end: int
    uniform: Callable[[int], torch.Tensor]


Stimulus = Callable[[Showing], Any]


def constant(showing: Showing) -> Callable[[int], torch.Tensor]:
    """Each pixel is a steady current."""
    blank = torch.zeros_like(showing.images)
    return lambda step: showing.images if showing.start <= step < showing.end else blank


def poisson(showing: Showing) -> Callable[[int], torch.Tensor]:
    """Each pixel's size is its chance of a spike at each step. The spike has the pixel's sign."""
    blank, chances, signs = torch.zeros_like(showing.images), showing.images.abs(), showing.images.sign()
    return lambda step: signs * (showing.uniform(step) < chances) if showing.start <= step < showing.end else blank


def build_stimulus(config: StimulusConfig) -> Stimulus:
    return config.custom.build() if config.custom else {"constant": constant, "poisson": poisson}[config.coding]


def shifted(images: torch.Tensor, draws: np.ndarray, reach: int) -> torch.Tensor:
    """(samples, ..., height, width) images, moved by up to `reach` pixels according to (samples, 2) uniform draws."""
    padded = pad(images, (reach,) * 4).movedim((-2, -1), (1, 2))
    corners = to_device((draws * (2 * reach + 1)).astype(np.int64), images.device)
    samples, rows, columns = (torch.arange(size, device=images.device) for size in (len(images), *images.shape[-2:]))
    moved = padded[samples[:, None, None], (corners[:, :1] + rows)[:, :, None], (corners[:, 1:] + columns)[:, None]]
    return moved.movedim((1, 2), (-2, -1))
