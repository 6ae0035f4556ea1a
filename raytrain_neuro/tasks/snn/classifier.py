"""From images to class probabilities: the stimulus, the network and the reading of its spike counts."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.tasks.snn.config import SnnConfig
from raytrain_neuro.tasks.snn.feed import Feed
from raytrain_neuro.tasks.snn.network import OwnNetwork, SpikingNetwork
from raytrain_neuro.tasks.snn.stimulus import Showing, build_stimulus
from raytrain_neuro.training.exam import CPU

# Gives (samples, *shape) draws from [0, 1) for a name, as Batch.uniform does.
Uniform = Callable[..., np.ndarray]
COUNT_FLOOR = 1e-6


def log_probabilities(counts: torch.Tensor, floor: float = COUNT_FLOOR) -> torch.Tensor:
    """(samples, classes): each class's share of the output spikes."""
    return (counts + floor).log() - (counts + floor).sum(1, keepdim=True).log()


def count_loss(counts: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """(samples,) negative log-probability of the right class.

    Its gradient is that with one spike as the floor. With 1e-6, a sample whose class stayed silent would have a
    million times the gradient of the others.
    """
    exact, smooth = (-log_probabilities(counts, floor).gather(1, classes[:, None])[:, 0] for floor in (COUNT_FLOOR, 1))
    return exact.detach() + (smooth - smooth.detach())


class SpikingClassifier(nn.Module):
    def __init__(self, config: SnnConfig, shape: Sequence[int], classes: int) -> None:
        super().__init__()
        self.timing = config.stimulus
        # In a tuple, so that a stimulus which is a Module isn't trained or saved.
        self._stimulus = (build_stimulus(config.stimulus),)
        self._replayed = False
        probe = self.feed(torch.zeros(2, *shape), lambda name, *shape: np.zeros((2, *shape)))
        kind = OwnNetwork if config.model.network else SpikingNetwork
        self.network = kind(config.model, probe.frame(0).shape[1], classes)

    def feed(self, images: torch.Tensor, uniform: Uniform) -> Feed:
        """The input for scaled images."""

        def draws(step: int) -> torch.Tensor:
            return to_device(uniform(f"stimulus {step}", *images.shape[1:]), images.device).to(images.dtype)

        timing = self.timing
        showing = Showing(images, timing.steps, timing.start, timing.end or timing.steps, draws)
        # Only a lab's own stimulus can differ in a replay. On a GPU, the first step alone waits to find out.
        checked = bool(timing.custom) and torch.is_grad_enabled() and (images.device == CPU or not self._replayed)
        self._replayed |= checked and images.device != CPU
        return Feed(lambda: self._stimulus[0](showing), timing.steps, images, checked=checked)

    @torch.no_grad()
    def start(self, images: torch.Tensor, largest: float, uniform: Uniform) -> None:
        """Set the scale of the images and of each layer from some training images."""
        self.network.image_scale.fill_(largest or 1.0)
        feed = self.feed(images.to(self.network.image_scale) / self.network.image_scale, uniform)
        total, shown = torch.zeros_like(feed.frame(0)), 0
        for step in range(feed.steps):
            frame = feed.frame(step)
            total, shown = total + frame, shown + bool(frame.any())
        self.network.wake(total / max(1, shown))

    def forward(self, images: torch.Tensor, uniform: Uniform) -> torch.Tensor:
        """(samples, classes) output spike counts, for images in the data's own units."""
        scale = self.network.image_scale
        return self.network(self.feed(images.to(scale.dtype) / scale, uniform))
