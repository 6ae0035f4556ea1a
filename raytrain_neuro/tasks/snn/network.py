"""From images to spike counts: integrate-and-fire neurons, simulated in segments that the backward pass repeats."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.snn.config import SnnConfig, SnnModelConfig
from raytrain_neuro.tasks.snn.stimulus import Feed, Showing, Uniform, build_stimulus
from raytrain_neuro.training.exam import CPU

THRESHOLD = 1.0
COUNT_FLOOR = 1e-6
# The spread of a neuron's starting current over the images, and its mean in the hidden and the output layers.
START_SPREAD, HIDDEN_CURRENT, OUTPUT_CURRENT = 0.3, 0.1, 0.25


class _Spike(torch.autograd.Function):
    """A step, with an arctangent's gradient."""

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


class SpikingNetwork(nn.Module):
    """Fully connected layers whose last has a neuron a class. `image_scale` is the largest training value."""

    image_scale: torch.Tensor

    def __init__(self, config: SnnModelConfig, inputs: int, classes: int) -> None:
        super().__init__()
        self.config = config
        self.sizes = [inputs, *[config.width] * config.layers, classes]
        self.synapses = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(self.sizes))
        self.register_buffer("image_scale", torch.ones(()))

    @torch.no_grad()
    def wake(self, mean_input: torch.Tensor) -> None:
        """Scale each layer so that it fires for these (samples, inputs), since a silent network barely learns."""
        rates = mean_input
        for layer in self.synapses:
            assert isinstance(layer, nn.Linear)
            is_output = layer is self.synapses[-1]
            currents = rates @ layer.weight.T
            if (spread := currents.std(0, correction=0).mean()) > 0:
                # Output neurons start nearly alike, so that none is silent for its own class.
                gain = START_SPREAD / spread / (8 if is_output else 1)
                layer.weight.mul_(gain)
                currents = currents * gain
            layer.bias.copy_((OUTPUT_CURRENT if is_output else HIDDEN_CURRENT) - currents.mean(0))
            layer.bias.add_(max(0.0, 0.9 - self.config.decay))
            rates = layer(rates).clamp(0, 1)

    def forward(self, feed: Feed) -> torch.Tensor:
        """(samples, classes) output spikes, summed over the steps. Every sample starts from rest.

        With checkpointing, memory grows with the square root of the steps: the state between segments is kept, and
        the activations of one segment at a time.
        """
        replay = self.config.checkpointing and torch.is_grad_enabled()
        sizes = (self.sizes[-1], *self.sizes[1:])
        state = tuple(self.image_scale.new_zeros(len(feed), size).requires_grad_(replay) for size in sizes)
        length = math.isqrt(feed.steps) if replay else feed.steps
        for start in range(0, feed.steps, length):
            segment = partial(self._segment, feed, start, min(start + length, feed.steps))
            # The reentrant kind builds no graph on the way forward. The other would keep a node for every step.
            state = checkpoint(segment, *state, use_reentrant=True) if replay else segment(*state)
        return state[0]

    def _segment(self, feed: Feed, start: int, stop: int, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for frame, changed in feed.runs(start, stop):
            if changed:
                if frame.shape[1] != self.sizes[0]:
                    raise InputError(
                        f"The stimulus gave {frame.shape[1]} values an image, and the network takes {self.sizes[0]}. "
                        "Give the same number at every step."
                    )
                current = self.synapses[0](frame)
            state = self.step(current, *state)
        return state

    def step(self, current: torch.Tensor, counts: torch.Tensor, *potentials: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The output counts and each layer's potentials, one step on, given the first layer's current."""
        updated = []
        for depth, potential in enumerate(potentials, 1):
            # A spike takes the threshold off at the next step, outside the gradient.
            reset = (potential > THRESHOLD).to(potential.dtype)
            updated.append((current + self.config.decay * potential).sub(reset, alpha=THRESHOLD))
            spikes = _Spike.apply(self.config.surrogate_slope * (updated[-1] - THRESHOLD))
            if depth < len(potentials):
                current = self.synapses[depth](spikes)
        return (counts + spikes, *updated)


class OwnSpikingNetwork(nn.Module):
    """Gives a lab's network each step's input in turn, and takes its output spike counts."""

    image_scale: torch.Tensor

    def __init__(self, config: SnnModelConfig, inputs: int, classes: int) -> None:
        super().__init__()
        assert config.network
        self.network, self._classes = config.network.build(inputs, classes, config), classes
        self.register_buffer("image_scale", torch.ones(()))

    def wake(self, mean_input: torch.Tensor) -> None:
        """It starts as it was built."""

    def forward(self, feed: Feed) -> torch.Tensor:
        # Copies, because a stimulus may fill the same array again.
        counts = self.network(feed.frame(step).clone() for step in range(feed.steps))
        if counts.shape != (len(feed), self._classes):
            raise InputError(
                f"model.network must return {(len(feed), self._classes)} spike counts, not {tuple(counts.shape)}."
            )
        return counts


class SpikingClassifier(nn.Module):
    def __init__(self, config: SnnConfig, shape: Sequence[int], classes: int) -> None:
        super().__init__()
        self.timing = config.stimulus
        # In a tuple, so that a stimulus which is a Module isn't trained or saved.
        self._stimulus = (build_stimulus(config.stimulus),)
        self._replayed = False
        probe = self.feed(torch.zeros(2, *shape), lambda name, *shape: np.zeros((2, *shape)))
        kind = OwnSpikingNetwork if config.model.network else SpikingNetwork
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
